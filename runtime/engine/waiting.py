"""The requests that have no slot yet. Nothing here takes time in proportion to how many there are."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .request import Request


@dataclass(eq=False)
class Group:
    """The requests that were submitted together, such as one client's prompts and choices. Groups take turns."""

    ready: deque[Request] = field(default_factory=deque)
    """Those that wait for no leader. It may still list some that have left."""
    tokens_read: int = 0
    blocked_at: int | None = None
    """The step at which its next request, a beam search, was first overtaken."""


class Waiting:
    """Any thread may `add` and `discard`. Each change can be repeated, and a request leaves last, so that an interrupt
    cannot lose it.
    """

    def __init__(self) -> None:
        self.groups: dict[Request, Group] = {}
        self._arrived: deque[Sequence[Request]] = deque()
        self._ended: deque[Request] = deque()
        self._line: OrderedDict[Group, None] = OrderedDict()

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.queued = True
        self.groups.update(dict.fromkeys(requests, Group()))
        self._arrived.append(requests)

    def discard(self, request: Request) -> None:
        """For one that has ended. It leaves at the next `refresh`."""
        if request in self.groups:
            self._ended.append(request)

    def remove(self, request: Request) -> None:
        """For one that has started."""
        group = self.groups.pop(request)
        if self._next_of(group) is None:
            self._line.pop(group, None)

    def refresh(self) -> None:
        while self._arrived:
            for request in reversed(self._arrived[0]):
                self.wake(request)
            self._arrived.popleft()
        while self._ended:
            self.dismiss_followers(request := self._ended[0])
            self.groups.pop(request, None)
            self._ended.popleft()

    def wake(self, request: Request) -> None:
        """Makes it the next of its group, unless it waits for a leader."""
        if not request.open:
            request.bookmark = None
            self.discard(request)
        elif (group := self.groups.get(request)) is not None and not _follows(request):
            group.ready.appendleft(request)
            self._line.setdefault(group)

    def dismiss_followers(self, leader: Request) -> None:
        """Of one that has ended. Those that are still open go on alone."""
        for follower in (*leader.followers, *leader.runners_up):
            if follower.leader is leader:
                follower.leader = None
            self.wake(follower)
        leader.followers, leader.runners_up, leader.bookmark = [], [], None

    def send_back(self, group: Group) -> None:
        if group in self._line:
            self._line.move_to_end(group)

    def by_claim(self, held: Mapping[Group, int]) -> Iterator[tuple[Group, Request]]:
        """Each group's next request. Those that hold fewest slots come first, and then those that waited longest."""
        while self._line and self._next_of(first := next(iter(self._line))) is None:
            del self._line[first]
        holders = []
        for group in self._line:
            if (request := self._next_of(group)) is None:
                continue
            if group in held:
                holders.append((group, request))
            else:
                yield group, request
        yield from sorted(holders, key=lambda claim: held[claim[0]])

    def _next_of(self, group: Group) -> Request | None:
        while group.ready:
            request = group.ready[0]
            if not request.open:
                self.discard(request)
            elif request in self.groups and not _follows(request):
                return request
            group.ready.popleft()
        return None


def _follows(request: Request) -> bool:
    return (leader := request.leader) is not None and leader.queued and leader.open
