"""Choosing how a model goes through the pipeline."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from mdha.errors import InputError
from mdha.models.decoder import LanguageModel
from mdha.models.encoder import Encoder
from mdha.models.huggingface import imported, is_pretrained, open_pretrained
from mdha.models.sources import call_factory, is_factory, load_model
from mdha.models.vision import VisionTransformer

from .adapter import Adapter
from .examples import DynamicAxes
from .generator import GeneratorAdapter
from .modules import ModuleAdapter
from .preparing import prepared
from .stateless import EncoderAdapter, VisionAdapter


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
    elif is_pretrained(model):
        pretrained = open_pretrained(model)
        model = imported(pretrained)
        if isinstance(model, VisionTransformer) and example_inputs is None and reference is None:
            return VisionAdapter(model, max_batch, pretrained)
    elif isinstance(model, str | os.PathLike):
        model = load_model(model, heads=heads)
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch module or a SOURCE, not {type(model).__name__}")
    model = prepared(model)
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
