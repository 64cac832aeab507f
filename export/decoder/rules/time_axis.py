"""Rules for the operators that work along time: cutting, padding, joining, `unfold` and convolutions.

Left padding becomes the initial value of a window's state. Right padding is only counted, as a tail that must
be cut off unread.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...capture.refusals import AHEAD, LENGTH, Refusal, TooLong
from ..arithmetic import linear, pointwise
from ..convolution import delayed, history, padded_window
from ..integers import from_bytes, is_integer, to_bytes
from ..ir import Cells, Term
from ..time_tensor import MIXES, PICKED, Axis, Context, Size, TimeTensor, Value
from . import pair_layout

ROLLS = f"{AHEAD}: it rolls the time axis, which brings the last tokens to the front (pad on the left and cut instead)"
_STRIDES = "steps over tokens, so its results do not follow the tokens one by one"


def _plain(x: TimeTensor, dim: int) -> Axis:
    axis = x.axis_at(dim)
    if x.picked:
        raise Refusal(PICKED)
    if axis is None or len(x.axes) != 1 or x.cells.shape[dim] != 1 or x.rows != "all":
        raise Refusal(MIXES)
    return axis


def _extra(x: TimeTensor, dim: int) -> int:
    """How many more rows it has than there are tokens."""
    axis = x.axis_at(dim)
    return x.lead + x.tail + (axis.fixed if axis else 0)


def _bounds(context: Context, extra: int, start: Any, end: Any) -> tuple[Size, Size]:
    """Counted from the front."""
    found = []
    for bound, default in ((start, Size(0, 0)), (end, Size(1, extra))):
        size = default if bound is None else context.size(bound)
        if size.factor * context.limit + size.extra < 0:
            size = Size(size.factor + 1, size.extra + extra)
        if size.factor * context.limit + size.extra <= 0 and size.factor:
            size = Size(0, 0)
        found.append(Size(1, extra) if size.extra + size.factor * context.limit >= context.limit + extra else size)
    return found[0], found[1]


def cut(context: Context, x: TimeTensor, dim: int, start: Any, end: Any, step: int, one: bool = False) -> Value:
    """`x[start:end]` along time."""
    first, stop = _bounds(context, _extra(x, dim), start, end)
    if step != 1:
        raise Refusal(_STRIDES)
    # Where a view merged time with another axis, a bound counts more than tokens.
    plain = x.cells.shape[dim] == 1 or end is None or (isinstance(end, int) and end >= 2**62)
    if plain and (first[:2], stop[:2]) == ((0, 0), (1, _extra(x, dim))):
        return x
    if len(x.axes) == 2:
        return pair_layout.cut(context, x, dim, first, stop)
    axis = _plain(x, dim)
    if first[:2] == stop[:2] == (0, 0):
        return torch.empty(x.cells.narrow(dim, 0, 0).shape, dtype=context.result.dtype)
    if (first.factor, stop.factor) == (0, 1):
        tail = stop.extra - x.lead
        blame, foot = x.blame if tail > 0 else None, x.foot[: max(tail, 0)]
        return replace(x, lead=x.lead - first.extra, head=x.head[first.extra :], tail=tail, blame=blame, foot=foot)
    traced = context.node.meta["val"]
    if not one and isinstance(traced, Tensor) and isinstance(traced.shape[dim], torch.SymInt):
        raise TooLong(stop.extra - first.extra - x.lead - x.tail)  # It crops a context that is too long.
    if first.factor == stop.factor == 1:
        if stop.extra - first.extra != 1 or stop.extra != x.lead:
            raise Refusal(f"{AHEAD}: it counts rows from the end")
        return replace(x, axes=(), lead=0, head=(), tail=0, rows="last", blame=context.node)
    if first.factor or stop.factor:
        raise Refusal(LENGTH)
    if not context.terms.is_dynamic(x.cells) or stop.extra <= x.lead:
        rows = [context.terms.values(row, ()) for row in x.head[: stop.extra]]
        places = torch.arange(max(-x.lead, 0), max(stop.extra - x.lead, 0))
        if len(places):
            rows += context.terms.values(x.cells, (places,)).expand(len(places), *x.cells.shape)
        return torch.cat(rows, dim).narrow(dim, first.extra, stop.extra - first.extra)
    if first.extra != x.lead:
        raise Refusal(f"{AHEAD}: it takes the token at a fixed place")
    count = stop.extra - first.extra
    return replace(x, axes=(axis,) * (count > 1), lead=0, head=(), tail=0, rows=count, blame=None)


def leading_part(context: Context, x: Value, dim: int, start: Any, end: Any, step: int) -> TimeTensor:
    """A table of the model's, cut to the length."""
    first, stop = context.size(start or 0), context.size(2**62 if end is None else end)
    if first.factor or first.extra < 0 or stop.factor != 1 or step != 1:
        raise Refusal(LENGTH)
    size = stop._replace(extra=stop.extra - first.extra)
    if isinstance(x, Tensor):
        dim %= x.dim()
        return context.sequence(x.narrow(dim, first.extra, x.shape[dim] - first.extra), dim, size)
    return pair_layout.leading_part(context, x, dim % x.cells.dim(), first.extra, size)


