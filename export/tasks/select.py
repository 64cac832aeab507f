"""Choosing how a model goes through the pipeline."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mdha._progress import Progress, silent
from mdha.errors import InputError
from mdha.models.checkpoint import Architecture
from mdha.models.decoder import LanguageModel
from mdha.models.encoder import Encoder
from mdha.models.encoder_decoder import EncoderDecoder
from mdha.models.huggingface import Pretrained, is_pretrained, open_pretrained, pretrained_of
from mdha.models.huggingface.adapters import is_adapted, merged
from mdha.models.huggingface.features import example_features
from mdha.models.huggingface.generation import opening_of
from mdha.models.sources import call_factory, is_factory, load_model
from mdha.models.text import Text
from mdha.models.text_options import with_options
from mdha.models.vision import VisionTransformer
from mdha.models.weights import load_weights
from mdha.runtime.bundle.manifest import Reference

from ..capture.module_copy import fresh_copy, prepared
from ..stateless.examples import DynamicAxes
from .encode import EncodeTask, VisionTask
from .generate import GenerateTask, Generator
from .generate_from_tensor import TensorSourceTask
from .hub_images import HubImageTask
from .hub_texts import HubTextTask
from .module import ModuleTask
from .task import Task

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
    output: str | None = None


def task_for(
    source: Any,
    options: Options,
    max_length: int | None,
    max_batch: int,
    progress: Progress = silent,
    admit: Callable[[nn.Module], None] | None = None,
) -> Task:
    """An option that does not apply to the model is an error. `admit` sees the module before it is copied."""
    model, pretrained, notes = source, None, list[str]()
    unmerged: nn.Module | None = None
    used = {"task", "weights", "example_inputs", *["trust_remote_code"] * (options.tokenizer is not None)}
    if is_factory(source):
        model, example = call_factory(source)
        options = replace(options, example_inputs=options.example_inputs or example)
    elif is_pretrained(source):
        pretrained = open_pretrained(
            source, trust_remote_code=options.trust_remote_code, own_tokenizer=options.tokenizer is None, admit=admit
        )
        model, used = pretrained.module, used | {"trust_remote_code"}
        if (unmerged := pretrained.unmerged) is not None and options.weights is not None:
            raise InputError(f"{source} has an adapter, which was trained on other weights; leave weights out")
    elif isinstance(source, str | os.PathLike):
        model, used = load_model(source, heads=options.heads), used | {"heads"}
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch module or a SOURCE, not {type(model).__name__}")
    if admit:
        admit(model)
    ours = model is not source and not is_factory(source)
    if options.weights is not None:
        model, ours = model if ours else fresh_copy(model, own_weights=True), True
        notes += load_weights(model, options.weights)
    model = prepared(model, ours)

    if options.example_inputs is not None and not options.task:  # A stateless module is traced as it is.
        model, unmerged = model if unmerged is None else prepared(unmerged, True), None
    elif is_adapted(model):
        model, unmerged = merged(model)
        pretrained_of(unmerged)  # It then runs as the merged one does.
    if unmerged is not None:
        notes.append("the adapter is merged into the weights, and the gate's reference is the unmerged model")

    make: Callable[[], Task]
    if generator := _generator(model, pretrained, options):
        generator.unmerged = unmerged
        for part in (
            x
            for x in (model, unmerged)
            if generator.reference.kind == "transformers" and generator.start_id is None and x
        ):
            part.set_experts_implementation("eager")  # type: ignore[operator]
        kind, make = "a model that generates", partial(GenerateTask, generator, max_length, max_batch, progress)
        if name := _tensor_source(generator.example):
            make = partial(TensorSourceTask, generator, name, max_length, max_batch, progress)
        used |= {*_TEXT, "reference", "output"}
    elif options.example_inputs is not None:
        kind, used = "a stateless module (task='generate' makes it a generator)", used | {"dynamic_axes"}
        make = partial(ModuleTask, model, options.example_inputs, options.dynamic_axes, max_length, max_batch)
    elif pretrained is not None:
        pretrained = replace(pretrained, module=model, unmerged=unmerged and prepared(unmerged, True))
        if options.weights is not None and pretrained.kind == "sentences":
            raise InputError(f"{source} is checked against its folder's own pipeline; save the weights into the folder")
        if pretrained.kind in ("image_classifier", "backbone"):
            kind, make = "a vision model", partial(HubImageTask, pretrained, max_batch)
        else:
            kind, make = "an encoder", partial(HubTextTask, pretrained, max_length, max_batch)
    elif isinstance(model, Encoder) and unmerged is None:
        kind, make = "an encoder", partial(EncodeTask, model, max_length, max_batch)
    elif isinstance(model, VisionTransformer) and unmerged is None:
        kind, make = "a vision model", partial(VisionTask, model, max_batch)
    else:
        saved = ", or save it and give its folder" * hasattr(model, "save_pretrained")
        raise InputError(
            f"to export a {type(model).__name__}, pass example_inputs: a dict of tensors by argument name{saved}"
        )
    given = [x.name for x in fields(options) if x.name not in used and getattr(options, x.name) is not x.default]
    if given:
        raise InputError(f"{given[0]} does not apply to {kind}; leave it out")
    if not generator:
        progress("Tracing", 0, 0)
    task = make()
    if max_length is not None and task.limits.max_length is None:
        raise InputError("max_length does not apply, as no axis of this model's inputs is a length; leave it out")
    task.notes = [*notes, *task.notes]
    return task


def _tensor_source(example: Any) -> str | None:
    """The one argument that is a batch of floats. A mask has only zeros, ones and bans."""
    given = example.items() if isinstance(example, Mapping) else ()
    floats = {name: torch.as_tensor(x) for name, x in given if isinstance(x, torch.Tensor | np.ndarray)}
    found = [
        name
        for name, x in floats.items()
        if x.is_floating_point() and x.dim() > 1 and (("mask" not in name and x.dim() > 2) or len(x.unique()) > 2)
    ]
    return found[0] if len(found) == 1 < len(floats) and "mask" not in found[0] else None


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
            ours=type(model).__module__.startswith("mdha."),
        )
    elif isinstance(model, Architecture):
        if options.task:
            raise InputError(f"an {name} sees later tokens, so it cannot generate; leave the task out")
        return None
    elif pretrained and not pretrained.generates:
        if options.task:
            raise InputError(f"{pretrained.repository} is a {name}, which does not generate; leave the task out")
        return None
    elif (known := pretrained or pretrained_of(model)) is not None:
        example = {"input_ids": ids, "use_cache": False} | (
            {"decoder_input_ids": ids} if known.kind == "seq2seq" else {}
        )
        if known.kind == "seq2seq" and (main := known.module.main_input_name) != "input_ids":
            given = (options.example_inputs or {}).get(main)
            features = example_features(known) if given is None else {main: given[:1]}
            example = {**features, "decoder_input_ids": torch.tensor([[known.start_id, 2, 3]]), "use_cache": False}
        reference = Reference(kind="transformers", name=known.name)
        found = Generator(
            model,
            example,
            reference,
            text(known.text),
            known.max_length,
            known.start_id,
            notes=list(known.notes),
            opening=opening_of(known.module),
        )
    elif options.task and options.example_inputs is not None:
        found = Generator(model, options.example_inputs, Reference(kind="module", name=name), text(Text()))
    else:
        return None
    found.output = options.output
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
