"""The decode loop: continuous batching with chunked prefill. `generate` and the server both run it."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from mdha.errors import BackendError, MdhaError

from ..state.pool import Pool
from ..state.prefix_cache import BLOCK, PrefixCache
from ..state.shortlist import Row, is_finite
from ..state.slots import Feed, Slot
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

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Takes effect at the next tick, or at `collect`."""
        request.cancelled = True
        self._ended = True

    def tick(self) -> None:
        """One step: a token for each request that is decoding, and up to a chunk of prompt tokens."""
        if self._ticking:  # The last one was interrupted.
            for request in self.running:
                request.recover()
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
            for request in [request for request in self.running if request.done or request.cancelled]:
                self.pool.release(self.running.pop(request).slot)
            for request in self.waiting.copy():
                if request.done or request.cancelled:
                    self.waiting.remove(request)

    def fail(self, error: Exception) -> None:
        """Ends every request with `error`."""
        for request in [*self.running, *self.waiting.copy()]:
            if not request.done:
                request.accept(Update(error=error))
        self._ended = True
        self.collect()

    def _schedule(self) -> list[tuple[_Running, Feed]]:
        self.collect()
        if self.waiting:
            self._admit()
        plan, chunk = [], self.pool.max_chunk
        budget, shared = chunk, self.pool.backend.shared
        for request, run in self.running.items():
            if request.done or request.cancelled:
                self._ended = True
                continue
            tokens, start = run.catch_up(), run.slot.mark.length
            stop, draft = min(len(tokens), start + chunk), []
            if start < len(request.prompt):
                # A chunk waits rather than shrinks, so its cuts do not depend on the other requests.
                if self.cache is not None:
                    stop = min(stop, start - start % BLOCK + BLOCK, run.fork if run.fork > start else stop)
                cost = stop - start
                if shared and cost <= shared.length:  # One call takes `shared.rows` of these.
                    cost = min(cost, chunk // shared.rows)
                if cost > budget:
                    continue
                budget -= cost
            elif self._speculate and stop - start == 1:
                draft = self._draft(run)
            fed, top = tokens[start:stop] + draft, request.settings.top if stop == len(tokens) else 0
            plan.append((run, Feed(run.slot, fed, 1 + len(draft), len(draft), top, request.banned)))
        return plan

    def _admit(self) -> None:
        # With nothing running no slot will come free, so `acquire` is left to say that all are taken.
        while self.waiting and (self.pool.in_use < self.pool.max_slots or not self.running):
            request = self.waiting[0]  # It leaves the queue last, so that an interrupt cannot lose it.
            if not (request.done or request.cancelled or request in self.running):
                try:
                    self._start(request)
                except MdhaError as error:
                    request.accept(Update(error=error))
            self.waiting.popleft()

    def _start(self, request: Request) -> None:
        if not request.room:
            request.accept(Update(finish_reason="length"))
            return
        run = _Running(request, self.pool.acquire(request.source), list(request.prompt))
        try:
            if self.cache is not None:
                run.logits, run.fork = self.cache.restore(
                    run.slot, request.prompt, request.settings.top, request.banned
                )
                request.cached_tokens = run.slot.length
            self.running[request] = run
        except MdhaError:
            self.pool.release(run.slot)
            raise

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
            for run, _ in plan:
                run.request.accept(Update(error=error))
            return False
        return True

    def _sample(self, run: _Running, feed: Feed) -> list[Update]:
        real = len(feed.tokens) - feed.draft
        if run.slot.mark.length + real < len(run.tokens):
            return []
        if real:
            return run.request.choose(feed.rows, feed.tokens[real:])
        assert run.logits is not None
        return run.request.choose([run.logits])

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
        before = slot.mark.length
        self.pool.commit(feed, feed.draft - accepted)
        if feed.draft:
            run.drafter.learn(feed.draft, accepted, len(run.tokens) + accepted + 1)
        if self.cache is not None and slot.length > before and (request.done or before < len(request.prompt)):
            logits = feed.rows[accepted]
            if is_finite(logits):
                with suppress(BackendError):  # That loses the cache entry, not the request.
                    self.cache.save(slot, run.catch_up(), logits)