def padded(context: Context, x: TimeTensor, dim: int, left: int, right: int, filling: Cells) -> TimeTensor:
    if not left and not right:
        return x
    if len(x.axes) == 2:
        return pair_layout.padded(x, dim, left, right, filling)
    _plain(x, dim)
    if left < 0 or right < 0:
        x = replace(x, lead=x.lead + min(left, 0), head=x.head[-min(left, 0) :], tail=x.tail + min(right, 0))
    x = _prepended(context, x, [filling.expand(x.cells.shape)] * max(left, 0))
    return _appended(context, x, right, [filling.expand(x.cells.shape)] * right) if right > 0 else x


def replicated(context: Context, x: TimeTensor, dim: int, left: int, right: int) -> TimeTensor:
    """Padded with its own first and last rows."""
    _plain(x, dim)
    if min(x.lead, left, right) < 0:
        raise Refusal(f"{AHEAD}, or may: it repeats the first row of a sequence that was cut")
    first, terms = x.head[0] if x.head else x.cells, context.terms
    if not terms.is_dynamic(first):
        first = terms.constant(terms.values(first, (torch.tensor(0),)))
    x = _prepended(context, x, [first] * left)
    return _appended(context, x, right) if right else x


def _appended(context: Context, x: TimeTensor, rows: int, known: Sequence[Cells] = ()) -> TimeTensor:
    x = context.settled(x)
    return replace(x, tail=x.tail + rows, blame=context.node, foot=(*x.foot, *known))


def _prepended(context: Context, x: TimeTensor, rows: list[Cells]) -> TimeTensor:
    """Constant rows fill the places of tokens that were cut off, and the rest is padding."""
    terms, filled = context.terms, min(len(rows), max(-x.lead, 0))
    if filled:
        table = torch.stack([terms.values(row, ()) for row in rows[-filled:]])
        places = (torch.arange(context.limit) + x.lead + filled).clamp(0, filled - 1)
        x = replace(x, cells=_starting_with(context, terms.table(table[places]), -x.lead, x.cells))
    return replace(x, lead=x.lead + len(rows), head=(*rows[: len(rows) - filled], *x.head))


def _starting_with(context: Context, first: Cells, count: int, rest: Cells) -> Cells:
    early = context.terms.table(torch.arange(context.limit) < count)
    return pointwise(context.terms, "where", early, first, rest)


def roll(context: Context, x: TimeTensor, dim: int, steps: Any) -> TimeTensor:
    """A shift, if the first rows are overwritten or masked before anything reads them."""
    if isinstance(steps, int) and not steps:
        return x
    if not isinstance(steps, int) or not 0 < steps < context.limit or len(x.axes) != 1:
        raise Refusal(ROLLS)
    _plain(x, dim)
    x, context.terms.rolled = context.exact(x), True
    term = Term("rolled", [], context.result.dtype, {"rows": steps}, axes=1, dynamic=True, refusal=ROLLS)
    shifted = delayed(context.terms, x.cells, (), steps)
    return replace(x, cells=_starting_with(context, context.terms.add(term, x.cells.shape), steps, shifted))


