"""Rules for the operators that compute within a token. Along time, each of them is refused."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import attention, time_axis
from .arithmetic import COMPARISONS, cast, linear, lookup, norm, pointwise
from .errors import AHEAD, LENGTH, Refusal
from .flows import MIXES, Context, Flow, Value
from .terms import Cells, Term
from .windows import folded_sum

aten = torch.ops.aten
_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum"}


def rank(x: Value) -> int:
    return (x.cells if isinstance(x, Flow) else x).dim()


def broadcast(context: Context, compute: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`compute` gets cells for the tensors among `values`, whose shapes broadcast, and the numbers as they are."""
    tensors = [x for x in values if isinstance(x, Flow | Tensor)]
    if not all(isinstance(x, Flow | Tensor | int | float | None) for x in values):
        raise Refusal(LENGTH)

    def filled(*cells: Cells) -> Any:
        given = iter(cells)
        return compute(*(next(given) if isinstance(x, Flow | Tensor) else x for x in values))

    most = max(map(rank, tensors))
    return context.per_token(filled, tensors, [(most - rank(x)).__add__ for x in tensors])


def elementwise(context: Context, *args: Any, alpha: Any = 1, **options: Any) -> Flow:
    """Any operator that torch marks as pointwise."""
    node, terms = context.node, context.terms
    name, within = node.target.overloadpacket.__name__, context.result.dtype
    name, count = _RENAMED.get(name, name), 3 if name in ("where", "clamp", "hardtanh") else 2
    if name in COMPARISONS:
        given = [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in node.args]
        within = torch.result_type(given[0], given[-1]) if isinstance(given[-1], Tensor | int | float) else within
    if name in ("elu", "gelu", "leaky_relu", "softplus"):
        options |= {x.name: value for x, value in zip(node.target._schema.arguments[1:], args[1:], strict=False)}
        count = 1

    def compute(*cells: Any) -> Cells:
        if name in ("clamp", "hardtanh"):
            x, *bounds = (*cells, *((-1, 1) if name == "hardtanh" else (None, None))[len(cells) - 1 :])
            for side, bound in zip(("maximum", "minimum"), bounds, strict=True):
                x = x if bound is None else pointwise(terms, side, x, bound, within=within)
            return x
        if name == "polar":
            parts = (pointwise(terms, "mul", cells[0], pointwise(terms, f, cells[1])) for f in ("cos", "sin"))
            return torch.complex(*(part.double() for part in parts))
        if alpha != 1:
            scaled = (
                pointwise(terms, "mul", cells[1], alpha, within=within)
                if isinstance(cells[1], Tensor)
                else cells[1] * alpha
            )
            cells = (cells[0], scaled)
        return pointwise(terms, name, *cells, within=within, **options)

    if not isinstance(alpha, int | float):
        raise Refusal(LENGTH)
    return broadcast(context, compute, args[:count])


def _over(
    context: Context, values: Sequence[Value], dims: Any, keep: bool, compute: Callable[..., Any], what: str
) -> Any:
    """`compute` takes each value as [rows, n], with `dims` in the last axis, and gives [rows, m] or a list of such."""
    size = rank(values[0])
    dims = sorted(dim % size for dim in ([dims] if isinstance(dims, int) else dims or range(size)))
    if any(isinstance(x, Flow) and x.axis_at(dim) for x in values for dim in dims):
        raise Refusal(f"{what} over time, so each result depends on later tokens")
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


def _rows(
    context: Context, kind: str, args: list[Cells], size: int, dtype: torch.dtype, compute: Any, **data: Any
) -> Cells:
    return context.terms.add(Term(kind, args, dtype, data, compute), (len(args[0]), size), (size, *data.items()))


