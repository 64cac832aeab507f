"""A model as transformers loads it, with nothing left to chance."""

import copy
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from mdha.errors import InputError

from ..spilling import spilling_parameters
from ..tensor_files import some
from ..text import Text
from .adapters import adapted, base_of, merged
from .generation import generation_settings
from .repository import ADAPTER, TRUST, Repository
from .tokenizer import read_text_settings

Kind = Literal["causal", "seq2seq", "image_classifier"]

_AUTO_CLASSES: dict[Kind, str] = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image_classifier": "AutoModelForImageClassification",
}
_OTHER_HEADS = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering|MaskedLM|MultipleChoice)$")
# Masks and tables that older versions saved, and a pooler that the head does not read.
_NO_WEIGHTS = re.compile(r"\.(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|position_ids)$|\bpooler\.")


@dataclass(frozen=True)
class Pretrained:
    module: Any
    """A `PreTrainedModel`: in fp32, in eval mode and on the CPU."""
    kind: Kind
    name: str
    """Its class, and the version of transformers."""
    text: Text
    vocab_size: int | None
    start_id: int | None
    """A sequence-to-sequence model's first target token."""
    max_length: int | None
    notes: tuple[str, ...]
    repository: Repository
    unmerged: Any = None
    """The model with its adapter beside the weights, if `module` has one merged into them."""


def open_pretrained(
    source: str | os.PathLike[str],
    *,
    trust_remote_code: bool = False,
    own_tokenizer: bool = True,
    admit: Callable[[Any], None] | None = None,
) -> Pretrained:
    """The model at `hf:NAME[@REVISION]` or in a folder. A missing or misshapen weight is an error.

    Without `own_tokenizer` the caller has another one, so the model's need not be usable. `admit` is shown the module
    without values, before any weight is downloaded or read.
    """
    repository = Repository.of(source, trust_remote_code)
    base = weights_of(repository)
    config = read_config(base)
    kind = _kind(config, base)
    if admit:
        admit(_skeleton(base, config, kind))
    module, notes = _module(base, config, kind)
    if base is not repository and repository.has("generation_config.json"):
        from transformers import GenerationConfig

        module.generation_config = repository.load("generation config", GenerationConfig)
    unmerged = None
    if repository.has(ADAPTER):
        module, unmerged = merged(adapted(module, repository), f"the adapter of {repository}")
    if kind == "image_classifier":
        processed = repository if repository.has("preprocessor_config.json") else base
        return Pretrained(module, kind, _name(module), Text(), None, None, None, notes, processed, unmerged)

    try:
        text = read_text_settings(*dict.fromkeys([repository, base]))
    except InputError as error:
        if own_tokenizer:
            raise InputError(f"{error}; or give another with --tokenizer") from error
        text = Text()
    return replace(_language_model(module, kind, text, notes, repository), unmerged=unmerged)


def weights_of(repository: Repository) -> Repository:
    """Where the model's weights are, unless its files show that they are not all that it is."""
    base = repository if repository.has("modules.json") else base_of(repository)
    if base.has("modules.json"):
        raise InputError(
            f"{base} is a sentence-transformers model (it has modules.json), which embeds or scores texts and does "
            "not generate; export the module with example_inputs"
        )
    if base.trust_remote_code and base.has("custom_generate/generate.py"):
        raise InputError(f"{base} generates with its own code, custom_generate/generate.py; move that folder away")
    return base


