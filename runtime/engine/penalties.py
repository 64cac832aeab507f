"""The options that change logits before a token is chosen, in transformers' order and arithmetic."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np

from ..state.shortlist import log_sum_exp
from .id_options import Phrases
from .settings import SamplingParams

_LARGEST_EXPONENT = 60.0  # A factor that fits float32 with room to spare, and outweighs any logit.


class Penalties:
    """Of one request, which may generate `room` tokens. Without a `source`, the encoder's options read the prompt."""

    def __init__(
        self,
        settings: SamplingParams,
        prompt: Sequence[int],
        source: Sequence[int] | None,
        eos_ids: Collection[int],
        room: int,
    ) -> None:
        self._settings, self._given, self._eos_ids, self._room = settings, (prompt, source), list(eos_ids), room
        self.forces_first = settings.forced_bos_token_id is not None and len(prompt) == 1

    @cached_property
    def _prompt(self) -> np.ndarray:
        return np.array(self._given[0], np.int64)

    @cached_property
    def _source(self) -> np.ndarray:
        return np.array(self._given[1] or self._given[0], np.int64)

    def forces_last(self, count: int) -> bool:
        """Whether the limit, and not the model, chooses the token after `count` generated ones."""
        return bool(self._settings.forced_eos_token_id) and count == self._room - 1

    @np.errstate(over="ignore")  # A ban by the lowest float becomes minus infinity.
    def __call__(self, logits: np.ndarray, generated: Sequence[int], banned: np.ndarray | None = None) -> np.ndarray:
        """A copy. The repetition penalty counts the prompt too; OpenAI's two count only what was generated."""
        settings, logits, count = self._settings, logits.astype(np.float32), len(generated)
        tokens = np.concatenate([self._prompt, np.array(generated, np.int64)])
        if settings.logit_bias:
            ids, biases = settings.biases
            logits[ids] += biases
        for ids, biases in _completions(settings.phrase_biases, tokens):
            logits[ids] += biases
        _penalise(logits, self._source, 1 / settings.encoder_repetition_penalty)
        _penalise(logits, tokens, settings.repetition_penalty)
        if generated and (settings.presence_penalty or settings.frequency_penalty):
            ids, counts = np.unique(generated, return_counts=True)
            logits[ids] -= settings.presence_penalty + settings.frequency_penalty * counts
        for ids in self._bans(tokens, count):
            logits[ids[ids < len(logits)]] = -np.inf
        if banned is not None:
            logits[banned] = -np.inf
        if self.forces_last(count) or (self.forces_first and not count):
            forced = list(settings.forced_eos_token_id) if self.forces_last(count) else settings.forced_bos_token_id
            logits[:] = -np.inf
            logits[forced] = 0
        if (decay := settings.exponential_decay_length_penalty) and count > decay[0]:
            ids = np.array([token for token in self._eos_ids if token < len(logits)], np.int64)
            ids = ids[np.isfinite(logits[ids])]
            logits[ids] += np.abs(logits[ids]) * np.expm1(min(np.log(decay[1]) * (count - decay[0]), _LARGEST_EXPONENT))
        logits[settings.suppressed] = -np.inf
        if count == self.forces_first:
            logits[list(settings.begin_suppress_tokens)] = -np.inf
        if settings.renormalize_logits and np.isfinite(logits.max()):
            logits -= log_sum_exp(logits)
        return logits

    def _bans(self, tokens: np.ndarray, count: int) -> Iterator[np.ndarray]:
        settings = self._settings
        if settings.no_repeat_ngram_size:
            yield _repeats(tokens, tokens, settings.no_repeat_ngram_size)
        if settings.encoder_no_repeat_ngram_size:
            yield _repeats(self._source, tokens, settings.encoder_no_repeat_ngram_size)
        for length, starts in settings.bad_words.items():
            for ids, _ in _completions({length: starts}, tokens):
                yield ids if length else ids[~np.isin(ids, self._eos_ids)]  # An end token alone is no bad word.
        if count < settings.min_tokens if settings.min_tokens else len(tokens) < settings.min_length:
            yield np.array(self._eos_ids, np.int64)


def _penalise(logits: np.ndarray, ids: np.ndarray, penalty: float) -> None:
    if penalty != 1:
        ids, factor = ids[ids < len(logits)], np.float32(penalty)  # A start token may have no logit.
        seen = logits[ids]
        logits[ids] = np.where(seen < 0, seen * factor, seen / factor)


def _completions(phrases: Phrases, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids that would complete a phrase after `tokens`, with their biases."""
    for length, starts in phrases.items():
        if length <= len(tokens) and (found := starts.get(tuple(tokens[len(tokens) - length :].tolist()))):
            yield found


def _repeats(known: np.ndarray, tokens: np.ndarray, size: int) -> np.ndarray:
    """The ids that, after `tokens`, would complete an n-gram of `known`."""
    ends = np.arange(size - 1, len(known) if len(tokens) >= size - 1 else 0)
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[known[ends - back] == tokens[-back]]
    return known[ends]
