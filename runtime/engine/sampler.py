"""Choosing the next token."""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self, TypedDict, cast

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import BackendError, InputError

from ..state.shortlist import Row, Shortlist, log_sum_exp

MAX_STOP_STRINGS, MAX_STOP_LENGTH, MAX_CHOICES = 16, 1024, 128


class NonFiniteError(BackendError):
    """A model's result holds NaN or infinity."""


def not_finite() -> NonFiniteError:
    return NonFiniteError("the model's logits are not finite; run `mdha verify`, or use a wider precision")


class Options(TypedDict, total=False):
    """The keyword arguments of `Model.generate`: the fields of `SamplingParams` that its result has a place for."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    n: int
    num_beams: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    json_schema: Mapping[str, Any] | str | None
    regex: str | None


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

    @classmethod
    def of(cls, max_tokens: int, options: Mapping[str, Any]) -> Self:
        known = Options.__annotations__
        if unknown := options.keys() - known:
            raise TypeError(f"there is no generation option {min(unknown)!r}; choose from {', '.join(known)}")
        return cls(max_tokens, **options)

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @cached_property
    def changes_logits(self) -> bool:
        penalises = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalises or self.logit_bias or self.constrained)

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
        require("top_p", Real, 0, 1, "from 0 to 1")
        require("min_p", Real, 0, 1, "from 0 to 1")
        require("repetition_penalty", Real, 1e-3, 1e3, "from 0.001 to 1000, where 1 changes nothing")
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
        if not isinstance(self.ignore_eos, bool | np.bool_):
            raise InputError(f"ignore_eos must be true or false, not {self.ignore_eos!r:.40}")
        if self.regex is not None and (self.json_schema is not None or not isinstance(self.regex, str)):
            raise InputError("regex must be a string, and cannot go with a JSON schema")
        if self.num_beams > 1 and (self.temperature or self.n > self.num_beams):
            raise InputError("beam search needs a temperature of 0, and an n of at most num_beams")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))


def _checked_bias(given: Any) -> dict[int, float]:
    """JSON spells the ids as strings."""
    wanted = "logit_bias must map token ids to numbers from -1e6 to 1e6, or to -inf"
    if not isinstance(given, Mapping):
        raise InputError(f"{wanted}, not be a {type(given).__name__}")
    for token, bias in given.items():
        is_id = token.isdecimal() and len(token) < 19 if isinstance(token, str) else isinstance(token, Integral)
        if (
            not is_id
            or isinstance(bias, bool)
            or not isinstance(bias, Real)
            or not (-1e6 <= cast(float, bias) <= 1e6 or bias == -math.inf)
        ):
            raise InputError(f"{wanted}, not {token!r:.40} to {bias!r:.40}")
    return {int(token): float(bias) for token, bias in given.items()}


class Sampler:
    """One request's choices. Each place has its own random number, so a seed means the same in any batch, and a
    choice that is made again comes out the same. `banned` is True for the ids that it never chooses, and `rank` tells
    the `n` requests of one prompt apart.
    """

    def __init__(self, settings: SamplingParams, banned: np.ndarray | None = None, rank: int = 0) -> None:
        self._settings, self._banned, self._draws = settings, banned, np.empty(0)
        self._seed = secrets.randbits(128) if settings.seed is None else int(settings.seed) % 2**64 + (rank << 64)

    def __call__(self, row: Row, place: int) -> int:
        """The token that follows `place` generated ones. Of ids with equal logits, the lowest comes first."""
        ids, logits, banned = self._by_id(row)
        index = self._choose(logits, banned, place)
        return index if ids is None else int(ids[index])

    def _by_id(self, row: Row) -> tuple[np.ndarray | None, np.ndarray, np.ndarray | None]:
        """A shortlist's ids in rising order, or None for a whole row; their logits; and which are banned."""
        if not isinstance(row, Shortlist):
            return None, row, self._banned
        order = row.ids.argsort()
        ids = row.ids[order]
        return ids, row.logits[order], None if self._banned is None else self._banned[ids]

    def _choose(self, logits: np.ndarray, banned: np.ndarray | None, place: int) -> int:
        settings, best = self._settings, int(logits.argmax())  # argmax returns the first NaN, if there is one
        if banned is not None and (settings.temperature or banned[best]):
            logits = np.where(banned, -np.inf, logits)
            best = int(logits.argmax())
        if not math.isfinite(logits.item(best)):
            raise not_finite()
        if settings.temperature == 0:
            return best
        ids = np.arange(len(logits))
        if settings.top_k and settings.top_k < len(logits):
            ids = _top(logits, settings.top_k)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids] - logits[best]).astype(np.float64) / settings.temperature)
        if settings.top_p < 1:
            # Tokens this light cannot be in the nucleus, and leaving them out makes the sort short.
            total = weights.sum()
            order = np.flatnonzero(weights >= min(1.0, (1 - settings.top_p) * total / len(weights)))
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[: np.searchsorted(weights[order].cumsum(), settings.top_p * total) + 1]
            ids, weights = ids[order], weights[order]
        if settings.min_p:  # The likeliest token weighs 1.
            ids, weights = ids[weights >= settings.min_p], weights[weights >= settings.min_p]
        edges = weights.cumsum()
        if place >= len(self._draws):
            self._draws = np.random.default_rng(self._seed).random(2 * place + 64)
        return int(ids[np.searchsorted(edges, self._draws[place] * edges[-1], side="right")])

    def logprobs(self, row: Row, token: int | None = None) -> tuple[float | None, dict[int, float]]:
        """The model's own, of a chosen `token` and of the likeliest ids that are not banned."""
        ids, logits, banned = self._by_id(row)
        ids = np.arange(len(logits)) if ids is None else ids
        total = row.total if isinstance(row, Shortlist) else float(log_sum_exp(logits)[0])
        allowed = logits if banned is None else np.where(banned, -np.inf, logits)
        others = sorted(_top(allowed, min(self._settings.logprobs or 0, len(logits))), key=lambda i: -allowed[i])
        alternatives = {int(ids[i]): float(logits[i]) - total for i in others if banned is None or not banned[i]}
        return None if token is None else float(logits[np.searchsorted(ids, token)]) - total, alternatives


def _top(logits: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, in rising order. Ties go to the lowest."""
    least = np.partition(logits, -count)[-count] if count else np.inf
    above = np.flatnonzero(logits > least)
    return np.sort(np.concatenate([above, np.flatnonzero(logits == least)[: count - len(above)]]))


def ids_without_text(tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]) -> np.ndarray | None:
    """True for the ids that only pad the model's vocabulary, or None if there are none. End ids need no text."""
    if tokenizer is None:
        return None
    banned = np.ones(vocab_size, bool)
    banned[[i for i in (*tokenizer.get_vocab().values(), *eos_ids) if i < vocab_size]] = False
    return banned if banned.any() else None


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest values on the last axis, largest first."""
    count = min(count, logits.shape[-1])
    ids = np.argpartition(-logits, max(count - 1, 0), -1)[..., :count]
    return np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, -1), -1, kind="stable"), -1)
