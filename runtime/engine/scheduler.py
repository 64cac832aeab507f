"""The decode loop: continuous batching with chunked prefill. `generate` and the server both run it."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mdha.errors import BackendError, InputError, MdhaError

from ..state.pool import Pool, Slot, Snapshot
from ..state.prefix_cache import BLOCK, PrefixCache
from .request import Request, Update
from .speculation import Drafter


@dataclass(eq=False)
class _Running:
    request: Request
    slot: Slot
    tokens: list[int]
    """The prompt and what was generated. The slot holds the first `slot.length` of them."""
    fork: int = 0
    drafter: Drafter = field(default_factory=Drafter)
    draft: list[int] = field(default_factory=list)
    """Guessed tokens that this step feeds after the real ones."""


class Scheduler:
    """Any thread may `submit`, `cancel` or `tick`. A tick moves every request on, whoever runs it."""

    def __init__(self, pool: Pool, prefix_cache_bytes: int = 0, speculate: bool = False) -> None:
        self.pool, self._speculate = pool, speculate
        # An encoder-decoder's state depends on its source, so its prefixes are never shared.
        shares = prefix_cache_bytes and pool.backend.manifest.kind == "decoder"
        self.cache = PrefixCache(pool, prefix_cache_bytes) if shares else None
        self.waiting: deque[Request] = deque()
        self.running: list[_Running] = []

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Takes effect at the next tick, or at `collect`."""
        request.cancelled = True

    def collect(self) -> None:
        """Frees the slots of requests that have ended."""
        with self.pool.lock:
            for run in [run for run in self.running if run.request.done or run.request.cancelled]:
                self.running.remove(run)
                self.pool.release(run.slot)
            for request in self.waiting.copy() if self.waiting else ():
                if request.cancelled:
                    self.waiting.remove(request)
            self.pool.collect()

    def tick(self) -> None:
        """One step: a token for each request that is decoding, and up to a chunk of prompt tokens."""
        with self.pool.lock:
            self.collect()
            self._admit()
            if plan := self._plan():
                self._step(plan)
            if any(run.request.done for run in self.running):
                self.collect()

    def fail(self, error: Exception) -> None:
        """Ends every request with `error`."""
        with self.pool.lock:
            while self.waiting:
                self.waiting.popleft().tell(Update(error=error))
            while self.running:
                run = self.running.pop()
                self.pool.release(run.slot)
                if not run.request.done:
                    run.request.tell(Update(error=error))

    def close(self) -> None:
        with self.pool.lock:
            self.fail(InputError("the model is closed; load it again"))
            if self.cache is not None:
                self.cache.clear()

    def _step(self, plan: dict[_Running, list[int]]) -> None:
        saved: dict[_Running, Snapshot] = {}
        try:
            for run in (run for run in plan if run.draft):
                saved[run] = self.pool.save(run.slot, run.slot.length)  # With no K/V, only the convolution state.
            counts = [1 + len(run.draft) for run in plan]
            outputs = self.pool.step([run.slot for run in plan], list(plan.values()), counts)
            for run, output in zip(plan, outputs, strict=True):
                self._advance(run, output["logits"], saved.get(run))
        except BaseException as caught:
            # Some rows may have moved on and lost their logits, so none of them can continue.
            error = (
                caught if isinstance(caught, Exception) else BackendError("a step shared with this one was interrupted")
            )
            for run in (run for run in plan if not run.request.done):
                run.request.tell(Update(error=error))
            if error is not caught:
                raise
        finally:
            for snapshot in saved.values():
                self.pool.discard(snapshot)

    def _admit(self) -> None:
        # With nothing running no slot will come free, so `acquire` is left to say that all are taken.
        while self.waiting and (self.pool.in_use < self.pool.max_slots or not self.running):
            request = self.waiting.popleft()
            if not request.room:
                request.tell(Update(finish_reason="length"))
                continue
            try:
                run = _Running(request, self.pool.acquire(request.source), list(request.prompt))
                self.running.append(run)
                if self.cache is not None:
                    hit = self.cache.restore(run.slot, request.prompt)
                    run.fork, request.cached_tokens = hit.fork, run.slot.length
                    if hit.logits is not None:
                        self._advance(run, hit.logits[None])
            except MdhaError as error:
                request.tell(Update(error=error))

    def _plan(self) -> dict[_Running, list[int]]:
        plan, budget = {}, self.pool.max_chunk
        for run in self.running:
            start, stop = run.slot.length, len(run.tokens)
            if run.request.done:
                continue
            if not run.request.generated:
                # A chunk waits rather than shrinks, so its cuts do not depend on the other requests.
                stop = min(stop, start + self.pool.max_chunk)
                if self.cache is not None:
                    stop = min(stop, start - start % BLOCK + BLOCK, run.fork if run.fork > start else stop)
                if stop - start > budget:
                    continue
                budget -= stop - start
            run.draft = []
            # A draft makes a step of its own, which pays only while there is nobody to share one with.
            if self._speculate and run.request.generated and stop - start == 1 and len(self.running) == 1:
                room = min(run.request.room - len(run.request.generated), self.pool.max_chunk - 1)
                run.draft = run.drafter.draft(run.tokens, room - 1)
            plan[run] = run.tokens[start:stop] + run.draft
        return plan

    def _advance(self, run: _Running, logits: np.ndarray, before: Snapshot | None = None) -> None:
        """`logits` has a row for the last real token, and one for each token of the draft."""
        request, known = run.request, len(run.tokens)
        prefilling = not request.generated
        if prefilling:
            self._remember(run, logits[0])
        if run.slot.length < known:
            return
        try:
            for row, guess in zip(logits, [*run.draft, None], strict=True):
                run.tokens.append(request.advance(row))
                if request.done or run.tokens[-1] != guess:
                    break
        except MdhaError as error:
            request.tell(Update(error=error))
            return
        if before is not None:
            run.drafter.learn(len(run.draft), len(run.tokens) - known - 1, len(run.tokens))
        if before is not None and run.slot.length >= len(run.tokens):
            # The state has seen a wrong guess. It goes back to before the step, and the accepted tokens
            # ride along with the next one, which brings it to exactly the last of them.
            self.pool.restore(run.slot, before)
        elif request.done and not prefilling:
            self._remember(run, logits[-1])

    def _remember(self, run: _Running, logits: np.ndarray) -> None:
        if self.cache is not None and math.isfinite(logits.sum()):
            # A device with no room for a snapshot loses the cache entry, not the request.
            with suppress(BackendError):
                self.cache.save(run.slot, run.tokens, logits)
