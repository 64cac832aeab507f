"""Rules for matrix products: within a token, or over time as the parts of attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import Refusal
from ..arithmetic import linear, pointwise, weighted_taps
from ..ir import Cells, Term
from ..time_tensor import MIXES, Context, TimeTensor, Value
from . import attention
from .elementwise import broadcast, rank
from .experts import by_picked_weights
from .reductions import over, softmax_within


def apply_linear(context: Context, x: Value, weight: Value, bias: Value | None = None) -> TimeTensor:
    if isinstance(weight, Tensor) and weight.dim() == 2 and not isinstance(bias, TimeTensor):
        return over(context, [x], -1, True, partial(linear, context.terms, weight=weight, bias=bias), "projects")
    if rank(weight) > 1:
        weight = transposed(weight)
    product = matmul(context, x, weight)
    return product if bias is None else broadcast(context, partial(pointwise, context.terms, "add"), [product, bias])


def transposed(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.mT
    last = rank(x) - 1
    places = {last: last - 1, last - 1: last}
    return x.moved(lambda cells: cells.mT, [axis._replace(dim=places.get(axis.dim, axis.dim)) for axis in x.axes])


def addmm(context: Context, bias: Value, x: Value, weight: Value, *, beta: float = 1, alpha: float = 1) -> TimeTensor:
    if (
        isinstance(bias, Tensor)
        and isinstance(weight, Tensor)
        and bias.shape == weight.shape[1:]
        and alpha == beta == 1
    ):
        return apply_linear(context, x, weight.T, bias)
    terms = context.terms

    def compute(first: Cells, second: Cells) -> Cells:
        return pointwise(terms, "add", pointwise(terms, "mul", first, alpha), pointwise(terms, "mul", second, beta))

    return broadcast(context, compute, [matmul(context, x, weight), bias])


def matmul(context: Context, a: Value, b: Value) -> TimeTensor:
    terms = context.terms
    if isinstance(b, Tensor) and b.dim() == 1:
        return over(context, [a], -1, False, partial(linear, terms, weight=b[None]), "projects")
    if min(rank(a), rank(b)) < 2:
        raise Refusal("multiplies a vector by a matrix of tokens, which has no rule")
    if (isinstance(a, TimeTensor) and a.axis_at(-1)) or (isinstance(b, TimeTensor) and b.axis_at(-2)):
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            raise Refusal(MIXES)
        if len(a.axes) > len(b.axes):
            return attention.combined(context, a, b)
        return transposed(attention.combined(context, transposed(b), transposed(a)))
    if isinstance(a, TimeTensor) and isinstance(b, TimeTensor):
        pairs = a.axis_at(-2) and b.axis_at(-1) and len(a.axes + b.axes) == 2
        if pairs and terms.is_dynamic(a.cells) and terms.is_dynamic(b.cells):
            return attention.scores(context, a, b)
    if isinstance(a, Tensor) and isinstance(b, TimeTensor):
        return transposed(matmul(context, transposed(b), a.mT))
    most = max(rank(a), rank(b))
    if isinstance(b, Tensor) and all(
        size == 1 or not step for size, step in zip(b.shape[:-2], b.stride(), strict=False)
    ):
        weight, batch = b[(0,) * (b.dim() - 2)].T, b.shape[:-2]

        def project(x: Cells) -> Cells:
            return linear(terms, x, weight).expand(*torch.broadcast_shapes(x.shape[:-2], batch), x.shape[-2], -1)

        return context.per_token(project, [a], [(most - rank(a)).__add__])

    def compute(x: Cells, y: Cells) -> Cells:
        batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        args = [z.expand(*batch, *z.shape[-2:]).reshape(-1, *z.shape[-2:]) for z in (x, y)]
        if x.shape[-2] == y.shape[-1] == 1:
            rows = [z.flatten(1) for z in args]
            for pair in (rows, rows[::-1]):
                if (taps := weighted_taps(terms, *pair)) is not None:
                    return taps.reshape(*batch, 1, 1)
        if (picked := by_picked_weights(terms, *args)) is not None:
            return picked.reshape(*batch, 1, y.shape[-1])
        if (picked := by_picked_weights(terms, args[1].mT, args[0].mT)) is not None:
            return picked.reshape(*batch, x.shape[-2], 1)
        term = Term("matmul", args, context.result.dtype, {}, torch.matmul)
        return terms.add(term, (*batch, x.shape[-2], y.shape[-1]), "matmul")

    return context.per_token(compute, [a, b], [(most - rank(x)).__add__ for x in (a, b)])


def scaled_dot_product_attention(
    context: Context,
    q: Value,
    k: Any,
    v: Any,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TimeTensor:
    terms = context.terms
    if dropout:
        raise Refusal("applies dropout in evaluation mode; pass dropout_p=0 unless the module is training")
    if not isinstance(q, TimeTensor) or (
        not (isinstance(k, TimeTensor) and isinstance(v, TimeTensor)) and (causal or enable_gqa)
    ):
        raise Refusal("attends with constant queries, or causally to constant keys, which has no rule")
    if enable_gqa:
        k, v = (
            x.moved(lambda cells: cells.repeat_interleave(q.cells.shape[-3] // cells.shape[-3], -3), x.axes)
            for x in (k, v)
        )
    factor = q.cells.shape[-1] ** -0.5 if scale is None else scale
    x = broadcast(context, partial(pointwise, terms, "mul"), [matmul(context, q, transposed(k)), factor])

    def masked(cells: Cells, given: Cells) -> Cells:
        if terms.owners(given)[0].dtype == torch.bool:
            return pointwise(terms, "where", given, cells, -math.inf)
        return pointwise(terms, "add", cells, given)

    x = x if mask is None else broadcast(context, masked, [x, mask])
    if len(x.axes) == 2:
        return matmul(context, attention.weights(context, x, -1, causal), v)
    if causal:
        x = broadcast(context, masked, [x, torch.ones(x.cells.shape[-2:], dtype=torch.bool).tril()])
    return matmul(context, softmax_within(context, "softmax", x, -1), v)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("bmm", "matmul", "mm"), matmul),
    "addmm": addmm,
    "linear": apply_linear,
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
