"""A model's generation config as the settings of a bundle. Each is applied, known to be harmless, or refused."""

import copy
import re
from types import SimpleNamespace
from typing import Any

import torch

from mdha.errors import InputError

from .repository import quiet

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_APPLIED = {
    *_RENAMED,
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "exponential_decay_length_penalty"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("bad_words_ids", "sequence_bias", "renormalize_logits"),
}
# Read elsewhere, or about speed, memory and what the call returns. A logit that is not finite is an error here.
_HARMLESS = re.compile(
    r"_.*|(bos|eos|pad|decoder_start)_token_id|transformers_version|do_sample|num_return_sequences|.*cache.*|output_.*"
    r"|return_.*|.*compile.*|.*assistant.*|target_lookbehind|prompt_lookup_num_tokens|max_matching_ngram_size|use_mtp"
    r"|alignment_heads|is_multilingual|max_initial_timestamp_index|prev_sot_token_id"
    r"|speculation_type|continuous_batching_config|low_memory|prefill_chunk_size|remove_invalid_values"
)
_OFF_AT_ONE = {"guidance_scale", "num_beam_groups", "num_beams", "top_p", "typical_p", "length_penalty"}
_OFF_AT_ONE |= {"repetition_penalty", "encoder_repetition_penalty"}
_OF_THE_OPENING = {"forced_decoder_ids", "language", "task", "lang_to_id", "task_to_id", "no_timestamps_token_id"}
_MEANT_AT_ZERO = {"temperature", "forced_bos_token_id", "forced_eos_token_id", "length_penalty"}


def generation_settings(config: Any, source: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """As fields of the runtime's `SamplingParams`, and notes."""
    from transformers import GenerationConfig

    given = {
        name: value
        for name, value in vars(config).items()
        if not _HARMLESS.fullmatch(name) and name not in _OF_THE_OPENING and value is not None
        if (value or name in _MEANT_AT_ZERO) and not (name in _OFF_AT_ONE and value == 1)
    }
    known = vars(GenerationConfig())
    if refused := sorted(given.keys() & known.keys() - _APPLIED):
        raise InputError(
            f"the generation config of {source} sets {', '.join(refused)}, which mdha cannot apply; "
            "take that out of generation_config.json, or of the model's generation_config"
        )
    settings = {_RENAMED.get(name, name): value for name, value in given.items() if name in _APPLIED}
    for tokens, length in (("max_tokens", "max_length"), ("min_tokens", "min_length")):
        if getattr(config, tokens.replace("_", "_new_")) is not None:
            settings.pop(length, None)
    if isinstance(biases := settings.get("sequence_bias"), dict):
        settings["sequence_bias"] = [[list(ids), bias] for ids, bias in biases.items()]
    if "num_beams" in settings:  # A temperature beside them says that the server samples.
        temperature = settings.pop("temperature", 1.0)
        settings |= {"temperature": temperature} if config.do_sample else {}
    idle = sorted(given.keys() - known.keys())
    return settings, (f"generation settings that transformers does not read either: {', '.join(idle)}",) * bool(idle)


def opening_of(module: Any) -> list[list[int]]:
    """The tokens that a speech model's `generate` puts after the start token, each as the ids that it may be."""
    if not hasattr(module, "detect_language"):
        return []
    config, detected = copy.deepcopy(module.generation_config), -1
    if getattr(config, "return_timestamps", False):
        raise InputError("the generation config sets return_timestamps, which mdha cannot apply; turn it off")
    config.return_timestamps = False
    asked = SimpleNamespace(device="cpu", detect_language=lambda **_: torch.tensor([detected]))
    with quiet():
        (ids,) = type(module)._retrieve_init_tokens(asked, None, 1, config, module.config, 0, {}).tolist()
    return [sorted(config.lang_to_id.values()) if token == detected else [token] for token in ids[1:]]
