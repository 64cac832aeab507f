"""What a model needs to take and give text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mdha._files import read_text
from mdha.errors import InputError, brief


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer | None = None
    template: str | None = None
    special_tokens: dict[str, Any] = field(default_factory=dict)
    """By the names that a chat template knows them by, such as `bos_token`."""
    eos_ids: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    generation: dict[str, Any] = field(default_factory=dict)
    """The content of generation.json: the model's own settings, as fields of the runtime's `SamplingParams`."""
    original: Any = None
    """The transformers tokenizer that this stands for, whose ids the gate requires."""
    ends_by_length: bool = False
    """Whether it is the chat of one of our own models, which need have no end token."""
    chat_extras: dict[str, Any] = field(default_factory=dict)
    """What goes with `template`: a `tool_template` for chats with tools, and a `response_template`."""

    @property
    def chat(self) -> dict[str, Any] | None:
        """The content of chat.json."""
        return {"template": self.template} | self.chat_extras | self.special_tokens if self.template else None

    def write(self, folder: Path) -> None:
        if self.tokenizer is not None:
            (folder / "tokenizer.json").write_text(plain(self.tokenizer).to_str(), "utf-8")
        if self.chat is not None:
            (folder / "chat.json").write_text(json.dumps(self.chat, indent=2), "utf-8")
        if self.generation:
            (folder / "generation.json").write_text(json.dumps(self.generation, sort_keys=True), "utf-8")


def plain(tokenizer: Tokenizer) -> Tokenizer:
    """A copy without the padding, truncation and randomness that its last use left in it."""
    try:
        copy = Tokenizer.from_str(tokenizer.to_str())
    except Exception as error:  # tokenizers raises the base class
        raise InputError(f"the tokenizer cannot be saved ({brief(error)}); give one without Python parts") from None
    copy.no_padding()
    copy.no_truncation()
    return without_randomness(copy)


def without_randomness(tokenizer: Tokenizer) -> Tokenizer:
    """Turns off BPE dropout and Unigram sampling, in place."""
    for name in ("dropout", "alpha"):
        if getattr(tokenizer.model, name, None) is not None:
            setattr(tokenizer.model, name, None)
    return tokenizer


def read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        return plain(Tokenizer.from_str(text))
    except Exception as error:  # tokenizers raises the base class
        raise InputError(f"{path} is not a valid tokenizer.json: {brief(error)}") from None
