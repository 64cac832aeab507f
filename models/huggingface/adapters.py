"""LoRA and peft's other adapters, merged into the weights that they adapt."""

import json
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mdha.errors import InputError, MdhaError, brief

from ..tensor_files import some
from .repository import ADAPTER, WEIGHTS, Repository, quiet

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after those tokens",
    "arrow_config": "it routes each token among several adapters",
    "megatron_config": "its layers are Megatron's",
}
# These change the base's weights before training, by chance or by data, so loading cannot repeat the change.
_UNREPEATABLE = ("pissa_niter", "loftq", "lora_ga", "corda", "astra")


def base_of(repository: Repository) -> Repository:
    """Where the weights are: the repository itself, or the one that its adapter names."""
    if not repository.has(ADAPTER):
        if stray := next(filter(repository.has, _FILES), None):
            raise InputError(f"{repository} has {stray} but no {ADAPTER}; put that back, or move the adapter away")
        return repository
    settings = repository.fields(ADAPTER)
    if (task := settings.get("task_type")) not in _TASKS:
        raise InputError(
            f"the adapter of {repository} is for {task}; merge it with peft's merge_and_unload, and save that"
        )
    _config(repository)
    if repository.has("config.json") and repository.has(*WEIGHTS):
        return repository
    name = str(settings.get("base_model_name_or_path") or "")
    here = Path(repository.name)
    places = [Path(name), here / name, here.parent / name] if name else []
    folder = next((x for x in places if os.path.isfile(x / "config.json")), None)
    base = Repository(str(folder or name), str(settings.get("revision") or "main"), repository.trust_remote_code)
    if not folder and (not name or name.startswith(".") or os.path.isabs(name) or name.count("/") > 1):
        raise InputError(
            f"the base model of the adapter {repository} is not at {name!r}; "
            f"correct base_model_name_or_path in its {ADAPTER}"
        )
    if base.has(ADAPTER):
        raise InputError(
            f"the base model {base} has an adapter too, which {repository} may not build on; merge or move it"
        )
    return base


def _config(repository: Repository) -> Any:
    import peft

    settings = repository.fields(ADAPTER)
    if (kind := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))) is None:
        raise InputError(
            f"the adapter of {repository} has the unknown peft_type {settings.get('peft_type')!r}; upgrade peft"
        )
    known = {x.name for x in fields(kind)}
    if unknown := sorted(name for name, value in settings.items() if value and name not in known):
        raise InputError(
            f"the adapter of {repository} sets {some(unknown)}, which this peft does not know; upgrade peft"
        )
    if (start := str(settings.get("init_lora_weights"))).startswith(_UNREPEATABLE):
        raise InputError(
            f"the adapter of {repository} has init_lora_weights {start}, so it was trained on a changed base that "
            "loading cannot rebuild; save it with peft's path_initial_model_for_weight_conversion, or, if its base "
            "was saved with that change, set init_lora_weights to true"
        )
    _require_mergeable(settings, issubclass(kind, peft.PromptLearningConfig), f"the adapter of {repository}")
    with _peft(f"peft cannot read the adapter of {repository}"), tempfile.TemporaryDirectory() as folder:
        Path(folder, ADAPTER).write_text(json.dumps(settings))  # without a byte-order mark
        return replace(kind.from_pretrained(folder), inference_mode=True)


def _require_mergeable(settings: dict[str, Any], learns_prompts: bool, what: str) -> None:
    if learns_prompts:
        kind = getattr(settings["peft_type"], "value", settings["peft_type"])
        raise InputError(f"{what} is {kind}, which adds tokens and cannot be merged into weights; train a LoRA instead")
    for name, why in _UNMERGEABLE.items():
        if settings.get(name):
            raise InputError(f"{what} has {name}, and cannot be merged, as {why}; train a plain LoRA instead")


