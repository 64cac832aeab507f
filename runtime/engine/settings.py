"""How a request generates: its own options, over the model's, over ours."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, Self, TypedDict

import numpy as np

from mdha.errors import InputError

from .id_options import READERS, Phrases, by_start, checked_bias, last_ids

MAX_STOP_STRINGS, MAX_STOP_LENGTH, MAX_CHOICES = 16, 1024, 128
MAX_NGRAM = 1024
_ID_LISTS = ("forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "stop_token_ids")
_OF_THE_TEXT = {"clean_up_tokenization_spaces", "stop"}
_OF_THE_LENGTH = {"min_length", "min_tokens", "forced_eos_token_id", "exponential_decay_length_penalty"}
_OF_REPEATS = {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size"}


class Options(TypedDict, total=False):
    """The keyword arguments of `Model.generate`: the fields of `SamplingParams` that its result has a place for."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    n: int
    num_beams: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    typical_p: float
    epsilon_cutoff: float
    eta_cutoff: float
    min_tokens: int
    min_length: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int
    encoder_repetition_penalty: float
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    sequence_bias: Sequence[tuple[Sequence[int], float]] | Mapping[tuple[int, ...], float] | None
    exponential_decay_length_penalty: tuple[int, float] | None
    renormalize_logits: bool
    clean_up_tokenization_spaces: bool


