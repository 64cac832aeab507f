"""One thread per model, off the event loop."""

import asyncio
import json
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..engine.engine import Engine
from ..engine.request import Request, Update
from ..engine.sampler import NonFiniteError
from .logs import log_error, where
from .metrics import Metrics
from .settings import ApiError, Settings

Arrays = dict[str, np.ndarray]
_PROBE_SECONDS = 1
_HUNG_SECONDS = 300


class Worker(ABC):
    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings, places: int) -> None:
        self.name, self.engine, self._metrics, self._settings = name, engine, metrics, settings
        self.fingerprint, self.label = engine.bundle.fingerprint, engine.manifest.label
        release = {"model": name, "fingerprint": self.fingerprint, "label": self.label}
        backend = {"backend": engine.backend.name, "simulated": engine.backend.simulated}
        self.facts: dict[str, Any] = release | backend | {"precision": engine.manifest.precision}
        self.capacity = places + settings.max_queue
        self._wake, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._loop, name=f"mdha-{name}", daemon=True)
        self._failing = False
        self._step_began: float | None = None

    @property
    def alive(self) -> bool:
        """False while the back end fails on an input that is known to be good, or is stuck in a step."""
        began, limit = self._step_began, max(_HUNG_SECONDS, self._settings.request_timeout)
        return self._thread.is_alive() and not self._failing and (began is None or time.monotonic() - began < limit)

    def start(self) -> None:
        self.engine.warm_up()
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        self.engine.close()

    def _loop(self) -> None:
        while not self._stopping:
            self._wake.clear()
            self._step_began = time.monotonic()
            worked = self._work()
            if self._failing:
                self._probe()
            self._step_began = None
            if not worked and not self._stopping:
                self._wake.wait(_PROBE_SECONDS if self._failing else None)

    def _probe(self) -> None:
        """After a failure: was it the request's, or the back end's? Counting failures would let a client decide."""
        try:
            self.engine.probe()
        except Exception as error:
            if not self._failing:
                log_error("back end failed", model=self.name, where=where(error))
            self._failing = True
        else:
            self._failing = False

    def _admit(self, present: int, new: int) -> None:
        if present + new > self.capacity:
            raise ApiError(429, f"the queue for {self.name} is full; try again shortly", "queue_full")

    @abstractmethod
    def gauges(self) -> dict[str, int]:
        """By the metrics' names."""

    @abstractmethod
    def _work(self) -> bool:
        """Does one step, and says whether there was any to do. It never raises."""


class DecodeWorker(Worker):
    """Ticks the engine."""

    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings) -> None:
        super().__init__(name, engine, metrics, settings, engine.max_slots)
        chat = engine.bundle.file("chat.json")
        self.chat = json.loads(chat.read_bytes()) if chat else None
        self._open: set[Request] = set()
        self._errors = False
        self._outbox: deque[tuple[asyncio.Queue[tuple[int, Update]], int, Update]] = deque()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._first_token, self._per_token = metrics.first_token.labels(name), metrics.per_token.labels(name)
        self._generated, self._hits = metrics.generated_tokens.labels(name), metrics.cache_hits.labels(name)

    def gauges(self) -> dict[str, int]:
        stats = self.engine.stats()
        requests = {"queue_depth": stats.waiting, "running_requests": stats.running}
        return requests | {"slots_in_use": stats.slots_in_use, "prefix_cache_bytes": stats.cache_bytes}

    def submit(self, requests: list[Request], cleanup: ExitStack) -> AsyncIterator[tuple[int, Update]]:
        """Updates by request index. They queue without bound, so a slow reader holds nothing up."""
        self._admit(len(self._open), len(requests))
        self._event_loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()
        for index, request in enumerate(requests):
            request.listener = self._listener(request, index, inbox)
            self._open.add(request)
            cleanup.callback(self._cancel, request)
        self.engine.submit(*requests)
        self._wake.set()

        async def updates() -> AsyncIterator[tuple[int, Update]]:
            unfinished = len(requests)
            while unfinished:
                index, update = await inbox.get()
                if update.error is not None:
                    raise update.error
                unfinished -= update.last
                yield index, update

        return updates()

    def _listener(
        self, request: Request, index: int, inbox: "asyncio.Queue[tuple[int, Update]]"
    ) -> Callable[[Update], None]:
        before = time.perf_counter()

        def listen(update: Update) -> None:
            nonlocal before
            now = time.perf_counter()
            if update.token is not None:
                self._generated.inc()
                (self._per_token if len(request.generated) > 1 else self._first_token).observe(now - before)
            if len(request.updates) == 1 and update.error is None and not request.rank:
                self._metrics.prompt_tokens.labels(self.name).inc(request.prompt_tokens)
                self._metrics.cached_tokens.labels(self.name).inc(request.cached_tokens)
                self._hits.inc(request.cached_tokens > 0)
            if update.last:
                self._open.discard(request)
            self._errors |= update.error is not None
            before = now
            self._outbox.append((inbox, index, update))

        return listen

    def _cancel(self, request: Request) -> None:
        self.engine.cancel(request)
        self._open.discard(request)
        self._wake.set()

    def _deliver(self) -> None:
        while self._outbox:
            inbox, index, update = self._outbox.popleft()
            inbox.put_nowait((index, update))

    def _work(self) -> bool:
        if not self.engine.busy:
            return False
        self._errors = False
        self.engine.tick()
        if self._errors:
            self._probe()
        if self._outbox and self._event_loop is not None:
            with suppress(RuntimeError):  # The event loop has closed.
                self._event_loop.call_soon_threadsafe(self._deliver)
        return True


