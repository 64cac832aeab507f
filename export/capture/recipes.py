"""How to make a generator's other inputs, such as masks and positions, for one row of any length without padding."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

Lengths = Mapping[str, int]
"""Of the "length" and any "source"."""
Axes = tuple[str | int, ...]
"""Each is a key of `Lengths`, or its size in one row."""


class Recipe(NamedTuple):
    name: str
    make: Callable[[Lengths], Tensor]


def filler(x: Tensor, batch: int, lengths: Lengths) -> list[Recipe]:
    """For an input on which the logits do not depend, such as the labels of a loss: one of its values all over."""
    value = x.max() if x.numel() and not x.is_complex() else torch.zeros(())
    flat = [("length",)] * (batch > 1 and x.shape == (batch * lengths["length"],))
    layouts: list[Axes] = [*(axes for axes, _ in _layouts(x, batch, lengths)), *flat]
    return [Recipe("unused", _filled(axes, value.item(), x.dtype)) for axes in layouts]


def recipes(x: Tensor, batch: int, lengths: Lengths, ids: Mapping[str, Tensor], looked_up: bool) -> list[Recipe]:
    """Each reproduces a row of the example's `x`. `ids` has the example's ids [batch, length], by their axis."""
    found = []
    for axes, rows in _layouts(x, batch, lengths):
        times = [axis for axis in axes if isinstance(axis, str)]
        options = [*_constants(axes, rows, bool(times))]
        if not times:
            options += _counts(axes, rows, lengths, padded=not looked_up and not x.is_floating_point())
        elif len(times) == 1:
            options += _positions(axes, rows) or ([] if options else _real_values(axes, rows, ids[times[0]]))
        elif times == ["length", "length"]:
            options += _causal_masks(axes, rows)
        found += options
    return found


def _layouts(x: Tensor, batch: int, lengths: Lengths) -> Iterator[tuple[Axes, Tensor]]:
    """Each way to read its axes, with its rows stacked along a first axis."""

    def readings(size: int) -> list[tuple[str | int, bool]]:
        times: list[tuple[str | int, bool]] = [(axis, False) for axis, n in lengths.items() if n == size]
        times += [(size // batch, True)] * (batch > 1 and size % batch == 0 and (size == batch or not times))
        return times + [(size, False)] * (size == 1 or not any(isinstance(axis, str) for axis, _ in times))

    for reading in product(*map(readings, x.shape)):
        axes, batched = tuple(axis for axis, _ in reading), [dim for dim, (_, many) in enumerate(reading) if many]
        if len(batched) <= 1:
            yield axes, torch.stack(x.chunk(batch, batched[0])) if batched else x[None]


def _shape(axes: Axes, lengths: Lengths) -> list[int]:
    return [lengths[axis] if isinstance(axis, str) else axis for axis in axes]


def _filled(axes: Axes, value: float, dtype: torch.dtype) -> Callable[[Lengths], Tensor]:
    return lambda lengths: torch.full(_shape(axes, lengths), value, dtype=dtype)


def _constants(axes: Axes, rows: Tensor, timed: bool) -> Iterator[Recipe]:
    """Along time, one row will do, as the others may be padded."""
    for value in {row.flatten()[0].item() for row in (rows if timed else [rows]) if row.unique().numel() == 1}:
        yield Recipe(f"{value} for every token" if timed else f"always {value}", _filled(axes, value, rows.dtype))


def _counts(axes: Axes, rows: Tensor, lengths: Lengths, padded: bool) -> list[Recipe]:
    """If all rows may be `padded`, any number up to the length may be one."""

    def counted(name: str, axis: str, less: int) -> Recipe:
        name = name.format("source's " * (axis == "source"))
        return Recipe(name, lambda sizes: torch.full(_shape(axes, sizes), sizes[axis] - less, dtype=rows.dtype))

    if rows.dtype == torch.bool or rows[0].numel() != 1 or rows.min() < 0:
        return []
    most = rows.max().item()
    found = [counted("the {}length", axis, 0) for axis, n in lengths.items() if most == n or (padded and 0 < most < n)]
    return found + [counted("the {}last position", axis, 1) for axis, n in lengths.items() if most == n - 1]


def _places(axes: Axes, lengths: Lengths, which: int) -> Tensor:
    """The positions along one of the time axes."""
    dim, shape = [dim for dim, axis in enumerate(axes) if isinstance(axis, str)][which], _shape(axes, lengths)
    return torch.arange(shape[dim]).view([-1 if other == dim else 1 for other in range(len(shape))]).expand(shape)


def _reproduces(recipe: Recipe, axes: Axes, rows: Tensor) -> bool:
    made = recipe.make({axis: n for axis, n in zip(axes, rows.shape[1:], strict=True) if isinstance(axis, str)})
    return rows[0].unique().numel() > 1 and any(torch.equal(made, row) for row in rows)


def _positions(axes: Axes, rows: Tensor) -> list[Recipe]:
    def counting(first: float) -> Recipe:
        return Recipe(f"positions from {first}", lambda lengths: (_places(axes, lengths, 0) + first).to(rows.dtype))

    starts = set() if rows.dtype == torch.bool else {row.flatten()[0].item() for row in rows}
    return [recipe for recipe in map(counting, starts) if _reproduces(recipe, axes, rows)]


def _causal_masks(axes: Axes, rows: Tensor) -> list[Recipe]:
    def mask(seen: float, hidden: float) -> Recipe:
        def make(lengths: Lengths) -> Tensor:
            ahead = _places(axes, lengths, 0) < _places(axes, lengths, 1)
            return torch.full(ahead.shape, seen, dtype=rows.dtype).masked_fill(ahead, hidden)

        return Recipe("a causal mask", make)

    values = rows.unique().tolist()
    masks = [mask(a, b) for a in values for b in values if a != b] if len(values) <= 4 else []
    return [recipe for recipe in masks if _reproduces(recipe, axes, rows)]


def _real_values(axes: Axes, rows: Tensor, ids: Tensor) -> list[Recipe]:
    """A mask in which every row has padding. The padding is where the ids are all the same."""
    if rows.numel() != ids.numel() or len(values := rows.unique().tolist()) != 2:
        return []
    varied = [value for value in values if ids[rows.reshape(ids.shape) == value].unique().numel() > 1]
    return [Recipe(f"{value} for every token", _filled(axes, value, rows.dtype)) for value in varied or values]
