"""GPT-2, Llama and ViT checkpoints from Hugging Face, given identity convolutions."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor

from mdha._files import read_json, read_text
from mdha.errors import InputError, brief

from .checkpoint import Architecture, read_tensors, read_tokenizer
from .config import DecoderConfig, VisionConfig
from .convolution import TokenConv
from .decoder import Decoder
from .mapping import assembled, renamed
from .vision import VisionTransformer

Fields = dict[str, Any]
Tensors = dict[str, Tensor]
Imported = tuple[Architecture, Tensors, list[str]]
"""An empty model, the tensors under our names, and the biases that the original does not have."""

_ACTIVATIONS: Fields = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu2": "squared_relu"}
_FILTERS: dict[int, Any] = {2: "bilinear", 3: "bicubic"}


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        # The config comes first, so that an unsupported model is refused before its weights arrive.
        _importer(read_json(Path(hf_hub_download(name, "config.json"))))
        patterns = ["*.json", "merges.txt", "chat_template.jinja", "model.safetensors", "model-*.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        if not _weight_files(folder):
            snapshot_download(name, allow_patterns="pytorch_model*.bin")
        return folder
    except InputError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise InputError(
            f"cannot download {name!r}; check the name, your access and the network ({brief(error)})"
        ) from None


def from_huggingface(folder: Path) -> Architecture:
    fields = read_json(folder / "config.json")
    importer = _importer(fields)
    files = _weight_files(folder)
    if not files:
        raise InputError(f"{folder} has no model.safetensors; save the model with save_pretrained")
    tensors = {name: value for file in files for name, value in read_tensors(file).items()}
    try:
        model, tensors, zeros = importer(fields, tensors, folder)
    except KeyError as error:
        raise InputError(f"{folder / 'config.json'} lacks the field {error}") from None
    for name, module in model.named_modules():
        if isinstance(module, TokenConv):
            tensors[f"{name}.weight"] = module.identity()
    assembled(model, tensors, [*zeros, "layers.*.attention.conv.bias"])
    model.tokenizer, model._chat = _tokenizer(folder), _chat(folder)
    return model


def _weight_files(folder: Path) -> list[Path]:
    """The one file, or the shards that its index names. Other weights in the folder are not the model's."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        shards = {
            folder / Path(x).name for x in _optional_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        }
        if any(shard.exists() for shard in shards):
            return sorted(shards)
    return []


def _tokenizer(folder: Path) -> Tokenizer | None:
    """Older GPT-2 repositories have only the two files of its byte-level BPE."""
    tokenizer, vocab, merges = read_tokenizer(folder), folder / "vocab.json", folder / "merges.txt"
    if tokenizer is None and vocab.exists() and merges.exists():
        try:
            tokenizer = Tokenizer.from_str(ByteLevelBPETokenizer(str(vocab), str(merges)).to_str())
        except Exception as error:  # tokenizers raises the base class
            raise InputError(f"{vocab} and {merges.name} are not a valid tokenizer: {brief(error)}") from None
        added = _optional_json(folder / "added_tokens.json")
        tokenizer.add_special_tokens(
            [*{"<|endoftext|>"} & tokenizer.get_vocab().keys(), *sorted(added, key=added.__getitem__)]
        )
    return tokenizer


def _importer(fields: Fields) -> Callable[[Fields, Tensors, Path], Imported]:
    importers = {"gpt2": _gpt2, "llama": _llama, "vit": _vit}
    if (kind := str(fields.get("model_type"))) not in importers:
        raise InputError(f"model_type {kind!r} cannot be imported; the supported ones are {', '.join(importers)}")
    return importers[kind]


def _optional_json(path: Path) -> Fields:
    return read_json(path) if path.exists() else {}


