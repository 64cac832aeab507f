"""Rules for looking up, gathering and scattering. No index may reach another token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import AHEAD, Refusal
from ..arithmetic import cast, lookup, pointwise
from ..ir import Cells, content
from ..time_tensor import MIXES, PICKED, Context, TimeTensor, Value
from . import time_axis
from .elementwise import broadcast, rank
from .layout import unsqueeze
from .reductions import over, row_term

_ELSEWHERE = f"{AHEAD}, or may: it indexes the time axis other than at a fixed distance behind each token"


def embedding(context: Context, table: Value, index: Value, *_: Any, **__: Any) -> TimeTensor:
    return indexed(context, table, [index])


def index_select(context: Context, x: Value, dim: int, index: Value) -> TimeTensor:
    return indexed(context, x, [None] * (dim % rank(x)) + [index])


def indexed(context: Context, x: Value, indices: Sequence[Value | None]) -> Any:
    """`x[indices]`. Along time, an index must stay a fixed distance behind each token's own position."""
    terms, dims = context.terms, [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if isinstance(x, TimeTensor) and len(dims) == 1 and x.axis_at(dims[0]) and isinstance(given[0], Tensor):
        if given[0].tolist() not in ([-1], [0]):
            raise Refusal(f"{AHEAD}: it takes the tokens at fixed places")
        row = int(given[0])
        return time_axis.cut(context, x, dims[0], row, row + 1 or None, 1, True)
    if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in given):
        raise Refusal("indexes with a boolean mask, which has no rule")
    most = max(map(rank, given))
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    places = [(start + most - rank(index)).__add__ for index in given]

    def arranged(values: Tensor) -> Tensor:
        """From [*index, *rest] to torch's order."""
        return values.movedim(list(range(most)), list(range(start, start + most)))

    if isinstance(x, TimeTensor) and any(map(x.axis_at, dims)) and not terms.is_dynamic(x.cells) and len(x.axes) == 1:
        x = _table_read_in_place(context, x, dims, given)
    if isinstance(x, Tensor):
        table = x.movedim(dims, list(range(len(dims))))
        sizes, table = table.shape[: len(dims)], table.flatten(0, len(dims) - 1)
        picked = any(isinstance(index, TimeTensor) and index.picked for index in given)

        def looked_up(*index: Cells) -> Cells:
            return arranged(lookup(terms, table, _in_range(context, _flat(context, index, sizes), len(table), picked)))

        return context.per_token(looked_up, given, places)
    kept = [dim for dim in range(rank(x)) if dim not in dims]
    own = {dim: at + most * (at >= start) for at, dim in enumerate(kept)}
    timed, axes = [x.axis_at(dim) is not None for dim in dims], {axis.dim: axis for axis in x.axes}
    recent: dict[int, Tensor] = {}
    for dim, index, place in compress(zip(dims, given, places, strict=True), timed):
        if not isinstance(index, TimeTensor) or x.cells.shape[dim] != 1:
            raise Refusal(_ELSEWHERE)
        x, recent[dim] = _recent_rows(context, x, dim, index)
        own[dim], axes[dim] = place(index.axes[0].dim), index.axes[0]._replace(dim=dim)
    if len({own[dim] for dim in axes}) < len(axes):
        raise Refusal(MIXES)
    source = replace(x, axes=tuple(axes.values()))

    def compute(cells: Cells, *index: Cells) -> Cells:
        cells = cells.movedim(dims, list(range(len(dims))))
        index = tuple(terms.constant(recent[dim]) if dim in recent else i for dim, i in zip(dims, index, strict=True))
        flat, cells = _flat(context, index, cells.shape[: len(dims)]), cells.flatten(0, len(dims) - 1)
        if (known := terms.fixed(flat)) is not None:
            return arranged(cells[known])
        rows = cells.reshape(len(cells), -1).T
        picked = _picked(context, rows, flat.flatten().expand(len(rows), -1))
        return arranged(picked.T.reshape(*flat.shape, *cells.shape[1:]))

    return context.per_token(compute, [source, *given], [own.__getitem__, *places])


def _recent_rows(context: Context, x: TimeTensor, dim: int, index: TimeTensor) -> tuple[TimeTensor, Tensor]:
    """`x` with the last few rows along `dim` for each token, and which of them each cell of `index` reads."""
    terms, limit = context.terms, context.limit
    if terms.is_dynamic(index.cells) or len(index.axes) != 1:
        raise Refusal(_ELSEWHERE)
    if not x.lead and _is_position(context, index):
        return x, torch.zeros_like(index.cells)
    x, places = context.settled(x), torch.arange(limit)
    rows = terms.values(context.exact(index).cells.flatten(), (places,)).expand(limit, -1)
    delays = x.lead + limit - 1 - rows[-1]
    reach, steady = int(delays.max()), torch.equal(rows, (places[:, None] + x.lead - delays).clamp(min=0))
    if not steady or delays.min() < 0 or reach >= limit - 1:
        raise Refusal(_ELSEWHERE)
    x = time_axis.replicated(context, x, dim, max(reach - x.lead, 0), 0)
    x = replace(x, lead=reach, head=x.head[x.lead - reach :], tail=0, blame=None)
    x = time_axis.unfold(context, x, dim, reach + 1, 1).moved(lambda cells: cells.transpose(dim, -1)[..., 0], x.axes)
    return x, (reach - delays).reshape(index.cells.shape)


