"""Rules for what carries state from token to token: the recurrence op, running sums, and any other loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...capture.loop_folding import Loop
from ...capture.refusals import AHEAD, Refusal, TooLong
from ..arithmetic import cast, pointwise
from ..integers import from_bytes, to_bytes
from ..ir import Cells, Term, Terms
from ..key_reads import grouped
from ..time_tensor import MIXES, Axis, Context, TimeTensor, Value

_MOST_COUNTED = 2**16  # Sums of so many bytes are exact in fp32.
_FROM_TOKENS = "starts from a state that depends on the tokens or on the source, which has no rule"


def _recurrent(
    terms: Terms, q: Cells, k: Cells, v: Cells, gates: Sequence[Cells], decay: str, initial: Tensor | None
) -> Cells:
    """All have the heads first. Those that share their q and k come together."""
    firsts, order = grouped(torch.cat([q, k], 1))
    initial = None if initial is None else initial.float().expand(len(v), k.shape[1], v.shape[1])[order].flatten(0, 1)
    args, data = [q[firsts], k[firsts], *(x[order] for x in (v, *gates))], {"decay": decay, "initial": initial}
    return terms.add(Term("recurrence", args, torch.float32, data, axes=1, dynamic=True), v.shape)[order.argsort()]


def recurrence(
    context: Context, q: Value, k: Value, v: TimeTensor, decay: Value | None, beta: Value | None, initial: Value | None
) -> TimeTensor:
    given = [x for x in (q, k, v, decay, beta) if x is not None]
    if isinstance(initial, TimeTensor):
        raise Refusal(_FROM_TOKENS)
    if not all(isinstance(x, TimeTensor) and x.axes == (Axis(1),) and x.cells.shape[1] == 1 for x in given):
        raise Refusal(MIXES)
    queries, keys, values, *gates = (context.exact(x).cells.flatten(0, 2) for x in given)  # type: ignore[arg-type]
    kind = "value" if gates[0].shape[2] > 1 else "key" if gates[0].shape[1] > 1 else "head"
    start = None if initial is None else initial.expand(len(v.cells), -1, -1, -1).flatten(0, 1)
    cells = _recurrent(context.terms, queries, keys, values, gates, kind, start)
    return TimeTensor(cells.reshape(v.cells.shape), v.axes)


def last_state(context: Context, *_: Any) -> None:
    raise Refusal(f"{AHEAD}: it uses the state after the last token")


def running(context: Context, x: TimeTensor, dim: int, name: str) -> TimeTensor:
    """`cumsum` and its like, along time. Constant rows may stand in front."""
    terms, dtype, x = context.terms, context.result.dtype, context.settled(x)
    if len(x.axes) != 1 or x.cells.shape[dim] != 1 or any(map(terms.is_dynamic, x.head)):
        raise Refusal(MIXES)
    context.exact(replace(x, lead=min(x.lead, 0), tail=0))
    start, step = _RUNNING[name]
    rows = torch.stack([torch.full(x.cells.shape, start), *(terms.values(row, ()).float() for row in x.head)])
    rows = getattr(torch, name)(rows, 0)
    rows = rows if isinstance(rows, Tensor) else rows[0]
    if name == "cumsum":
        cells = _running_sum(terms, x.cells, dtype, rows[-1])
    elif dtype.is_floating_point:
        carried = _carried(terms, x.cells.shape)
        following = step(terms, carried, cast(terms, x.cells, dtype))
        cells = _loop(terms, [carried], [following], following, [rows[-1]])
    else:
        raise Refusal(f"takes a {name} of integers along time, which has no rule; take it of floats")
    return replace(x, cells=cells, head=tuple(terms.constant(row.to(dtype)) for row in rows[1:]), foot=())


def _running_sum(terms: Terms, x: Cells, dtype: torch.dtype, initial: Tensor) -> Cells:
    """Integers are summed byte by byte, unless they only count."""

    def summed(cells: Cells, start: Tensor) -> Cells:
        one, row = terms.constant(1.0).expand(1, 1), cells.reshape(1, -1)
        return _recurrent(terms, one, one, row, [], "none", start.reshape(1, 1, -1)).reshape(cells.shape)

    flags = (terms.operands(x, "cast") or [x])[0]
    if dtype.is_floating_point or all(term.dtype == torch.bool for term in terms.owners(flags)):
        return cast(terms, summed(cast(terms, x if dtype.is_floating_point else flags, torch.float32), initial), dtype)
    if terms.limit > _MOST_COUNTED:
        raise TooLong(_MOST_COUNTED)
    parts = to_bytes(terms, cast(terms, x, dtype), dtype)
    total = from_bytes(terms, summed(parts, torch.zeros(parts.shape)), dtype)
    return pointwise(terms, "add", total, terms.constant(initial.to(dtype))) if initial.any() else total


def _log_sum(terms: Terms, a: Cells, b: Cells) -> Cells:
    gap = pointwise(terms, "neg", pointwise(terms, "abs", pointwise(terms, "sub", a, b)))
    return pointwise(terms, "add", pointwise(terms, "maximum", a, b), pointwise(terms, "softplus", gap))


_RUNNING: dict[str, tuple[float, Callable[[Terms, Cells, Cells], Cells]]] = {
    "cumsum": (0.0, lambda terms, a, b: pointwise(terms, "add", a, b)),
    "cumprod": (1.0, lambda terms, a, b: pointwise(terms, "mul", a, b)),
    "cummax": (-3e38, lambda terms, a, b: pointwise(terms, "maximum", a, b)),
    "cummin": (3e38, lambda terms, a, b: pointwise(terms, "minimum", a, b)),
    "logcumsumexp": (-3e38, _log_sum),
}


def _carried(terms: Terms, shape: Sequence[int]) -> Cells:
    return terms.add(Term("carried", [], torch.float32, axes=1, dynamic=True), shape)


def _loop(
    terms: Terms, carried: list[Cells], following: list[Cells], result: Cells, initial: list[Tensor], node: Any = None
) -> Cells:
    """Only what depends on the carried values is computed token by token. The rest are the term's arguments."""
    state, after = (torch.cat([x.flatten() for x in parts]) for parts in (carried, following))
    inner, start = {*terms.owners(state)}, int(state.min())
    for term in terms.ancestors([after, result], lambda term: term.base > start):
        if term.base > start and any(inner.intersection(terms.owners(x)) for x in term.args):
            inner.add(term)
    read = [after, result, *(x for term in inner for x in term.args)]
    args = [
        x.cells for x in dict.fromkeys(x for cells in read for x in terms.owners(cells)) if x.dynamic and x not in inner
    ]
    values = torch.cat([x.float().flatten() for x in initial]).clamp(-3e38, 3e38)[None]
    data = {
        "carried": state,
        "next": after,
        "result": result.flatten(),
        "initial": values,
        "inner": inner,
        "loop": node,
    }
    return terms.add(Term("loop", args, terms.owners(result)[0].dtype, data, axes=1, dynamic=True), result.shape)


