"""The rule for operators that compute each value by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import LENGTH, Refusal
from ..arithmetic import COMPARISONS, pointwise
from ..ir import Cells
from ..time_tensor import Context, TimeTensor, Value
from .fused_attention import rescaled

_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum"}


def rank(x: Value) -> int:
    return (x.cells if isinstance(x, TimeTensor) else x).dim()


def broadcast(context: Context, compute: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`compute` gets cells for the tensors among `values`, whose shapes broadcast, and the numbers as they are."""
    tensors = [x for x in values if isinstance(x, TimeTensor | Tensor)]
    if not all(isinstance(x, TimeTensor | Tensor | int | float | None) for x in values):
        raise Refusal(LENGTH)

    def filled(*cells: Cells) -> Any:
        given = iter(cells)
        return compute(*(next(given) if isinstance(x, TimeTensor | Tensor) else x for x in values))

    most = max(map(rank, tensors))
    return context.per_token(filled, tensors, [(most - rank(x)).__add__ for x in tensors])


def elementwise(context: Context, *args: Any, alpha: Any = 1, **options: Any) -> TimeTensor:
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
            defaults: list[Any] = [-1, 1] if name == "hardtanh" else [None, None]
            x, *bounds = (*cells, *defaults[len(cells) - 1 :])
            for side, bound in zip(("maximum", "minimum"), bounds, strict=True):
                x = x if bound is None else pointwise(terms, side, x, bound, within=within)
            return x
        if name == "polar":
            parts = (pointwise(terms, "mul", cells[0], pointwise(terms, f, cells[1])) for f in ("cos", "sin"))
            return torch.complex(*(part.double() for part in parts))
        if name in ("mul", "div") and context.mixed and not options and all(isinstance(x, Tensor) for x in cells):
            for pair in (cells, cells[::-1])[: 1 + (name == "mul")]:
                if (attended := rescaled(context, name, *pair)) is not None:
                    return attended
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


def nan_to_num(context: Context, x: TimeTensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> TimeTensor:
    """Scores and attention weights are finite where they count, and a hidden score stays hidden."""
    terms, most = context.terms, torch.finfo(torch.float32).max
    if neginf is None and all(term.scored for term in terms.owners(x.cells)):
        return x

    def compute(cells: Cells) -> Cells:
        result = pointwise(terms, "where", pointwise(terms, "isnan", cells), nan or 0.0, cells)
        for infinity, value, default in ((torch.inf, posinf, most), (-torch.inf, neginf, -most)):
            found = pointwise(terms, "eq", cells, infinity)
            result = pointwise(terms, "where", found, default if value is None else value, result)
        return result

    return broadcast(context, compute, [x])


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("elu", "gelu", "hardtanh", "leaky_relu", "polar", "softplus", "where"), elementwise),
    "nan_to_num": nan_to_num,
}