def _is_position(context: Context, index: TimeTensor) -> bool:
    if context.terms.is_dynamic(index.cells) or len(index.axes) != 1:
        return False
    places = torch.arange(context.limit)
    values = context.terms.values(context.exact(index).cells.flatten(), (places,))
    return bool((values == places[:, None]).all())


def _table_read_in_place(context: Context, x: TimeTensor, dims: list[int], given: list[Value]) -> Value:
    """A table of positions that is indexed by positions is just a constant, as long as no index passes its own."""
    index = given[dims.index(x.axes[0].dim)]
    if not isinstance(index, TimeTensor) or not _is_position(context, index) or x.cells.shape[x.axes[0].dim] != 1:
        return x
    rows = context.terms.values(context.exact(x).cells, (torch.arange(context.limit),))
    return rows.expand(context.limit, *x.cells.shape).transpose(0, x.axes[0].dim + 1)[0]


def _flat(context: Context, indices: Sequence[Cells], sizes: Sequence[int]) -> Cells:
    """One index into the flattened axes."""
    terms, flat = context.terms, cast(context.terms, indices[0], torch.int64)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        index = pointwise(terms, "where", pointwise(terms, "lt", index, 0), pointwise(terms, "add", index, size), index)
        flat = pointwise(terms, "add", pointwise(terms, "mul", flat, size), index)
    return flat


def _in_range(context: Context, index: Cells, rows: int, picked: bool) -> Cells:
    """The preconditions refuse real tokens whose index is outside. Padding and rows not picked must do no harm."""
    terms, safe = context.terms, ("top", "argmax", "argmin", "remainder", *["tokens"] * (not picked))
    if all(term.kind in safe or not term.dynamic for term in terms.owners(index)):
        return index
    return pointwise(terms, "minimum", pointwise(terms, "maximum", index, -rows), rows - 1)


def _picked(context: Context, rows: Cells, index: Cells) -> Cells:
    if (known := context.terms.fixed(index)) is not None:
        return rows.gather(1, known)
    dtype = context.terms.owners(rows)[0].dtype
    return row_term(context, "gather", [rows, index], index.shape[1], dtype, lambda values, at: values.gather(-1, at))


def gather(context: Context, x: Value, dim: int, index: Value, **_: Any) -> TimeTensor:
    if isinstance(x, TimeTensor) and x.axis_at(dim):
        raise Refusal(f"{AHEAD}, or may: it gathers along the time axis")
    others = [axis.dim for axis in index.axes if axis.dim != dim % rank(x)] if isinstance(index, TimeTensor) else []
    if not all(isinstance(x, TimeTensor) and x.axis_at(other) for other in others):
        raise Refusal("gathers from a tensor that is not cut to the length, which has no rule")

    def compute(cells: Cells, at: Cells) -> Cells:
        cells, at = cells.movedim(dim, -1), at.movedim(dim, -1)
        cells = cells[tuple(map(slice, at.shape[:-1]))].expand(*at.shape[:-1], -1)
        picked = _picked(context, cells.reshape(-1, cells.shape[-1]), at.reshape(-1, at.shape[-1]))
        return picked.reshape(at.shape).movedim(-1, dim)

    return context.per_token(compute, [x, index], [int, int])


def scatter(context: Context, x: Value, dim: int, index: Value, source: Any) -> TimeTensor:
    name, dtype = context.node.target.overloadpacket.__name__, context.result.dtype
    values = [x, index] + [source] * isinstance(source, TimeTensor | Tensor)

    def compute(rows: Cells, at: Cells, given: Cells | None = None) -> Cells:
        given = context.terms.constant(source, dtype).expand(at.shape) if given is None else given[:, : at.shape[1]]
        return row_term(
            context, name, [rows, at, given], rows.shape[1], dtype, lambda a, b, c: getattr(a, name)(-1, b, c)
        )

    return over(context, values, dim, True, compute, "scatters")


def index_put(
    context: Context, x: Value, indices: Sequence[Value | None], value: Value, add: bool = False
) -> TimeTensor:
    """`x[..., mask] = number`."""
    mask, kinds = indices[-1], [node.meta["val"].dtype for node in context.node.args[1] if node is not None]
    if mask is None or kinds != [torch.bool] or add or not isinstance(value, Tensor) or value.numel() != 1:
        raise Refusal(f"{AHEAD}, or may: it writes at indices other than a mask's")
    for _ in range(rank(x) + 1 - len(indices) - rank(mask)):
        mask = unsqueeze(context, mask, -1) if isinstance(mask, TimeTensor) else mask[..., None]
    fill = partial(pointwise, context.terms, "where", within=context.result.dtype)
    return broadcast(context, fill, [mask, value.item(), x])


def picked(context: Context, rows: TimeTensor, mask: TimeTensor) -> TimeTensor:
    return replace(context.exact(rows), picked=content(context.exact(mask).cells.flatten()))


def placed(context: Context, rows: TimeTensor, mask: TimeTensor) -> TimeTensor:
    if rows.picked != content(mask.cells.flatten()) and context.terms.fixed(rows.cells) is None:
        raise Refusal(PICKED)
    return replace(rows, picked=None)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("scatter", "scatter_add"), scatter),
    **{rule.__name__: rule for rule in (embedding, gather, index_put, index_select, picked, placed)},
    "index": indexed,
}
