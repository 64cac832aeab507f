"""What stands in for torch's own code while a module is traced, where that code cannot be traced at every shape.

Each gives what the original gives in inference. The gate's reference runs without them, and so checks them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.overrides import TorchFunctionMode

from mdha.errors import InputError

from .packed import Require, padded_in_place_of_packed

_FAKE_QUANTISERS = (FakeQuantize, FusedMovingAvgObsFakeQuantize, _LearnableFakeQuantize)


@contextmanager
def frozen_fake_quantisation(module: nn.Module) -> Iterator[None]:
    """torch's own reads its switches out of tensors on each call. They are read once here, before the trace."""
    with ExitStack() as stack:
        for part in module.modules():
            if type(part).forward in [kind.forward for kind in _FAKE_QUANTISERS]:
                stack.enter_context(patch.dict(vars(part), forward=_rounding(part)))
        yield


def refuse_observers(module: nn.Module) -> None:
    for name, part in module.named_modules():
        switch = "static_enabled" if isinstance(part, _LearnableFakeQuantize) else "observer_enabled"
        if isinstance(part, _FAKE_QUANTISERS) and getattr(part, switch) and part.fake_quant_enabled:
            raise InputError(
                f"the observer of {name} is on, so each call would move its scale; freeze it first, "
                "as with model.apply(torch.ao.quantization.disable_observer)"
            )


def _rounding(part: Any) -> Any:
    if not part.fake_quant_enabled:
        return lambda x: x
    learnt = isinstance(part, _LearnableFakeQuantize)
    limits = part if learnt else part.activation_post_process
    scale, zero = part.scale.detach().float(), part.zero_point.detach().float().round()
    if learnt:
        symmetric = part.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
        scale, zero = scale.clamp(min=part.eps), (zero * (not symmetric)).clamp(limits.quant_min, limits.quant_max)
    settings = scale, 1 / scale, limits.quant_min - zero, limits.quant_max - zero

    def forward(x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 1 - part.ch_axis % x.dim()) if len(scale) > 1 else []
        step, inverse, low, high = (setting.view(shape) for setting in settings)
        return (x * inverse).round().maximum(low).minimum(high) * step

    return forward


@contextmanager
def for_whole_sequences(module: nn.Module) -> Iterator[None]:
    """Those of use only without state. Where an original would raise, the trace gets a check."""
    checks: list[tuple[Tensor, str]] = []

    def require(holds: Tensor, otherwise: str) -> None:
        checks.append((holds.all(), otherwise))

    with (
        _Functions(require),
        patch.object(nn.TransformerEncoder, "forward", _encode),
        padded_in_place_of_packed(module, require),
    ):
        yield
    for holds, otherwise in checks:  # Here they are outside any subgraph.
        torch._assert_async(holds, otherwise)


_encode_densely = nn.TransformerEncoder.forward


def _encode(self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    """In inference, torch drops the padding if all of it is on the right, and puts zeros there before the last norm."""
    given = src_key_padding_mask
    if not getattr(self, "use_nested_tensor", False) or src.dim() != 3 or given is None or mask is not None:
        return _encode_densely(self, src, mask, given, is_causal)
    padding = given != 0 if given.dtype != torch.bool else given
    on_the_right = torch.arange(src.shape[1]) >= (~padding).sum(1, keepdim=True)
    dropped = on_the_right
    if getattr(self, "mask_check", True):
        dropped = on_the_right & (on_the_right == padding).all()
        on_the_right = padding
    hidden = on_the_right if given.dtype == torch.bool else given.masked_fill(dropped, -torch.inf)
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=hidden)
    src = src.masked_fill(dropped[..., None], 0)
    return src if self.norm is None else self.norm(src)


class _Functions(TorchFunctionMode):
    def __init__(self, require: Require) -> None:
        super().__init__()
        self._require = require

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, found = getattr(func, "__name__", ""), kwargs or {}, None
        if name.startswith(("adaptive_avg_pool", "adaptive_max_pool")) and name.endswith("d"):
            found = _pooled(int(name[-2]), "max" in name, *args, **kwargs)
        elif name == "one_hot":
            found = _one_hot(self._require, *args, **kwargs)
        elif name.rstrip("_") in ("index_add", "index_copy", "index_reduce"):  # They become one that wraps around.
            self._require((args[2] if args[2:] else kwargs["index"]) >= 0, f"an index of {name} is negative")
        elif name in ("div", "divide") and kwargs.get("rounding_mode") and "out" not in kwargs:
            found = _quotient(*args, **kwargs)
        elif name == "scaled_dot_product_attention":
            found = _attention(*args, **kwargs)
        return func(*args, **kwargs) if found is None else found


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Tensor | None:
    """ONNX's takes [batch, heads, length, size] alone."""
    if query.dim() == key.dim() == value.dim() == 4:
        return None
    lead = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))

    def with_heads(x: Tensor) -> Tensor:
        x = x.expand(*lead, -1, -1)
        return x.flatten(1, -3) if len(lead) > 1 else x[:, None] if lead else x[None, None]

    q, k, v = map(with_heads, (query, key, value))
    mask = None if attn_mask is None else with_heads(attn_mask)
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, *rest, **named)
    return result.reshape(*lead, *result.shape[-2:])


def _pooled(rank: int, largest: bool, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    """An axis at a time, with each cell's window as a mask. torch's own takes another path at every size."""
    cells = list(output_size) if isinstance(output_size, tuple | list) else [output_size] * rank
    axes = {axis: n for axis, n in enumerate(cells, input.dim() - rank) if n is not None}
    even = all(isinstance(x, int) for x in (*input.shape[-rank:], *axes.values()))
    if return_indices or (even and not largest and all(input.shape[axis] % n == 0 for axis, n in axes.items())):
        return None
    x = input
    for axis, count in axes.items():
        if isinstance(count, int) and count == 1:
            x = x.amax(axis, keepdim=True) if largest else x.mean(axis, keepdim=True)
            continue
        size, x = x.shape[axis], x.transpose(axis, -1)
        places, edges = torch.arange(size) * count, torch.arange(count)[:, None] * size
        inside = (places + count > edges) & (places < edges + size)
        if largest:
            x = torch.where(inside, x.unsqueeze(-2), -torch.inf).amax(-1)
        else:
            x = x @ (inside.to(x.dtype) / inside.sum(1, keepdim=True)).T
        x = x.transpose(axis, -1)
    return x.contiguous()


def _one_hot(require: Require, input: Tensor, num_classes: int = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes < 0:
        raise InputError("one_hot takes its width from the largest id in each call; pass num_classes")
    require((input >= 0) & (input < num_classes), "an id is outside the classes of one_hot")
    return (input[..., None] == torch.arange(num_classes)).long()


def _quotient(input: Any, other: Any, rounding_mode: str) -> Tensor | None:
    """torch's exporter divides integers as floats, which loses digits and takes a divisor of zero."""
    if any(isinstance(x, float | torch.SymFloat) or torch.is_floating_point(x) for x in _numbers(input, other)):
        return None
    floor = torch.floor_divide(input, other)
    return floor if rounding_mode == "floor" else floor + ((floor < 0) & (input % other != 0)).to(floor.dtype)


def _numbers(*operands: Any) -> list[Any]:
    return [x for x in operands if not isinstance(x, int | torch.SymInt)]
