"""The attention rule: a product over two time axes, anything for each pair, and a product with the values.

What `fused_attention` recognises becomes one operator. All else stays as it is written, and `causality` proves it.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...capture.refusals import AHEAD, Refusal
from ..arithmetic import linear, pointwise
from ..blocks import CORNER, FIXED, FIXED_KEYS, FIXED_QUERIES, PAIRS, TOKENS, Axis, assembled, block, blocks_of
from ..bounds import HIDDEN, MARGIN
from ..causality import OVER_TIME, bounds_by_token
from ..ir import Cells, Term, Terms
from ..time_tensor import MIXES, Context, TimeTensor, unbordered
from .fused_attention import fused, fused_with_sinks, per_query, without_drift

_PREFIX = f"{AHEAD}: its learned rows attend to the tokens (put them first, and mask the tokens from them)"


def scores(context: Context, a: TimeTensor, b: TimeTensor) -> TimeTensor:
    """[..., time, size] times [..., size, time]."""
    a, b, parts = context.bordered(a), context.bordered(b), {}
    rank = max(a.cells.dim(), b.cells.dim())
    axes = a.axes[0]._replace(dim=rank - 2), b.axes[0]._replace(dim=rank - 1)
    for which in blocks_of(axes):
        x, y = block(a.cells, a.axes, which[:1]), block(b.cells, b.axes, which[1:])
        if which != PAIRS:
            parts[which] = _product(context.terms, x, y)
            continue
        first, second = torch.broadcast_tensors(x.unsqueeze(-2), y.mT.unsqueeze(-3))
        args = [z.reshape(-1, z.shape[-1]) for z in (first, second)]
        parts[which] = context.terms.add(Term("scores", args, torch.float32, axes=2, scored=True), first.shape[:-1])
    return TimeTensor(assembled(parts, axes), axes)


def _product(terms: Terms, x: Cells, y: Cells) -> Cells:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    args = [z.expand(*batch, *z.shape[-2:]).reshape(-1, *z.shape[-2:]) for z in (x, y)]
    term = Term("matmul", args, torch.float32, {}, lambda a, b: a.float() @ b.float())
    return terms.add(term, (*batch, x.shape[-2], y.shape[-1]), "matmul")


def _by_query(context: Context, x: TimeTensor, dim: int) -> TimeTensor:
    """With the key's axis, `dim`, as the second of the pair."""
    keys, (first, second) = x.axis_at(dim), x.axes
    if keys is None or first.dim == second.dim or x.cells.shape[dim] != keys.fixed + 1:
        raise Refusal(MIXES)
    if keys == second:
        return x
    parts = {which[::-1]: block(x.cells, x.axes, which) for which in blocks_of(x.axes)}
    parts[PAIRS] = context.terms.swapped(parts[PAIRS])
    return replace(x, cells=assembled(parts, (second, first)), axes=(second, first))


def _over_keys(
    context: Context, kind: str, x: TimeTensor, args: list[Cells], shape: torch.Size, **data: object
) -> Cells:
    if x.axes[0].source:
        raise Refusal(f"{AHEAD}: the source attends to them" if not x.axes[1].source else MIXES)
    pairs = kind == "weights"
    settings = {"cross": x.axes[1].source, **data}
    return context.terms.add(Term(kind, args, torch.float32, settings, None, 1 + pairs, True, pairs), shape)


def _fixed_keys(x: TimeTensor) -> list[Cells]:
    """Each query's scores for the keys that belong to no token, [queries, keys], if there are any."""
    keys = x.axes[1]
    return [block(x.cells, x.axes, FIXED_KEYS).movedim(keys.dim, -1).reshape(-1, keys.fixed)] if keys.fixed else []


def _corner(terms: Terms, x: TimeTensor, hidden: bool) -> Tensor:
    """The fixed queries' values for the fixed keys. Those for the tokens must be `hidden`, or else zero."""
    values = terms.fixed(block(x.cells, x.axes, CORNER)) if x.axes[1].fixed else None
    if values is None:
        raise Refusal(_PREFIX)
    low, high = bounds_by_token(terms, block(x.cells, x.axes, FIXED_QUERIES))
    best = values.float().amax(x.axes[1].dim, keepdim=True)
    ignored = (high <= (best - MARGIN).clamp(max=HIDDEN)) & (high < best) if hidden else (low == 0) & (high == 0)
    if not ignored.all():
        raise Refusal(_PREFIX)
    return values.float()