def join(context: Context, parts: Sequence[Value], dim: int) -> TimeTensor:
    """Constants or the first tokens, then the sequence, then anything."""
    streams = [index for index, x in enumerate(parts) if isinstance(x, TimeTensor) and x.rows == "all"]
    if any(isinstance(x, TimeTensor) and len(x.axes) > 1 for x in parts):
        return pair_layout.join(context, parts, dim)
    if len(streams) != 1:
        raise Refusal("joins several sequences along time")
    result = parts[streams[0]]
    assert isinstance(result, TimeTensor)
    _plain(result, dim)
    for x in reversed(parts[: streams[0]]):
        if isinstance(x, Tensor):
            result = _prepended(context, result, [context.terms.constant(row) for row in x.split(1, dim)])
            continue
        if x.rows == 1 and result.lead >= 0 and (result.tail >= 0 or x.cells.shape[dim] > 1):
            result = _prepended(context, result, list(x.cells.split(1, dim)))
            continue
        result = result if x.rows == -result.lead else context.settled(result)
        if x.rows != -result.lead:
            raise context.misfit(x)
        if x.cells.shape[dim] != 1 or [axis.dim for axis in x.axes] != [dim % x.cells.dim()] * (x.rows != 1):
            raise Refusal(MIXES)
        result = replace(result, cells=_starting_with(context, x.cells, -result.lead, result.cells), lead=0)
    if not parts[streams[0] + 1 :]:
        return result
    # Unless the rows that follow are constants only their count matters, as they must be cut off unread.
    size = context.size(context.result.shape[dim])
    if size.factor != 1:
        raise Refusal(MIXES)
    known = [
        context.terms.constant(row) for x in parts[streams[0] + 1 :] if isinstance(x, Tensor) for row in x.split(1, dim)
    ]
    return _appended(context, result, size.extra - result.lead - result.tail, known)