def adapted(module: Any, repository: Repository) -> Any:
    """A `PeftModel` of `module`, which it changes, and the repository's adapter. Every tensor must find its place."""
    import peft

    if (file := next(filter(None, map(repository.file, _FILES)), None)) is None:
        raise InputError(f"{repository} has {ADAPTER} but no {_FILES[0]}; put that back, or move the config away")
    with repository.reading("adapter"):
        pickled = file.name.endswith(".bin")
        tensors = torch.load(file, "cpu", weights_only=True) if pickled else safetensors.torch.load_file(file)
        if spoilt := [name for name, value in tensors.items() if not value.isfinite().all()]:
            raise InputError(f"{repository}: {spoilt[0]} holds NaN or infinity; use an earlier checkpoint")
    config = _config(repository)
    with _peft(f"the adapter of {repository} does not fit its base model"), torch.random.fork_rng(devices=[]):
        _fit_vocabulary(module, tensors)
        model = peft.PeftModel(module, config)
        # peft saves a resized table among its modules_to_save twice.
        twice = {
            key for key in tensors if ".modules_to_save." in key and key.replace(".modules_to_save", "") in tensors
        }
        tensors = {key: value for key, value in tensors.items() if key not in twice}
        loaded = peft.set_peft_model_state_dict(model, tensors)
        if unused := loaded.unexpected_keys:
            raise InputError(
                f"the adapter of {repository} has weights that fit nothing: {some(unused)}; check its base model"
            )
        stored = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        lacking = {
            key.replace(".default", "").removesuffix(".weight") for key in loaded.missing_keys if ".default" in key
        }
        if missing := sorted(key for key in stored.keys() - tensors.keys() if key.removesuffix(".weight") in lacking):
            raise InputError(f"the adapter of {repository} has no weights for {some(missing)}; check its base model")
    return model.float().eval()


def _fit_vocabulary(module: Any, tensors: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole of each table."""
    tables = (module.get_input_embeddings(), module.get_output_embeddings())
    names = [name for name, part in module.named_modules(remove_duplicate=False) if any(part is x for x in tables)]
    keys = [f"base_model.model.{name}{inner}.weight" for name in names for inner in ("", ".base_layer")]
    if (rows := next((len(tensors[key]) for key in keys if key in tensors), None)) is not None:
        module.resize_token_embeddings(rows, mean_resizing=False)


def is_adapted(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel | peft.PeftMixedModel)


def merged(model: Any, what: str = "the adapter") -> tuple[Any, Any]:
    """The base model of a `PeftModel` twice: a copy with the active adapters in its weights, and itself, as it is."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name in model.active_adapters:
        config = model.peft_config[name]
        _require_mergeable(vars(config), config.is_prompt_learning, what)
    with _peft(f"{what} cannot be merged"), torch.no_grad():
        copy = deepcopy(model)
        layers = [part for part in copy.modules() if isinstance(part, BaseTunerLayer)]
        # An adapter of one use of a tied weight must not reach the other.
        uses = Counter(x.data_ptr() for _, x in copy.named_parameters(remove_duplicate=False))
        for base in (layer.get_base_layer() for layer in layers):
            for name, value in list(base.named_parameters(recurse=False)):
                if uses[value.data_ptr()] > 1:
                    setattr(base, name, nn.Parameter(value.clone()))
        off = bool(layers) and all(layer.disable_adapters for layer in layers)
        # peft takes any module's `config` for one of transformers'.
        own = vars(copy.base_model.model)
        hidden = {"config": own.pop("config")} if "config" in own and not hasattr(own["config"], "to_dict") else {}
        plain = copy.unload() if off else copy.merge_and_unload(safe_merge=True)
        own.update(hidden)
    if "generation_config" in vars(model):  # peft's `generate` prefers it to the base's.
        plain.generation_config = model.generation_config
    return plain.eval(), model.base_model.model


@contextmanager
def _peft(failure: str) -> Iterator[None]:
    """What matters in its warnings is checked here, or by the gate."""
    try:
        with quiet(), warnings.catch_warnings(action="ignore"):
            yield
    except MdhaError:
        raise
    except Exception as error:  # peft passes on the errors of every library below it
        raise InputError(f"{failure}: {brief(error)}") from error
