"""The decode loop: continuous batching with chunked prefill. `generate` and the server both run it."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mdha.errors import BackendError, MdhaError

from ..state.pool import Pool
from ..state.prefix_cache import BLOCK, PrefixCache
from ..state.shortlist import Row, is_finite
from ..state.slots import Feed, Slot
from .beams import BeamSearch
from .request import Request, Update
from .speculation import Drafter


@dataclass(eq=False)
class _Running:
    request: Request
    slot: Slot
    tokens: list[int]
    """The prompt and what was generated, as of the last `catch_up`. The slot holds the first `slot.length`."""
    fork: int = 0
    logits: Row | None = None
    """After the prompt, if the prefix cache held all of it."""
    drafter: Drafter = field(default_factory=Drafter)
    search: BeamSearch | None = None

    @classmethod
    def of(cls, request: Request, slot: Slot) -> "_Running":
        """One that only scores has no use for the logits after its last token."""
        return cls(request, slot, request.prompt[: None if request.room else -1])

    def catch_up(self) -> list[int]:
        self.tokens += self.request.generated[len(self.tokens) - len(self.request.prompt) :]
        return self.tokens


class Scheduler:
    """Any thread may `submit` or `cancel`. The other methods need the engine's lock.

    A request takes its token before its slot takes the step. If an interrupt falls between the two, the slot is
    merely behind, and the next step feeds it what it lacks.
    """

    def __init__(self, pool: Pool, cache: PrefixCache | None, speculate: bool) -> None:
        self.pool, self.cache, self._speculate = pool, cache, speculate
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Running] = {}
        self._ended = self._ticking = False

    def submit(self, *requests: Request) -> None:
        self.waiting.extend(requests)
        for request in requests:
            request.queued = True

    def cancel(self, request: Request) -> None:
        """Takes effect at the next tick, or at `collect`."""
        request.cancelled = True
        self._ended = True

    def tick(self) -> None:
        """One step: a token for each request that is decoding, and up to a chunk of prompt tokens."""
        if self._ticking:  # The last one was interrupted.
            for run in list(self.running.values()):
                self._recover(run)
        self._ticking = True
        plan = self._schedule()
        if self._run(plan):
            chosen = [self._sample(run, feed) for run, feed in plan]
            for (run, feed), updates in zip(plan, chosen, strict=True):
                self._update(run, feed, updates)
        self.collect()
        self._ticking = False

    def collect(self) -> None:
        """Frees the slots of requests that have ended."""
        if self._ended:
            self._ended = False
            for run in [run for request, run in self.running.items() if not request.open]:
                self._retire(run)
            for request in self.waiting.copy():
                if not request.open:
                    request.bookmark = None
                    self.waiting.remove(request)

    def fail(self, error: Exception) -> None:
        """Ends every request with `error`."""
        for request in [*self.running, *self.waiting.copy()]:
            if not request.done:
                request.accept(Update(error=error))
        self._ended = True
        self.collect()

    def _recover(self, run: _Running) -> None:
        """A beam search starts again, unless it is over: a part of its result may then have been delivered."""
        request, search = run.request, run.search
        request.recover()
        if search is not None and search.over:
            self._ended = True
            for update in self._share_results(request, search):
                if request.open:
                    request.accept(update)
        elif search is not None:
            self.waiting.appendleft(request)
            self._retire(run)

    def _schedule(self) -> list[tuple[_Running, Feed]]:
        self.collect()
        if self.waiting:
            self._admit()
        plan, chunk = [], self.pool.max_chunk
        budget, shared = chunk, self.pool.backend.shared
        for request, run in self.running.items():
            if not request.open:
                self._ended = True
                continue
            if run.search is not None and run.search.started:
                plan += [(run, feed) for feed in run.search.plan()]
                continue
            if request.followers:
                self._let_go(run)
            tokens, start = run.catch_up(), run.slot.mark.length
            stop, draft = min(len(tokens), start + chunk), []
            if start < len(request.prompt):
                # A chunk waits rather than shrinks, so its cuts do not depend on the other requests.
                if self.cache is not None and not request.scores:
                    stop = min(stop, start - start % BLOCK + BLOCK, run.fork if run.fork > start else stop)
                if request.followers:
                    stop = min(stop, request.followers[-1].shared)
                cost = stop - start
                if shared and cost <= shared.length:  # One call takes `shared.rows` of these.
                    cost = min(cost, chunk // shared.rows)
                if cost > budget:
                    continue
                budget -= cost
            elif self._speculate and stop - start == 1:
                draft = self._draft(run)
            fed, top = tokens[start:stop] + draft, request.settings.top if request.room and stop == len(tokens) else 0
            feed = Feed(run.slot, fed, 1 + len(draft), len(draft), top, request.banned)
            if request.scores and start < len(request.prompt):
                targets = request.prompt[start + 1 : stop + 1]
                feed.wanted, feed.targets = len(fed), targets + [0] * (len(fed) - len(targets))
                feed.top = None if top is None else max(top, request.settings.logprobs or 0)
            plan.append((run, feed))
        return plan

    def _admit(self) -> None:
        for request in self.waiting.copy():  # Each leaves the queue last, so that an interrupt cannot lose it.
            if request.open and request not in self.running:
                if (leader := request.leader) is not None and leader.queued and leader.open:
                    continue
                # With nothing running no slot will come free, so `acquire` is left to say that all are taken.
                if self.running and self.pool.in_use + request.settings.num_beams > self.pool.max_slots:
                    break
                try:
                    self._start(request)
                except MdhaError as error:
                    request.accept(Update(error=error))
            request.leader = request.bookmark = None
            self.waiting.remove(request)

    def _start(self, request: Request) -> None:
        if not request.room and not request.scores:
            request.accept(Update(finish_reason="length"))
            return
        pool, at = self.pool, request.bookmark
        forks = at is not None and not at.slot.closed
        run = _Running.of(request, pool.fork(at.slot, at) if at and forks else pool.acquire(request.source))
        try:
            if request.room and request.settings.num_beams > 1:
                run.search = BeamSearch(request, pool, run.slot)
            if self.cache is not None and not (forks or request.scores):
                run.logits, run.fork = self.cache.restore(
                    run.slot, request.prompt, request.settings.top, request.banned
                )
                request.cached_tokens = run.slot.length
            self.running[request] = run
        except MdhaError:
            self._release(run)
            raise

    def _let_go(self, run: _Running) -> None:
        """Followers wait until their leader has fed what they share. If it never stopped there, they start afresh."""
        leader, slot, bookmark = run.request, run.slot, None
        while leader.followers and (follower := leader.followers[-1]).shared <= slot.length:
            if follower.shared == slot.length and follower.queued and follower.leader is leader:
                follower.prompt_logprobs[: slot.length] = leader.prompt_logprobs[: slot.length]
                follower.prompt_alternatives[: slot.length] = leader.prompt_alternatives[: slot.length]
                follower.bookmark = bookmark = bookmark or self.pool.bookmark(slot)
            follower.leader = None
            leader.followers.pop()

    def _retire(self, run: _Running) -> None:
        """If followers found no slot to fork into, the one that shares most rewinds this one and goes on in it."""
        request, slot = run.request, run.slot
        if not any(other.slot is slot for other in self.running.values() if other is not run):  # after an interrupt
            heirs = [x for x in self.waiting.copy() if x.bookmark and x.bookmark.slot is slot and x.open]
            heirs = [heir for heir in heirs if heir not in self.running]
            # A failure may have left NaN past the bookmark, which some back ends read.
            if heirs and not (request.updates and request.updates[-1].error):
                heir = max(heirs, key=lambda heir: heir.shared)
                assert heir.bookmark is not None
                self.pool.rewind(slot, heir.bookmark)
                self.running[heir], heir.bookmark = _Running.of(heir, slot), None
                self.waiting.remove(heir)
            else:
                self._release(run)
        del self.running[request]

    def _release(self, run: _Running) -> None:
        for slot in run.search.slots if run.search else [run.slot]:
            self.pool.release(slot)

    def _draft(self, run: _Running) -> list[int]:
        request, backend = run.request, self.pool.backend
        room = min(request.room - len(request.generated), self.pool.max_chunk - 1)
        draft = run.drafter.draft(run.tokens, room - 1)
        # Elsewhere a draft takes a call of its own, which must promise as many tokens as a shared one.
        return draft if backend.packed or backend.ragged or len(draft) >= len(self.running) else []

    def _run(self, plan: list[tuple[_Running, Feed]]) -> bool:
        """A step that fails ends the requests in it, since it would only fail again."""
        try:
            if feeds := [feed for _, feed in plan if feed.tokens]:
                self.pool.run(feeds)
        except Exception as error:
            self._ended = True
            for request in dict.fromkeys(run.request for run, _ in plan):
                request.accept(Update(error=error))
            return False
        return True

    def _sample(self, run: _Running, feed: Feed) -> list[Update]:
        request, search, start = run.request, run.search, run.slot.mark.length
        real = len(feed.tokens) - feed.draft
        try:
            if search is not None and search.feeds:
                return self._search(run, [x.rows[0] for x in search.feeds]) if feed is search.feeds[0] else []
            if feed.targets:
                request.record_scores(start, feed)
            if start + real < len(run.tokens):
                return []
            if not request.room:
                return [Update(finish_reason="length")]
            rows: Any = feed.rows[feed.wanted - 1 - feed.draft :] if real else [run.logits]
            return request.choose(rows, feed.tokens[real:]) if search is None else self._search(run, rows)
        except Exception as error:  # It ends this request, and no other.
            return [Update(error=error)]

    def _search(self, run: _Running, rows: list[Row]) -> list[Update]:
        """Nothing until the search is over."""
        assert run.search is not None
        run.search.advance(rows)
        return self._share_results(run.request, run.search) if run.search.over else []

    def _share_results(self, request: Request, search: BeamSearch) -> list[Update]:
        """Gives the runners-up the updates that they lack, and returns those that `request` lacks."""
        for other in request.runners_up:
            other.recover()
            for update in search.result(other.rank)[len(other.updates) :]:
                if other.queued and other.leader is request and other.open:
                    other.accept(update)
        return search.result(request.rank)[len(request.updates) :]

    def _update(self, run: _Running, feed: Feed, updates: list[Update]) -> None:
        """The only place where a request or its state moves on."""
        request, slot, accepted = run.request, run.slot, 0
        for accepted, update in enumerate(updates):  # noqa: B007
            request.accept(update)
            if request.done:
                self._ended = True
                break
        if not feed.tokens:
            return
        if run.search is not None:
            accepted = 0
            if run.search.feeds:
                self.pool.commit(feed)
                return
        before = slot.mark.length
        self.pool.commit(feed, feed.draft - accepted)
        if request.followers and not (updates and updates[-1].error):
            self._let_go(run)
        if feed.draft:
            run.drafter.learn(feed.draft, accepted, len(run.tokens) + accepted + 1)
        worth_saving = slot.length > before and (request.done or before < len(request.prompt))
        if self.cache is not None and worth_saving and not request.scores:
            logits = feed.rows[accepted]
            if is_finite(logits):
                with suppress(BackendError):  # That loses the cache entry, not the request.
                    self.cache.save(slot, run.catch_up(), logits)