def loop(context: Context, sources: list[Value], fixed: list[Any], start: list[Value], _: Any) -> TimeTensor:
    """The body is read by the usual rules, on tensors that have one token's values and no time axis."""
    terms, node = context.terms, context.node
    target: Loop = node.target
    if any(isinstance(x, TimeTensor) for x in fixed):
        raise Refusal(f"{AHEAD}, or may: each round of its loop uses more tokens than its own")
    values: dict[Any, Any] = dict(zip(target.fixed, fixed, strict=True))
    for (read, dim), x in zip(target.scanned.items(), sources, strict=True):
        values[read] = TimeTensor(_row(context, x, dim), (), rows=1)
    kinds = [x.meta["val"] for x in target.carried]
    if any(not (x.is_floating_point() or x.dtype == torch.bool) for x in kinds):
        raise Refusal("carries integers or complex numbers through a loop, which has no rule; use floats, or cumsum")
    carried = [_carried(terms, x.shape) for x in kinds]
    for read, cells, kind in zip(target.carried, carried, kinds, strict=True):
        values[read] = TimeTensor(cast(terms, cells, kind.dtype), (), rows=1)
    for context.node in target.body:
        terms.node = context.node
        values[context.node] = context.read(context, context.node, values)
    context.node = terms.node = node
    results = [_cells(terms, values[x]) for x in (*target.carried.values(), target.result)]
    if len(start) > len(carried):
        is_first = terms.table(torch.arange(terms.limit) == 0)
        results = [
            pointwise(terms, "where", is_first, _cells(terms, a), b) for a, b in zip(start, results, strict=True)
        ]
        start = [torch.zeros(x.shape) for x in carried]
    *following, cells = results
    if carried:
        initial = [x if isinstance(x, Tensor) else terms.values(x.cells, (torch.tensor(0),)) for x in start]
        cells = _loop(terms, carried, [cast(terms, x, torch.float32) for x in following], cells, initial, target)
    return TimeTensor(cells.unsqueeze(target.dim), (Axis(target.dim),))


def _row(context: Context, x: Value, dim: int) -> Cells:
    if isinstance(x, Tensor):
        if x.shape[dim] < context.limit:
            raise TooLong(x.shape[dim])
        return context.terms.table(x.movedim(dim, 0)[: context.limit])
    if len(x.axes) != 1 or not x.axis_at(dim) or x.cells.shape[dim] != 1 or x.axes[0].source:
        raise Refusal(MIXES)
    return context.exact(x).cells.squeeze(dim)


def _cells(terms: Terms, x: Value) -> Cells:
    if isinstance(x, TimeTensor) and (x.axes or x.rows != 1):
        raise Refusal(f"{AHEAD}: the first round of its loop uses more tokens than the first")
    return x.cells if isinstance(x, TimeTensor) else terms.constant(x)


RULES: dict[str, Callable[..., Any]] = {rule.__name__: rule for rule in (last_state, loop, recurrence)}
