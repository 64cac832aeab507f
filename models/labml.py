"""Primer-EZ state dicts from labml-nn, in each of its four convolution forms."""

import math
import re

from torch import Tensor

from mdha.errors import InputError

from .checkpoint import Origin
from .config import DecoderConfig, Taps
from .decoder import Decoder
from .mapping import TapOrder, map_decoder

_EMBEDDING = "src_embed.linear.weight"
_THEIRS, _OURS = "encoder.layers.*.", "layers.*."
_NAMES = {
    "src_embed.linear": "embedding",
    "src_embed.positional_encodings": "positions.weight",
    _THEIRS + "self_attn.output": _OURS + "attention.output",
    _THEIRS + "norm_self_attn": _OURS + "attention_norm",
    _THEIRS + "feed_forward.layer1": _OURS + "feed_forward.up",
    _THEIRS + "feed_forward.layer2": _OURS + "feed_forward.down",
    _THEIRS + "norm_ff": _OURS + "feed_forward_norm",
    "encoder.norm": "norm",
    "generator.projection": "head",
} | {
    f"{_THEIRS}self_attn.{part}.{theirs}": f"{_OURS}attention.{part[0]}{ours}"
    for part in ("query", "key", "value")
    for theirs, ours in (("0.linear", ""), ("1.conv", "_conv"), ("1.kernels", "_conv.weight"))
}


def from_labml(tensors: dict[str, Tensor], heads: int | None) -> Decoder:
    prefix = next((name.removesuffix(_EMBEDDING) for name in tensors if name.endswith(_EMBEDDING)), None)
    if prefix is None:
        raise InputError(
            f"this is not a labml-nn state dict (it has no {_EMBEDDING}); "
            "map other layouts with mdha.models.map_decoder"
        )
    tensors = {name.removeprefix(prefix): value for name, value in tensors.items()}

    def shape(name: str, rank: int) -> tuple[int, ...]:
        if name not in tensors or tensors[name].dim() != rank or not tensors[name].numel():
            raise InputError(f"the checkpoint has no {rank}-dimensional {name}; it is incomplete")
        return tuple(tensors[name].shape)

    vocab_size, width = shape(_EMBEDDING, 2)
    first = "encoder.layers.0.self_attn.query.1."
    efficient = first + "kernels" in tensors
    if efficient:
        kernel_size, kernels = shape(first + "kernels", 2)
    else:
        kernels, _, kernel_size = shape(first + "conv.weight", 3)
    taps: Taps = "per_head" if kernels == width else "single" if kernels == 1 else "shared_heads"
    if taps == "shared_heads" or efficient:
        if heads not in (None, width // kernels):
            raise InputError(f"--heads is {heads}, but the taps show {width // kernels} heads; leave it out")
        heads = width // kernels
    elif heads is None:
        raise InputError("this checkpoint's shapes do not tell its number of heads; pass --heads N")

    config = DecoderConfig(
        vocab_size=vocab_size,
        width=width,
        heads=heads,
        layers=1 + max(int(m[1]) for name in tensors if (m := re.match(r"encoder\.layers\.(\d+)", name))),
        ffn_width=shape("encoder.layers.0.feed_forward.layer1.weight", 2)[0],
        max_length=shape("src_embed.positional_encodings", 3)[0],
        embedding_scale=math.sqrt(width),
        kernel_size=kernel_size,
        taps=taps,
        conv_bias=not efficient,
    )
    transposed = [name for name in _NAMES if name.endswith("kernels")]
    order: TapOrder = "current_first" if efficient else "oldest_first"
    model = map_decoder(tensors, config, _NAMES, transpose=transposed, tap_order=order)
    given = () if taps == "shared_heads" or efficient else (f"{heads} heads",)
    model._origin = Origin("labml-nn's Primer-EZ", ("squared ReLU", *given, "labml-nn's own layers, unchanged"))
    return model
