"""What is swapped in torch and in Python while a module is traced. The gate's reference runs with none of it."""

import builtins
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.overrides import TorchFunctionMode

from .places import innermost, own_place
from .substitutes import frozen_fake_quantisation
from .triangles import symbolic_triangles

REAL_VALUES, ANY_LEN = "DataDependent", "len("
"""Remedies, each named by the sign that calls for it. They slow a trace, or change more of Python."""


@contextmanager
def traceable(module: nn.Module, remedies: Collection[str]) -> Iterator[None]:
    """Swaps what reads a tensor's values or pins its size, for no need, with what gives the same result."""
    files = {getattr(type(part).forward, "__globals__", {}).get("__name__") for part in module.modules()}
    patches: list[Any] = [
        _without_fast_path(),
        frozen_fake_quantisation(module),
        # It solves the guards only to word its advice, and fails on those of sizes that come in multiples.
        patch("torch.fx.experimental.symbolic_shapes.DimConstraints.solve", lambda _: None),
        recurrent_at_any_length(),
        symbolic_triangles(),
        patch("torch.nn.modules.transformer._detect_is_causal_mask", _causal_hint),
        patch("torch.max_pool1d", _max_pool1d),
        # By default a node remembers only lines of `forward` methods, and none of the functions that they call.
        patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, frames: innermost(frames)),
    ]
    for file in (sys.modules[name] for name in files if name in sys.modules and not name.startswith("torch.")):
        patches += [] if hasattr(file, "len") else [patch.object(file, "len", _length, create=True)]
    if ANY_LEN in remedies:
        patches.append(patch("builtins.len", _length))
    if REAL_VALUES in remedies:
        patches.append(patch("torch._functorch.config.fake_tensor_propagate_real_tensors", True))
        # Holding each real result to the traced one would pin every size that a stride or an offset depends on.
        compare = "_maybe_infer_fake_kernel_from_pytree_out"
        patches.append(patch.object(FakeTensorMode, compare, lambda _, op, fakes, reals, fake, real: fake))
        # torch leaves a Parameter's real values uninitialised.
        patches.append(patch("torch._subclasses.meta_utils._safe_copy", lambda to, x: to.copy_(x.detach())))
    with ExitStack() as stack:
        for context in patches:
            stack.enter_context(context)
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    """Also where the module's code asks for it: the bundle's precision is the export's choice."""
    with (
        torch.autocast("cpu", enabled=False),
        patch.multiple(torch.autocast, __enter__=lambda self: self, __exit__=lambda *_: None),
    ):
        yield


@contextmanager
def recurrent_at_any_length() -> Iterator[None]:
    """Otherwise torch works out an LSTM's shapes step by step, and takes the length for a constant from there on."""
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        yield


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """torch's fused inference path cannot be traced. It obeys a mask, where the plain one obeys `is_causal`."""
    fast, attend = torch.backends.mha.get_fastpath_enabled(), nn.TransformerEncoderLayer._sa_block

    def by_the_mask(layer: Any, x: Tensor, mask: Tensor | None, padding: Any, is_causal: bool = False) -> Any:
        fused = fast and layer.self_attn.batch_first and layer.activation_relu_or_gelu and x.dim() == 3
        fused = fused and layer.self_attn.num_heads % 2 == 0 and layer.self_attn.in_proj_bias is not None
        return attend(layer, x, mask, padding, is_causal and not (fused and mask is not None))

    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with patch.object(nn.TransformerEncoderLayer, "_sa_block", by_the_mask):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


class TracedData(TorchFunctionMode):
    """A trace loses track of `.data`. A weight already holds what a call writes to it, so that write is left out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and own_place() is not None:
            weight = isinstance(args[0], nn.Parameter)
            return None if len(args) > 1 else args[0].detach().clone() if weight else args[0].detach()
        return func(*args, **kwargs or {})


def _length(x: Any, plain: Any = builtins.len) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.dim() else plain(x)


def _max_pool1d(x: Tensor, *settings: Any, **named: Any) -> Tensor:
    pooled: Tensor = torch.max_pool1d_with_indices(x, *settings, **named)[0]
    return pooled


def _causal_hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Without a hint, torch's Transformer stacks read the mask's values to find one. The mask alone gives the same."""
    return is_causal is True