def reduction(context: Context, x: Flow, dims: Any = None, keep: bool = False, **_: Any) -> Flow:
    name, dtype, terms = context.node.target.overloadpacket.__name__, context.result.dtype, context.terms
    keep = _.get("keepdim", keep)
    if name == "amax" and keep and len(x.axes) == 2 and len(dims) == 1 and x.axis_at(dims[0]):
        return attention.peak(context, x, dims[0])

    def compute(rows: Cells) -> Cells:
        rows = rows if name.startswith("arg") else cast(terms, rows, dtype)
        if (
            name == "sum"
            and rows.shape[1] <= 64
            and (found := folded_sum(terms, rows.T, [1] * rows.shape[1])) is not None
        ):
            return found[:, None]
        return _rows(context, name, [rows], 1, dtype, lambda values: getattr(torch, name)(values, -1))

    return _over(context, [x], dims, keep, compute, "reduces")


def extreme(context: Context, x: Flow, dim: Any = None, keep: bool = False) -> Any:
    """`max` and `min`, which along one axis give the place too."""
    name = context.node.target.overloadpacket.__name__
    if name == "max" and keep and len(x.axes) == 2 and x.axis_at(dim):
        return [attention.peak(context, x, dim), None]

    def compute(rows: Cells) -> list[Cells]:
        kinds = {f"a{name}": context.result.dtype, f"arg{name}": torch.int64}
        return [_rows(context, k, [rows], 1, dtype, partial(getattr(torch, k), dim=-1)) for k, dtype in kinds.items()]

    results = _over(context, [x], dim, keep, compute, "reduces")
    return results[0] if dim is None else results


