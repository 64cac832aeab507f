"""transformers' experts as an operator that takes each token's ids, and never copies weights for a token."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .operators import experts


def as_indexed_experts() -> AbstractContextManager[Any]:
    """Every class of experts asks one registry how to run. The gate's reference gets its own loop from there."""
    library = sys.modules.get("transformers.integrations.moe")
    return patch.object(library.ExpertsInterface, "get_interface", lambda *_: _forward) if library else nullcontext()


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        y = experts(x, top_k_index, weight.mT if module.is_transposed else weight)
        return (y + getattr(module, f"{name}_bias")[top_k_index] if module.has_bias else y).flatten(0, 1)

    slots, rows = top_k_index.shape[1], hidden_states[:, None]
    inner = (
        module._apply_gate(project(rows, "gate_up_proj"))
        if module.has_gate
        else module.act_fn(project(rows, "up_proj"))
    )
    results = project(inner.unflatten(0, (-1, slots)), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, top_k_index.flatten())
    weighted = results.unflatten(0, (-1, slots)) * top_k_weights[..., None]
    return reduce(torch.add, weighted.unbind(1)).to(hidden_states.dtype)