def pretrained_of(module: Any) -> Pretrained | None:
    """For a transformers language model that is already in memory. It must be a copy, as it is set up to trace."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel) or not module.can_generate():
        return None
    _refuse_quantized(module.config, "the model")
    module.set_experts_implementation("batched_mm")
    if module.config._attn_implementation not in ("eager", "sdpa"):
        module.set_attn_implementation("eager")
    return _language_model(module, "seq2seq" if module.config.is_encoder_decoder else "causal", Text(), (), None)


def _name(module: Any) -> str:
    return f"{type(module).__name__}, version {sys.modules['transformers'].__version__}"


def _language_model(module: Any, kind: Kind, text: Text, notes: tuple[str, ...], repository: Any) -> Pretrained:
    decoder = module.config.get_text_config(decoder=True)
    size = getattr(module.get_output_embeddings(), "out_features", None) or decoder.vocab_size
    # A chat model's end of turn is often named only as its tokenizer's `eos_token`.
    ends = dict.fromkeys([*_ids(module, "eos_token_id"), *text.eos_ids])
    settings, idle = generation_settings(module.generation_config, str(repository or "the model"))
    text = replace(text, eos_ids=tuple(x for x in ends if 0 <= x < size), generation=text.generation | settings)
    start = None
    if kind == "seq2seq":
        start = next(iter(_ids(module, "decoder_start_token_id") or _ids(module, "bos_token_id")), None)
        if start is None:
            raise InputError(
                f"{repository or 'the model'} names no first target token; set decoder_start_token_id in its config"
            )
    longest = getattr(decoder, "max_position_embeddings", None) or getattr(decoder, "max_seq_len", None)
    longest = longest if longest and longest > 0 else None
    return Pretrained(module, kind, _name(module), text, size, start, longest, (*notes, *idle), repository)


def read_config(repository: Repository) -> Any:
    from transformers import AutoConfig

    config = repository.load("config", AutoConfig)
    _refuse_quantized(config, str(repository))
    return config


def _refuse_quantized(config: Any, source: str) -> None:
    """What transformers makes of such weights depends on the packages and the devices that it finds."""
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            method = (settings if isinstance(settings, dict) else settings.to_dict()).get(
                "quant_method", "bitsandbytes"
            )
            raise InputError(
                f"{source} has a quantization_config ({getattr(method, 'value', method)}), so its weights are not "
                "plain floats; export the unquantized model, and choose a --precision"
            )


def _kind(config: Any, repository: Repository) -> Kind:
    import transformers

    if other := next(filter(_OTHER_HEADS.search, config.architectures or ()), None):
        raise InputError(f"{repository} is a {other}, which does not generate; export the module with example_inputs")
    if getattr(config, "is_causal", True) is False and not config.is_encoder_decoder:
        raise InputError(f"{repository} has is_causal: false, so its tokens see later ones and it cannot generate")
    kinds: list[Kind] = ["seq2seq"] if config.is_encoder_decoder else ["causal", "image_classifier"]
    for kind in kinds:
        auto = _AUTO_CLASSES[kind]
        if auto in getattr(config, "auto_map", {}) or type(config) in getattr(transformers, auto)._model_mapping:
            return kind
    raise InputError(
        f"model_type {config.model_type!r} is no causal or sequence-to-sequence language model and no image "
        "classifier; export the module with example_inputs"
    )


def _skeleton(repository: Repository, config: Any, kind: Kind) -> Any:
    import transformers

    with repository.reading("model"), torch.device("meta"):
        return getattr(transformers, _AUTO_CLASSES[kind]).from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=repository.trust_remote_code
        )


def _module(repository: Repository, config: Any, kind: Kind) -> tuple[Any, tuple[str, ...]]:
    import transformers

    # transformers' default attention leaves a soft cap out. None overrides a GPU kernel that the config may name.
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    with spilling_parameters():
        module, loaded = repository.load(
            "model",
            getattr(transformers, _AUTO_CLASSES[kind]),
            dtype=torch.float32,
            attn_implementation="eager" if capped else None,
            use_kernels=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
    name = type(module).__name__
    # Without trust, transformers puts its own class in the place of custom code for the same model_type.
    custom = None if repository.trust_remote_code else getattr(config, "auto_map", {}).get(_AUTO_CLASSES[kind])
    if custom and custom.rpartition(".")[2] != name:
        raise InputError(f"{repository} is a {custom}, which is custom code; {TRUST}")
    remedy = TRUST if custom else "its config and weights do not belong together"
    if missing := sorted(loaded["missing_keys"]):
        raise InputError(f"{repository} has no weights for {some(missing)}, which {name} needs; {remedy}")
    for key, stored, wanted in sorted(loaded["mismatched_keys"]):
        raise InputError(f"{repository}: {key} has shape {list(stored)}, but the config needs {list(wanted)}; {remedy}")
    unused = sorted(key for key in loaded["unexpected_keys"] if not _NO_WEIGHTS.search(key))
    parts = {part for owner in (module, module.base_model) for part, _ in owner.named_children()}
    if inside := [key for key in unused if key.partition(".")[0] in parts]:
        raise InputError(f"{repository} has weights that {name} does not use: {some(inside)}; {remedy}")
    for key, value in module.named_parameters():
        if value.is_floating_point() and value.numel() and not torch.stack(value.aminmax()).isfinite().all():
            raise InputError(f"{repository}: {key} holds NaN or infinity; use an earlier checkpoint")

    with repository.reading("model"):
        module.set_experts_implementation("batched_mm")  # The others loop over the experts, and do not trace.
    notes = [f"left out, as {name} does not use them: {some(unused)}"] if unused else []
    notes += [f"transformers' own {name} stands for the custom code of that name, which was not run"] if custom else []
    return module.float().eval(), tuple(notes)


def _ids(module: Any, field: str) -> list[int]:
    for config in (getattr(module, "generation_config", None), module.config, module.config.get_text_config(True)):
        if (ids := getattr(config, field, None)) is not None:
            return list(ids) if isinstance(ids, list | tuple) else [ids]
    return []
