"""Which request gets a slot, and what becomes of the slot when that request ends."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from mdha.errors import MdhaError

from ..state.pool import Pool
from ..state.prefix_cache import BLOCK, PrefixCache, interval_of, resume_points, save_points
from ..state.shortlist import Row
from ..state.slots import Slot
from .beams import BeamSearch
from .request import Request, Update
from .speculation import Drafter
from .waiting import Group, Waiting


@dataclass(eq=False)
class Run:
    """A request that has a slot."""

    request: Request
    group: Group
    slot: Slot
    tokens: list[int]
    """The prompt and what was generated, as of the last `catch_up`. The slot holds the first `slot.length`."""
    started: int
    last_read: int
    """The step at which it started, or a part of its prompt was last read."""
    save_points: list[int]
    resume_points: set[int]
    logits: Row | None = None
    """After the prompt, if the prefix cache held all of it."""
    drafter: Drafter = field(default_factory=Drafter)
    search: BeamSearch | None = None
    borrowers: list[Request] = field(default_factory=list)
    """Those that got a bookmark in its slot. The one that shares most is last."""

    def catch_up(self) -> list[int]:
        self.tokens += self.request.generated[len(self.tokens) - len(self.request.prompt) :]
        return self.tokens


class Admission:
    """A free slot goes to the group that holds fewest, so a wide request cannot keep a later one waiting."""

    def __init__(self, pool: Pool, cache: PrefixCache | None) -> None:
        self._pool, self._cache = pool, cache
        self.waiting, self.running = Waiting(), dict[Request, Run]()
        self.step = 0

    def admit(self) -> None:
        while claim := self._next():
            group, request = claim
            if request not in self.running:  # as it may be after an interrupt
                try:
                    self._start(request, group)
                except MdhaError as error:
                    request.accept(Update(error=error))
            if request.done:
                self.waiting.dismiss_followers(request)
            request.leader = request.bookmark = group.blocked_at = None
            self.waiting.remove(request)

    def _next(self) -> tuple[Group, Request] | None:
        """Requests may overtake the first beam search in line, if they end within its `patience`."""
        free = self._pool.max_slots - self._pool.in_use
        if self.running and not free:
            return None
        # With nothing running no slot will come free, so `acquire` is left to say that all are taken.
        room = free if self.running else math.inf
        first, patience = None, 0.0
        for group, request in self.waiting.by_claim(self._held()):
            width = request.settings.num_beams
            if first is None:
                if width == 1:
                    return group, request
                first, patience = (group, request), self._patience(group, request, free)
            elif width <= room and width < first[1].settings.num_beams and _steps_left(request) < patience:
                if first[0].blocked_at is None:
                    first[0].blocked_at = self.step
                return group, request
        return first if first and first[1].settings.num_beams <= room else None

    def _patience(self, group: Group, request: Request, free: int) -> float:
        """In steps. Those that overtook it delay it once, and no later ones can."""
        lacking, since = request.settings.num_beams - free, group.blocked_at or self.step
        if lacking <= 0:
            return _steps_left(request) if since == self.step else 0
        if lacking > sum(x.settings.num_beams for x, run in self.running.items() if run.started >= since):
            return math.inf
        for steps, width in sorted(
            (_steps_left(x, run.slot.length), x.settings.num_beams) for x, run in self.running.items()
        ):
            if (lacking := lacking - width) <= 0:
                return steps
        return math.inf

    def _held(self) -> Counter[Group]:
        held = Counter[Group]()
        for request, run in self.running.items():
            held[run.group] += request.settings.num_beams
        return held

    def _new_run(self, request: Request, group: Group, slot: Slot) -> Run:
        """One that only scores has no use for the logits after its last token."""
        saves = self._cache is not None and not request.scores
        points = (
            save_points(len(request.prompt), request.message_ends, interval_of(self._pool.backend.manifest))
            if saves
            else []
        )
        tokens = request.prompt[: None if request.room else -1]
        stops = resume_points([*points, *request.message_ends], request.answers)
        return Run(request, group, slot, tokens, self.step, self.step, points, stops)

    def _start(self, request: Request, group: Group) -> None:
        if not request.room and not request.scores:
            request.accept(Update(finish_reason="length"))
            return
        pool, at = self._pool, request.bookmark
        forks = at is not None and not at.slot.closed
        run = self._new_run(request, group, pool.fork(at.slot, at) if at and forks else pool.acquire(request.source))
        try:
            if request.room and request.settings.num_beams > 1:
                run.search = BeamSearch(request, pool, run.slot)
            if self._cache is not None and not (forks or request.scores):
                run.logits = self._cache.restore(
                    run.slot,
                    request.prompt,
                    request.cache_scope,
                    request.settings.top,
                    request.banned,
                    run.resume_points,
                    extends=request.answers is None,
                )
                request.cached_tokens = run.slot.length
            self.running[request] = run
        except MdhaError:
            self._release(run)
            raise

    def let_go(self, run: Run) -> None:
        """Followers wait until their leader has fed what they share. If it never stopped there, they start afresh."""
        leader, slot, bookmark = run.request, run.slot, None
        while leader.followers and (follower := leader.followers[-1]).shared <= slot.length:
            if follower.shared == slot.length and follower.queued and follower.leader is leader:
                follower.prompt_logprobs[: slot.length] = leader.prompt_logprobs[: slot.length]
                follower.prompt_alternatives[: slot.length] = leader.prompt_alternatives[: slot.length]
                run.borrowers.append(follower)
                follower.bookmark = bookmark = bookmark or self._pool.bookmark(slot)
            follower.leader = None
            self.waiting.wake(follower)
            leader.followers.pop()

    def restart(self, run: Run) -> None:
        self.waiting.groups[run.request] = run.group
        self.waiting.wake(run.request)
        self._release(run)
        del self.running[run.request]

    def retire(self, run: Run) -> None:
        request = run.request
        self.waiting.dismiss_followers(request)
        self.waiting.send_back(run.group)
        if not any(other.slot is run.slot for other in self.running.values() if other is not run):  # after an interrupt
            self._hand_on(run)
        del self.running[request]

    def _hand_on(self, run: Run) -> None:
        """If followers found no slot to fork into, the one that shares most rewinds this one and goes on in it.

        If it is another group's turn, that follower will read the prompt again for the rest.
        """
        request, slot, borrowers = run.request, run.slot, run.borrowers
        while borrowers and not self._borrows(borrowers[-1], slot):
            borrowers.pop()
        if borrowers:
            heir = borrowers[-1]
            # A failure may have left NaN past the bookmark, which some back ends read.
            if not (request.updates and request.updates[-1].error) and not self._is_claimed(run):
                assert heir.bookmark is not None
                self._pool.rewind(slot, heir.bookmark)
                successor = self._new_run(heir, self.waiting.groups[heir], slot)
                successor.borrowers = borrowers
                self.running[heir], heir.bookmark = successor, None
                self.waiting.remove(heir)
                return
            for other in reversed(borrowers):
                if other is not heir and self._borrows(other, slot):
                    heir.followers.append(other)
                    other.leader, other.bookmark = heir, None
        self._release(run)

    def _borrows(self, request: Request, slot: Slot) -> bool:
        waits = request.open and request in self.waiting.groups and request not in self.running
        return waits and request.bookmark is not None and request.bookmark.slot is slot

    def _is_claimed(self, run: Run) -> bool:
        """Whether groups that hold fewer slots want more than are free without this run's."""
        held, pool = self._held(), self._pool
        claims = islice(self.waiting.by_claim(held), pool.max_slots + 1)
        wanted = sum(request.settings.num_beams for group, request in claims if held[group] < held[run.group])
        return wanted > pool.max_slots - pool.in_use

    def _release(self, run: Run) -> None:
        for slot in run.search.slots if run.search else [run.slot]:
            self._pool.release(slot)


def _steps_left(request: Request, fed: int = 0) -> int:
    """About how many it takes at most."""
    return request.room - len(request.generated) + max(0, len(request.prompt) - fed) // BLOCK
