"""The decode loop: continuous batching with chunked prefill. `generate` and the server both run it."""

from bisect import bisect
from contextlib import suppress
from typing import Any

from mdha.errors import BackendError, as_exception

from ..state.pool import Pool
from ..state.prefix_cache import PrefixCache
from ..state.shortlist import Row, is_finite
from ..state.slots import Feed
from .admission import Admission, Run
from .beams import BeamSearch
from .request import Request, Update

_IDLE_SECONDS = 0.002
Plan = list[tuple[Run, Feed]]
_MOST_OVERTAKEN = 3  # Steps in a row for which short prompts may keep an earlier one from being read.


class Scheduler:
    """Any thread may `submit` or `cancel`. The other methods need the engine's lock.

    A request takes its token before its slot takes the step. If an interrupt falls between the two, the slot is
    merely behind, and the next step feeds it what it lacks.
    """

    def __init__(self, pool: Pool, cache: PrefixCache | None, speculate: bool) -> None:
        self.pool, self.cache, self._speculate = pool, cache, speculate
        self._admission = Admission(pool, cache)
        self._queue = self._admission.waiting
        self.waiting, self.running = self._queue.groups, self._admission.running
        self._ended = self._ticking = False
        self._overtaken = 0

    def submit(self, *requests: Request) -> None:
        """They get one turn between them, as one client."""
        self._queue.add(requests)

    def cancel(self, request: Request) -> None:
        """Takes effect at the next tick, or at `collect`."""
        request.cancelled = True
        self._queue.discard(request)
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
        if self.waiting:
            self._queue.refresh()
        if self._ended:
            self._ended = False
            ended = [run for request, run in self.running.items() if not request.open]
            for run in sorted(ended, key=lambda run: bool(run.borrowers)):  # Other groups get the others' slots.
                self._admission.retire(run)
            self._queue.refresh()

    def fail(self, error: Exception) -> None:
        """Ends every request with `error`."""
        for request in [*self.running, *self.waiting.copy()]:
            if not request.done:
                request.accept(Update(error=error))
            self._queue.discard(request)
        self._ended = True
        self.collect()

    def _recover(self, run: Run) -> None:
        """A beam search starts again, unless it is over: a part of its result may then have been delivered."""
        request, search = run.request, run.search
        self.waiting.pop(request, None)
        request.recover()
        if search is not None and search.over:
            self._ended = True
            for update in self._share_results(request, search):
                if request.open:
                    request.accept(update)
        elif search is not None:
            self._admission.restart(run)

    def _schedule(self) -> Plan:
        self._admission.step += 1
        self.collect()
        if self.waiting:
            self._admission.admit()
        plan: Plan = []
        reading, masking = [], None
        for request, run in self.running.items():
            if not request.open:
                self._ended = True
                continue
            if request.grammar is not None and not self._has_masks(run):
                masking = run
                continue
            if run.search is not None and run.search.started:
                plan += [(run, feed) for feed in run.search.plan()]
                continue
            if request.followers:
                self._admission.let_go(run)
            tokens, start = run.catch_up(), run.slot.mark.length
            if start < len(request.prompt):
                reading.append(run)
                continue
            fed = tokens[start : start + self.pool.max_chunk]
            top = request.settings.top if start + len(fed) == len(tokens) else 0
            draft = self._draft(run) if self._speculate and len(fed) == 1 else []
            plan.append((run, Feed(run.slot, fed + draft, 1 + len(draft), len(draft), top, request.banned)))
        if reading:
            plan += self._prefill(reading)
        elif masking and not plan:
            self._has_masks(masking, _IDLE_SECONDS)
        return plan

    def _has_masks(self, run: Run, wait: float = 0) -> bool:
        """A request whose grammar is slow sits out the steps that it would hold up."""
        return run.request.has_masks(run.search.sequences if run.search else [run.request.generated], wait)

    def _prefill(self, reading: list[Run]) -> Plan:
        """Prompts that one step could finish go first, and the longer ones take turns.

        A chunk waits rather than shrinks, so its cuts do not depend on the other requests.
        """
        plan: Plan = []
        chunk = budget = self.pool.max_chunk
        shared, step = self.pool.backend.shared, self._admission.step
        stalest = min(reading, key=lambda run: run.last_read)

        def urgency(run: Run) -> tuple[int, int]:
            left = len(run.tokens) - run.slot.length
            if run is stalest and self._overtaken >= _MOST_OVERTAKEN:
                return 0, 0
            return (1, run.group.tokens_read + left) if left <= chunk else (2, run.last_read)

        order = sorted(reading, key=urgency)
        self._overtaken += 1
        for run in order:
            start, stop = run.slot.length, self._chunk_end(run)
            cost = stop - start
            if shared and cost <= shared.length:  # One call takes `shared.rows` of these.
                cost = min(cost, chunk // shared.rows)
            if cost <= budget:
                budget -= cost
                run.last_read = step
                run.group.tokens_read += stop - start
                plan.append((run, self._chunk(run, start, stop)))
                if run is stalest:
                    self._overtaken = 0
        return plan

    def _chunk_end(self, run: Run) -> int:
        request, start = run.request, run.slot.length
        index = bisect(run.save_points, start)
        ends = [len(run.tokens), start + self.pool.max_chunk, *run.save_points[index : index + 1]]
        if request.followers:
            ends.append(request.followers[-1].shared)
        if start < request.shared:  # It lost its leader, and is cut as if it had not.
            ends.append(request.shared)
        return min(ends)

    def _chunk(self, run: Run, start: int, stop: int) -> Feed:
        request, fed = run.request, run.tokens[start:stop]
        top = request.settings.top if request.room and stop == len(run.tokens) else 0
        feed = Feed(run.slot, fed, top=top, banned=request.banned)
        if request.scores:
            targets = request.prompt[start + 1 : stop + 1]
            feed.wanted, feed.targets = len(fed), targets + [0] * (len(fed) - len(targets))
            feed.top = None if top is None else max(top, request.settings.logprobs or 0)
        return feed

    def _draft(self, run: Run) -> list[int]:
        request, backend = run.request, self.pool.backend
        if request.grammar is not None and request.grammar.slow:
            return []
        room = min(request.room - len(request.generated), self.pool.max_chunk - 1)
        draft = run.drafter.draft(run.tokens, room - 1)
        # Elsewhere a draft takes a call of its own, which must promise as many tokens as a shared one.
        return draft if backend.packed or backend.ragged or len(draft) >= len(self.running) else []

    def _run(self, plan: Plan) -> bool:
        """A step that fails ends the requests in it, since it would only fail again."""
        try:
            if feeds := [feed for _, feed in plan if feed.tokens]:
                self.pool.run(feeds)
        except BaseException as caught:
            error, self._ended = as_exception(caught), True
            for request in dict.fromkeys(run.request for run, _ in plan):
                request.accept(Update(error=error))
            return False
        return True

    def _sample(self, run: Run, feed: Feed) -> list[Update]:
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
        except BaseException as error:  # It ends this request, and no other.
            return [Update(error=as_exception(error))]

    def _search(self, run: Run, rows: list[Row]) -> list[Update]:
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

    def _update(self, run: Run, feed: Feed, updates: list[Update]) -> None:
        """The only place where a request or its state moves on."""
        request, slot, accepted = run.request, run.slot, 0
        for accepted, update in enumerate(updates):  # noqa: B007
            try:
                request.accept(update)
            except BaseException as error:
                request.accept(Update(error=as_exception(error)))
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
            self._admission.let_go(run)
        if feed.draft:
            run.drafter.learn(feed.draft, accepted, len(run.tokens) + accepted + 1)
        if self.cache is not None and run.save_points and slot.length > before:
            due = request.done or (before < len(request.prompt) and slot.length in run.save_points)
            if due and is_finite(logits := feed.rows[accepted]):
                with suppress(BackendError):  # That loses the cache entry, not the request.
                    self.cache.save(slot, run.catch_up(), request.cache_scope, logits, run.resume_points)
