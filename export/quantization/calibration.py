"""Running the fp32 graph on calibration data: activation statistics, and the cost of changed weights."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha.errors import InputError
from mdha.runtime.backends.base import Arrays, Bindings
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.parity.cases import Case
from mdha.runtime.parity.metrics import logit_divergences, logit_errors, squared_error, tensor_error
from mdha.runtime.state.pool import Pool

_BROKEN = 1e9  # The loss of a result that is not finite: past any budget, yet still a number to rank by.

Key = tuple[str, str]
"""A graph's name, and a tensor's name in it."""
Edit = Callable[[str, ir.Model], None]

_COVARIANCE_CHANNELS = 4096  # Above this the matrix costs too much memory, and only its diagonal is kept.
_SAMPLE_ROWS = 256
_BRIEF_TOKENS = 96
_WORST_SHARE = 0.01


class Moments:
    """Of one tensor's channels: mean, covariance or only variance, range, and an even sample of its rows."""

    def __init__(self, size: int, covariance: bool) -> None:
        self.mean, self.sample = torch.zeros(size), torch.zeros(0, size)
        self.divisors: Tensor | None = None
        """What `divide` was given."""
        self._rows, self._stride = 0, 1
        self._scatter = torch.zeros((size, size) if covariance and size <= _COVARIANCE_CHANNELS else size)
        self._low, self._high = torch.full([size], torch.inf), torch.full([size], -torch.inf)

    def widen(self, x: Tensor) -> None:
        self._low, self._high = self._low.minimum(x.amin(0)), self._high.maximum(x.amax(0))

    def add(self, x: Tensor) -> None:
        self.widen(x)
        self.sample = torch.cat([self.sample, x[-self._rows % self._stride :: self._stride]])
        while len(self.sample) > _SAMPLE_ROWS:
            self.sample, self._stride = self.sample[::2].clone(), 2 * self._stride
        mean, rows = x.mean(0), self._rows + len(x)
        between = (mean - self.mean) * (self._rows * len(x) / rows) ** 0.5
        deviations = torch.cat([x - mean, between[None]])
        if self._scatter.dim() == 2:
            self._scatter.addmm_(deviations.T, deviations)
        else:
            self._scatter += deviations.square().sum(0)
        self._rows, self.mean = rows, self.mean + (mean - self.mean) * len(x) / rows

    def subtract(self, shift: Tensor) -> None:
        self.mean, self.sample, self._low, self._high = (x - shift for x in self._values)

    def divide(self, divisors: Tensor) -> None:
        self.mean, self.sample, self._low, self._high = (x / divisors for x in self._values)
        self._scatter /= torch.outer(divisors, divisors) if self._scatter.dim() == 2 else divisors**2
        self.divisors = divisors

    @property
    def _values(self) -> tuple[Tensor, ...]:
        return self.mean, self.sample, self._low, self._high

    @property
    def variance(self) -> Tensor:
        return (self._scatter.diag() if self._scatter.dim() == 2 else self._scatter) / self._rows

    @property
    def peaks(self) -> Tensor:
        return self._high.maximum(-self._low)

    @property
    def hessian(self) -> Tensor | None:
        """The mean of x x^T, if it was kept, with noise as strong as the model's own median channel.

        Other text wakes other channels, so this much damping loses less on it than GPTQ's usual 1%.
        """
        if self._scatter.dim() == 1:
            return None
        products = self._scatter / self._rows + torch.outer(self.mean, self.mean)
        squares = 1.0 if self.divisors is None else self.divisors**2
        own = products.diag() * squares
        products.diagonal().add_((own.median() + 1e-4 * own.mean() + 1e-12) / squares)
        return products


class _Watched(CanonicalBackend):
    """Shows every result to `watch`. The weights that `weights` names are fed from there, on each run."""

    def __init__(
        self, bundle: Bundle, probes: Collection[str], weights: dict[Key, np.ndarray], edit: Edit | None = None
    ) -> None:
        self.weights, self._edit = weights, edit
        self.watch: Callable[[str, dict[str, np.ndarray]], None] = lambda graph, outputs: None
        super().__init__(bundle, probes=probes)

    def _session(self, graph: str, model: ir.Model, options: object) -> object:
        if self._edit:
            self._edit(graph, model)
        for name in (name for owner, name in self.weights if owner == graph):
            value = model.graph.initializers.pop(name)
            value.const_value = None
            model.graph.inputs.append(value)
        return super()._session(graph, model, options)

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        fed = {name: weight for (owner, name), weight in self.weights.items() if owner == graph}
        outputs = super().run(graph, {**arrays, **fed}, state)
        self.watch(graph, outputs)
        return outputs

    def outputs(self, case: Case) -> Iterator[np.ndarray]:
        if not case.rows:
            results = self.run("model", case.inputs)
            yield from (results[spec.name] for spec in self.manifest.graphs["model"].outputs)
            return
        with closing(Pool(self, slots=1)) as pool:
            for row in case.rows:
                slot, tokens = pool.acquire(row.source), row.tokens[:-1]
                for start in range(0, len(tokens), pool.max_chunk):
                    chunk = tokens[start : start + pool.max_chunk]
                    yield pool.step([slot], [chunk], [len(chunk)])[0]["logits"]
                pool.release(slot)


