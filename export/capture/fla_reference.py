"""flash-linear-attention's delta rules without a GPU, as the gate's reference.

The scans and the gates are that package's own plain functions. It has none for the L2 norm or for beta's sigmoid.
Nothing here may share code with `scans`, or the gate could not see a fault in it.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mdha.errors import InputError


def _plain(file: str, name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(f"fla.ops.{file}"), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"the reference for fla's kernel is fla.ops.{file}.{name}, which cannot be loaded ({error}); "
            "upgrade flash-linear-attention"
        ) from None
    return function


def plain_delta_rule(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    gives_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What the function named `kernel` gives. Its tensors are [B, T, heads, ...]."""
    rule, heads = "kda" if kernel.endswith("kda") else "gated_delta_rule", v.shape[2]
    q, k = (x.float()[:, :, torch.arange(heads) // (heads // x.shape[2])] for x in (q, k))
    if use_qk_l2norm_in_kernel:  # The kernels add 1e-6 under the root.
        q, k = (x / torch.hypot(x.norm(dim=-1, keepdim=True), torch.tensor(1e-3)) for x in (q, k))
    if g is None:
        g = torch.zeros(v.shape[:3])
    elif use_gate_in_kernel and rule != "kda":
        g = _plain(f"{rule}.gate", "naive_gdn_gate")(g, A_log, dt_bias)
    elif use_gate_in_kernel and lower_bound is None:
        g = _plain("kda.gate", "naive_kda_gate")(g, A_log, dt_bias)
    elif use_gate_in_kernel:
        g = _plain("kda.gate", "naive_kda_lowerbound_gate")(g, A_log, dt_bias, lower_bound)
    if beta is None:
        beta = torch.ones(v.shape[:3])
    if use_beta_sigmoid_in_kernel:
        beta = (2 if allow_neg_eigval else 1) / (1 + torch.exp(-beta.float()))
    results, state = _plain(f"{rule}.naive", f"naive_recurrent_{rule}")(
        q, k, v, g=g, beta=beta, scale=scale, initial_state=initial_state, output_final_state=gives_state
    )
    return results.to(v.dtype), state
