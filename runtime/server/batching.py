"""The thread of a stateless model, which batches its requests."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mdha.errors import InputError, as_exception

from ..engine.engine import Engine
from ..engine.sampler import NonFiniteError
from .metrics import Metrics
from .settings import Settings
from .workers import Client, Worker

Arrays = dict[str, np.ndarray]


@dataclass(eq=False)
class _Job:
    arrays: Arrays
    client: Client
    result: Future[Arrays] = field(default_factory=Future)


class BatchWorker(Worker):
    """Runs together the requests that arrived during the last run. A lone request never waits."""

    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings) -> None:
        manifest = engine.manifest
        graph = manifest.graphs["model"]
        self._shapes = {spec.name: spec.shape for spec in graph.inputs + graph.outputs}
        independent = manifest.independent_rows
        self._merges = independent and all(shape.count("batch") == 1 for shape in self._shapes.values())
        super().__init__(name, engine, metrics, settings, manifest.limits.max_batch if self._merges else 1)
        self._pads = manifest.kind == "encoder"
        self._waiting: deque[_Job] = deque()
        self._active: list[_Job] = []

    def _running(self) -> set[Client]:
        return {job.client for job in self._active if job.client in self._clients}

    async def run(self, batches: Sequence[Arrays], keep: Callable[[Arrays], Any] = dict) -> list[Any]:
        """One request. Each of `batches` has been checked against the manifest, and `keep` is given its result."""
        self._admit(client := Client(sum(map(self._rows, batches))))
        kept, size = [], self.engine.manifest.limits.max_batch
        try:
            for start in range(0, len(batches), size):  # A batch at a time, so that other requests get their turn.
                jobs = [_Job(arrays, client) for arrays in batches[start : start + size]]
                self._waiting.extend(jobs)
                self._wake.set()
                waited = (asyncio.wrap_future(job.result) for job in jobs)
                for result in await asyncio.gather(*waited, return_exceptions=True):
                    if isinstance(result, BaseException):
                        raise result
                    kept.append(keep(result))
        finally:
            del self._clients[client]
        return kept

    def _work(self) -> bool:
        jobs: list[_Job] = []
        room = self.engine.manifest.limits.max_batch
        for job in self._waiting.copy():
            if not jobs or (self._merges and self._rows(job.arrays) <= room and self._alike(job, jobs[0])):
                self._waiting.remove(job)
                if job.result.set_running_or_notify_cancel():
                    jobs.append(job)
                    room -= self._rows(job.arrays)
        self._active = jobs
        if jobs:
            self._finish(jobs)
        self._active = []
        return bool(jobs or self._waiting)

    def _rows(self, arrays: Arrays) -> int:
        name, array = next(iter(arrays.items()))
        return array.shape[self._shapes[name].index("batch")] if self._merges else 1

    def _alike(self, job: _Job, other: _Job) -> bool:
        """An encoder's rows can be padded to one length. Those of other models must match."""
        return self._pads or all(
            axis == "batch" or mine == theirs
            for name, array in job.arrays.items()
            for axis, mine, theirs in zip(self._shapes[name], array.shape, other.arrays[name].shape, strict=True)
        )

    def _finish(self, jobs: list[_Job]) -> None:
        self._metrics.batch_rows.labels(self.name).observe(sum(self._rows(job.arrays) for job in jobs))
        try:
            results = self._together(jobs) if len(jobs) > 1 else [self.engine.run(jobs[0].arrays)]
            if any(np.isnan(array).any() for result in results for array in result.values()):
                raise NonFiniteError("the model's result holds NaN; check the inputs")
        except BaseException as caught:  # One request's fault must not fail its neighbours.
            error = as_exception(caught)
            if len(jobs) == 1:
                if not isinstance(error, InputError):
                    self._probe()
                jobs[0].result.set_exception(error)
            for job in jobs if len(jobs) > 1 else ():
                self._finish([job])
            return
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)

    def _together(self, jobs: list[_Job]) -> list[Arrays]:
        inputs = [job.arrays for job in jobs]
        if self._pads:  # With 1s, which in the mask mean padding. The engine runs like lengths together.
            longest = max(arrays["tokens"].shape[1] for arrays in inputs)
            inputs = [
                {name: np.pad(x, ((0, 0), (0, longest - x.shape[1])), constant_values=1) for name, x in arrays.items()}
                for arrays in inputs
            ]
        axes = {name: shape.index("batch") for name, shape in self._shapes.items()}
        outputs = self.engine.run({name: np.concatenate([x[name] for x in inputs], axes[name]) for name in inputs[0]})
        cuts = np.cumsum([self._rows(job.arrays) for job in jobs])[:-1]
        parts = {name: np.split(array, cuts, axes[name]) for name, array in outputs.items()}
        results = [{name: parts[name][index] for name in parts} for index in range(len(jobs))]
        for job, result in zip(jobs, results, strict=True):
            for name in (name for name in result if self._pads and "length" in self._shapes[name]):
                result[name] = result[name][:, : job.arrays["tokens"].shape[1]]
        return results
