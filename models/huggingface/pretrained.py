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
from .tokenizer import read_text_settings, with_response_template

Kind = Literal["causal", "seq2seq", "sentences", "text_classifier", "token_classifier", "image_classifier", "backbone"]

# For each kind, the classes that may load it.
_AUTO_CLASSES: dict[Kind, tuple[str, ...]] = {
    "text_classifier": ("AutoModelForSequenceClassification",),
    "token_classifier": ("AutoModelForTokenClassification",),
    "image_classifier": ("AutoModelForImageClassification",),
    "causal": ("AutoModelForCausalLM",),
    "seq2seq": ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText"),
    "sentences": ("AutoModelForTextEncoding", "AutoModel"),
    "backbone": ("AutoModel",),
}
_HEADS: dict[str, Kind] = {
    "ForSequenceClassification": "text_classifier",
    "ForTokenClassification": "token_classifier",
    "ForImageClassification": "image_classifier",
}
_BARE = re.compile(r"(?<!LMHead)(?<!LM)Model$|For(MaskedLM|PreTraining|MaskedImageModeling)$")
_GENERATES = re.compile(r"CausalLM|LMHead|Generation|Decoder|Lm$")
IN_PYTHON = "write a function that returns the module and its example_inputs, and export package.module:function"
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

    @property
    def generates(self) -> bool:
        return self.kind in ("causal", "seq2seq")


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
    kind, auto = _kind(config, base, repository)
    if admit:
        admit(_skeleton(base, config, auto))
    module, notes = _module(base, config, auto, pooler_is_optional=kind in ("sentences", "backbone"))
    if base is not repository and repository.has("generation_config.json"):
        from transformers import GenerationConfig

        module.generation_config = repository.load("generation config", GenerationConfig)
    unmerged = None
    if repository.has(ADAPTER):
        module, unmerged = merged(adapted(module, repository), f"the adapter of {repository}")
    if kind not in ("causal", "seq2seq"):
        processed = repository if repository.has("preprocessor_config.json", "tokenizer_config.json") else base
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
    if not repository.has("config.json", ADAPTER) and repository.has("modules.json"):
        raise InputError(
            f"{repository} has no transformer at its top level; load it with sentence-transformers, and save it again"
        )
    base = base_of(repository)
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
    text = with_response_template(text, module.config)
    start = None
    if kind == "seq2seq":
        start = next(iter(_ids(module, "decoder_start_token_id") or _ids(module, "bos_token_id")), None)
        if start is None:
            raise InputError(
                f"{repository or 'the model'} names no first target token; set decoder_start_token_id in its config"
            )
    longest = getattr(decoder, "max_position_embeddings", None) or getattr(decoder, "max_seq_len", None)
    longest = longest or getattr(decoder, "max_target_positions", None)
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


def _kind(config: Any, base: Repository, repository: Repository) -> tuple[Kind, str]:
    """And the name of the class that loads it. The class that it was saved from comes first."""
    import transformers

    saved = str(next(iter(config.architectures or ()), ""))
    headed = [kind for ending, kind in _HEADS.items() if ending in saved]
    sees_ahead = getattr(config, "is_causal", True) is False or getattr(config, "is_decoder", True) is False
    kinds: list[Kind] = ["seq2seq"] if config.is_encoder_decoder else ["causal", "image_classifier"]
    if saved.endswith(("Backbone", "VisionModelWithProjection")) and hasattr(transformers, saved):
        return "backbone", saved
    if headed or repository.has("modules.json") or saved.endswith("EncoderModel"):
        kinds = headed or ["sentences"]
    elif not saved and not config.is_encoder_decoder:
        kinds = ["backbone"] if sees_ahead else [*kinds, "backbone"]
    elif _BARE.search(saved) and not config.is_encoder_decoder:
        tied = getattr(config, "tie_word_embeddings", False)  # Then a decoder that was saved without its head has one.
        kinds = [*["causal"] * (tied and not sees_ahead and saved.endswith("Model")), "backbone"]  # type: ignore[list-item]
    elif re.search("For|Encoder$", saved) and not _GENERATES.search(saved):
        raise InputError(f"{repository} is a {saved}, which is no task that mdha knows by name; {IN_PYTHON}")
    elif getattr(config, "is_causal", True) is False and not config.is_encoder_decoder:
        raise InputError(f"{base} has is_causal: false, so its tokens see later ones and it cannot generate")
    for kind in kinds:
        for auto in _AUTO_CLASSES[kind]:
            if auto in getattr(config, "auto_map", {}) or type(config) in getattr(transformers, auto)._model_mapping:
                reads_text = hasattr(config, "vocab_size") and not hasattr(config, "image_size")
                return "sentences" if kind == "backbone" and reads_text else kind, auto
    if saved.endswith("ForCausalLM") and hasattr(transformers, saved):  # The text half of a multimodal model.
        return "causal", saved
    raise InputError(f"transformers has no class that loads model_type {config.model_type!r} for its task; {IN_PYTHON}")


def _skeleton(repository: Repository, config: Any, auto: str) -> Any:
    import transformers

    with repository.reading("model"), torch.device("meta"):
        if not auto.startswith("Auto"):
            return getattr(transformers, auto)(copy.deepcopy(config))
        return getattr(transformers, auto).from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=repository.trust_remote_code
        )


def _module(repository: Repository, config: Any, auto: str, pooler_is_optional: bool) -> tuple[Any, tuple[str, ...]]:
    import transformers

    # transformers' default attention leaves a soft cap out. None overrides a GPU kernel that the config may name.
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    with spilling_parameters():
        module, loaded = repository.load(
            "model",
            getattr(transformers, auto),
            dtype=torch.float32,
            attn_implementation="eager" if capped else None,
            use_kernels=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
    name = type(module).__name__
    # Without trust, transformers puts its own class in the place of custom code for the same model_type.
    custom = None if repository.trust_remote_code else getattr(config, "auto_map", {}).get(auto)
    if custom and custom.rpartition(".")[2] != name:
        raise InputError(f"{repository} is a {custom}, which is custom code; {TRUST}")
    remedy = TRUST if custom else "its config and weights do not belong together"
    missing = sorted(loaded["missing_keys"])
    if pooler_is_optional and missing and all(key.startswith("pooler.") for key in missing):
        module.pooler, missing = None, []
    if missing:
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
