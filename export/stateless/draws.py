"""Inputs like the example, at any shape. They go into the bundle, so they hold none of its values."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import get_args

import torch
from torch import Tensor

from mdha.runtime.bundle.manifest import TensorSpec

from ..capture.dataflow import Dataflow
from ..capture.dry_run import DryRun
from .floats import Floats, Style
from .integers import MOST_SWEEPS, Integers, found_by_trying
from .masks import Padded, mask_like, stretched

Inputs = dict[str, Tensor]
STYLES: tuple[Style, ...] = get_args(Style)

_MOST_COLUMNS = 64


class Draws:
    """`run` and `flow` watched the module on the example. `accepts` tries other inputs."""

    def __init__(
        self,
        example: Inputs,
        specs: list[TensorSpec],
        masks: Collection[str],
        run: DryRun,
        flow: Dataflow,
        accepts: Callable[..., bool],
    ) -> None:
        self._example, self._specs = example, specs
        self._sizes = {x: n for spec in specs for x, n in zip(spec.shape, example[spec.name].shape, strict=True)}
        sizes = {axis: size for axis, size in self._sizes.items() if isinstance(axis, str)}
        self._floats: dict[str, Floats] = {}
        self._integers: dict[str, list[Integers]] = {}
        """For each column of a table, or one for the whole input."""
        self._lengths: dict[str, str] = {}
        """The inputs that give each row's length, and its axis."""

        places = {axis: size for axis, size in sizes.items() if size in run.lookups - run.tables}

        def tried(name: str, column: int | None, numbers: Collection[int]) -> Integers:
            where = (..., slice(None) if column is None else column)[: 1 + example[name].dim()]

            def accepts_there(values: Tensor) -> bool:
                changed = example[name].clone()
                changed[where] = values
                return accepts(example | {name: changed})

            return found_by_trying(example[name][where], accepts_there, run.lookups, numbers, places)

        for spec in specs:
            name, x = spec.name, example[spec.name]
            if not x.numel() or (name in masks and len(x.unique()) <= 2):
                continue
            if x.is_floating_point():
                self._floats[name] = Floats(x, [i for i, axis in enumerate(spec.shape) if isinstance(axis, int)])
            elif axis := _axis_of_lengths(spec, x, sizes, name in flow.looked_up):
                self._lengths[name] = axis
            else:
                width = x.shape[-1] if x.dim() > 1 and x.shape[-1] <= _MOST_COLUMNS else 0
                if width and isinstance(spec.shape[-1], str):  # Taken for a sequence, it may yet have a table a column.
                    some = [tried(name, i, ()) for i in {0, width // 2, width - 1} if len(run.tables) > 1]
                    width *= len({found.high for found in some if found.is_table}) > 1
                self._integers[name] = [tried(name, column, flow.constants) for column in range(width) or [None]]

    @property
    def pads(self) -> bool:
        """Whether any input is a mask, or holds the rows' lengths."""
        return len(self._floats) + len(self._integers) < len(self._specs)

    def at(self, sizes: Mapping[str, int], seed: int, style: Style = "wide", padded: Padded = "most") -> Inputs:
        generator, inputs = torch.Generator().manual_seed(seed), {}
        for spec in self._specs:
            name, x, shape = spec.name, self._example[spec.name], _shape(spec, sizes)
            if name in self._floats:
                drawn = self._floats[name].draw(shape, style, generator)
            elif name in self._lengths:
                drawn = _lengths(x, shape, sizes[self._lengths[name]], padded, generator)
            elif columns := self._integers.get(name):
                each = [*columns, *columns[-1:] * shape[-1]][: shape[-1]] if columns[1:] else columns
                part = shape[:-1] if columns[1:] else shape
                drawn = torch.stack([y.draw(part, sizes, style == "wide", generator) for y in each], -1).view(shape)
                drawn = drawn.sort(-1).values if style == "rising" else drawn
            else:
                drawn = mask_like(x, spec, shape, padded, generator) if x.numel() else x.new_zeros(shape)
            inputs[name] = drawn.to(x.dtype)
        return inputs

    def from_the_example(self, sizes: Mapping[str, int]) -> Inputs:
        """Its own values, for a module that takes few others. They must stay out of the bundle."""
        inputs = self.at(sizes, 0)
        for spec in self._specs:
            places = any(x.axis for x in self._integers.get(spec.name, ()))
            if spec.name not in self._lengths and not places and inputs[spec.name].numel():
                inputs[spec.name] = stretched(self._example[spec.name], _shape(spec, sizes))
        return inputs

    def sweeps(self, sizes: Mapping[str, int], seed: int) -> list[Inputs]:
        """Values for the inputs that index a table, which between them hold each id that is worth trying."""
        generator, queues, count = torch.Generator().manual_seed(seed), {}, 0
        for spec in self._specs:
            columns = self._integers.get(spec.name, [])
            shape = _shape(spec, sizes)
            for column, integers in enumerate(columns[: shape[-1]] if columns[1:] else columns):
                room = math.prod(shape[:-1] if columns[1:] else shape)
                if ids := integers.worth_trying(room * MOST_SWEEPS):
                    queues[spec.name, column] = torch.tensor(ids)[torch.randperm(len(ids), generator=generator)]
                    count = max(count, -(-len(ids) // room))
        found = []
        for number in range(count):
            inputs = self.at(sizes, seed + number)
            for (name, column), queue in queues.items():
                part = inputs[name].view(-1, inputs[name].shape[-1] if self._integers[name][1:] else 1)[:, column]
                part.copy_(queue[(torch.arange(len(part)) + number * len(part)) % len(queue)])
            found.append({name: inputs[name] for name, _ in queues})
        return found


def _shape(spec: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]


def _axis_of_lengths(spec: TensorSpec, x: Tensor, sizes: Mapping[str, int], looked_up: bool) -> str | None:
    """By its name, or by reaching an axis's size exactly while it indexes no table."""
    axes = sorted((size, axis) for axis, size in sizes.items() if axis != "batch" and size >= x.max())
    if x.dim() != 1 or not axes or spec.shape[0] not in ("batch", len(x)):
        return None
    reaches = spec.shape == ["batch"] and x.min() >= 1 and x.max() == axes[0][0]
    return axes[0][1] if "len" in spec.name or (reaches and not looked_up) else None


def _lengths(example: Tensor, shape: list[int], size: int, padded: Padded, generator: torch.Generator) -> Tensor:
    lengths = torch.randint(1, max(2, size + (padded != "all")), shape, generator=generator)
    lengths[: {"most": 1, "all": 0, "none": None}[padded]] = size
    return lengths.sort(descending=True).values if bool((example[1:] <= example[:-1]).all()) else lengths
