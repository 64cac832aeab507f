"""Rules for viewing, cutting, joining and convolving a tensor with two time axes, such as scores or a mask."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from ...capture.refusals import LENGTH, Refusal, TooLong
from ..arithmetic import linear
from ..blocks import Axis, Block, assembled, blocks_of
from ..ir import Cells
from ..time_tensor import MIXES, Context, Size, TimeTensor, Value, unbordered

_SHIFTS = "moves attention scores along a time axis, as a relative shift does, which has no rule (index by distance)"


def view(context: Context, x: TimeTensor) -> TimeTensor:
    """The two axes keep their order, and may come to share a dimension, as they do inside `einsum`."""
    lengths = {source: symbol for symbol, source in context.symbols.items()}
    sizes = [context.expression(size) for size in context.result.shape]
    if not all(size.is_polynomial() and size.free_symbols <= set(context.symbols) for size in sizes):
        raise Refusal(MIXES)
    dims = [dim for dim, size in enumerate(sizes) for _ in range(sympy.total_degree(size, *context.symbols))]
    shape = [int(size.subs(dict.fromkeys(context.symbols, 1))) for size in sizes]
    if len(dims) != 2 or math.prod(shape) != x.cells.numel():
        raise Refusal(MIXES)
    moved: dict[Axis, Axis] = {}
    for axis, dim in zip(sorted(x.axes, key=lambda axis: (axis.dim, axis.minor)), dims, strict=True):
        inner, uneven = divmod(axis.inner * math.prod(x.cells.shape[axis.dim + 1 :]), math.prod(shape[dim + 1 :]))
        sizes[dim], rest = sympy.div(sizes[dim], lengths[axis.source] + axis.fixed)
        if uneven or rest or shape[dim] % (inner * (axis.fixed + 1)):
            raise Refusal(MIXES)
        moved[axis] = axis._replace(dim=dim, inner=inner, minor=bool(moved) and dims[0] == dim)
    return x.moved(lambda cells: cells.reshape(shape), [moved[axis] for axis in x.axes])


def alone_at(x: TimeTensor, dim: int) -> tuple[Axis, Axis]:
    """The time axis that fills `dim`, and the other."""
    axis, other = x.axes if x.axes[0] == x.axis_at(dim) else x.axes[::-1]
    if axis.dim == other.dim or x.cells.shape[dim] != axis.fixed + 1:
        raise Refusal(MIXES)
    return axis, other


def _with(x: TimeTensor, cells: Cells, changed: Axis) -> TimeTensor:
    return replace(x, cells=cells, axes=tuple(changed if axis.dim == changed.dim else axis for axis in x.axes))


def cut(context: Context, x: TimeTensor, dim: int, first: Size, stop: Size) -> TimeTensor:
    """It must keep all the tokens or none."""
    axis, other = alone_at(x, dim)
    if any(bound.extra < axis.before if bound.factor else bound.extra > axis.before for bound in (first, stop)):
        raise Refusal(_SHIFTS)
    start, end = first.factor + first.extra, stop.factor + stop.extra
    cells = x.cells.narrow(dim, start, max(end - start, 0))
    if first.factor == stop.factor:
        return unbordered(cells, other, context.node)
    return _with(x, cells, axis._replace(before=axis.before - start, after=stop.extra - axis.before))


def padded(x: TimeTensor, dim: int, left: int, right: int, filling: Cells) -> TimeTensor:
    axis, _ = alone_at(x, dim)
    if axis.before + left < 0 or axis.after + right < 0:
        raise Refusal(_SHIFTS)
    amounts = [0, 0] * (x.cells.dim() - 1 - axis.dim) + [left, right]
    cells = torch.constant_pad_nd(x.cells, amounts, int(filling))
    return _with(x, cells, axis._replace(before=axis.before + left, after=axis.after + right))


def join(context: Context, parts: Sequence[Value], dim: int) -> TimeTensor:
    """Fixed rows or columns on either side of the tokens'."""
    pairs = [(at, x) for at, x in enumerate(parts) if isinstance(x, TimeTensor) and x.axis_at(dim)]
    if len(pairs) != 1:
        raise Refusal("joins several sequences along time")
    at, main = pairs[0]
    (axis, other), cells = alone_at(main, dim), list[Cells]()
    for x in parts:
        x = x if x is main or isinstance(x, Tensor) else context.bordered(x)
        if isinstance(x, Tensor) or (x is not main and x.axes != (other,)):
            raise Refusal(MIXES)
        cells.append(x.cells)
    before, after = (sum(x.shape[dim] for x in side) for side in (cells[:at], cells[at + 1 :]))
    return _with(main, torch.cat(cells, dim), axis._replace(before=axis.before + before, after=axis.after + after))


def leading_part(context: Context, x: TimeTensor, dim: int, start: int, size: Size) -> TimeTensor:
    """A table that was cut to the length along one axis, now cut along `dim` too."""
    terms, limit, x = context.terms, context.limit, context.settled(x)
    if terms.is_dynamic(x.cells) or len(x.axes) != 1 or size.extra < 0 or x.tail:
        raise Refusal(LENGTH)
    if (room := x.cells.shape[dim] - start - size.extra) < limit:
        raise TooLong(room)
    x = context.bordered(x)
    axes, parts = (x.axes[0], Axis(dim, 1, size.source, size.extra)), dict[Block, Cells]()
    for rows, columns in blocks_of(axes):
        cells = x.cells.narrow(dim, start, size.extra) if columns else x.cells.narrow(dim, start + size.extra, limit)
        if axes[0].fixed:
            cells = cells.split([axes[0].before, 1], axes[0].dim)[not rows]
        values = terms.values(cells, (torch.arange(limit),))
        values = values[None] if rows else values.expand(limit, *cells.shape)
        if columns:
            parts[rows, columns] = terms.table(values)
        else:
            values = values.movedim(dim + 1, 1).unsqueeze(dim + 2)
            parts[rows, columns] = terms.table(values[0]) if rows else terms.grid(values)
    return TimeTensor(assembled(parts, axes), axes)


def convolution(context: Context, x: TimeTensor, weight: Tensor, bias: Any, groups: int, moves: bool) -> TimeTensor:
    """A 1x1 convolution mixes each pair's heads, as in talking heads. `moves` is set for a stride or padding."""
    if moves or weight.shape[2:].numel() > 1 or x.axis_at(1):
        raise Refusal("convolves attention scores across queries or keys, which has no rule (a 1x1 kernel has)")
    matrix = torch.block_diag(*weight.flatten(1).chunk(groups))
    return context.per_token(
        lambda cells: linear(context.terms, cells.movedim(1, -1), matrix, bias).movedim(-1, 1), [x], [int]
    )
