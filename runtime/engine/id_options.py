"""Reading the options that hold token ids. They come from Python, JSON or a model's files."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from mdha.errors import InputError

MAX_IDS, MAX_PHRASE = 2**18, 64

Phrases = dict[int, dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]]
"""By the length of a phrase's start, and by that start: the ids that complete it, and their biases."""


def by_start(phrases: Sequence[tuple[Sequence[int], float]]) -> Phrases:
    ends: dict[tuple[int, ...], dict[int, float]] = {}
    for ids, bias in phrases:
        ends.setdefault(tuple(ids[:-1]), {})[ids[-1]] = bias
    found: Phrases = {}
    for start, biases in ends.items():
        found.setdefault(len(start), {})[start] = (
            np.fromiter(biases, np.int64),
            np.fromiter(biases.values(), np.float32),
        )
    return found


def last_ids(phrases: Phrases) -> list[int]:
    return [token for starts in phrases.values() for ids, _ in starts.values() for token in ids.tolist()]


def _is_bias(bias: Any) -> bool:
    return (
        isinstance(bias, Real) and not isinstance(bias, bool) and (abs(cast(float, bias)) <= 1e6 or bias == -math.inf)
    )


def _items(given: Any, least: int = 0, most: int = MAX_IDS) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not least <= len(given) <= most:
        raise ValueError
    return list(given)


def _ids(given: Any, least: int = 0, most: int = MAX_IDS) -> tuple[int, ...]:
    ids = _items(given, least, most)
    if not all(
        isinstance(token, Integral) and not isinstance(token, bool) and 0 <= int(token) < 2**31 for token in ids
    ):
        raise ValueError
    return tuple(map(int, ids))


def _forced(given: Any) -> tuple[int, ...]:
    ids = [given] if isinstance(given, Integral) else _items(given)
    return () if ids == [-1] else _ids(ids)


def _phrases(given: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(_ids(ids, 1, MAX_PHRASE) for ids in _items(given))


def _biased_phrases(given: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    pairs = _items(given.items() if isinstance(given, Mapping) else given)
    if not all(_is_bias(bias) for _, bias in pairs):
        raise ValueError
    return tuple((_ids(ids, 1, MAX_PHRASE), float(bias)) for ids, bias in pairs)


def _decay(given: Any) -> tuple[float, ...]:
    if not _items(given):
        return ()
    start, factor = given
    if not _is_bias(factor) or factor <= 0:
        raise ValueError
    return *_ids([start]), float(factor)


READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "forced_eos_token_id": (_forced, "a token id, a list of them, or -1 for none"),
    "stop_token_ids": (_ids, "a list of token ids"),
    "suppress_tokens": (_ids, "a list of token ids"),
    "begin_suppress_tokens": (_ids, "a list of token ids"),
    "bad_words_ids": (_phrases, f"a list of lists of 1 to {MAX_PHRASE} token ids, such as [[5, 6]]"),
    "sequence_bias": (_biased_phrases, f"pairs of 1 to {MAX_PHRASE} token ids and a bias, such as [[[5, 6], -2.0]]"),
    "exponential_decay_length_penalty": (_decay, "a number of tokens and a factor, such as [20, 1.05]"),
}
"""Each gives an option's value as tuples, or raises `TypeError` or `ValueError`. The text says what it takes."""


def checked_bias(given: Any) -> dict[int, float]:
    """JSON spells the ids as strings."""
    wanted = "logit_bias must map token ids to numbers from -1e6 to 1e6, or to -inf"
    if not isinstance(given, Mapping):
        raise InputError(f"{wanted}, not be a {type(given).__name__}")
    for token, bias in given.items():
        is_id = token.isdecimal() and len(token) < 19 if isinstance(token, str) else isinstance(token, Integral)
        if not is_id or not _is_bias(bias):
            raise InputError(f"{wanted}, not {token!r:.40} to {bias!r:.40}")
    return {int(token): float(bias) for token, bias in given.items()}