def weights(context: Context, x: TimeTensor, dim: int, causal: bool = False) -> TimeTensor:
    """The softmax over the keys. With fixed keys, it is the tokens' own softmax times their share of the whole."""
    terms, x = context.terms, _by_query(context, x, dim)
    queries, keys = x.axes
    if causal and (queries.fixed or keys.fixed):
        x, causal = _causally_masked(context, x), False
    pairs, fixed = block(x.cells, x.axes, PAIRS), _fixed_keys(x)
    args = [pairs.flatten(), *fixed] if fixed else [_unshifted(terms, pairs.flatten(), False)]
    parts = {PAIRS: _over_keys(context, "weights", x, args, pairs.shape, causal=causal, written=pairs.flatten())}
    if fixed:
        rows = torch.cat([_over_keys(context, "logsumexp of keys", x, args, torch.Size([pairs.numel(), 1])), *fixed], 1)
        shares = terms.add(Term("softmax", [rows], torch.float32, {}, partial(torch.softmax, dim=-1)), rows.shape)
        shares = shares.reshape(*pairs.movedim(dim, -1).shape[:-1], -1).movedim(-1, dim)
        own, parts[FIXED_KEYS] = shares.split([1, keys.fixed], dim)
        parts[PAIRS] = pointwise(terms, "mul", parts[PAIRS], terms.along(own, 0))
    if queries.fixed:
        parts[CORNER] = terms.constant(_corner(terms, x, True).softmax(dim))
        parts[FIXED_QUERIES] = terms.constant(0.0).expand(block(x.cells, x.axes, FIXED_QUERIES).shape)
    return replace(x, cells=assembled(parts, x.axes))


def _causally_masked(context: Context, x: TimeTensor) -> TimeTensor:
    """`is_causal` counts rows and columns from the first, fixed or not."""
    terms = context.terms

    def indices(axis: Axis) -> TimeTensor:
        shape = [1] * x.cells.dim()
        head = tuple(terms.constant(index).expand(shape) for index in range(axis.before))
        foot = (terms.constant(2**40).expand(shape),) * axis.after
        cells = terms.table(torch.arange(terms.limit) + axis.before).expand(shape)
        return TimeTensor(cells, (axis.bare,), axis.before, head, axis.after, foot=foot, blame=context.node)

    def masked(cells: Cells, query: Cells, key: Cells) -> Cells:
        return pointwise(terms, "where", pointwise(terms, "le", key, query), cells, -torch.inf)

    if x.axes[0].after or (x.axes[1].after and x.axes[0].before > x.axes[1].before):
        raise Refusal(_PREFIX)
    return context.per_token(masked, [x, *map(indices, x.axes)], [int] * 3)


def _unshifted(terms: Terms, cells: Cells, swapped: bool) -> Cells:
    """Without what moves all of a query's scores by as much and has seen the future, such as their largest."""
    result = cells.clone()
    for term, at, local in terms.split(cells):
        if term.dynamic and term.axes == 2:
            result[at] = _term_unshifted(terms, term, term.base + local, swapped)
    return result