def variance(
    context: Context, x: Flow, dims: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Flow:
    terms, less = context.terms, 1 if correction is None else correction

    def mean(rows: Cells) -> Cells:
        return _rows(context, "mean", [rows], 1, torch.float32, partial(torch.mean, dim=-1))

    def compute(rows: Cells) -> Cells:
        centred = pointwise(terms, "sub", rows, mean(rows))
        return pointwise(
            terms, "mul", mean(pointwise(terms, "mul", centred, centred)), rows.shape[1] / (rows.shape[1] - less)
        )

    return _over(context, [x], dims, keepdim, compute, "takes a variance")


def vector_norm(context: Context, x: Flow, order: float = 2, dims: Any = None, keep: bool = False, **_: Any) -> Flow:
    terms = context.terms
    if not 0 < order <= math.inf:
        raise Refusal(f"takes a norm of order {order}, which has no rule")

    def compute(rows: Cells) -> Cells:
        rows, kind = rows if order == 2 else pointwise(terms, "abs", rows), "amax" if order == math.inf else "sum"
        powers = rows if order in (1, math.inf) else pointwise(terms, "pow", rows, order)
        total = _rows(context, kind, [powers], 1, torch.float32, partial(getattr(torch, kind), dim=-1))
        if order in (1, math.inf):
            return total
        return pointwise(terms, "sqrt", total) if order == 2 else pointwise(terms, "pow", total, 1 / order)

    return _over(context, [x], dims, keep, compute, "takes a norm")


def softmax(context: Context, x: Flow, dim: int, *_: Any) -> Flow:
    name = context.node.target.overloadpacket.__name__.removeprefix("_")
    if name == "softmax" and len(x.axes) == 2 and x.axis_at(dim):
        return attention.weights(context, x, dim)
    return _softmax(context, name, x, dim)


def _softmax(context: Context, name: str, x: Flow, dim: int) -> Flow:
    def compute(rows: Cells) -> Cells:
        return _rows(context, name, [rows], rows.shape[1], torch.float32, partial(getattr(torch, name), dim=-1))

    return _over(context, [x], dim, True, compute, "takes a softmax")


def scan(context: Context, x: Flow, dim: int, **_: Any) -> Flow:
    name, dtype, terms = context.node.target.overloadpacket.__name__, context.result.dtype, context.terms
    function = partial(getattr(torch, name), dtype=dtype)
    if not x.axis_at(dim):
        return _over(
            context,
            [x],
            dim,
            True,
            lambda rows: _rows(
                context, name, [cast(terms, rows, dtype)], rows.shape[1], dtype, partial(function, dim=-1)
            ),
            "",
        )
    if terms.is_dynamic(x.cells):
        raise Refusal(f"is a scan ({name}) along time over values that depend on the tokens, which is no finite window")
    if len(x.axes) != 1 or x.cells.shape[dim] != 1:
        raise Refusal(MIXES)
    x = context.exact(x)
    rows = terms.values(x.cells, (torch.arange(context.limit),)).expand(context.limit, *x.cells.shape)
    return replace(x, cells=terms.table(function(rows, 0)))


def top(context: Context, x: Flow, count: int | None, dim: int = -1, largest: bool = True, *_: Any) -> list[Flow]:
    def compute(rows: Cells) -> list[Cells]:
        size = count or rows.shape[1]
        return [
            _rows(
                context,
                "top",
                [rows],
                size,
                dtype,
                lambda v, i=i: v.topk(size, -1, largest)[i],
                output=i,
                largest=largest,
            )
            for i, dtype in enumerate((context.result.dtype, torch.int64))
        ]

    return _over(context, [x], dim, True, compute, "ranks")


def sort(context: Context, x: Flow, dim: int = -1, descending: bool = False, **_: Any) -> list[Flow]:
    return top(context, x, None, dim, descending)


def layer_norm(context: Context, x: Flow, shape: Sequence[int], weight: Any = None, *rest: Any) -> Flow:
    name = context.node.target.overloadpacket.__name__
    bias, epsilon, *_ = (None, *rest, None) if name == "rms_norm" else (*rest, *(None, 1e-5)[len(rest) :])
    if isinstance(weight, Flow) or isinstance(bias, Flow):
        raise Refusal("has a norm whose weight depends on the input; multiply after the norm instead")
    weight, bias = (None if value is None else value.flatten() for value in (weight, bias))
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    compute = partial(norm, context.terms, name, weight=weight, bias=bias, epsilon=epsilon)
    return _over(context, [x], range(-len(shape), 0), True, compute, "normalises")


def group_norm(context: Context, x: Flow, weight: Any, bias: Any, *sizes: Any) -> list[Any]:
    terms, (*_, groups, epsilon) = context.terms, sizes

    def compute(rows: Cells) -> Cells:
        y = norm(terms, "layer_norm", rows.reshape(len(rows) * groups, -1), None, None, epsilon)
        y = y.reshape(len(rows), x.cells.shape[1], -1)
        for name, value in (("mul", weight), ("add", bias)):
            y = y if value is None else pointwise(terms, name, y, terms.constant(value[:, None]))
        return y.flatten(1)

    return [_over(context, [x], range(1, rank(x)), True, compute, "normalises"), None, None]


def apply_linear(context: Context, x: Value, weight: Value, bias: Value | None = None) -> Flow:
    if isinstance(weight, Tensor) and weight.dim() == 2 and not isinstance(bias, Flow):
        return _over(context, [x], -1, True, partial(linear, context.terms, weight=weight, bias=bias), "projects")
    product = matmul(context, x, weight if rank(weight) == 1 else transposed(weight))
    return product if bias is None else broadcast(context, partial(pointwise, context.terms, "add"), [product, bias])


def transposed(x: Value) -> Value:
    if isinstance(x, Tensor):
        return x.mT
    last = rank(x) - 1
    places = {last: last - 1, last - 1: last}
    return x.moved(lambda cells: cells.mT, [axis._replace(dim=places.get(axis.dim, axis.dim)) for axis in x.axes])


def addmm(context: Context, bias: Value, x: Value, weight: Value, *, beta: float = 1, alpha: float = 1) -> Flow:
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


def matmul(context: Context, a: Value, b: Value) -> Flow:
    terms = context.terms
    if isinstance(b, Tensor) and b.dim() == 1:
        return _over(context, [a], -1, False, partial(linear, terms, weight=b[None]), "projects")
    if min(rank(a), rank(b)) < 2:
        raise Refusal("multiplies a vector by a matrix of tokens, which has no rule")
    if (isinstance(a, Flow) and a.axis_at(-1)) or (isinstance(b, Flow) and b.axis_at(-2)):
        assert isinstance(a, Flow) and isinstance(b, Flow)
        return (
            attention.combined(context, a, b)
            if len(a.axes) > len(b.axes)
            else transposed(attention.combined(context, transposed(b), transposed(a)))
        )  # type: ignore[return-value,arg-type]
    if isinstance(a, Flow) and isinstance(b, Flow):
        pairs = a.axis_at(-2) and b.axis_at(-1) and len(a.axes + b.axes) == 2
        if pairs and terms.is_dynamic(a.cells) and terms.is_dynamic(b.cells):
            return attention.scores(context, a, b)
    if isinstance(a, Tensor) and isinstance(b, Flow):
        return transposed(matmul(context, transposed(b), a.mT))  # type: ignore[return-value]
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
        term = Term("matmul", args, context.result.dtype, {}, torch.matmul)
        return terms.add(term, (*batch, x.shape[-2], y.shape[-1]), "matmul")

    return context.per_token(compute, [a, b], [(most - rank(x)).__add__ for x in (a, b)])


def scaled_dot_product_attention(
    context: Context,
    q: Flow,
    k: Flow,
    v: Flow,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Flow:
    terms = context.terms
    if dropout:
        raise Refusal("applies dropout in evaluation mode; pass dropout_p=0 unless the module is training")
    if not all(isinstance(x, Flow) for x in (q, k, v)) or not isinstance(scale, int | float | None):
        raise Refusal(
            LENGTH
            if isinstance(k, Flow) and isinstance(q, Flow)
            else "attends with constant queries or keys, which has no rule"
        )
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
    return matmul(context, _softmax(context, "softmax", x, -1), v)


def embedding(context: Context, table: Value, index: Value, *_: Any, **__: Any) -> Flow:
    return indexed(context, table, [index])


def index_select(context: Context, x: Value, dim: int, index: Value) -> Flow:
    return indexed(context, x, [None] * (dim % rank(x)) + [index])


def indexed(context: Context, x: Value, indices: Sequence[Value | None]) -> Any:
    """`x[indices]`. Along time, an index must be each token's own position."""
    terms, dims = context.terms, [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if isinstance(x, Flow) and len(dims) == 1 and x.axis_at(dims[0]) and isinstance(given[0], Tensor):
        if given[0].tolist() not in ([-1], [0]):
            raise Refusal(f"{AHEAD}: it takes the tokens at fixed places")
        return time_axis.cut(context, x, dims[0], *((-1, None) if given[0] else (0, 1)), 1, True)
    if any(isinstance(index, Tensor) and index.dtype == torch.bool for index in given):
        raise Refusal("indexes with a boolean mask, which has no rule")
    most = max(map(rank, given))
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    places = [(start + most - rank(index)).__add__ for index in given]

    def arranged(values: Tensor) -> Tensor:
        """From [*index, *rest] to torch's order."""
        return values.movedim(list(range(most)), list(range(start, start + most)))

    if isinstance(x, Flow) and any(map(x.axis_at, dims)) and not terms.is_dynamic(x.cells) and len(x.axes) == 1:
        x = _table_read_in_place(context, x, dims, given)
    if isinstance(x, Tensor):
        table = x.movedim(dims, list(range(len(dims))))
        sizes, table = table.shape[: len(dims)], table.flatten(0, len(dims) - 1)
        return context.per_token(
            lambda *index: arranged(lookup(terms, table, _flat(context, index, sizes))), given, places
        )
    timed = [x.axis_at(dim) is not None for dim in dims]
    for index in (index for index, along in zip(given, timed, strict=True) if along):
        if (
            not isinstance(index, Flow)
            or not _is_position(context, index)
            or x.cells.shape[dims[timed.index(True)]] != 1
        ):
            raise Refusal(f"{AHEAD}, or may: it indexes the time axis with other than each token's own position")
    kept = [dim for dim in range(rank(x)) if dim not in dims]
    own = {dim: at + most * (at >= start) for at, dim in enumerate(kept)}
    own |= {
        dim: at(index.axes[0].dim) for dim, along, index, at in zip(dims, timed, given, places, strict=True) if along
    }  # type: ignore[union-attr]
    source = replace(
        x, axes=tuple(given[dims.index(a.dim)].axes[0]._replace(dim=a.dim) if a.dim in dims else a for a in x.axes)
    )  # type: ignore[union-attr]

    def compute(cells: Cells, *index: Cells) -> Cells:
        cells = cells.movedim(dims, list(range(len(dims))))
        index = tuple(
            terms.constant(torch.zeros_like(i)) if along else i for i, along in zip(index, timed, strict=True)
        )
        flat, cells = _flat(context, index, cells.shape[: len(dims)]), cells.flatten(0, len(dims) - 1)
        if (known := terms.fixed(flat)) is not None:
            return arranged(cells[known])
        rows = cells.reshape(len(cells), -1).T
        picked = _picked(context, rows, flat.flatten().expand(len(rows), -1))
        return arranged(picked.T.reshape(*flat.shape, *cells.shape[1:]))

    return context.per_token(compute, [source, *given], [own.__getitem__, *places])


def _is_position(context: Context, index: Flow) -> bool:
    if context.terms.is_dynamic(index.cells) or len(index.axes) != 1:
        return False
    places = torch.arange(context.limit)
    values = context.terms.values(context.exact(index).cells.flatten(), (places,))
    return bool((values == places[:, None]).all())


def _table_read_in_place(context: Context, x: Flow, dims: list[int], given: list[Value]) -> Value:
    """A table of positions that is indexed by positions is just a constant, as long as no index passes its own."""
    index = given[dims.index(x.axes[0].dim)]
    if not isinstance(index, Flow) or not _is_position(context, index) or x.cells.shape[x.axes[0].dim] != 1:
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


def _picked(context: Context, rows: Cells, index: Cells) -> Cells:
    if (known := context.terms.fixed(index)) is not None:
        return rows.gather(1, known)
    dtype = context.terms.owners(rows)[0].dtype
    return _rows(context, "gather", [rows, index], index.shape[1], dtype, lambda values, at: values.gather(-1, at))


def gather(context: Context, x: Value, dim: int, index: Value, **_: Any) -> Flow:
    if isinstance(x, Flow) and x.axis_at(dim):
        raise Refusal(f"{AHEAD}, or may: it gathers along the time axis")

    def compute(cells: Cells, at: Cells) -> Cells:
        cells, at = cells.movedim(dim, -1), at.movedim(dim, -1)
        cells = cells[tuple(map(slice, at.shape[:-1]))].expand(*at.shape[:-1], -1)
        picked = _picked(context, cells.reshape(-1, cells.shape[-1]), at.reshape(-1, at.shape[-1]))
        return picked.reshape(at.shape).movedim(-1, dim)

    return context.per_token(compute, [x, index], [int, int])


def scatter(context: Context, x: Value, dim: int, index: Value, source: Any) -> Flow:
    name, dtype = context.node.target.overloadpacket.__name__, context.result.dtype
    values = [x, index] + [source] * isinstance(source, Flow | Tensor)

    def compute(rows: Cells, at: Cells, given: Cells | None = None) -> Cells:
        given = context.terms.constant(source, dtype).expand(at.shape) if given is None else given[:, : at.shape[1]]
        return _rows(context, name, [rows, at, given], rows.shape[1], dtype, lambda a, b, c: getattr(a, name)(-1, b, c))

    return _over(context, values, dim, True, compute, "scatters")


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "sum"), reduction),
    **dict.fromkeys(("bmm", "matmul", "mm"), matmul),
    **dict.fromkeys(("cumprod", "cumsum"), scan),
    **dict.fromkeys(("_log_softmax", "_softmax"), softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), layer_norm),
    **dict.fromkeys(("max", "min"), extreme),
    **dict.fromkeys(("scatter", "scatter_add"), scatter),
    **dict.fromkeys(("elu", "gelu", "hardtanh", "leaky_relu", "polar", "softplus", "where"), elementwise),
    **{rule.__name__: rule for rule in (addmm, embedding, gather, index_select, scaled_dot_product_attention, sort)},
    "index": indexed,
    "linalg_vector_norm": vector_norm,
    "linear": apply_linear,
    "native_group_norm": group_norm,
    "topk": top,
    "var": variance,
}