def _refuse(fields: Fields, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise InputError(f"models with {name} set cannot be imported")


def _per_layer(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{prefix}.*.{theirs}": f"layers.*.{ours}" for theirs, ours in names.items()}


def _eos_ids(fields: Fields, folder: Path) -> tuple[int, ...]:
    ids = _optional_json(folder / "generation_config.json").get("eos_token_id", fields.get("eos_token_id"))
    return tuple(i for i in (ids if isinstance(ids, list) else [ids]) if i is not None and i < fields["vocab_size"])


def _gpt2(fields: Fields, tensors: Tensors, folder: Path) -> Imported:
    _refuse(fields, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    activation = fields.get("activation_function", "gelu_new")
    config = DecoderConfig(
        vocab_size=fields["vocab_size"],
        width=fields["n_embd"],
        heads=fields["n_head"],
        layers=fields["n_layer"],
        ffn_width=fields.get("n_inner"),
        max_length=fields["n_positions"],
        activation=_ACTIVATIONS.get(activation) or activation,
        norm_eps=fields.get("layer_norm_epsilon", 1e-5),
        attention_scale=None if fields.get("scale_attn_weights", True) else 1.0,
        tie_head=fields.get("tie_word_embeddings", True),
        head_bias=False,
        eos_ids=_eos_ids(fields, folder),
    )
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
    masks = ["h.*.attn.bias", "h.*.attn.masked_bias"]
    return Decoder._empty(config), renamed(tensors, names | _per_layer("h", layer), ["h"], masks), []


def _llama(fields: Fields, tensors: Tensors, folder: Path) -> Imported:
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    base = (fields | rope).get("rope_theta", 10000.0)
    head_size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    activation = fields.get("hidden_act", "silu")
    config = DecoderConfig(
        vocab_size=fields["vocab_size"],
        width=fields["hidden_size"],
        heads=fields["num_attention_heads"],
        kv_heads=fields.get("num_key_value_heads"),
        head_size=head_size,
        layers=fields["num_hidden_layers"],
        ffn_width=fields["intermediate_size"],
        max_length=fields["max_position_embeddings"],
        activation=_ACTIVATIONS.get(activation) or activation,
        gated=True,
        norm="rms",
        norm_eps=fields.get("rms_norm_eps", 1e-6),
        bias=bool(fields.get("attention_bias") or fields.get("mlp_bias")),
        positions="rotary",
        rotary_base=base,
        rotary_divisors=_rotary_divisors(rope, base, head_size),
        tie_head=fields.get("tie_word_embeddings", False),
        head_bias=False,
        eos_ids=_eos_ids(fields, folder),
    )
    layer = {f"self_attn.{part}_proj": f"attention.{part}" for part in "qkv"}
    layer |= {f"mlp.{part}_proj": f"feed_forward.{part}" for part in ("gate", "up", "down")}
    layer |= {
        "self_attn.o_proj": "attention.output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "feed_forward_norm",
    }
    names = {"embed_tokens": "embedding", "norm": "norm", "lm_head": "head"} | _per_layer("layers", layer)
    tensors = {name.removeprefix("model."): value for name, value in tensors.items()}
    absent = [] if fields.get("attention_bias") else ["attention.qkv", "attention.output"]
    absent += [] if fields.get("mlp_bias") else ["feed_forward.gate", "feed_forward.up", "feed_forward.down"]
    tensors = renamed(tensors, names, ignore=["layers.*.self_attn.rotary_emb"])
    return Decoder._empty(config), tensors, [f"layers.*.{name}.bias" for name in absent]


def _rotary_divisors(rope: Fields, base: float, head_size: int) -> tuple[float, ...] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind == "linear":
        return (rope["factor"],) * (head_size // 2)
    if kind != "llama3":
        raise InputError(f"rope scaling {kind!r} cannot be imported; default, linear and llama3 can")
    # Frequencies that turn often within the original context stay; slow ones are divided by the factor.
    wavelengths = 2 * math.pi * base ** (torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return tuple((1 / (kept + (1 - kept) / rope["factor"])).tolist())


def _vit(fields: Fields, tensors: Tensors, folder: Path) -> Imported:
    if "classifier.weight" not in tensors:
        raise InputError("this ViT has no classifier; use a ViTForImageClassification checkpoint")
    pixels = _optional_json(folder / "preprocessor_config.json")
    _refuse(pixels, "do_center_crop")
    normalise = pixels.get("do_normalize", True)
    labels, activation = fields.get("id2label", {}), fields.get("hidden_act", "gelu")
    config = VisionConfig(
        labels=tuple(labels.get(str(i), f"LABEL_{i}") for i in range(len(tensors["classifier.weight"]))),
        width=fields["hidden_size"],
        heads=fields["num_attention_heads"],
        layers=fields["num_hidden_layers"],
        ffn_width=fields["intermediate_size"],
        activation=_ACTIVATIONS.get(activation) or activation,
        norm_eps=fields.get("layer_norm_eps", 1e-12),
        image_size=fields["image_size"],
        patch_size=fields["patch_size"],
        channels=fields.get("num_channels", 3),
        image_mean=pixels.get("image_mean", (0.5,)) if normalise else (0.0,),
        image_std=pixels.get("image_std", (0.5,)) if normalise else (1.0,),
        resample=_FILTERS.get(pixels.get("resample", 2)) or pixels["resample"],
    )
    layer = {f"attention.attention.{part}": f"attention.{part[0]}" for part in ("query", "key", "value")}
    layer |= {
        "attention.output.dense": "attention.output",
        "layernorm_before": "attention_norm",
        "layernorm_after": "feed_forward_norm",
        "intermediate.dense": "feed_forward.up",
        "output.dense": "feed_forward.down",
    }
    names = {
        "vit.embeddings.cls_token": "class_token",
        "vit.embeddings.position_embeddings": "positions",
        "vit.embeddings.patch_embeddings.projection": "patches",
        "vit.layernorm": "norm",
        "classifier": "head",
    } | _per_layer("vit.encoder.layer", layer)
    zeros = [] if fields.get("qkv_bias", True) else ["layers.*.attention.qkv.bias"]
    return VisionTransformer._empty(config), renamed(tensors, names), zeros


def _chat(folder: Path) -> dict[str, str] | None:
    fields, file = _optional_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = read_text(file) if file.exists() else fields.get("chat_template")
    if isinstance(template, list):
        template = next((item["template"] for item in template if item["name"] == "default"), None)
    if not template:
        return None
    tokens = {name: fields.get(name) or "" for name in ("bos_token", "eos_token")}
    return {"template": template} | {k: v["content"] if isinstance(v, dict) else v for k, v in tokens.items()}