def overwrite(context: Context, x: TimeTensor, part: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    """`x[start:end] = part` along time."""
    extra = _extra(x, dim)
    first, stop = _bounds(context, extra, start, end)
    if step != 1 or first.factor:
        raise Refusal(_STRIDES if step != 1 else f"{AHEAD}: it counts rows from the end")
    parts = [cut(context, x, dim, 0, first.extra, 1, True)] if first.extra else []
    if not stop.factor:
        return join(context, [*parts, part, cut(context, x, dim, stop.extra, None, 1)], dim)
    if not parts and stop.extra == extra:
        return part
    if len(x.axes) == 2 and stop.extra < extra:
        return join(context, [*parts, part, cut(context, x, dim, stop.extra - extra, None, 1)], dim)
    result = join(context, [*parts, part], dim)
    return _appended(context, result, extra - stop.extra) if stop.extra < extra else result


def _windowed(context: Context, x: TimeTensor, channels: Any, weight: Tensor, bias: Tensor | None) -> TimeTensor:
    """A valid convolution. `channels` puts a row's cells in the order that `weight` expects, and the result is flat."""
    terms, reach, late = context.terms, weight.shape[2] - 1, max(-x.tail, 0)
    inputs, rows = channels(x.cells), [channels(row) for row in x.head]
    cells, lead, head = padded_window(terms, inputs, rows, F.pad(weight, (0, late)), bias), x.lead - reach - late, []
    if lead > 0:
        padding = history(terms, rows, len(rows), len(inputs)).T[None]
        values = F.conv1d(padding, weight, bias, groups=len(inputs) // weight.shape[1])[0].T
        head = [terms.constant(row) for row in values[:lead]]
    return replace(x, cells=cells, lead=lead, head=tuple(head), tail=x.tail + late, foot=())


def unfold(context: Context, x: TimeTensor, dim: int, size: int, step: int) -> TimeTensor:
    _plain(x, dim)
    if step != 1:
        raise Refusal(_STRIDES)
    if size == 1:
        return x.moved(lambda cells: cells[..., None], x.axes)
    if is_integer(context.terms, x.cells):
        dtype, later = context.result.dtype, [axis._replace(dim=axis.dim + 1) for axis in x.axes]
        parts = unfold(
            context, x.moved(lambda cells: to_bytes(context.terms, cells, dtype), later), later[0].dim, size, 1
        )
        return parts.moved(lambda cells: from_bytes(context.terms, cells, dtype), x.axes)
    taps = torch.eye(size).repeat(x.cells.numel(), 1)[:, None]
    shape = (*x.cells.shape, size)
    return _windowed(context, x, torch.flatten, taps, None).moved(lambda cells: cells.reshape(shape), x.axes)


def convolution(
    context: Context,
    x: Value,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> TimeTensor:
    if not isinstance(x, TimeTensor) or isinstance(weight, TimeTensor) or isinstance(bias, TimeTensor) or transposed:
        raise Refusal("has a transposed convolution, or one whose taps depend on the input, which has no rule")
    stride, padding, dilation = ((list(values) * 3)[: weight.dim() - 2] for values in (stride, padding, dilation))
    if len(x.axes) > 1:
        return pair_layout.convolution(context, x, weight, bias, groups, any(padding) or max(stride) > 1)
    if is_integer(context.terms, x.cells):
        raise Refusal("convolves integers, which would be rounded (use unfold, a product and a sum instead)")
    along = x.axes[0].dim - 2 if len(x.axes) == 1 else -1
    others = [index for index in range(weight.dim() - 2) if index != along]
    if along < 0 or any(weight.shape[2 + index] * stride[index] != 1 or padding[index] for index in others):
        raise Refusal("convolves along another axis than time, which has no rule")
    if stride[along] != 1:
        raise Refusal(_STRIDES)
    taps, spacing = weight.flatten(2), dilation[along]
    if spacing > 1:
        taps = F.pad(taps[..., None], (0, spacing - 1)).flatten(2)[..., : 1 - spacing]
    x = padded(context, x, along + 2, padding[along], padding[along], context.terms.constant(0.0))
    while x.tail > 0 and taps.shape[2] > 1 and not taps[..., -1].any():  # A kernel whose later taps are masked.
        taps, x = taps[..., :-1], replace(x, tail=x.tail - 1, blame=x.blame if x.tail > 1 else None)
    # Whatever stands on the other axes, such as heads that share their taps, becomes more channels.
    rest = x.cells.movedim(1, -1).shape[:-1]
    if rest.numel() > 1:
        taps, bias = taps.repeat(rest.numel(), 1, 1), None if bias is None else bias.repeat(rest.numel())

    def channels(cells: Cells) -> Cells:
        return cells.movedim(1, -1).flatten()

    def restored(cells: Cells) -> Cells:
        return cells.reshape(*rest, -1).movedim(-1, 1)

    if taps.shape[2] == 1:
        return context.per_token(
            lambda cells: restored(_one_tap(context, channels(cells), taps[..., 0], bias)), [x], [int]
        )
    return _windowed(context, x, channels, taps, bias).moved(restored, x.axes)


def _one_tap(context: Context, x: Cells, weight: Tensor, bias: Tensor | None) -> Cells:
    terms, groups = context.terms, len(x) // weight.shape[1]
    if groups == 1:
        return linear(terms, x, weight, bias)
    if weight.shape[1] == 1:
        result = pointwise(terms, "mul", x.repeat_interleave(len(weight) // groups), terms.constant(weight[:, 0]))
    else:
        result = torch.cat([linear(terms, *pair) for pair in zip(x.chunk(groups), weight.chunk(groups), strict=True)])
    return result if bias is None else pointwise(terms, "add", result, terms.constant(bias))


def average_pool(
    context: Context,
    x: TimeTensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0, 0),
    ceil: bool = False,
    counted: bool = True,
    divisor: int | None = None,
) -> TimeTensor:
    if any(padding) and not counted:
        raise Refusal(f"{AHEAD}: it pools over padding on both sides")
    channels = x.cells.shape[1]
    taps = torch.full((channels, 1, *size), 1 / (divisor or torch.Size(size).numel()))
    return convolution(context, x, taps, None, stride or size, padding, [1], False, None, channels)


RULES = {"convolution": convolution, "avg_pool2d": average_pool}