@dataclass(frozen=True)
class SamplingParams:
    """How one request generates. Python, the commands and the server all pass their options through it."""

    max_tokens: int = 64
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    """Also given as None, one string or a list."""
    logprobs: int | None = None
    """Report each token's log-probability, and this many of the likeliest alternatives."""
    echo: bool = False
    """With `logprobs`, report those of the prompt too."""
    n: int = 1
    """How many results each prompt gets."""
    num_beams: int = 1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    min_tokens: int = 0
    """transformers' `min_new_tokens`. The fields below have its names and meanings."""
    min_length: int = 0
    max_length: int | None = None
    """The model's own limit, which counts the prompt. It stands for `max_tokens` where the prompt is shorter."""
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    encoder_repetition_penalty: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    """For both, -1 forces none."""
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    exponential_decay_length_penalty: Sequence[float] = ()
    renormalize_logits: bool = False
    clean_up_tokenization_spaces: bool = False
    stop_token_ids: tuple[int, ...] = ()
    """More end tokens."""

    @classmethod
    def of(cls, max_tokens: int | None, options: Mapping[str, Any], model: Mapping[str, Any] | None = None) -> Self:
        """For Python's keyword arguments."""
        known = Options.__annotations__
        if unknown := options.keys() - known:
            raise TypeError(f"there is no generation option {min(unknown)!r}; choose from {', '.join(known)}")
        return cls.over(model or {}, {**options, **({} if max_tokens is None else {"max_tokens": max_tokens})})

    @classmethod
    def over(
        cls, model: Mapping[str, Any], given: Mapping[str, Any], most: int | None = None, samples: bool = False
    ) -> Self:
        """A request's options over the `model`'s settings. An option that is None turns the model's off.

        The model's settings give way where they would defeat what was asked for. `most` is the limit if neither has
        one, and `samples` says that a request without a temperature samples, unless it searches.
        """
        asked = {name: value for name, value in given.items() if value is not None}
        dropped = {"temperature", *given}
        if "max_tokens" in given:
            dropped |= {"max_length"}
        if given.keys() & {"min_tokens", "min_length"}:
            dropped |= {"min_tokens", "min_length"}
        if constrained := "json_schema" in asked or "regex" in asked:
            dropped |= _OF_THE_TEXT | _OF_THE_LENGTH | _OF_REPEATS | {"max_tokens", "max_length"}
        if most is None:  # A value that is cut short is of no use.
            most = sys.maxsize if constrained else cls.max_tokens
        if asked.get("ignore_eos"):
            dropped |= _OF_THE_LENGTH
        samples = samples and "temperature" not in asked
        if asked.get("temperature") or asked.get("echo") or (samples and "temperature" in model):
            dropped |= {"num_beams"}
        settings: dict[str, Any] = {"max_tokens": most}
        settings |= {name: x for name, x in model.items() if name not in dropped}
        if asked.get("max_tokens") == 0:
            settings.pop("num_beams", None)
        if "num_beams" in settings and isinstance(n := asked.get("n"), int) and n > settings["num_beams"]:
            settings["num_beams"] = n
        settings |= asked
        if samples and settings.get("num_beams", 1) == 1:
            settings["temperature"] = model.get("temperature", 1.0)
        return cls(**settings)

    def room(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt."""
        return (
            self.max_length - prompt_length if self.max_length and self.max_length > prompt_length else self.max_tokens
        )

    def check_ids(self, vocab_size: int) -> None:
        """Of each option that names tokens to give or to avoid."""
        named = {
            "logit_bias": list(self.logit_bias or ()),
            "forced_bos_token_id": [self.forced_bos_token_id or 0],
            "bad_words_ids": last_ids(self.bad_words),
            "sequence_bias": last_ids(self.phrase_biases),
            **{name: getattr(self, name) for name in _ID_LISTS},
        }
        for name, ids in named.items():
            if outside := [token for token in ids if not 0 <= token < vocab_size]:
                raise InputError(
                    f"{name} has the id {outside[0]}, outside the vocabulary; ids are 0 to {vocab_size - 1}"
                )

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @cached_property
    def changes_logits(self) -> bool:
        penalises = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        penalises = penalises or self.encoder_repetition_penalty != 1 or self.forced_bos_token_id is not None
        others = (*_OF_THE_LENGTH, *_OF_REPEATS, *_ID_LISTS, "bad_words_ids", "sequence_bias", "logit_bias")
        return bool(
            penalises or self.constrained or any(getattr(self, name) for name in others if name != "stop_token_ids")
        )

    @cached_property
    def phrase_biases(self) -> Phrases:
        return by_start(self.sequence_bias)

    @cached_property
    def bad_words(self) -> Phrases:
        return by_start([(ids, -math.inf) for ids in self.bad_words_ids])

    @cached_property
    def suppressed(self) -> np.ndarray:
        return np.array(self.suppress_tokens, np.int64)

    @cached_property
    def biases(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids in `logit_bias`, and their values."""
        given = self.logit_bias or {}
        return np.fromiter(given, np.int64), np.fromiter(given.values(), np.float32)

    @cached_property
    def top(self) -> int | None:
        """How many of the likeliest ids decide a choice and its report. None if any id may."""
        count = self.top_k if self.temperature else 1
        return max(count, self.logprobs or 0) if count and self.num_beams == 1 and not self.changes_logits else None

    def __post_init__(self) -> None:
        stop: Any = () if self.stop is None else self.stop
        object.__setattr__(self, "stop", tuple(stop) if isinstance(stop, list | tuple | set) else (stop,))

        def require(name: str, kind: type, low: float, high: float, wanted: str) -> None:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
                raise InputError(f"{name} must be {wanted}, not {value!r:.40}")

        require("max_tokens", Integral, 0, math.inf, "a whole number, 0 or more")
        require("temperature", Real, 0, 1e6, "a number from 0 (greedy) to 1e6")
        for name in ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"):
            require(name, Real, 0, 1, "from 0 to 1")
        for name in ("repetition_penalty", "encoder_repetition_penalty"):
            require(name, Real, 1e-3, 1e3, "from 0.001 to 1000, where 1 changes nothing")
        for name in ("min_tokens", "min_length"):
            require(name, Integral, 0, math.inf, "a whole number, 0 or more")
        for name in _OF_REPEATS:
            require(name, Integral, 0, MAX_NGRAM, f"a whole number from 0 (off) to {MAX_NGRAM}")
        require("length_penalty", Real, -20, 20, "from -20 to 20")
        if self.max_length is not None:
            require("max_length", Integral, 1, math.inf, "a whole number, 1 or more")
        if self.forced_bos_token_id is not None:
            require("forced_bos_token_id", Integral, -1, math.inf, "a token id, or -1 for none")
            if self.forced_bos_token_id == -1:
                object.__setattr__(self, "forced_bos_token_id", None)
        if not (isinstance(self.early_stopping, bool) or str(self.early_stopping) == "never"):
            raise InputError(f"early_stopping must be true, false or 'never', not {self.early_stopping!r:.40}")
        for name, (read, wanted) in READERS.items():
            try:
                object.__setattr__(self, name, () if (value := getattr(self, name)) is None else read(value))
            except (TypeError, ValueError):
                raise InputError(f"{name} must be {wanted}, not {value!r:.40}") from None
        for name in ("presence_penalty", "frequency_penalty"):
            require(name, Real, -2, 2, "from -2 to 2")
        for name in ("n", "num_beams"):
            require(name, Integral, 1, MAX_CHOICES, f"a whole number from 1 to {MAX_CHOICES}")
        if self.top_k is not None:
            require("top_k", Integral, 0, math.inf, "a whole number, 0 (no limit) or more")
        if self.seed is not None:
            require("seed", Integral, -math.inf, math.inf, "a whole number")
        if len(self.stop) > MAX_STOP_STRINGS or not all(
            isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop
        ):
            raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
        for name in ("ignore_eos", "renormalize_logits", "clean_up_tokenization_spaces"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r:.40}")
        if self.regex is not None and (self.json_schema is not None or not isinstance(self.regex, str)):
            raise InputError("regex must be a string, and cannot go with a JSON schema")
        if self.num_beams > 1 and (self.temperature or self.n > self.num_beams):
            raise InputError("beam search needs a temperature of 0, and an n of at most num_beams")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", checked_bias(self.logit_bias))