def activation_statistics(
    bundle: Bundle, data: list[Case], rare: list[Case], inputs: Collection[Key], covariances: bool
) -> dict[Key, Moments]:
    """The `rare` cases set only the ranges, as they are no sample of what the model reads."""
    found: dict[Key, Moments] = {}

    def watch(case: Case, graph: str, outputs: dict[str, np.ndarray]) -> None:
        take = Moments.widen if any(case is x for x in rare) else Moments.add
        for name, values in outputs.items():
            if (graph, name) in inputs and values.size:
                size = values.shape[-1]
                if (graph, name) not in found:
                    found[graph, name] = Moments(size, covariances)
                take(found[graph, name], torch.tensor(values).reshape(-1, size))

    _watch(bundle, data + rare, inputs, watch)
    for (_, name), moments in found.items():
        if not moments.variance.isfinite().all():
            raise InputError(f"{name} is not finite or overflows fp32 when squared; fix the model, or export in fp32")
    return found


def activation_peaks(bundle: Bundle, data: list[Case], tensors: Collection[Key]) -> dict[Key, float]:
    found: dict[Key, float] = {}

    def watch(case: Case, graph: str, outputs: dict[str, np.ndarray]) -> None:
        for name, values in outputs.items():
            found[graph, name] = max(found.get((graph, name), 0.0), float(np.abs(values).max(initial=0)))

    _watch(bundle, data, tensors, watch)
    return found


def _watch(
    bundle: Bundle,
    data: list[Case],
    tensors: Collection[Key],
    watch: Callable[[Case, str, dict[str, np.ndarray]], None],
) -> None:
    with closing(_Watched(bundle, sorted({name for _, name in tensors}), {})) as backend:
        for case in data:
            backend.watch = partial(watch, case)
            backend.watch("model", case.inputs)
            for _ in backend.outputs(case):
                pass


class Loss(NamedTuple):
    mean: float
    """KL from fp32. For outputs that are no distribution, their relative squared error."""
    worst: float
    """The mean square of the error, as the gate scales it, at the worst positions. The very worst alone is noise."""


class Trial:
    """Measures how far the model's outputs move when some weights are replaced. `edit` changes the graphs first."""

    def __init__(
        self, bundle: Bundle, data: list[Case], weights: dict[Key, np.ndarray], edit: Edit | None = None
    ) -> None:
        self._weights, self._backend = weights, _Watched(bundle, (), weights, edit)
        self._generates = bundle.manifest.generates
        self._distributions = self._generates or bundle.manifest.classifies
        self._full, self._brief = (
            [(case, list(self._outputs(case))) for case in cases] for cases in (data, [_shortened(data[0])])
        )

    def _outputs(self, case: Case) -> Iterator[np.ndarray]:
        return (x for x in self._backend.outputs(case) if x.dtype.kind == "f")

    def loss(self, replaced: dict[Key, np.ndarray], brief: bool = False) -> Loss:
        """`brief` is for ranking. It takes only the start of the data, and all of that as `worst`, which adds up."""
        self._backend.weights = self._weights | replaced
        means, errors = list[float](), list[float]()
        for case, expected in self._brief if brief else self._full:
            for theirs, ours in zip(expected, self._outputs(case), strict=True):
                means.extend(logit_divergences(theirs, ours) if self._distributions else [squared_error(theirs, ours)])
                errors.extend(logit_errors(theirs, ours) if self._generates else [tensor_error(theirs, ours)])
        if not means:
            return Loss(0.0, 0.0)
        mean, squares = (np.fmin(x, _BROKEN) for x in (means, np.square(errors)))
        worst = squares if brief else np.sort(squares)[-math.ceil(_WORST_SHARE * len(squares)) :]
        return Loss(float(mean.mean()), float(worst.mean()))

    def close(self) -> None:
        self._backend.close()


def _shortened(case: Case) -> Case:
    return replace(case, rows=[replace(row, tokens=row.tokens[: _BRIEF_TOKENS + 1]) for row in case.rows[:1]])
