"""Requests that begin alike: one computes the common part, and the others start from its state."""

from os.path import commonprefix

from .request import Request

_LEAST_SHARED = 4  # Fewer tokens are not worth cutting a step for.


def share_prefixes(requests: list[Request]) -> None:
    """Gives each request the leader that computes the end of what it has in common with the others.

    A follower is fed the last common token again, so it needs none of its leader's logits. All have one source.
    """
    path: list[Request] = []  # Those who compute the last prompt, from its start on.
    for request in sorted(requests, key=lambda request: request.prompt):
        shared = len(commonprefix([path[-1].prompt, request.prompt])) - 1 if path else 0  # noqa: RUF071
        while path and path[-1].shared >= shared:
            path.pop()
        if shared < _LEAST_SHARED:
            path.clear()
        else:
            request.leader, request.shared = path[-1], shared
            path[-1].followers.append(request)
        path.append(request)
    for request in requests:
        request.followers.sort(key=lambda follower: -follower.shared)
