"""Choosing the next token."""

import math
import secrets
from collections.abc import Collection

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import BackendError

from ..state.shortlist import Row, Shortlist, log_sum_exp
from .settings import SamplingParams


class NonFiniteError(BackendError):
    """A model's result holds NaN or infinity."""


def not_finite() -> NonFiniteError:
    return NonFiniteError(
        "the model's logits are not finite; if its KV cache is in fp16, load it with kv_dtype='fp32' (--kv-dtype), "
        "else run `mdha verify`, or use a wider precision"
    )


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
        if settings.typical_p < 1 or settings.epsilon_cutoff or settings.eta_cutoff:
            weights = _truncated(weights, settings)
        edges = weights.cumsum()
        if place >= len(self._draws):
            self._draws = np.random.default_rng(self._seed).random(2 * place + 64)
        return int(ids[np.searchsorted(edges, self._draws[place] * edges[-1], side="right")])

    def logprobs(self, row: Row, token: int | None = None) -> tuple[float | None, dict[int, float]]:
        """The model's own, of a chosen `token` and of the likeliest ids that neither it nor `banned` rules out."""
        ids, logits, banned = self._by_id(row)
        ids = np.arange(len(logits)) if ids is None else ids
        total = row.total if isinstance(row, Shortlist) else float(log_sum_exp(logits)[0])
        allowed = logits if banned is None else np.where(banned, -np.inf, logits)
        others = sorted(_top(allowed, min(self._settings.logprobs or 0, len(logits))), key=lambda i: -allowed[i])
        alternatives = {int(ids[i]): float(logits[i]) - total for i in others if allowed[i] > -np.inf}
        return None if token is None else float(logits[np.searchsorted(ids, token)]) - total, alternatives


def _truncated(weights: np.ndarray, settings: SamplingParams) -> np.ndarray:
    """Zero for the tokens that typical, epsilon and eta sampling leave out."""

    def chances() -> tuple[np.ndarray, np.ndarray, float]:
        shares = weights / weights.sum()
        surprise = -np.log(np.maximum(shares, np.finfo(float).tiny))
        return shares, surprise, float(shares @ surprise)

    if settings.typical_p < 1:
        shares, surprise, entropy = chances()
        order = (distance := np.abs(surprise - entropy)).argsort()
        last = min(int(np.searchsorted(shares[order].cumsum(), settings.typical_p)), len(order) - 1)
        weights = weights * (distance <= distance[order[last]])
    if settings.epsilon_cutoff:
        shares = chances()[0]
        weights = weights * (shares >= min(settings.epsilon_cutoff, shares.max()))
    if eta := settings.eta_cutoff:
        shares, _, entropy = chances()
        weights = weights * (shares >= min(eta, math.sqrt(eta) * math.exp(-entropy), shares.max()))
    return weights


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
