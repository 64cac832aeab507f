"""Operators of our own, which stand in a trace for code that cannot be traced at every length."""

from collections.abc import Callable

import torch
from torch import Tensor


def plain_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    initial: Tensor | None,
    see: Callable[[int, Tensor], None] = lambda token, state: None,
) -> Tensor:
    """Token by token, as `runtime/graph/recurrence.py` defines it. `see` is shown the state after each.

    q and k are [B, T, heads, K], and v [B, T, heads, V]. `decay` holds logarithms that broadcast to
    [B, T, heads, K, V], and `beta` is [B, T, heads].
    """
    state, results = v.new_zeros(len(v), *k.shape[2:], v.shape[3]), torch.empty(v.shape, dtype=v.dtype)
    state += 0 if initial is None else initial
    for token in range(v.shape[1]):
        key, value = k[:, token, :, None], v[:, token, :, None]
        if decay is not None:
            state *= decay[:, token].exp()
        if beta is not None:
            value = beta[:, token, :, None, None] * (value - key @ state)
        state.addcmul_(key.mT, value)
        results[:, token] = (q[:, token, :, None] @ state)[:, :, 0]
        see(token, state)
    return results


@torch.library.custom_op("mdha::recurrence", mutates_args=())
def recurrence(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, beta: Tensor | None, initial: Tensor | None
) -> Tensor:
    return plain_recurrence(q, k, v, decay, beta, initial)


@torch.library.custom_op("mdha::last_state", mutates_args=())
def last_state(results: Tensor, shape: list[int]) -> Tensor:
    """What a scan returns beside its results. No logits may depend on it, so it has no values."""
    return results.new_full(shape, torch.nan)


@torch.library.custom_op("mdha::experts", mutates_args=())
def experts(x: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
    """[tokens, slots, outputs], from x [tokens, 1 or slots, inputs] and `weight` [experts, outputs, inputs]."""
    x, results = x.expand(*ids.shape, -1), x.new_empty(*ids.shape, weight.shape[1])
    for expert in ids.unique().tolist():
        results[ids == expert] = x[ids == expert] @ weight[expert].T
    return results


@torch.library.custom_op("mdha::round_end", mutates_args=())
def round_end(made: list[Tensor]) -> Tensor:
    """Marks the end of a loop's round in the trace, and keeps all that the round made in it."""
    return torch.zeros(())


@torch.library.custom_op("mdha::looped", mutates_args=())
def looped(rows: list[Tensor], ends: list[Tensor], length: int, dim: int) -> Tensor:
    """A row for every token, of which a loop's three rounds gave `rows`. `loop_folding` replaces it."""
    return torch.stack([*rows, *rows[-1:] * length][:length], dim)


recurrence.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
last_state.register_fake(lambda results, shape: results.new_empty(shape))
experts.register_fake(lambda x, ids, weight: x.new_empty(*ids.shape, weight.shape[1]))
round_end.register_fake(lambda made: torch.empty(()))
looped.register_fake(lambda rows, _, length, dim: rows[2].new_empty(*rows[2].shape[:dim], length, *rows[2].shape[dim:]))
