"""Learning what a user's module accepts from one example, and making other inputs like it."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import TensorSpec

from .arguments import Arguments, named_outputs
from .caches import shared_caches_opened, with_empty_caches
from .dry_run import DryRun
from .hidden_state import writes_weights
from .preparing import fresh_copy
from .tracing import evaluating

DynamicAxes = Mapping[str, Mapping[int, str]]
"""For each input, the name of each axis that may vary. "batch" follows --max-batch, the others --max-length."""


_MOST_VALUES = 2**25  # In the widest layer's result, at any shape that is run.


class Examples:
    def __init__(self, module: nn.Module, example: Mapping[str, Any], axes: DynamicAxes | None) -> None:
        self.module, self._arguments = module, Arguments(module, example)
        self.example, self.fixed = self._arguments.tensors, self._arguments.fixed
        self._masks = {name for index, (name, x) in enumerate(self.example.items()) if _is_mask(name, x, index == 0)}
        try:
            with evaluating(own := fresh_copy(module, own_weights=True)), DryRun() as run:
                result = self._arguments.call(own, {name: x.clone() for name, x in self.example.items()})
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"the module fails on its example inputs: {type(error).__name__}: {brief(error)}"
            ) from error
        if writes_weights(module, own):  # Copies share them with the user's module.
            self.module = fresh_copy(module, own_weights=True)
        outputs, self.left_out = named_outputs(result, self.example)
        self.outputs, self._widest = {name: x.shape for name, x in outputs.items()}, run.widest
        if not self.outputs:
            raise InputError("the module must return a tensor, or a tuple or dict of tensors")
        for name, dynamic in (axes or {}).items():
            if name not in self.example or not all(0 <= axis < self.example[name].dim() for axis in dynamic):
                raise InputError(f"dynamic_axes[{name!r}] does not fit the example inputs")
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
                    if not all(
                        a.shape == b.shape and torch.allclose(a, b, atol=1e-6, equal_nan=True) for a, b in pairs
                    ):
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
            return any(
                torch.allclose(old.narrow(*rest), new.narrow(*rest), atol=1e-6, equal_nan=True) for rest in rests
            )

        return not all(map(kept, before.values(), after.values()))

    def call(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with evaluating(module := fresh_copy(self.module)), shared_caches_opened(module):
            return self.outputs_of(module, inputs)

    def outputs_of(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The module gets copies, since it may write to them."""
        return named_outputs(self._arguments.call(module, {name: x.clone() for name, x in inputs.items()}), inputs)[0]

    def error_at(self, sizes: Mapping[str, int]) -> Exception | None:
        """What the module raises at this shape, however large."""
        inputs, run = self.resized(sizes, 0), DryRun()
        try:
            with evaluating(module := fresh_copy(self.module)), shared_caches_opened(module), run:
                self.outputs_of(module, inputs)
        except Exception as error:  # the user's code can raise anything
            return None if run.caused(error) else error.with_traceback(None)
        return None

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether a shape can be run in modest memory, which length times vocabulary may not."""
        tokens = sizes.get("batch", 1) * max((n for axis, n in sizes.items() if axis != "batch"), default=1)
        return tokens * self._widest <= _MOST_VALUES

    def resized(self, sizes: Mapping[str, int], seed: int) -> dict[str, Tensor]:
        """Masks are stretched, which keeps their pattern. Data is drawn anew, in the example's range."""
        generator, inputs = torch.Generator().manual_seed(seed), {}
        for spec in self.specs:
            x = self.example[spec.name]
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]
            counts = x.dim() == 1 and not x.is_floating_point() and "len" in spec.name and "length" in sizes
            if spec.name in self._masks or counts or not any(isinstance(axis, str) for axis in spec.shape):
                for axis, size in enumerate(shape):
                    x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
                x = (x * sizes["length"] // self.sizes["length"]).clamp(min=1) if counts else x
            elif x.is_floating_point():
                drawn = x.flatten()[torch.randint(x.numel(), shape, generator=generator)]
                x = drawn + (x.min() == x.max()) * torch.randn(shape, generator=generator)
            else:
                low, high = int(x.min()), int(x.max())
                if low == high:  # Dummy ids: any that the smallest embedding holds.
                    tables = [m.num_embeddings for m in self.module.modules() if isinstance(m, nn.Embedding)]
                    low, high = min(low, 0), max(high, min(min(tables, default=2) - 1, torch.iinfo(x.dtype).max))
                x = torch.randint(low, high + 1, shape, generator=generator, dtype=x.dtype)
            inputs[spec.name] = x
        return inputs

    def limits(self, max_batch: int, max_length: int) -> dict[str, tuple[int, int]]:
        """The range of each axis that the module itself accepts, up to these caps."""
        ranges: dict[str, tuple[int, int]] = {}
        for axis, size in self.sizes.items():
            cap = max_batch if axis == "batch" else max_length
            errors: list[Exception] = []

            def fails(other: int, axis: str = axis, errors: list[Exception] = errors) -> bool:
                small = {"batch": 1} if "batch" in ranges and ranges["batch"][0] == 1 else {}
                if error := self.error_at(self.sizes | small | {axis: other}):
                    errors.append(error)
                return error is not None

            if fails(size + 1) and (size == 1 or fails(size - 1)):
                raise InputError(
                    f"the module's code bakes in a {axis} of {size}: it fails at {size + 1} ({brief(errors[0])}); "
                    "remove the constant, or name only the axes that may vary in dynamic_axes"
                )
            most = size - 1 + bisect_left(range(size, cap), True, key=fails) if size < cap and fails(cap) else cap
            least = 1 + bisect_left(range(1, size), True, key=lambda n: not fails(n)) if fails(1) else 1
            ranges[axis] = (min(least, most), most)
        return ranges


def _is_mask(name: str, x: Tensor, first: bool) -> bool:
    """By its type or name, or by holding two of 0, 1 and a very negative number. A constant is dummy data."""
    if x.dtype == torch.bool or re.search(r"(mask|padding)s?$|^mask_", name.lower()):
        return True
    values = x.unique()
    return not first and len(values) == 2 and bool(((values == 0) | (values == 1) | (values <= -1e4)).all())