def _term_unshifted(terms: Terms, term: Term, cells: Cells, swapped: bool) -> Cells:
    if (steady := without_drift(terms, term, cells)) is not None:
        return steady
    if term.kind == "linear":
        rows = _unshifted(terms, term.args[0].flatten(), swapped).reshape(term.args[0].shape)
        if torch.equal(rows, term.args[0]):
            return cells
        return linear(terms, rows, term.data["weight"], term.data["bias"]).flatten()[cells - term.base]
    if term.kind not in ("swapped", "add", "sub", "mul", "div", "where") or term.data.get("options"):
        return cells
    args = [x[cells - term.base] for x in term.args]
    shift = per_query(terms, args[1], swapped) if term.kind == "sub" else None
    if shift is not None and all(x.kind == "amax of keys" for x in terms.owners(shift)):
        return _unshifted(terms, args[0], swapped)
    fixed = [terms.fixed(x) for x in args]
    if term.kind == "where":
        passes = [False] + [x is not None and bool((x <= HIDDEN).all()) for x in fixed[:0:-1]]
    elif term.kind in ("mul", "div"):
        passes = [fixed[1] is not None, term.kind == "mul" and fixed[0] is not None]
    else:
        passes = [True] * len(args)
    turned = swapped != (term.kind == "swapped")
    plain = [_unshifted(terms, x, turned) if ok else x for x, ok in zip(args, passes, strict=True)]
    if all(map(torch.equal, args, plain)):
        return cells
    return terms.swapped(plain[0]) if term.kind == "swapped" else pointwise(terms, term.kind, *plain)


def summary(context: Context, kind: str, x: TimeTensor, dim: int, keep: bool) -> TimeTensor:
    """Each query's `amax` or `sum` over the keys."""
    if not context.result.is_floating_point():
        raise Refusal(f"{OVER_TIME}, or may: count the keys in floats")
    terms, x, dim = context.terms, _by_query(context, x, dim), dim % x.cells.dim()
    pairs, fixed, reduce = block(x.cells, x.axes, PAIRS), _fixed_keys(x), partial(getattr(torch, kind), dim=-1)
    cells = _over_keys(context, f"{kind} of keys", x, [pairs.flatten(), *fixed], pairs.shape)
    for rows in fixed:
        rest = terms.add(Term(kind, [rows], torch.float32, {}, reduce), pairs.shape)
        cells = pointwise(terms, "maximum" if kind == "amax" else "add", cells, rest)
    parts, axis = {TOKENS: cells}, x.axes[0]
    if axis.fixed:
        parts[FIXED] = terms.constant(reduce(_corner(terms, x, kind == "amax"), dim=dim, keepdim=True))
    cells = assembled(parts, [axis])
    if keep:
        return unbordered(cells, axis, context.node)
    return unbordered(cells.squeeze(dim), axis._replace(dim=axis.dim - (dim < axis.dim)), context.node)


def combined(context: Context, a: TimeTensor, b: TimeTensor) -> TimeTensor:
    """Attention weights [..., queries, keys] times values [..., keys, size]."""
    if len(a.axes) != 2 or len(b.axes) != 1 or not b.axis_at(-2):
        raise Refusal(f"{OVER_TIME} (for linear attention, multiply Q by K first, and mask that product)")
    terms, a, b = context.terms, _by_query(context, a, -1), context.bordered(b)
    queries, keys = a.axes
    if keys._replace(dim=0) != b.axes[0]._replace(dim=0):
        raise Refusal(MIXES)
    given, values = torch.broadcast_tensors(block(a.cells, a.axes, PAIRS), block(b.cells, b.axes, TOKENS))
    args = [given[..., 0].flatten(), values.reshape(-1, values.shape[-1])]
    cells = fused(context, args[0], args[1], keys.source)
    unread = not keys.fixed or terms.number(block(b.cells, b.axes, FIXED)) == 0
    if cells is None and unread and not keys.source:
        cells = fused_with_sinks(context, args[0], args[1])
    cells = _over_keys(context, "mixture", a, args, values.shape) if cells is None else cells.reshape(values.shape)
    if (term := terms.only(cells)) and not keys.source:
        context.mixed[term] = args[0], args[1], cells.reshape(args[1].shape)
    parts, axis = {TOKENS: cells}, queries._replace(dim=queries.dim + cells.dim() - a.cells.dim())
    if queries.fixed:
        corner = terms.constant(_corner(terms, a, False))
        parts[FIXED] = _product(terms, corner, block(b.cells, b.axes, FIXED))
    if not unread:
        rest = _product(terms, block(a.cells, a.axes, FIXED_KEYS), block(b.cells, b.axes, FIXED))
        parts[TOKENS] = pointwise(terms, "add", cells, rest)
    return unbordered(assembled(parts, [axis]), axis, context.node)
