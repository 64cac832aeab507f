"""Rules for reductions, norms, scans and ranking within a token. Along time, only scans have one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import Refusal
from ..arithmetic import cast, norm, pointwise
from ..convolution import folded_sum
from ..ir import Cells, Term
from ..time_tensor import MIXES, Context, TimeTensor, Value
from . import attention, recurrence, time_axis
from .elementwise import broadcast, rank


def over(
    context: Context, values: Sequence[Value], dims: Any, keep: bool, compute: Callable[..., Any], what: str
) -> Any:
    """`compute` takes each value as [rows, n], with `dims` in the last axis, and gives [rows, m] or a list of such."""
    size = rank(values[0])
    dims = sorted(dim % size for dim in ([dims] if isinstance(dims, int) else dims or range(size)))
    if any(isinstance(x, TimeTensor) and x.axis_at(dim) for x in values for dim in dims):
        picks = what in ("ranks", "scatters")  # Sparse attention and sorted experts do so, and may be causal.
        why = "which no rule can show to be causal" if picks else "so each result depends on later tokens"
        raise Refusal(f"{what} over time, {why}")
    last = list(range(size - len(dims), size))

    def arranged(*cells: Cells) -> Any:
        moved = [x.movedim(dims, last) for x in cells]
        rest, inner = moved[0].shape[: last[0]], moved[0].shape[last[0] :]

        def restored(x: Cells) -> Cells:
            shape = x.shape[1:] if len(dims) == 1 else inner if x.shape[1] == inner.numel() else [1] * len(dims)
            x = x.reshape(*rest, *shape).movedim(last, dims)
            return x if keep else x.squeeze(dims)

        result = compute(*(x.reshape(rest.numel(), -1) for x in moved))
        return restored(result) if isinstance(result, Tensor) else list(map(restored, result))

    return context.per_token(
        arranged, values, [lambda at: at - (not keep) * sum(dim < at for dim in dims)] * len(values)
    )


def row_term(
    context: Context, kind: str, args: list[Cells], size: int, dtype: torch.dtype, compute: Any, **data: Any
) -> Cells:
    return context.terms.add(Term(kind, args, dtype, data, compute), (len(args[0]), size), (size, *data.items()))


def reduction(context: Context, x: TimeTensor, dims: Any = None, keepdim: bool = False, **_: Any) -> TimeTensor:
    name, dtype, terms = context.node.target.overloadpacket.__name__, context.result.dtype, context.terms
    if name in ("amax", "sum") and dims and len(dims) == 1 and _over_pairs(context, x, dims[0]):
        return attention.summary(context, name, x, dims[0], keepdim)

    def compute(rows: Cells) -> Cells:
        rows = rows if name.startswith("arg") else cast(terms, rows, dtype)
        short = name == "sum" and rows.shape[1] <= 64
        if short and (found := folded_sum(terms, rows.unbind(1), [1] * rows.shape[1])) is not None:
            return found[:, None]
        return row_term(context, name, [rows], 1, dtype, lambda values: getattr(torch, name)(values, -1))

    return over(context, [x], dims, keepdim, compute, "reduces")


def _over_pairs(context: Context, x: TimeTensor, dim: int | None) -> bool:
    return dim is not None and len(x.axes) == 2 and bool(x.axis_at(dim)) and context.terms.is_dynamic(x.cells)


def max_pool(
    context: Context, x: TimeTensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
) -> list[TimeTensor | None]:
    """Torch spells a pool along one axis as one along two."""
    if not x.axis_at(-1) or size[0] != 1 or padding[0] or (stride or size)[0] != 1:
        raise Refusal("pools along another axis than time, which has no rule")
    last, lowest = rank(x) - 1, context.terms.constant(-math.inf)
    x = time_axis.padded(context, x, last, padding[-1], padding[-1], lowest)
    x = time_axis.unfold(context, x, last, (size[-1] - 1) * dilation[-1] + 1, (stride or size)[-1])

    def compute(rows: Cells) -> Cells:
        return row_term(context, "amax", [rows[:, :: dilation[-1]]], 1, torch.float32, partial(torch.amax, dim=-1))

    return [over(context, [x], -1, False, compute, "pools"), None]


def extreme(context: Context, x: TimeTensor, dim: Any = None, keep: bool = False) -> Any:
    """`max` and `min`, which along one axis give the place too."""
    name = context.node.target.overloadpacket.__name__
    if name == "max" and _over_pairs(context, x, dim):
        return [attention.summary(context, "amax", x, dim, keep), None]

    def compute(rows: Cells) -> list[Cells]:
        kinds = {f"a{name}": context.result.dtype, f"arg{name}": torch.int64}
        return [
            row_term(context, k, [rows], 1, dtype, partial(getattr(torch, k), dim=-1)) for k, dtype in kinds.items()
        ]

    results = over(context, [x], dim, keep, compute, "reduces")
    return results[0] if dim is None else results


def variance(
    context: Context, x: TimeTensor, dims: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> TimeTensor:
    terms, less = context.terms, 1 if correction is None else correction

    def mean(rows: Cells) -> Cells:
        return row_term(context, "mean", [rows], 1, torch.float32, partial(torch.mean, dim=-1))

    def compute(rows: Cells) -> Cells:
        centred = pointwise(terms, "sub", rows, mean(rows))
        return pointwise(
            terms, "mul", mean(pointwise(terms, "mul", centred, centred)), rows.shape[1] / (rows.shape[1] - less)
        )

    return over(context, [x], dims, keepdim, compute, "takes a variance")


def vector_norm(
    context: Context, x: TimeTensor, order: float = 2, dims: Any = None, keep: bool = False, **_: Any
) -> TimeTensor:
    terms = context.terms
    if not 0 < order <= math.inf:
        raise Refusal(f"takes a norm of order {order}, which has no rule")

    def compute(rows: Cells) -> Cells:
        rows, kind = rows if order == 2 else pointwise(terms, "abs", rows), "amax" if order == math.inf else "sum"
        powers = rows if order in (1, math.inf) else pointwise(terms, "pow", rows, order)
        total = row_term(context, kind, [powers], 1, torch.float32, partial(getattr(torch, kind), dim=-1))
        if order in (1, math.inf):
            return total
        return pointwise(terms, "sqrt", total) if order == 2 else pointwise(terms, "pow", total, 1 / order)

    return over(context, [x], dims, keep, compute, "takes a norm")


def softmax(context: Context, x: TimeTensor, dim: int, *_: Any) -> TimeTensor:
    name = context.node.target.overloadpacket.__name__.removeprefix("_")
    if len(x.axes) != 2 or not x.axis_at(dim):
        return softmax_within(context, name, x, dim)
    if name == "softmax":
        return attention.weights(context, x, dim)

    def apply(function: str, *values: TimeTensor) -> Any:
        return broadcast(context, partial(pointwise, context.terms, function), values)

    x = apply("sub", x, attention.summary(context, "amax", x, dim, True))
    return apply("sub", x, apply("log", attention.summary(context, "sum", apply("exp", x), dim, True)))


def softmax_within(context: Context, name: str, x: TimeTensor, dim: int) -> TimeTensor:
    def compute(rows: Cells) -> Cells:
        return row_term(context, name, [rows], rows.shape[1], torch.float32, partial(getattr(torch, name), dim=-1))

    return over(context, [x], dim, True, compute, "takes a softmax")


def scan(context: Context, x: TimeTensor, dim: int, **_: Any) -> TimeTensor:
    name, dtype, terms = context.node.target.overloadpacket.__name__, context.result.dtype, context.terms
    function = partial(getattr(torch, name), dtype=dtype)

    def compute(rows: Cells) -> Cells:
        return row_term(context, name, [cast(terms, rows, dtype)], rows.shape[1], dtype, partial(function, dim=-1))

    if not x.axis_at(dim):
        return over(context, [x], dim, True, compute, "scans")
    if terms.is_dynamic(x.cells):
        return recurrence.running(context, x, dim, name)
    if len(x.axes) != 1 or x.cells.shape[dim] != 1:
        raise Refusal(MIXES)
    x = context.exact(x)
    rows = terms.values(x.cells, (torch.arange(context.limit),)).expand(context.limit, *x.cells.shape)
    return replace(x, cells=terms.table(function(rows, 0)))


def scan_along_time(context: Context, x: TimeTensor, dim: int) -> Any:
    name = context.node.target.overloadpacket.__name__
    if not x.axis_at(dim):
        raise Refusal(f"uses {name} within a token, which has no rule")
    result = recurrence.running(context, x, dim, name)
    return result if name == "logcumsumexp" else [result, None]


def top(
    context: Context, x: TimeTensor, count: int | None, dim: int = -1, largest: bool = True, *_: Any
) -> list[TimeTensor]:
    def part(rows: Cells, output: int, dtype: torch.dtype) -> Cells:
        size, data = count or rows.shape[1], {"output": output, "largest": largest}
        return row_term(context, "top", [rows], size, dtype, lambda v: v.topk(size, -1, largest)[output], **data)

    def compute(rows: Cells) -> list[Cells]:
        ids, dtype = part(rows, 1, torch.int64), context.result.dtype
        if count is None:
            return [part(rows, 0, dtype), ids]
        # The values follow the ids, so that the gate can give a router the source model's.
        return [row_term(context, "gather", [rows, ids], count, dtype, lambda values, at: values.gather(-1, at)), ids]

    return over(context, [x], dim, True, compute, "ranks")


def sort(context: Context, x: TimeTensor, dim: int = -1, descending: bool = False, **_: Any) -> list[TimeTensor]:
    return top(context, x, None, dim, descending)


def layer_norm(context: Context, x: TimeTensor, shape: Sequence[int], weight: Any = None, *rest: Any) -> TimeTensor:
    name = context.node.target.overloadpacket.__name__
    given: list[Any] = [None, *rest, None] if name == "rms_norm" else [*rest, *[None, 1e-5][len(rest) :]]
    bias, epsilon = given[:2]
    if isinstance(weight, TimeTensor) or isinstance(bias, TimeTensor):
        raise Refusal("has a norm whose weight depends on the input; multiply after the norm instead")
    weight, bias = (None if value is None else value.flatten() for value in (weight, bias))
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    compute = partial(norm, context.terms, name, weight=weight, bias=bias, epsilon=epsilon)
    return over(context, [x], range(-len(shape), 0), True, compute, "normalises")


def group_norm(context: Context, x: TimeTensor, weight: Any, bias: Any, *sizes: Any) -> list[Any]:
    terms, (*_, groups, epsilon) = context.terms, sizes

    def compute(rows: Cells) -> Cells:
        y = norm(terms, "layer_norm", rows.reshape(len(rows) * groups, -1), None, None, epsilon)
        y = y.reshape(len(rows), x.cells.shape[1], -1)
        for name, value in (("mul", weight), ("add", bias)):
            y = y if value is None else pointwise(terms, name, y, terms.constant(value[:, None]))
        return y.flatten(1)

    return [over(context, [x], range(1, rank(x)), True, compute, "normalises"), None, None]


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "sum"), reduction),
    **dict.fromkeys(("cumprod", "cumsum"), scan),
    **dict.fromkeys(("cummax", "cummin", "logcumsumexp"), scan_along_time),
    **dict.fromkeys(("_log_softmax", "_softmax"), softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), layer_norm),
    **dict.fromkeys(("max", "min"), extreme),
    "linalg_vector_norm": vector_norm,
    "max_pool2d_with_indices": max_pool,
    "native_group_norm": group_norm,
    "sort": sort,
    "topk": top,
    "var": variance,
}
