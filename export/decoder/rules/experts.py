"""Rules for a product whose matrix each token picks from a stack: a mixture of experts (MoE)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import Refusal
from ..arithmetic import cast
from ..ir import Cells, Term, Terms
from ..time_tensor import Context, TimeTensor, Value


def _indexed(terms: Terms, x: Cells, ids: Cells, weight: Tensor) -> Cells:
    """[slots, outputs], from x [1 or slots, inputs], ids [slots] and `weight` [experts, outputs, inputs]."""
    args = [x[:1] if bool((x == x[0]).all()) else x, cast(terms, ids, torch.int64)]
    return terms.add(Term("experts", args, torch.float32, {"weight": weight}), (len(ids), weight.shape[1]))


def experts(context: Context, x: TimeTensor, ids: Value, weight: Value) -> TimeTensor:
    if not isinstance(weight, Tensor):
        raise Refusal("has experts whose weights depend on the tokens, which has no rule")

    def compute(rows: Cells, chosen: Cells) -> Cells:
        return torch.stack([_indexed(context.terms, *pair, weight) for pair in zip(rows, chosen, strict=True)])

    return context.per_token(compute, [x, ids], [int, int])


def by_picked_weights(terms: Terms, x: Cells, y: Cells) -> Cells | None:
    """x [n, rows, inputs] times y [n, inputs, columns], if y is `stack[ids]` and the ids come from a `topk`."""
    term = terms.only(y)
    if term is None or term.kind != "lookup" or term.data["table"].dim() != 3 or x.shape[1] != 1:
        return None
    ids, stack = term.args[0], term.data["table"]
    if not stack.is_floating_point() or any(owner.kind not in ("top", "argmax") for owner in terms.owners(ids)):
        return None
    slots, *places = torch.unravel_index(y - term.base, (len(ids), *stack.shape[1:]))
    for (outputs, inputs), weight in ((places, stack), (places[::-1], stack.mT)):
        whole = weight.shape[2] == y.shape[1] and bool((inputs == torch.arange(y.shape[1])[:, None]).all())
        if whole and bool(((slots == slots[:, :1]) & (outputs == outputs[:, :1])).all()):
            rows = x[:1, 0].repeat(len(ids), 1)
            rows[slots[:, 0]] = x
            if bool((rows[slots[:, 0]] == x).all()):
                return _indexed(terms, rows, ids, weight)[slots[:, :1], outputs[:, :1]]
    return None


RULES: dict[str, Callable[..., Any]] = {"experts": experts}
