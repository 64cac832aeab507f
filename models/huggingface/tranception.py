"""Tranception (Notin et al. 2022), from its authors' checkpoint folder and without their code."""

import torch
import torch.nn.functional as F
from tokenizers import decoders
from torch import Tensor

from mdha.errors import InputError

from ..checkpoint import Origin
from ..config import DecoderConfig
from ..decoder import Decoder
from ..mapping import assembled
from ..tensor_files import read_tensors
from ..text import read_tokenizer
from .importers import gpt2_fields, gpt2_tensors
from .repository import Repository

_KERNELS = (1, 3, 5, 7)  # One for each quarter of the heads. The first is no convolution.


def from_tranception(repository: Repository) -> Decoder:
    from transformers import GPT2Config

    fields = repository.config_fields()
    with repository.reading("config"):
        theirs = GPT2Config(**{name: value for name, value in fields.items() if name != "model_type"})
    positions = fields.get("position_embedding", "grouped_alibi")
    if positions not in ("grouped_alibi", "learned"):
        raise InputError(f"{repository}: position_embedding must be grouped_alibi or learned, not {positions!r}")
    if fields.get("retrieval_aggregation_mode"):
        raise InputError(
            f"{repository} sets retrieval_aggregation_mode, and a bundle cannot retrieve from an alignment; "
            "set it to null in config.json"
        )
    convolves = fields.get("attention_mode", "tranception") == "tranception"
    if convolves and theirs.n_head % len(_KERNELS):
        raise InputError(f"{repository}: Tranception needs n_head to be a multiple of 4, not {theirs.n_head}")
    config = DecoderConfig(
        **gpt2_fields(theirs),
        positions="learned" if positions == "learned" else "alibi",
        alibi_groups=1 if positions == "learned" else len(_KERNELS),
        conv="depthwise" if convolves else "none",
        kernel_size=max(_KERNELS),
        vocab_size=theirs.vocab_size,
        max_length=theirs.n_positions,
        tie_head=theirs.tie_word_embeddings,
        head_bias=False,
        eos_ids=tuple(end for end in [theirs.eos_token_id] if isinstance(end, int) and end < theirs.vocab_size),
    )
    file = repository.file("model.safetensors") or repository.file("pytorch_model.bin")
    if file is None:
        raise InputError(f"{repository} has no pytorch_model.bin and no model.safetensors")
    tensors = {name.removeprefix("transformer."): value for name, value in read_tensors(file).items()}

    model = Decoder._empty(config)
    if (table := tensors.pop("alibi", None)) is not None and config.positions == "alibi":
        slopes = table.flatten(1)[:, 1].float()
        if slopes.shape != model.slopes.shape or not torch.allclose(slopes, model.slopes, rtol=1e-2):
            raise InputError(f"{repository}: the stored alibi table is not grouped ALiBi for {config.heads} heads")
    taps = {}
    for layer in range(config.layers if convolves else 0):
        name = f"layers.{layer}.attention.conv"
        taps[f"{name}.weight"], taps[f"{name}.bias"] = _taps(tensors, layer, config)
    assembled(model, gpt2_tensors(tensors) | taps)
    if file := repository.file("tokenizer.json"):
        tokenizer = read_tokenizer(file)
        tokenizer.decoder = tokenizer.decoder or decoders.Fuse()  # Without one, residues would be joined by spaces.
        model.tokenizer = tokenizer
    model._origin = Origin("Tranception", ("no retrieval from an alignment",))
    return model


def _taps(tensors: dict[str, Tensor], layer: int, config: DecoderConfig) -> tuple[Tensor, Tensor]:
    """Takes a layer's nine convolutions out of `tensors`, as one kernel and one bias per channel of Q, K and V."""
    size, heads = config._head_size, config.heads // len(_KERNELS)

    def take(name: str, *shape: int) -> Tensor:
        if name not in tensors or tensors[name].shape != shape:
            raise InputError(f"the checkpoint has no {name} of shape {list(shape)}; it does not fit its config")
        return tensors.pop(name).float()

    weights, biases = [], []
    for part in ("query", "key", "value"):
        for group, kernel in enumerate(_KERNELS):
            weight, bias = torch.ones(size, 1, 1), torch.zeros(size)
            if group:
                name = f"h.{layer}.attn.{part}_depthwiseconv.{group - 1}.conv"
                weight, bias = take(f"{name}.weight", size, 1, kernel), take(f"{name}.bias", size)
            weights += [F.pad(weight, (config.kernel_size - kernel, 0))] * heads
            biases += [bias] * heads
    return torch.cat(weights), torch.cat(biases)