@dataclass(eq=False)
class _Job:
    arrays: Arrays
    result: Future[Arrays] = field(default_factory=Future)


class BatchWorker(Worker):
    """Runs together the requests that arrived during the last run. A lone request never waits."""

    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings) -> None:
        manifest = engine.manifest
        super().__init__(name, engine, metrics, settings, manifest.limits.max_batch)
        graph = manifest.graphs["model"]
        self._shapes = {spec.name: spec.shape for spec in graph.inputs + graph.outputs}
        independent = manifest.independent_rows
        self._merges = independent and all(shape.count("batch") == 1 for shape in self._shapes.values())
        self._pads = manifest.kind == "encoder"
        self._waiting: deque[_Job] = deque()
        self._active = 0

    def gauges(self) -> dict[str, int]:
        return {"queue_depth": len(self._waiting), "running_requests": self._active}

    async def run(self, batches: list[Arrays]) -> list[Arrays]:
        """Each of `batches` has been checked against the manifest."""
        self._admit(len(self._waiting) + self._active, len(batches))
        jobs = [_Job(arrays) for arrays in batches]
        self._waiting.extend(jobs)
        self._wake.set()
        results = await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # type: ignore[return-value]

    def _work(self) -> bool:
        jobs: list[_Job] = []
        room = self.engine.manifest.limits.max_batch
        for job in self._waiting.copy():
            if not jobs or (self._merges and self._rows(job) <= room and self._alike(job, jobs[0])):
                self._waiting.remove(job)
                if job.result.set_running_or_notify_cancel():
                    jobs.append(job)
                    room -= self._rows(job)
        self._active = len(jobs)
        if jobs:
            self._finish(jobs)
        self._active = 0
        return bool(jobs or self._waiting)

    def _rows(self, job: _Job) -> int:
        name, array = next(iter(job.arrays.items()))
        return array.shape[self._shapes[name].index("batch")] if self._merges else 1

    def _alike(self, job: _Job, other: _Job) -> bool:
        """An encoder's rows can be padded to one length. Those of other models must match."""
        return self._pads or all(
            axis == "batch" or mine == theirs
            for name, array in job.arrays.items()
            for axis, mine, theirs in zip(self._shapes[name], array.shape, other.arrays[name].shape, strict=True)
        )

    def _finish(self, jobs: list[_Job]) -> None:
        self._metrics.batch_rows.labels(self.name).observe(sum(map(self._rows, jobs)))
        try:
            results = self._together(jobs) if len(jobs) > 1 else [self.engine.run(jobs[0].arrays)]
            if any(np.isnan(array).any() for result in results for array in result.values()):
                raise NonFiniteError("the model's result holds NaN; check the inputs")
        except Exception as error:  # One request's fault must not fail its neighbours.
            if len(jobs) == 1:
                self._probe()
                jobs[0].result.set_exception(error)
            for job in jobs if len(jobs) > 1 else ():
                self._finish([job])
            return
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)

    def _together(self, jobs: list[_Job]) -> list[Arrays]:
        inputs = [job.arrays for job in jobs]
        if self._pads:  # With 1s, which in the mask mean padding.
            longest = max(arrays["tokens"].shape[1] for arrays in inputs)
            inputs = [
                {name: np.pad(x, ((0, 0), (0, longest - x.shape[1])), constant_values=1) for name, x in arrays.items()}
                for arrays in inputs
            ]
        axes = {name: shape.index("batch") for name, shape in self._shapes.items()}
        outputs = self.engine.run({name: np.concatenate([x[name] for x in inputs], axes[name]) for name in inputs[0]})
        cuts = np.cumsum([self._rows(job) for job in jobs])[:-1]
        parts = {name: np.split(array, cuts, axes[name]) for name, array in outputs.items()}
        results = [{name: parts[name][index] for name in parts} for index in range(len(jobs))]
        for job, result in zip(jobs, results, strict=True):
            if self._pads and "hidden" in result:
                result["hidden"] = result["hidden"][:, : job.arrays["tokens"].shape[1]]
        return results
