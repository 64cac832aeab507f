"""Loading someone else's state dict into one of our architectures."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor

from mdha.errors import InputError

from .checkpoint import Architecture, Origin
from .config import DecoderConfig, StackConfig
from .decoder import Decoder
from .tensor_files import some, unwrapped

Model = TypeVar("Model", bound=Architecture)
TapOrder = Literal["oldest_first", "current_first"]
FusedOrder = Literal["qkv", "per_head"]


def map_decoder(
    state_dict: Mapping[str, Tensor],
    config: DecoderConfig,
    rename: Mapping[str, str],
    *,
    transpose: Sequence[str] = (),
    ignore: Sequence[str] = (),
    zeros: Sequence[str] = (),
    tap_order: TapOrder = "oldest_first",
    fused_order: FusedOrder = "qkv",
) -> Decoder:
    """A `Decoder` with the weights in `state_dict`. A missing or unused tensor is an error.

    `rename` maps their names to ours (docs/own-models.md lists ours). A name stands for a tensor or a
    whole module, and `*` for a layer number. `transpose` names their matrices that are stored
    [in, out] or [taps, channels], and `ignore` their tensors that are no weights, such as masks.
    `zeros` names our biases that their model lacks. `fused_order` is "per_head" where a fused
    projection holds Q, K and V head by head.
    """
    if tap_order not in ("oldest_first", "current_first"):
        raise InputError(f"tap_order must be 'oldest_first' or 'current_first', not {tap_order!r}")
    if fused_order not in ("qkv", "per_head"):
        raise InputError(f"fused_order must be 'qkv' or 'per_head', not {fused_order!r}")
    tensors = renamed(unwrapped(state_dict), rename, transpose, ignore)
    model = assembled(Decoder._empty(config), tensors, zeros, tap_order, fused_order)
    model._origin = Origin("the mapped model", _assumed(config, tap_order))
    return model


def _assumed(config: DecoderConfig, tap_order: TapOrder) -> tuple[str, ...]:
    """The settings that no tensor's shape confirms."""
    activations = {
        "squared_relu": "squared ReLU",
        "relu": "ReLU",
        "gelu": "GELU",
        "gelu_tanh": "tanh GELU",
        "silu": "SiLU",
    }
    norm = "RMSNorm" if config.norm == "rms" else "LayerNorm"
    phrases = [
        activations[config.activation],
        f"{config.heads} heads",
        f"{config.norm_placement}-norm {norm} with eps {config.norm_eps:g}",
        f"scores scaled by {config._scale:.4g}",
        f"embeddings scaled by {config.embedding_scale:.4g}",
    ]
    if config.positions != "learned":
        phrases.append(f"{config.positions.replace('none', 'no')} positions")
    if config.conv != "none":
        phrases.append(f"taps stored {tap_order.replace('_', ' ')}")
    return tuple(phrases)


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(re.escape(pattern).replace(r"\*", r"(\d+)") + r"(?P<rest>\..+)?", name)


def _among(patterns: Iterable[str], name: str) -> bool:
    return any(_match(pattern, name) for pattern in patterns)


def renamed(
    tensors: Mapping[str, Tensor],
    rename: Mapping[str, str],
    transpose: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> dict[str, Tensor]:
    result, unused = {}, []
    patterns = sorted(rename, key=len, reverse=True)  # the most specific name wins
    for name, value in tensors.items():
        if _among(ignore, name):
            continue
        found = next(((p, match) for p in patterns if (match := _match(p, name))), None)
        if found is None:
            unused.append(name)
            continue
        pattern, match = found
        target = rename[pattern].replace("*", match[1] or "") + (match["rest"] or "")
        if target in result:
            raise InputError(f"two tensors map to {target}; the second is {name}")
        result[target] = value.T if value.dim() == 2 and _among(transpose, name) else value
    if unused:
        raise InputError(f"the checkpoint has tensors that map to nothing in the model: {some(unused)}")
    return result


def assembled(
    model: Model,
    tensors: dict[str, Tensor],
    zeros: Sequence[str] = (),
    tap_order: TapOrder = "oldest_first",
    fused_order: FusedOrder = "qkv",
) -> Model:
    """Fills an empty model from tensors that already have our names."""
    config, wanted = model.config, model.state_dict()
    for name, value in tensors.items():
        if re.search(r"\.(\w_)?conv\.weight$", name):
            value = value.reshape(-1, 1, value.shape[-1])
            value = value.flip(-1) if tap_order == "current_first" else value
        elif name == "positions.weight":
            value = value.reshape(-1, value.shape[-1])
        if fused_order == "per_head" and re.search(r"\.(qkv|conv)\.", name):
            value = _grouped_by_projection(name, value, config)
        tensors[name] = value
    for name in wanted:
        if match := re.fullmatch(r"(.*\.attention\.)(qkv|conv)(\.\w+)", name):
            _fuse(tensors, match, config, zeros)
        if name not in tensors and _among(zeros, name):
            tensors[name] = torch.zeros(wanted[name].shape)
    head, embedding = tensors.get("head.weight"), tensors.get("embedding.weight")
    if "head.weight" not in wanted and head is not None and embedding is not None:
        if not torch.equal(head, embedding):
            raise InputError("tie_head is set, but the head's weight differs from the embedding")
        del tensors["head.weight"]
    return model._assign(tensors, "the checkpoint")


def _grouped_by_projection(name: str, value: Tensor, config: StackConfig) -> Tensor:
    if len(value) != 3 * config.heads * config._head_size:
        raise InputError(f"fused_order is 'per_head', but {name} does not hold Q, K and V for each head")
    return value.unflatten(0, (config.heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def _fuse(tensors: dict[str, Tensor], match: re.Match[str], config: StackConfig, zeros: Sequence[str]) -> None:
    """Packs separate Q, K and V tensors into the one tensor that `match` names."""
    prefix, kind, suffix = match.groups()
    sizes = config._projections
    if kind == "conv":
        parts = {f"{prefix}{part}_conv{suffix}": 0 for part in sizes if part in config.conv_on}
    else:
        parts = {f"{prefix}{part}{suffix}": size for part, size in sizes.items()}
    present = [name for name in parts if name in tensors]
    if not present or match[0] in tensors:
        return
    like = tensors[present[0]]
    for name, size in parts.items():
        if name not in tensors and not _among(zeros, name):
            raise InputError(f"the checkpoint has nothing for {name}; the checkpoint is incomplete")
        value = tensors.setdefault(name, like.new_zeros(size or len(like), *like.shape[1:]))
        if value.shape[1:] != like.shape[1:] or (size and len(value) != size):
            raise InputError(f"the checkpoint: {name} has shape {list(value.shape)}, which fits no config")
    tensors[match[0]] = torch.cat([tensors.pop(name) for name in parts])
