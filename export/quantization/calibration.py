"""Running the fp32 graph on calibration data: activation statistics, and the cost of changed weights."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from mdha._progress import Progress, silent
from mdha._scratch import spilled
from mdha.errors import InputError
from mdha.runtime.backends.base import Arrays, Bindings
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.parity.cases import Case, Row, shares_done
from mdha.runtime.parity.metrics import logit_divergences, logit_errors, squared_error, tensor_error
from mdha.runtime.parity.parts import CanonicalPart, Part, Tape, as_inputs, each_part, parts_of
from mdha.runtime.parity.tolerances import tolerances_of
from mdha.runtime.state.pool import Pool

from .moments import Moments

_BROKEN = 1e9  # The loss of a result that is not finite: past any budget, yet still a number to rank by.

Key = tuple[str, str]
"""A graph's name, and a tensor's name in it."""

_BRIEF_TOKENS, _BRIEF_WORK = (8, 96), 2**35  # Each matrix costs a pass, so a large model gets fewer tokens.
_WORST_SHARE, _BATCH_TOKENS = 0.01, 320


class _Watched(CanonicalPart):
    """Shows every result to `watch`."""

    def __init__(self, part: Part, threads: int | None = None) -> None:
        self.watch: Callable[[str, dict[str, np.ndarray]], None] = lambda graph, outputs: None
        self.fed: dict[Key, np.ndarray] = {}
        """The weights that are inputs of the graph."""
        super().__init__(part, threads)

    def close(self) -> None:
        self.fed = {}
        super().close()

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        fed = {name: weight for (owner, name), weight in self.fed.items() if owner == graph}
        outputs = super().run(graph, {**arrays, **fed}, state)
        self.watch(graph, outputs)
        return outputs

    def outputs(self, case: Case) -> Iterator[np.ndarray]:
        if not case.rows:
            results = self.run("model", case.inputs)
            yield from (results[spec.name] for spec in self.manifest.graphs["model"].outputs)
            return
        for rows in _batches(case.rows, self.manifest.limits.max_batch):
            with closing(Pool(self, slots=len(rows))) as pool:
                slots = [pool.acquire(row.source) for row in rows]
                for start in range(0, len(rows[0].tokens) - 1, pool.max_chunk):
                    chunks = [row.tokens[:-1][start : start + pool.max_chunk] for row in rows]
                    yield from (x["logits"] for x in pool.step(slots, chunks, list(map(len, chunks))))


def _batches(rows: list[Row], most: int) -> Iterator[list[Row]]:
    """Short rows share a pass over the weights. Only those of one length do, as padding would count as data."""
    for length, alike in groupby(rows, lambda row: len(row.tokens)):
        waiting = iter(alike)
        while batch := list(islice(waiting, max(1, min(most, _BATCH_TOKENS // length)))):
            yield batch


def activation_statistics(
    bundle: Bundle, data: list[Case], rare: list[Case], inputs: Collection[Key], covariances: bool, progress: Progress
) -> Iterator[dict[Key, Moments]]:
    """For a few layers at a time. The `rare` cases set only the ranges, being no sample of what the model reads."""
    found: dict[Key, Moments] = {}

    def watch(case: Case, graph: str, outputs: dict[str, np.ndarray]) -> None:
        take = Moments.widen if any(case is x for x in rare) else Moments.add
        for name, values in outputs.items():
            if (graph, name) in inputs and values.size:
                size = values.shape[-1]
                if (graph, name) not in found:
                    found[graph, name] = Moments(size, covariances)
                take(found[graph, name], torch.tensor(values).reshape(-1, size))

    for _ in _watch(bundle, data + rare, inputs, watch, partial(progress, "Calibrating and rounding weights")):
        for (_, name), moments in found.items():
            if not moments.variance.isfinite().all():
                raise InputError(
                    f"{name} is not finite or overflows fp32 when squared; fix the model, or export in fp32"
                )
        yield found
        found = {}


def activation_peaks(
    bundle: Bundle, data: list[Case], tensors: Collection[Key], progress: Progress
) -> dict[Key, float]:
    found: dict[Key, float] = {}

    def watch(case: Case, graph: str, outputs: dict[str, np.ndarray]) -> None:
        for name, values in outputs.items():
            peak = np.maximum(values.max(initial=0), -values.min(initial=0)) if values.dtype.kind == "f" else 0
            found[graph, name] = max(found.get((graph, name), 0.0), float(peak))

    for _ in _watch(bundle, data, tensors, watch, partial(progress, "Measuring the range of activations")):
        pass
    return found


def _watch(
    bundle: Bundle,
    data: list[Case],
    tensors: Collection[Key],
    watch: Callable[[Case, str, dict[str, np.ndarray]], None],
    progress: Callable[[int, int], None],
) -> Iterator[None]:
    """Pauses after each part, once its weights are released."""
    for backend in each_part(_Watched, parts_of(bundle, sorted({name for _, name in tensors}))):
        for done, case in zip(shares_done(data), data, strict=True):
            progress(backend.part.done(done), 1000)
            backend.watch = partial(watch, case)
            backend.watch("model", case.inputs)
            for _ in backend.outputs(case):
                pass
        backend.close()
        yield


class Loss(NamedTuple):
    mean: float
    """KL from fp32. For outputs that are no distribution, their relative squared error."""
    worst: float
    """The mean square of the error, as the gate scales it, at the worst positions. The very worst alone is noise."""
    misses: float
    """The share of positions that choose another token or class than fp32 does, and none that is tied with it."""


Weights = Mapping[Key, Callable[[], np.ndarray]]
"""Each is made when a part of the graph needs it."""


class Trial:
    """Measures how far the model's outputs move when some of the weights named in `keys` are replaced."""

    def __init__(self, bundle: Bundle, data: list[Case], keys: Collection[Key], progress: Progress = silent) -> None:
        self._data, self._progress, self._generates = data, progress, bundle.manifest.generates
        head, self._tie = bundle.manifest.head, tolerances_of(bundle.manifest, {}).tie
        self._distributions = self._generates or bool(
            head and head.labels[1:] and head.activation == "softmax" and bundle.manifest.classifies
        )
        self._parts = [(part, _as_inputs(part, keys)) for part in parts_of(bundle)]
        weights = sum(x.size for _, stored in self._parts for x in stored.values())
        self._brief = int(np.clip(_BRIEF_WORK // max(weights, 1), *_BRIEF_TOKENS))
        self._expected: dict[bool, list[np.ndarray]] = {}

    def loss(self, replaced: Weights) -> Loss:
        return self._losses([replaced], False, "Measuring the loss from rounding")[0]

    def costs(self, variants: Sequence[Weights]) -> list[Loss]:
        """For ranking, on the start of the data. Means stand for `worst` and `misses`, as they add up."""
        return self._losses(variants, True, "Measuring which weights are sensitive") if variants else []

    def _losses(self, variants: Sequence[Weights], brief: bool, stage: str) -> list[Loss]:
        """Up to the first part that it changes, a variant shares the original's tape."""
        cases, losses = [_shortened(self._data[0], self._brief)] if brief else self._data, []
        wanted, variants = len(variants), [{}, *variants] if brief or brief not in self._expected else variants
        tapes: dict[int, Tape] = {}
        for part, stored in self._parts:
            own, shared = cache(lambda key, stored=stored: stored[key].numpy()), tapes.get(0, [])
            with closing(_Watched(part)) as backend:
                for index, variant in enumerate(variants):
                    self._progress(stage, part.done(index / len(variants)), 1000)
                    if index and part.gives and index not in tapes and not variant.keys() & stored.keys():
                        continue
                    backend.fed = {}  # The last variant's weights go first.
                    backend.fed = {key: variant[key]() if key in variant else own(key) for key in stored}
                    backend.reads, backend.writes = tapes.get(index, shared), []
                    outputs = (x for case in cases for x in backend.outputs(case) if x.dtype.kind == "f")
                    if part.gives:
                        deque(outputs, maxlen=0)
                        tapes[index] = backend.writes
                    elif brief not in self._expected:
                        self._expected[brief] = list(map(spilled, outputs))
                    else:
                        losses.append(self._loss(self._expected[brief], outputs, brief))
        return losses[-wanted:]

    def _loss(self, expected: list[np.ndarray], outputs: Iterator[np.ndarray], brief: bool) -> Loss:
        means, errors, misses = list[float](), list[float](), list[bool]()
        for theirs, ours in zip(expected, outputs, strict=True):
            errors.extend(logit_errors(theirs, ours) if self._generates else [tensor_error(theirs, ours)])
            if self._distributions:
                theirs, ours = (x.reshape(-1, x.shape[-1]) for x in (theirs, ours))  # Tokens' classes have more axes.
                means.extend(logit_divergences(theirs, ours))
                misses.extend(theirs[np.arange(len(ours)), ours.argmax(1)] < theirs.max(1) - self._tie)
            else:
                means.append(squared_error(theirs, ours))
        if not means:
            return Loss(0.0, 0.0, 0.0)
        mean, squares = float(np.fmin(means, _BROKEN).mean()), np.fmin(np.square(errors), _BROKEN)
        if brief:
            return Loss(mean, float(squares.mean()), mean)
        worst = np.sort(squares)[-math.ceil(_WORST_SHARE * len(squares)) :]
        return Loss(mean, float(worst.mean()), float(np.mean(misses or 0)))


def _as_inputs(part: Part, keys: Collection[Key]) -> dict[Key, ir.TensorProtocol]:
    by_graph = {
        graph: as_inputs(model, [x for owner, x in keys if owner == graph]) for graph, model in part.models.items()
    }
    return {(graph, name): tensor for graph, stored in by_graph.items() for name, tensor in stored.items()}


def _shortened(case: Case, length: int) -> Case:
    return replace(case, rows=[replace(row, tokens=row.tokens[: length + 1]) for row in case.rows[:1]])
