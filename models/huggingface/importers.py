"""GPT-2, Llama and ViT in our own classes, given identity convolutions."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mdha.errors import InputError, brief

from ..checkpoint import Architecture, Origin
from ..config import DecoderConfig, VisionConfig
from ..convolution import TokenConv
from ..decoder import Decoder
from ..mapping import assembled, renamed
from ..vision import VisionTransformer
from .images import image_fields
from .pretrained import Pretrained, open_pretrained, read_config, weights_of
from .repository import Repository, quiet
from .tokenizer import check_texts

Tensors = dict[str, Tensor]
Imported = tuple[Architecture, Tensors, list[str]]
"""An empty model, the tensors under our names, and the biases that the original does not have."""

_ACTIVATIONS = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
    "squared_relu": ("relu2", "squared_relu"),
}
_PROBE_LENGTH = 48
_PROBE_TOLERANCE = 1e-3  # Of the largest logit. Rounding stays below a tenth of this.


def load_imported(source: str | os.PathLike[str]) -> Architecture:
    # The config comes first, so that an unsupported model is refused before its weights arrive.
    _importer(read_config(weights_of(Repository.of(source, False))))
    return imported(open_pretrained(source))


def imported(pretrained: Pretrained) -> Architecture:
    """The same function in our classes, or an error."""
    model, tensors, zeros = _importer(pretrained.module.config)(pretrained)
    for name, module in model.named_modules():
        if isinstance(module, TokenConv):
            tensors[f"{name}.weight"] = module.identity()
    assembled(model, tensors, [*zeros, "layers.*.attention.conv.bias"])
    _check(model, pretrained)
    model.tokenizer, model._chat = pretrained.text.tokenizer, pretrained.text.chat
    model._generation = pretrained.text.generation
    if (core := pretrained.text.tokenizer) is not None:
        check_texts(pretrained.text.original, lambda text: core.encode(text).ids)
    model._origin = Origin(f"transformers' {type(pretrained.module).__name__}")
    return model


def _importer(config: Any) -> Callable[[Pretrained], Imported]:
    importers = {"gpt2": _gpt2, "llama": _llama, "vit": _vit}
    if config.model_type not in importers:
        raise InputError(
            f"model_type {config.model_type!r} cannot be imported into mdha's classes, as {', '.join(importers)} can; "
            "a language model exports without them, from the same SOURCE"
        )
    return importers[config.model_type]


@torch.no_grad()
def _check(model: Architecture, pretrained: Pretrained) -> None:
    """Catches a setting that transformers obeys and we do not know of."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if isinstance(config, VisionConfig):
        probe = torch.randn(1, config.channels, config.image_size, config.image_size, generator=generator)
    else:
        assert isinstance(config, DecoderConfig)
        probe = torch.randint(config.vocab_size, (1, min(config.max_length, _PROBE_LENGTH)), generator=generator)
    name, source = type(pretrained.module).__name__, pretrained.repository
    try:
        with quiet():
            theirs = (pretrained.unmerged or pretrained.module)(probe)[0]
    except Exception as error:  # a config that transformers loads may still fail in any way
        raise InputError(f"transformers loads {source}, but its {name} does not run: {brief(error)}") from error
    gap = float((model(probe) - theirs).abs().max() / theirs.abs().max().clamp(min=1e-6))
    if not gap <= _PROBE_TOLERANCE:
        raise InputError(
            f"mdha's {type(model).__name__} departs from the {name} of {source} by {gap:.1e} of the largest logit, "
            "so that model does something that ours cannot describe; export the transformers module itself"
        )


def activation(theirs: str) -> Any:
    for ours, names in _ACTIVATIONS.items():
        if theirs in names:
            return ours
    raise InputError(f"the activation {theirs!r} cannot be imported; mdha's classes have {', '.join(_ACTIVATIONS)}")


def _per_layer(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{prefix}.*.{theirs}": f"layers.*.{ours}" for theirs, ours in names.items()}


def _text_fields(pretrained: Pretrained) -> dict[str, Any]:
    module = pretrained.module
    return {
        "vocab_size": pretrained.vocab_size,
        "max_length": pretrained.max_length,
        "eos_ids": pretrained.text.eos_ids,
        # transformers unties a head whose stored weight differs, whatever the config says.
        "tie_head": module.get_output_embeddings().weight is module.get_input_embeddings().weight,
        "head_bias": False,
    }


def gpt2_fields(config: Any) -> dict[str, Any]:
    for name in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, name, False):
            raise InputError(f"models with {name} set cannot be imported")
    return {
        "width": config.n_embd,
        "heads": config.n_head,
        "layers": config.n_layer,
        "ffn_width": config.n_inner,
        "activation": activation(config.activation_function),
        "norm_eps": config.layer_norm_epsilon,
        "attention_scale": None if config.scale_attn_weights else 1.0,
    }


