"""Choosing how a model goes through the pipeline."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from mdha.errors import InputError
from mdha.models.checkpoint import Architecture
from mdha.models.decoder import LanguageModel
from mdha.models.encoder import Encoder
from mdha.models.encoder_decoder import EncoderDecoder
from mdha.models.huggingface import Pretrained, imported, is_pretrained, open_pretrained, pretrained_of
from mdha.models.sources import call_factory, is_factory, load_model
from mdha.models.text import Text
from mdha.models.text_options import with_options
from mdha.models.vision import VisionTransformer
from mdha.models.weights import load_weights
from mdha.runtime.bundle.manifest import Reference

from .adapter import Adapter
from .examples import DynamicAxes
from .generator import Generator, GeneratorAdapter
from .modules import ModuleAdapter
from .preparing import fresh_copy, prepared
from .stateless import EncoderAdapter, VisionAdapter

_log = logging.getLogger("mdha")
_TEXT = ("tokenizer", "eos_ids", "chat_template")


@dataclass
class Options:
    """`export`'s arguments that say what the model is."""

    example_inputs: Mapping[str, Any] | None = None
    dynamic_axes: DynamicAxes | None = None
    reference: Callable[..., Any] | None = None
    heads: int | None = None
    task: str | None = None
    weights: str | os.PathLike[str] | None = None
    tokenizer: Any = None
    eos_ids: Any = None
    chat_template: Any = None
    trust_remote_code: bool = False


def adapter_for(source: Any, options: Options, max_length: int | None, max_batch: int) -> Adapter:
    model, pretrained, notes = source, None, list[str]()
    used = {"task", "weights", "example_inputs", "reference", "trust_remote_code"}
    if is_factory(source):
        model, example = call_factory(source)
        options = replace(options, example_inputs=example or options.example_inputs)
    elif is_pretrained(source):
        pretrained = open_pretrained(
            source, trust_remote_code=options.trust_remote_code, own_tokenizer=options.tokenizer is None
        )
        # With example_inputs, the released way: our class, as a stateless module.
        generates = pretrained.kind != "image_classifier" and (options.example_inputs is None or options.task)
        model = pretrained.module if generates else imported(pretrained)
    elif isinstance(source, str | os.PathLike):
        model, used = load_model(source, heads=options.heads), used | {"heads"}
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch module or a SOURCE, not {type(model).__name__}")
    if options.weights is not None:
        model = fresh_copy(model, own_weights=True) if model is source else model
        notes += load_weights(model, options.weights)
    model = prepared(model)

    adapter: Adapter
    if generator := _generator(model, pretrained, options):
        adapter, used = GeneratorAdapter(generator, max_length, max_batch), used | set(_TEXT)
    elif options.reference is not None:
        raise InputError("reference= goes with a model that generates, and without example_inputs")
    elif options.example_inputs is not None:
        adapter = ModuleAdapter(model, options.example_inputs, options.dynamic_axes, max_length, max_batch)
        used |= {"dynamic_axes"}
    elif isinstance(model, Encoder):
        adapter = EncoderAdapter(model, max_length, max_batch)
    elif isinstance(model, VisionTransformer):
        adapter = VisionAdapter(model, max_batch, pretrained)
    else:
        raise InputError(f"to export a {type(model).__name__}, pass example_inputs: a dict of tensors by argument name")
    ignored = [x.name for x in fields(options) if x.name not in used and getattr(options, x.name) is not None]
    ignored += ["max_length"] * (max_length is not None and adapter.limits.max_length is None)
    if ignored:
        notes.append(f"ignored, as they do not apply to this {adapter.kind.replace('_', '-')}: {', '.join(ignored)}")
        _log.warning("%s", notes[-1])
    adapter.notes = [*notes, *adapter.notes]
    return adapter


def _generator(model: nn.Module, pretrained: Pretrained | None, options: Options) -> Generator | None:
    def text(own: Text) -> Callable[[int], Text]:
        chosen = {name: getattr(options, name) for name in (*_TEXT, "trust_remote_code")}
        return partial(with_options, own, **chosen)

    ids, name = torch.ones(1, 2, dtype=torch.int64), type(model).__name__
    if options.example_inputs is not None and not options.task:
        return None
    if isinstance(model, LanguageModel):
        example: dict[str, Any] = (
            {"source": ids, "tokens": ids} if isinstance(model, EncoderDecoder) else {"tokens": ids}
        )
        config = model.config.model_dump(mode="json")
        found = Generator(
            model,
            example,
            _reference(model),
            text(model._text),
            model.config.max_length,
            config.get("start_id"),
            config,
            stateless=type(model).__module__.startswith("mdha."),
        )
    elif isinstance(model, Architecture):
        if options.task:
            raise InputError(f"an {name} sees later tokens, so it cannot generate; leave the task out")
        return None
    elif (known := pretrained or pretrained_of(model)) is not None:
        example = {"input_ids": ids, "use_cache": False} | (
            {"decoder_input_ids": ids} if known.kind == "seq2seq" else {}
        )
        reference = Reference(kind="transformers", name=known.name)
        found = Generator(
            model, example, reference, text(known.text), known.max_length, known.start_id, notes=list(known.notes)
        )
    elif options.task and options.example_inputs is not None:
        found = Generator(model, options.example_inputs, Reference(kind="module", name=name), text(Text()))
    else:
        return None
    if (original := options.reference) is not None:
        found.original = prepared(original) if isinstance(original, nn.Module) else original
        found.reference = Reference(
            kind="module", name=getattr(original, "__name__", type(original).__name__), logits_only=True
        )
    return found


def _reference(model: Architecture) -> Reference:
    if model._origin is None:
        return Reference(kind="module", name=type(model).__name__)
    return Reference(kind="reimplementation", name=model._origin.name, assumed=list(model._origin.assumed))
