"""Checkpoints: `config.json`, `model.safetensors`, and the tokenizer's files where there are any."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from mdha._files import read_json
from mdha._folders import replacing
from mdha.errors import InputError, brief

from .config import StackConfig
from .mixing import Observer
from .tensor_files import read_tensors, some
from .text import Text, read_tokenizer

FORMAT_VERSION = 1
_FILES = {"config.json", "model.safetensors", "tokenizer.json", "chat.json", "generation.json"}


@dataclass(frozen=True)
class Origin:
    """The model that an importer reimplemented, for a bundle's verdict."""

    name: str
    assumed: tuple[str, ...] = ()
    """What its weights do not say, as plain phrases."""


class Architecture(nn.Module):
    """A model that a config describes whole."""

    _kind: ClassVar[str]
    _config_type: ClassVar[type[StackConfig]]
    config: StackConfig
    tokenizer: Tokenizer | None = None
    """Saved with the model and put in its bundle."""
    _chat: dict[str, str] | None = None
    """The chat template, and the special tokens that it may name."""
    _generation: dict[str, Any] | None = None
    """The generation settings of the model that it was imported from."""
    _origin: Origin | None = None
    """Set by an importer. It is not saved."""
    _observer: Observer | None = None
    """Set by the parity gate while it records."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, replacing an earlier one in the same place."""
        header = {"format_version": FORMAT_VERSION, "kind": self._kind}
        with replacing(Path(folder), is_checkpoint, "an mdha checkpoint") as new:
            config = json.dumps(header | self.config.model_dump(), indent=2)
            (new / "config.json").write_text(config + "\n", "utf-8")
            tensors = {name: value.contiguous() for name, value in self.state_dict().items()}
            try:
                safetensors.torch.save_file(tensors, new / "model.safetensors")
            except safetensors.SafetensorError as error:  # It wraps the system's errors.
                raise OSError(brief(error)) from None
            shutil.copymode(new / "config.json", new / "model.safetensors")  # safetensors writes 0600
            self._write_text_files(new)

    @property
    def _text(self) -> Text:
        tokens = dict(self._chat or {})
        template, ends = tokens.pop("template", None), getattr(self.config, "eos_ids", ())
        return Text(self.tokenizer, template, tokens, ends, generation=self._generation or {}, ends_by_length=not ends)

    def _write_text_files(self, folder: Path) -> None:
        self._text.write(folder)

    @classmethod
    def _empty(cls, config: StackConfig) -> Self:
        """The model without weights, to be filled by `_assign`."""
        with torch.device("meta"):
            return cls(config)

    def _assign(self, tensors: Mapping[str, Tensor], origin: str) -> Self:
        """Takes exactly the tensors that this model needs."""
        wanted = self.state_dict()
        if missing := sorted(wanted.keys() - tensors.keys()):
            raise InputError(f"{origin} has nothing for {some(missing)}; the checkpoint is incomplete")
        if unused := sorted(tensors.keys() - wanted.keys()):
            raise InputError(f"{origin} has tensors that this architecture does not use: {some(unused)}")
        for name, value in tensors.items():
            if value.shape != wanted[name].shape:
                raise InputError(
                    f"{origin}: {name} has shape {list(value.shape)}, but the config needs {list(wanted[name].shape)}"
                )
            if not torch.isfinite(value).all():
                raise InputError(f"{origin}: {name} holds NaN or infinity; use an earlier checkpoint")
        copies = {
            name: value.detach().to("cpu", wanted[name].dtype, copy=True).contiguous()
            for name, value in tensors.items()
        }
        self.load_state_dict(copies, assign=True)
        return self.eval()


def is_checkpoint(folder: Path) -> bool:
    try:
        marked = "format_version" in read_json(folder / "config.json")
    except InputError:
        return False
    return marked and {file.name for file in folder.iterdir()} <= _FILES


def read_checkpoint(folder: Path, kinds: Mapping[str, type[Architecture]]) -> Architecture:
    fields = read_json(folder / "config.json")
    version, kind = fields.pop("format_version", 1), fields.pop("kind", "decoder")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{folder} has checkpoint format {version!r}, but this mdha reads {FORMAT_VERSION}; upgrade mdha"
        )
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f"{folder / 'config.json'}: kind must be one of {', '.join(kinds)}, not {kind!r}")
    model = kinds[kind]._empty(kinds[kind]._config_type(**fields))
    model._assign(read_tensors(folder / "model.safetensors"), str(folder))
    if (folder / "tokenizer.json").exists():
        model.tokenizer = read_tokenizer(folder / "tokenizer.json")
    if (folder / "chat.json").exists():
        model._chat = read_json(folder / "chat.json")
    if (folder / "generation.json").exists():
        model._generation = read_json(folder / "generation.json")
    return model
