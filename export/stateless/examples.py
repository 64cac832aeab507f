"""Learning what a user's module accepts from one example, and making other inputs like it."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import TensorSpec
from mdha.runtime.parity.compare import tensor_error

from ..capture.arguments import Arguments, named_outputs
from ..capture.caches import with_empty_caches
from ..capture.dataflow import Dataflow, observe
from ..capture.dry_run import DryRun
from ..capture.hidden_state import writes_weights
from ..capture.module_copy import fresh_copy
from ..capture.substitutes import refuse_observers
from ..capture.tracing import evaluating
from .draws import STYLES, Draws, Inputs
from .masks import Padded, is_mask

DynamicAxes = Mapping[str, Mapping[int, str]]
"""For each input, the name of each axis that may vary. "batch" follows --max-batch, the others --max-length."""


_MOST_VALUES = 2**25  # In the widest layer's result, at any shape that is run.
_ROUNDING, _RETRY = 1e-5, 1000


class Examples:
    def __init__(self, module: nn.Module, example: Mapping[str, Any], axes: DynamicAxes | None) -> None:
        refuse_observers(module)
        self.module, self._arguments = module, Arguments(module, example)
        self.example, self.fixed = self._arguments.tensors, self._arguments.fixed
        self._masks = {name for index, (name, x) in enumerate(self.example.items()) if is_mask(name, x, index == 0)}
        try:
            with evaluating(own := fresh_copy(module, own_weights=True)), DryRun() as run:
                result = self._arguments.call(own, {name: x.clone() for name, x in self.example.items()})
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"the module fails on its example inputs: {type(error).__name__}: {brief(error)}"
            ) from error
        if writes_weights(module, own):  # As one that masks them does. A trace takes them as that call left them.
            self.module = own
        outputs, self.left_out = named_outputs(result, self.example)
        self.outputs, self._run = {name: x.shape for name, x in outputs.items()}, run
        self.gives_nan = any(x.isnan().any() for x in outputs.values())
        """For the example, as torch's fused attention does where a row is all padding."""
        if not self.outputs:
            raise InputError("the module must return a tensor, or a tuple or dict of tensors")
        for name, dynamic in (axes or {}).items():
            if name not in self.example or not all(0 <= axis < self.example[name].dim() for axis in dynamic):
                raise InputError(f"dynamic_axes[{name!r}] does not fit the example inputs")
        has_ids = any(not x.is_floating_point() and name not in self._masks for name, x in self.example.items())
        self._flow = observe(self.module, self.outputs_of, self.example) if has_ids else Dataflow(self.module)
        self._take(self._guess_axes(0, 1) if axes is None else axes)
        if axes is None and "length" in self.sizes and self.mixes("batch") and not self.mixes("length"):
            self._take(self._guess_axes(1, 0))
        self.traceable = self._without_cached_sizes()

    def _without_cached_sizes(self) -> nn.Module:
        with evaluating(self.module):
            emptied, dropped = with_empty_caches(self.module, lambda copy: self.outputs_of(copy, self.example))
            for sizes in (self.sizes | {axis: size} for axis in self.sizes for size in dropped if size > 0):
                if self.fits(sizes) and not self.error_at(sizes):
                    inputs = self.resized(sizes, 0)
                    pairs = zip(
                        self.call(inputs).values(), self.outputs_of(fresh_copy(emptied), inputs).values(), strict=True
                    )
                    if not all(_same(a, b) for a, b in pairs):
                        return self.module
        return emptied

    def _take(self, axes: DynamicAxes) -> None:
        self.specs = [
            TensorSpec(
                name=name,
                dtype=str(x.dtype).removeprefix("torch."),
                shape=[axes.get(name, {}).get(axis, size) for axis, size in enumerate(x.shape)],
            )
            for name, x in self.example.items()
        ]
        self.sizes = {a: self.example[name].shape[i] for name, found in axes.items() for i, a in found.items()}
        self.draws = Draws(
            self.example, self.specs, self._masks, self._run, self._flow, lambda x: self.error_on(x) is None
        )
        natural = (x for x in STYLES if all(self.takes(self.draws.at(self.sizes, seed, x)) for seed in (0, 1)))
        self._styles = STYLES[STYLES.index(next(natural, STYLES[0])) :]

    def _guess_axes(self, batch_axis: int, length_axis: int) -> DynamicAxes:
        """Sequences are ids of rank 2 or floats of rank 3. Other inputs follow where their sizes match."""

        def is_sequence(x: Tensor) -> bool:
            return x.dim() == (3 if x.is_floating_point() else 2) and x.dtype != torch.bool

        data = [x for name, x in self.example.items() if name not in self._masks] or list(self.example.values())
        first = next(filter(is_sequence, data), data[0])
        if not first.dim():
            return {}
        batch, lengths = (
            first.shape[batch_axis],
            {first.shape[length_axis]: "length"} if is_sequence(first) else {},
        )
        axes: dict[str, dict[int, str]] = {}
        for name, x in self.example.items():
            if x is first or (is_sequence(x) and name not in self._masks and x.shape[batch_axis] == batch):
                axes[name] = {batch_axis: "batch"}
                if is_sequence(x):
                    axes[name][length_axis] = lengths.setdefault(x.shape[length_axis], f"{name}_length")
        for name, x in self.example.items():
            if name not in axes:
                found = axes[name] = {i: lengths[n] for i, n in enumerate(x.shape) if n in lengths and n > 1}
                square = x.dim() == 2 and len(found) == 2 and ("attn" in name or x.is_floating_point())
                if x.dim() and x.shape[0] == batch and not square and (batch_axis == 0 or 0 not in found):
                    found[0] = "batch"
                elif batch > 1 and (free := [i for i, n in enumerate(x.shape) if n == batch and i not in found]):
                    found[free[0]] = "batch"
        return axes

    def mixes(self, axis: str) -> bool:
        """Whether a change to one slice of the data along `axis` reaches other slices of the outputs."""
        having = [spec for spec in self.specs if axis in spec.shape]
        spec = next((spec for spec in having if spec.name not in self._masks), having[0])
        size = next(n for n in count(3) if n not in self.sizes.values())
        sizes, at = self.sizes | {axis: size}, spec.shape.index(axis)
        inputs = self.resized(sizes, 0)
        changed = inputs[spec.name].clone()
        changed.select(at, 0).copy_(self.resized(sizes, 1)[spec.name].select(at, 0))
        try:
            before, after = self.call(inputs), self.call(inputs | {spec.name: changed})
        except Exception:  # `limits` reports a module that takes no other shape
            return True

        def kept(old: Tensor, new: Tensor) -> bool:
            rests = [(i, 1, size - 1) for i, n in enumerate(old.shape) if n == size and old.shape == new.shape]
            return any(_same(old.narrow(*rest), new.narrow(*rest)) for rest in rests)

        return not all(map(kept, before.values(), after.values()))

    def call(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The user's own call, with nothing of torch swapped."""
        with evaluating(module := fresh_copy(self.module)):
            return self.outputs_of(module, inputs)

    def outputs_of(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The module gets copies, since it may write to them."""
        return named_outputs(self._arguments.call(module, {name: x.clone() for name, x in inputs.items()}), inputs)[0]

    def error_at(self, sizes: Mapping[str, int]) -> Exception | None:
        """What the module raises at this shape, however large, even on values like the example's."""
        return self.error_on(self.resized(sizes, 0)) and self.error_on(self.draws.from_the_example(sizes))

    def error_on(self, inputs: Inputs) -> Exception | None:
        run = DryRun()
        try:
            with evaluating(module := fresh_copy(self.module)), run:
                self.outputs_of(module, inputs)
        except Exception as error:  # the user's code can raise anything
            return None if run.caused(error) else error.with_traceback(None)
        return None

    def takes(self, inputs: Inputs) -> bool:
        """Whether the module answers, with no NaN."""
        try:
            return not any(x.isnan().any() for x in self.call(inputs).values())
        except Exception:  # the user's code can raise anything
            return False

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether a shape can be run in modest memory, which length times vocabulary may not."""
        tokens = sizes.get("batch", 1) * max((n for axis, n in sizes.items() if axis != "batch"), default=1)
        return tokens * self._run.widest <= _MOST_VALUES

    def resized(self, sizes: Mapping[str, int], seed: int) -> Inputs:
        return self.draws.at(sizes, seed, self._styles[0])

    def to_trace(self, sizes: Mapping[str, int]) -> Inputs:
        """A trace follows these values through the module's checks, and keeps none of them."""
        inputs = self.resized(sizes, 0)
        return self.draws.from_the_example(sizes) if self.error_on(inputs) else inputs

    def taken(self, sizes: Mapping[str, int], seed: int, padded: Padded = "most") -> Inputs | None:
        """New inputs that the module takes, if any are found."""
        tries = (
            self.draws.at(sizes, seed + _RETRY * again, style, padded) for again in (0, 1) for style in self._styles
        )
        return next(filter(self.takes, tries), None)


def _same(a: Tensor, b: Tensor) -> bool:
    return (
        a.shape == b.shape
        and tensor_error(*(x.double().nan_to_num(0, torch.inf, -torch.inf).numpy() for x in (a, b))) <= _ROUNDING
    )
