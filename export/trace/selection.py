"""Choosing how a model goes through the pipeline."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError
from mdha.models.decoder import LanguageModel
from mdha.models.encoder import Encoder
from mdha.models.sources import call_factory, is_factory, load_model
from mdha.models.vision import VisionTransformer

from .adapter import Adapter
from .examples import DynamicAxes
from .generator import GeneratorAdapter
from .stateless import EncoderAdapter, ModuleAdapter, VisionAdapter


def adapter_for(
    model: Any,
    *,
    example_inputs: Mapping[str, Tensor] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    reference: Callable[..., Any] | None = None,
    max_length: int | None,
    max_batch: int,
    heads: int | None = None,
) -> Adapter:
    if is_factory(model):
        model, example_inputs = call_factory(model)
    elif isinstance(model, str | os.PathLike):
        model = load_model(model, heads=heads)
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch module or a SOURCE, not {type(model).__name__}")
    model = _in_fp32_on_cpu(getattr(model, "_orig_mod", model))
    if isinstance(model, LanguageModel) and example_inputs is None:
        return GeneratorAdapter(model, reference, max_length, max_batch)
    if reference is not None:
        raise InputError("reference= goes with a Decoder or an EncoderDecoder, and without example_inputs")
    if example_inputs is not None:
        return ModuleAdapter(model, example_inputs, dynamic_axes, max_length, max_batch)
    if isinstance(model, Encoder):
        return EncoderAdapter(model, max_length, max_batch)
    if isinstance(model, VisionTransformer):
        return VisionAdapter(model, max_batch)
    raise InputError(f"to export a {type(model).__name__}, pass example_inputs: a dict of tensors by argument name")


def _in_fp32_on_cpu(model: nn.Module) -> nn.Module:
    """A copy where anything has to change: the user's module stays where it is."""
    tensors = [*model.parameters(), *model.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in tensors):
        return model
    return copy.deepcopy(model).cpu().float()
