"""A small plain trainer: enough for real weights, and for fine-tuning an imported model's taps."""

import math
from collections.abc import Sequence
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
    guessing: float
    rival: float | None = None
    """Of another model on the same text, per token of this one's, if it can read that text."""
    training: float = 0.0
    """At the last step, on text that is trained on."""

    @property
    def diverged(self) -> bool:
        """A run that only overfits, or is too short to learn, has not."""
        return _clearly_above(min(self.after, self.training), self.before)

    @property
    def fault(self) -> str | None:
        """Why these weights should not replace others."""
        found = f"the held-out loss is {self.after:.3g}"
        if self.after > self.guessing:
            return f"{found}, worse than guessing ({self.guessing:.3g})"
        for other, whose in ((self.before, "before training"), (self.rival, "of the checkpoint there")):
            if other is not None and _clearly_above(self.after, other):
                return f"{found}, against {other:.3g} {whose}"
        return None


def _clearly_above(loss: float, other: float) -> bool:
    return loss > 1.1 * other + 0.02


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


def starting_model(source: str, heads: int | None, seed: int, text: bool = True) -> Decoder:
    """A fresh model for a preset's name, or else the weights of any SOURCE. It has a tokenizer if it is for `text`."""
    torch.manual_seed(seed)
    if preset := PRESETS.get(source):
        preset = preset.model_copy(update={"vocab_size": 256}) if text else preset
    model = Decoder(preset) if preset else load_model(source, heads=heads)
    if not isinstance(model, Decoder):
        raise InputError(f"only decoders train on text, and {source} is of kind {model._kind}")
    if text and model.tokenizer is None:
        if (size := model.config.vocab_size) != 256:
            raise InputError(
                f"{source} has no tokenizer, and its {size} ids are not bytes; give a file of token ids, "
                f"0 to {size - 1}, or save the model with its tokenizer"
            )
        model.tokenizer = byte_tokenizer()
    return model


def train(
    model: Decoder,
    text: str | Sequence[int],
    *,
    steps: int,
    batch_size: int,
    length: int,
    learning_rate: float,
    taps_only: bool = False,
    seed: int = 0,
    rival: Decoder | None = None,
    progress: Progress = silent,
) -> Losses:
    """AdamW with a short warm-up and cosine decay, on random windows of `text` or of ids.

    `rival` is only measured. A step whose loss or gradient is not finite raises before it changes the weights.
    """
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
    theirs = None if rival is None else _rivals_loss(rival, model, tokens[split:], length)
    model.train()
    for step in range(1, steps + 1):
        loss = _loss(model, windows[torch.randint(len(windows), (batch_size,), generator=generator)])
        if not loss.isfinite():
            raise InputError(f"the loss became {loss.item()} at step {step}; lower --learning-rate")
        optimizer.zero_grad()
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
            raise InputError(f"the gradient overflowed at step {step}; lower --learning-rate")
        optimizer.step()
        schedule.step()
        progress(f"Training, loss {loss.item():.3f}", step, steps)
    after = _held_out_loss(model, tokens[split:], length)
    if not math.isfinite(after) or not all(parameter.isfinite().all() for parameter in trained):
        raise InputError("the last step left a loss or weights that are not finite; lower --learning-rate")
    return Losses(before, after, math.log(model.config.vocab_size), theirs, loss.item())


def _tokens(model: Decoder, text: str | Sequence[int]) -> Tensor:
    tokens = _encode(model, text) if isinstance(text, str) else torch.tensor(text, dtype=torch.long)
    size = model.config.vocab_size
    if len(outside := tokens[(tokens < 0) | (tokens >= size)]):
        cause, remedy = (
            ("the tokenizer gives", "save the model with its own tokenizer")
            if isinstance(text, str)
            else ("the file has", "use a model of that vocabulary, or --format text if the numbers are text")
        )
        raise InputError(f"{cause} the id {outside[0]}, but the model's are 0 to {size - 1}; {remedy}")
    return tokens


def _encode(model: Decoder, text: str) -> Tensor:
    if model.tokenizer is None:
        raise InputError("this model has no tokenizer; give token ids")
    # In pieces, since an encoding takes hundreds of bytes per token.
    pieces = (text[start : start + 2**20] for start in range(0, len(text) + 1, 2**20))
    ids = (model.tokenizer.encode(piece, add_special_tokens=False).ids for piece in pieces)
    return torch.cat([torch.tensor(piece, dtype=torch.long) for piece in ids])


def _rivals_loss(rival: Decoder, model: Decoder, tokens: Tensor, length: int) -> float | None:
    tokens = theirs = tokens[: _HELD_OUT_WINDOWS * length + 1]
    if model.tokenizer and rival.tokenizer and model.tokenizer.get_vocab() != rival.tokenizer.get_vocab():
        theirs = _encode(rival, model.tokenizer.decode(tokens.tolist(), skip_special_tokens=False))
    if len(theirs) < 2 or theirs.max() >= rival.config.vocab_size:
        return None
    return _held_out_loss(rival, theirs, min(length, rival.config.max_length)) * len(theirs) / len(tokens)


def _loss(model: Decoder, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def _held_out_loss(model: Decoder, tokens: Tensor, length: int) -> float:
    length = min(length, len(tokens) - 1)
    windows = tokens.unfold(0, length + 1, length)[:_HELD_OUT_WINDOWS]
    return sum(_loss(model.eval(), window[None]).item() for window in windows) / len(windows)
