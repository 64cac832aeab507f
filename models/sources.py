"""Turning a SOURCE, as the command line spells it, into a model."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from mdha.errors import InputError, MdhaError, brief

from .checkpoint import Architecture, read_checkpoint
from .config import PRESETS, DecoderConfig
from .decoder import Decoder
from .encoder import Encoder
from .encoder_decoder import EncoderDecoder
from .huggingface import load_imported
from .huggingface.repository import ADAPTER, Repository, in_hub_format
from .huggingface.tranception import from_tranception
from .labml import from_labml
from .tensor_files import read_tensors
from .vision import VisionTransformer

_KINDS: dict[str, type[Architecture]] = {
    kind._kind: kind for kind in (Decoder, Encoder, EncoderDecoder, VisionTransformer)
}


def load_model(source: str | os.PathLike[str], *, heads: int | None = None) -> Architecture:
    """The PyTorch model for `demo`, `hf:NAME`, `random:PRESET`, a checkpoint folder or a labml-nn file."""
    model = _load(source, heads)
    if heads not in (None, model.config.heads):
        raise InputError(f"--heads is {heads}, but {source} has {model.config.heads}; leave it out")
    return model


def _load(source: str | os.PathLike[str], heads: int | None) -> Architecture:
    if source == "demo":
        return read_checkpoint(Path(__file__).parent / "demo", _KINDS)
    if in_hub_format(source):
        repository = Repository.of(source, False)
        if not repository.is_tranception():
            return load_imported(source)
        _refuse_adapter(repository)
        return from_tranception(repository)
    if isinstance(source, str) and source.startswith("random:"):
        return random_decoder(preset(source.removeprefix("random:")))
    path = Path(source)
    if path.is_dir():
        if not (path / "config.json").exists():
            raise InputError(f"{path} has no config.json, so it is not a checkpoint folder")
        if (path / ADAPTER).exists():
            _refuse_adapter(Repository(str(path)))
        return read_checkpoint(path, _KINDS)
    if not path.exists():
        raise InputError(
            f"{source} does not exist; SOURCE is demo, a checkpoint folder or file, hf:NAME, "
            "random:PRESET or package.module:function"
        )
    return from_labml(read_tensors(path), heads)


def _refuse_adapter(repository: Repository) -> None:
    if repository.has(ADAPTER):
        raise InputError(
            f"{repository} has {ADAPTER}, and only a transformers model takes an adapter from its folder; "
            "move the adapter away, load it with peft, and export the PeftModel"
        )


def preset(name: str) -> DecoderConfig:
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; the presets are {', '.join(PRESETS)}")
    return PRESETS[name]


def random_decoder(config: DecoderConfig) -> Decoder:
    """Seeded weights with random taps and biases, since identity taps and zeros would hide state faults."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = Decoder(config)
        for name, value in model.named_parameters():
            if name.endswith("conv.weight"):
                value.add_(torch.randn_like(value), alpha=0.3)
            elif name.endswith("bias"):
                value.normal_(std=0.02)
    return model.eval()


def is_factory(source: object) -> bool:
    if not isinstance(source, str) or source.startswith(("hf:", "random:")) or Path(source).exists():
        return False
    return re.fullmatch(r"\w+(\.\w+)*:\w+", source) is not None


def call_factory(source: str) -> tuple[nn.Module, Mapping[str, Tensor] | None]:
    """Runs the user's `package.module:function`, which is looked for in the working directory too."""
    module, function = source.split(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        result = getattr(importlib.import_module(module.removesuffix(".py")), function)()
    except MdhaError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"{source} failed with {type(error).__name__}: {brief(error)}") from error
    if isinstance(result, nn.Module):
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], nn.Module)):
        raise InputError(f"{source} must return (module, example_inputs), not {type(result).__name__}")
    return result
