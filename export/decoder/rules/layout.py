"""Rules for the operators that only make or move values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import AHEAD, LENGTH, Refusal
from ..arithmetic import cast
from ..ir import Cells
from ..time_tensor import MIXES, Axis, Context, TimeTensor, Value
from . import pair_layout, time_axis

aten = torch.ops.aten


def unchanged(context: Context, x: TimeTensor, *_: Any, **__: Any) -> TimeTensor:
    return x


def convert(context: Context, x: TimeTensor, *_: Any, **__: Any) -> TimeTensor:
    dtype = context.result.dtype
    if cast(context.terms, x.cells, dtype) is x.cells:
        return x
    return context.per_token(lambda cells: cast(context.terms, cells, dtype), [x], [int])


def copy(context: Context, target: Value, source: Value, *_: Any) -> Value:
    shape, times = context.shape()
    if isinstance(source, Tensor) and not times:
        return source.to(context.result.dtype).expand(shape)
    return convert(context, expand(context, source))


def full(context: Context, *args: Any, **__: Any) -> Value:
    """`full`, `empty` and their `_like` forms. The fill value, if there is one, comes last."""
    value = args[-1] if "full" in context.node.target.__name__ else 0
    if not isinstance(value, int | float):
        raise Refusal(LENGTH)
    shape, times = context.shape()
    filling = torch.tensor(value, dtype=context.result.dtype)
    return context.filled(context.terms.constant(filling)) if times else filling.expand(shape)


def arange(context: Context, *args: Any, **__: Any) -> TimeTensor:
    start, _, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    if not isinstance(start, int | float) or not isinstance(step, int | float):
        raise Refusal(LENGTH)
    size = context.size(context.result.shape[0])
    values = start + step * torch.arange(context.limit + size.extra, dtype=torch.float64)
    return context.sequence(values.to(context.result.dtype), 0, size)


def view(context: Context, x: TimeTensor, *_: Any) -> TimeTensor:
    if len(x.axes) == 2:
        return pair_layout.view(context, x)
    shape, times = context.shape()
    if x.rows not in ("all", "last", 1) or len(times) != len(x.axes) or math.prod(shape) != x.cells.numel():
        raise Refusal(MIXES)
    moved = {}
    for axis, (dim, size) in zip(sorted(x.axes), times.items(), strict=True):
        # Row-major order keeps the number of blocks that the time axis runs inside.
        outer, uneven = divmod(math.prod(x.cells.shape[: axis.dim + 1]) // axis.inner, math.prod(shape[:dim]))
        if uneven or size.factor % outer or size.source != axis.source:
            raise Refusal(MIXES)
        moved[axis] = Axis(dim, size.factor // outer, axis.source)
    return x.moved(lambda cells: cells.reshape(shape), [moved[axis] for axis in x.axes])


def permute(context: Context, x: TimeTensor, order: Sequence[int]) -> TimeTensor:
    order = [dim % len(order) for dim in order]
    return x.moved(lambda cells: cells.permute(order), [axis._replace(dim=order.index(axis.dim)) for axis in x.axes])


def unsqueeze(context: Context, x: TimeTensor, dim: int) -> TimeTensor:
    dim %= x.cells.dim() + 1
    return x.moved(lambda cells: cells.unsqueeze(dim), [a._replace(dim=a.dim + (a.dim >= dim)) for a in x.axes])


def squeeze(context: Context, x: TimeTensor, dims: Any = None) -> TimeTensor:
    rank = max(x.cells.dim(), 1)
    wanted = range(rank) if dims is None else [dim % rank for dim in ([dims] if isinstance(dims, int) else dims)]
    gone = [dim for dim in wanted if x.cells.shape[dim : dim + 1] == (1,) and not x.axis_at(dim)]
    axes = [axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in gone)) for axis in x.axes]
    return x.moved(lambda cells: cells.squeeze(gone), axes)


def expand(context: Context, x: Value, *_: Any, **__: Any) -> TimeTensor:
    shape, times = context.shape()
    if isinstance(x, Tensor):
        return context.filled(context.terms.constant(x))
    added = len(shape) - x.cells.dim()
    if len(times) <= len(x.axes):
        shape = [1 if x.rows != "all" and dim >= added and x.axis_at(dim - added) else n for dim, n in enumerate(shape)]
        return x.moved(lambda cells: cells.expand(shape), [axis._replace(dim=axis.dim + added) for axis in x.axes])
    frame = context.filled(context.terms.constant(0))
    return context.per_token(lambda *cells: torch.broadcast_tensors(*cells)[0], [x, frame], [added.__add__, int])


def repeat(context: Context, x: Value, counts: Sequence[Any]) -> TimeTensor:
    fixed = [count if isinstance(count, int) else 1 for count in counts]
    if isinstance(x, Tensor):
        shape = (1,) * (len(counts) - x.dim()) + x.shape
        if any(not isinstance(count, int) and size > 1 for count, size in zip(counts, shape, strict=True)):
            raise Refusal(MIXES)
        return expand(context, x.repeat(fixed))
    added = len(counts) - x.cells.dim()
    return expand(context, x.moved(lambda cells: cells.repeat(fixed), [a._replace(dim=a.dim + added) for a in x.axes]))


def _within_tokens(
    x: TimeTensor, dims: Sequence[int], cause: str, move: Callable[[Cells], Cells], gone: int | None = None
) -> TimeTensor:
    if any(map(x.axis_at, dims)):
        raise Refusal(cause)
    axes = [axis._replace(dim=axis.dim - (gone is not None and gone % x.cells.dim() < axis.dim)) for axis in x.axes]
    return x.moved(move, axes)


def slice_(context: Context, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    if isinstance(x, TimeTensor) and x.axis_at(dim):
        return time_axis.cut(context, x, dim, start, end, step)
    if all(isinstance(bound, int | None) for bound in (start, end)) and isinstance(x, TimeTensor):
        return x.moved(lambda cells: aten.slice(cells, dim, start, end, step), x.axes)
    return time_axis.leading_part(context, x, dim, start, end, step)


def select(context: Context, x: Value, dim: int, index: Any) -> Value:
    if isinstance(x, TimeTensor) and x.axis_at(dim):
        place = context.size(index)
        row = time_axis.cut(context, x, dim, index, None if place.factor or place.extra < 0 else index + 1, 1, True)
        return row.squeeze(dim) if isinstance(row, Tensor) else squeeze(context, row, dim)
    if isinstance(x, Tensor) or not isinstance(index, int):
        raise Refusal(LENGTH)
    return _within_tokens(x, [], "", lambda cells: cells.select(dim, index), gone=dim)


def split(context: Context, x: Value, sizes: Sequence[Any], dim: int = 0) -> list[Value]:
    ends = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    return [slice_(context, x, dim, start, end) for start, end in pairwise(ends)]


def flip(context: Context, x: TimeTensor, dims: list[int]) -> TimeTensor:
    return _within_tokens(x, dims, f"{AHEAD}: it flips the time axis", lambda cells: cells.flip(dims))


def roll(context: Context, x: TimeTensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> TimeTensor:
    if len(dims) == 1 and x.axis_at(dims[0]):
        return time_axis.roll(context, x, dims[0], shifts[0])
    return _within_tokens(
        x, dims or [a.dim for a in x.axes], time_axis.ROLLS, lambda cells: aten.roll(cells, shifts, dims)
    )


def diagonal(context: Context, x: TimeTensor, offset: int = 0, first: int = 0, second: int = 1) -> TimeTensor:
    gone = [dim % x.cells.dim() for dim in (first, second)]
    moved = _within_tokens(x, gone, MIXES, lambda cells: cells.diagonal(offset, first, second))
    return replace(moved, axes=tuple(a._replace(dim=a.dim - sum(dim < a.dim for dim in gone)) for a in x.axes))


def unfold(context: Context, x: TimeTensor, dim: int, size: int, step: int) -> TimeTensor:
    if x.axis_at(dim):
        return time_axis.unfold(context, x, dim, size, step)
    return x.moved(lambda cells: cells.unfold(dim, size, step), x.axes)


def cat(context: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [x for x in parts if (x.cells if isinstance(x, TimeTensor) else x).numel()]
    parts = [convert(context, x) if isinstance(x, TimeTensor) else x.to(context.result.dtype) for x in parts]
    if len(parts) == 1:
        return parts[0]
    timed = [x for x in parts if isinstance(x, TimeTensor) and x.axis_at(dim)]
    # torch spells `stack` as whole sequences end to end, and a view that parts them again.
    stacked = len(timed) == len(parts) and all(x.rows == "all" for x in timed)
    if timed and not (stacked and any(context.terms.is_dynamic(x.cells) for x in timed)):
        return time_axis.join(context, parts, dim)
    return context.per_token(lambda *cells: torch.cat(cells, dim), parts, [int] * len(parts))


def pad(context: Context, x: TimeTensor, amounts: Sequence[Any], value: float = 0) -> TimeTensor:
    amounts = [amount for pair in zip(amounts[::2], amounts[1::2], strict=True) for amount in _shift(context, *pair)]
    if not all(isinstance(amount, int) for amount in amounts):
        raise Refusal(f"{LENGTH}: it pads by an amount that depends on it")
    filling = context.terms.constant(value, context.result.dtype)
    for index in range(len(amounts) // 2):
        dim, (left, right) = x.cells.dim() - 1 - index, amounts[2 * index : 2 * index + 2]
        if x.axis_at(dim):
            x = time_axis.padded(context, x, dim, left, right, filling)
        else:
            x = x.moved(partial(aten.constant_pad_nd, pad=[0, 0] * index + [left, right], value=int(filling)), x.axes)
    return x


def _shift(context: Context, left: Any, right: Any) -> tuple[Any, Any]:
    """A shift by `min(steps, length)` gives the same as one by `steps`."""
    if isinstance(left, torch.SymInt) and isinstance(right, torch.SymInt) and not (left + right).node.expr:
        expr = left.node.expr
        bounds = set(expr.args) - set(context.symbols) if type(expr).__name__ == "Min" else set()
        if len(bounds) == 1 and (steps := bounds.pop()).is_Integer:
            return int(steps), -int(steps)
    return left, right


def replicate(context: Context, x: TimeTensor, amounts: Sequence[int]) -> TimeTensor:
    for index in range(len(amounts) // 2):
        dim, (left, right) = x.cells.dim() - 1 - index, amounts[2 * index : 2 * index + 2]
        if not x.axis_at(dim):
            places = torch.arange(-left, x.cells.shape[dim] + right).clamp(0, x.cells.shape[dim] - 1)
            x = x.moved(partial(torch.index_select, dim=dim, index=places), x.axes)
        elif left or right:
            x = time_axis.replicated(context, x, dim, left, right)
    return x


def slice_scatter(
    context: Context, x: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if isinstance(x, TimeTensor) and x.axis_at(dim):
        return time_axis.overwrite(context, x, part, dim, start, end, step)
    return context.per_token(
        lambda a, b: aten.slice_scatter(a.contiguous(), b, dim, start, end, step), [x, part], [int, int]
    )


def select_scatter(context: Context, x: Value, part: Value, dim: int, index: int) -> Value:
    dim %= context.result.dim()
    part = unsqueeze(context, part, dim) if isinstance(part, TimeTensor) else part.unsqueeze(dim)
    return slice_scatter(context, x, part, dim, index, index + 1 or None)


def as_complex(context: Context, x: TimeTensor) -> TimeTensor:
    return _within_tokens(x, [-1], MIXES, lambda cells: torch.view_as_complex(cells.double().contiguous()))


def as_real(context: Context, x: TimeTensor) -> TimeTensor:
    return x.moved(lambda cells: torch.view_as_real(cells).long(), x.axes)


def complex_of(context: Context, real: Value, imaginary: Value) -> TimeTensor:
    return context.per_token(lambda a, b: torch.complex(a.double(), b.double()), [real, imaginary], [int, int])


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "contiguous", "detach", "lift_fresh_copy"), unchanged),
    **dict.fromkeys(("empty", "empty_like", "empty_permuted", "empty_strided", "full", "full_like"), full),
    **dict.fromkeys(("_unsafe_view", "reshape", "view"), view),
    **{rule.__name__: rule for rule in (arange, cat, copy, diagonal, expand, flip, permute, repeat, roll, select)},
    **{rule.__name__: rule for rule in (select_scatter, slice_scatter, squeeze, unfold, unsqueeze)},
    **dict.fromkeys(("replication_pad1d", "replication_pad2d", "replication_pad3d"), replicate),
    "_to_copy": convert,
    "complex": complex_of,
    "constant_pad_nd": pad,
    "slice": slice_,
    "split_with_sizes": split,
    "view_as_complex": as_complex,
    "view_as_real": as_real,
}
