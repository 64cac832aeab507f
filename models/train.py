"""A small plain trainer: enough for real weights, and for fine-tuning an imported model's taps."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from mdha._progress import Progress, silent
from mdha.errors import InputError

from .config import PRESETS
from .decoder import Decoder
from .sources import load_model

_HELD_OUT = 0.05
_HELD_OUT_WINDOWS = 64


@dataclass(frozen=True)
class Losses:
    """Mean cross-entropy in nats per token on the last twentieth of the text, which is not trained on."""

    before: float
    after: float


def byte_tokenizer() -> Tokenizer:
    """One token per UTF-8 byte, with the byte's value as its id."""
    # The byte-level alphabet keeps printable Latin-1 bytes and moves the others, in order, to U+0100.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    moved = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(moved): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def starting_model(source: str, heads: int | None, seed: int) -> Decoder:
    """A fresh model for a preset's name, or else the weights of any SOURCE."""
    torch.manual_seed(seed)
    model = Decoder(PRESETS[source]) if source in PRESETS else load_model(source, heads=heads)
    if not isinstance(model, Decoder):
        raise InputError(f"only decoders train on text, and {source} is of kind {model._kind}")
    if model.tokenizer is None and model.config.vocab_size >= 256:
        model.tokenizer = byte_tokenizer()
    return model


def train(
    model: Decoder,
    text: str,
    *,
    steps: int,
    batch_size: int,
    length: int,
    learning_rate: float,
    taps_only: bool = False,
    seed: int = 0,
    progress: Progress = silent,
) -> Losses:
    """AdamW with a short warm-up and cosine decay, on random windows of `text`."""
    tokens = _tokens(model, text)
    split = len(tokens) - max(2, int(len(tokens) * _HELD_OUT))
    length = min(length, model.config.max_length)
    if split <= length:
        raise InputError(f"the text has {len(tokens)} tokens, too few for windows of {length}; lower --length")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not taps_only or ".conv." in name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("this model has no taps to train; leave out --taps-only")

    groups = [
        {"params": [p for p in trained if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    windows = tokens[:split].unfold(0, length + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    before = _held_out_loss(model, tokens[split:], length)
    model.train()
    for step in range(1, steps + 1):
        loss = _loss(model, windows[torch.randint(len(windows), (batch_size,), generator=generator)])
        if not loss.isfinite():
            raise InputError(f"the loss became {loss.item()} at step {step}; lower --learning-rate")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        progress(f"Training, loss {loss.item():.3f}", step, steps)
    after = _held_out_loss(model, tokens[split:], length)
    if not math.isfinite(after) or not all(parameter.isfinite().all() for parameter in trained):
        raise InputError("the last step left a loss or weights that are not finite; lower --learning-rate")
    return Losses(before, after)


def _tokens(model: Decoder, text: str) -> Tensor:
    if model.tokenizer is not None:
        # In pieces, since an encoding takes hundreds of bytes per token.
        pieces = (text[start : start + 2**20] for start in range(0, len(text) + 1, 2**20))
        ids = (model.tokenizer.encode(piece, add_special_tokens=False).ids for piece in pieces)
        return torch.cat([torch.tensor(piece, dtype=torch.long) for piece in ids])
    words = text.split()
    if not all(word.isdecimal() and int(word) < model.config.vocab_size for word in words):
        raise InputError(
            "this model has no tokenizer, so the file must hold token ids, "
            f"0 to {model.config.vocab_size - 1}, separated by white space"
        )
    return torch.tensor([int(word) for word in words])


def _loss(model: Decoder, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def _held_out_loss(model: Decoder, tokens: Tensor, length: int) -> float:
    length = min(length, len(tokens) - 1)
    windows = tokens.unfold(0, length + 1, length)[:_HELD_OUT_WINDOWS]
    return sum(_loss(model.eval(), window[None]).item() for window in windows) / len(windows)