def gpt2_tensors(tensors: Tensors) -> Tensors:
    layer = {
        "ln_1": "attention_norm",
        "attn.c_attn": "attention.qkv",
        "attn.c_proj": "attention.output",
        "ln_2": "feed_forward_norm",
        "mlp.c_fc": "feed_forward.up",
        "mlp.c_proj": "feed_forward.down",
    }
    names = {"wte": "embedding", "wpe": "positions", "ln_f": "norm", "lm_head": "head"}
    tensors = {name.removeprefix("transformer."): value for name, value in tensors.items()}
    return renamed(tensors, names | _per_layer("h", layer), ["h"], ["h.*.attn.bias", "h.*.attn.masked_bias"])


def _gpt2(pretrained: Pretrained) -> Imported:
    config = DecoderConfig(**gpt2_fields(pretrained.module.config), **_text_fields(pretrained))
    return Decoder._empty(config), gpt2_tensors(pretrained.module.state_dict()), []


def _llama(pretrained: Pretrained) -> Imported:
    theirs = pretrained.module.config
    config = DecoderConfig(
        width=theirs.hidden_size,
        heads=theirs.num_attention_heads,
        kv_heads=theirs.num_key_value_heads,
        head_size=theirs.head_dim,
        layers=theirs.num_hidden_layers,
        ffn_width=theirs.intermediate_size,
        activation=activation(theirs.hidden_act),
        gated=True,
        norm="rms",
        norm_eps=theirs.rms_norm_eps,
        bias=theirs.attention_bias or theirs.mlp_bias,
        **_rotary_fields(pretrained.module.model.rotary_emb, theirs.rope_parameters["rope_theta"], theirs.head_dim),
        **_text_fields(pretrained),
    )
    layer = {f"self_attn.{part}_proj": f"attention.{part}" for part in "qkv"}
    layer |= {f"mlp.{part}_proj": f"feed_forward.{part}" for part in ("gate", "up", "down")}
    layer |= {
        "self_attn.o_proj": "attention.output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "feed_forward_norm",
    }
    names = {"model.embed_tokens": "embedding", "model.norm": "norm", "lm_head": "head"}
    absent = [] if theirs.attention_bias else ["attention.qkv", "attention.output"]
    absent += [] if theirs.mlp_bias else ["feed_forward.gate", "feed_forward.up", "feed_forward.down"]
    tensors = renamed(pretrained.module.state_dict(), names | _per_layer("model.layers", layer))
    return Decoder._empty(config), tensors, [f"layers.*.{name}.bias" for name in absent]


def _rotary_fields(rotary: Any, base: float, head_size: int) -> dict[str, Any]:
    """From the frequencies that transformers worked out."""
    # longrope changes them with the length, beyond any probe. dynamic does so only past the model's own limit.
    if rotary.rope_type not in ("default", "linear", "llama3", "yarn", "dynamic"):
        raise InputError(f"rope scaling {rotary.rope_type!r} cannot be imported; linear, llama3, yarn and dynamic can")
    if len(rotary.inv_freq) != head_size // 2:
        raise InputError("models with a partial_rotary_factor cannot be imported")
    fields = {"positions": "rotary", "rotary_base": base}
    if rotary.rope_type != "default":
        unscaled = 1.0 / base ** (torch.arange(0, head_size, 2) / head_size)
        fields["rotary_divisors"] = (unscaled.double() / rotary.inv_freq).tolist()
    if rotary.attention_scaling != 1:  # It multiplies both Q and K.
        fields["attention_scale"] = rotary.attention_scaling**2 * head_size**-0.5
    return fields


def _vit(pretrained: Pretrained) -> Imported:
    theirs = pretrained.module.config
    size, patch = _side(theirs, "image_size"), _side(theirs, "patch_size")
    config = VisionConfig(
        labels=tuple(str(theirs.id2label.get(index, f"LABEL_{index}")) for index in range(theirs.num_labels)),
        width=theirs.hidden_size,
        heads=theirs.num_attention_heads,
        head_size=getattr(theirs, "head_dim", None),
        layers=theirs.num_hidden_layers,
        ffn_width=theirs.intermediate_size,
        activation=activation(theirs.hidden_act),
        norm_eps=theirs.layer_norm_eps,
        image_size=size,
        patch_size=patch,
        channels=theirs.num_channels,
        **image_fields(pretrained.repository, size, theirs.num_channels),
    )
    layer = {f"attention.{part}_proj": f"attention.{part}" for part in "qkv"}
    layer |= {
        "attention.o_proj": "attention.output",
        "layernorm_before": "attention_norm",
        "layernorm_after": "feed_forward_norm",
        "mlp.fc1": "feed_forward.up",
        "mlp.fc2": "feed_forward.down",
    }
    names = {
        "vit.embeddings.cls_token": "class_token",
        "vit.embeddings.position_embeddings": "positions",
        "vit.embeddings.patch_embeddings.projection": "patches",
        "vit.layernorm": "norm",
        "classifier": "head",
    } | _per_layer("vit.layers", layer)
    zeros = [] if theirs.qkv_bias else ["layers.*.attention.qkv.bias"]
    return VisionTransformer._empty(config), renamed(pretrained.module.state_dict(), names), zeros


def _side(config: Any, field: str) -> int:
    value = getattr(config, field)
    sides = {value} if isinstance(value, int) else set(value)
    if len(sides) > 1:
        raise InputError(f"{field} is {value}, but only square ones can be imported; export with example_inputs")
    return sides.pop()
