"""One generation: its prompt, its choices so far, and who is listening."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from mdha.errors import InputError

from ..inputs.sources import Source, ids_of
from ..state.shortlist import Row
from ..state.slots import Bookmark, Feed
from ..text.detokenizer import TextStream
from ..text.grammar import Grammar
from .penalties import Penalties
from .sampler import Sampler, not_finite
from .settings import SamplingParams

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class Update:
    """A new token, the end of the request, or both."""

    token: int | None = None
    text: str = ""
    logprob: float | None = None
    alternatives: dict[int, float] | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None

    @property
    def last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(eq=False)
class Request:
    prompt: list[int]
    source: Source | None
    settings: SamplingParams
    room: int
    """How many tokens it may generate."""
    eos_ids: frozenset[int]
    open_text: Callable[[], TextStream] | None
    listener: Callable[[Update], None] | None = None
    """Called on whichever thread runs the scheduler. It must not block."""
    banned: np.ndarray | None = None
    """True for the ids that it must never choose."""
    grammar: Grammar | None = None
    rank: int = 0
    """Which of its prompt's `n` requests it is."""
    admit: Callable[[list[int]], None] | None = None
    """Raises if the model does not take these tokens after the prompt."""
    cache_scope: bytes = b""
    """It shares the prefix cache only with requests of the same scope."""
    message_ends: Sequence[int] = ()
    """In a chat, how many of the prompt's tokens come before each message but the first."""
    answers: Sequence[range] | None = None
    """Where a chat's prompt holds the assistant's messages. None if it is no chat."""
    updates: list[Update] = field(default_factory=list)
    """All that has happened. The fields below follow from it."""
    generated: list[int] = field(default_factory=list)
    done: bool = False
    cached_tokens: int = 0
    queued: bool = False
    cancelled: bool = False

    leader: "Request | None" = field(default=None, repr=False)
    """It waits for this one, which computes its first `shared` tokens or runs its beam search."""
    shared: int = 0
    bookmark: Bookmark | None = None
    """The leader's state after them."""
    followers: "list[Request]" = field(default_factory=list, repr=False)
    """Those that still wait for a part of this prompt. The one that shares least is last."""
    runners_up: "list[Request]" = field(default_factory=list, repr=False)
    """Those that get the other results of its beam search."""

    def __post_init__(self) -> None:
        self._sampler = Sampler(self.settings, self.banned, self.rank)
        self.scores = self.settings.echo and self.settings.logprobs is not None
        scored = (len(self.prompt) - 1) * self.scores
        self.prompt_logprobs = np.empty(scored, np.float32)
        """If it `scores`: of each prompt token after the first. They are complete before the first update."""
        self.prompt_alternatives: list[dict[int, float]] = [{}] * scored

    @cached_property
    def _text(self) -> TextStream | None:
        """It holds a copy of the prompt, so it lasts only from the first token to the last."""
        return self.open_text() if self.open_text else None

    @cached_property
    def _penalties(self) -> Penalties:
        """So does this."""
        return Penalties(self.settings, self.prompt, ids_of(self.source), self.eos_ids, self.room)

    @property
    def open(self) -> bool:
        return not (self.done or self.cancelled)

    @property
    def prompt_tokens(self) -> int:
        """As usage counts them: once for all the `n` requests of a prompt."""
        return 0 if self.rank else len(ids_of(self.source) or self.prompt)

    def record_scores(self, start: int, feed: Feed) -> None:
        """Of a step that fed the prompt from `start` on. Doing it again does no harm."""
        assert feed.logprobs is not None
        found = feed.logprobs[: len(self.prompt_logprobs) - start]
        if np.isnan(found).any():
            raise not_finite()
        self.prompt_logprobs[start : start + len(found)] = found
        for index in range(len(found) if self.settings.logprobs else 0):
            self.prompt_alternatives[start + index] = self._sampler.logprobs(feed.rows[index])[1]

    def choose(self, logits: Sequence[Row] | np.ndarray, draft: Sequence[int] = ()) -> list[Update]:
        """A token from each row of `logits`, for as long as they are those of the `draft`. It changes nothing."""
        chosen: list[Update] = []
        for index in range(len(draft) + 1):
            row, before = logits[index], [*self.generated, *draft[:index]] if index else self.generated
            try:
                token = self._sampler(self.adjusted(row, before) if self.settings.changes_logits else row, len(before))
                update = self.update_for(token, row, before)
                if self.admit is not None and not (update.last or self.ends_with([*before, token])):
                    self.admit([*before, token])
            except Exception as error:  # It ends this request, and no other.
                return [*chosen, Update(error=error)]
            chosen.append(update)
            if index < len(draft) and (token != draft[index] or update.last):
                break
        return chosen

    def adjusted(self, row: Row, before: list[int]) -> np.ndarray:
        """The logits that follow the generated tokens `before`, as the options leave them."""
        assert isinstance(row, np.ndarray)
        if not np.isfinite(row.max()):
            raise not_finite()
        logits = self._penalties(row, before, self.banned)
        if self.grammar is not None and (value := self._value(before)) is not None:
            logits[~self.grammar.allowed(value)] = -np.inf
        if logits.max() == -np.inf:
            raise InputError("the request's and the model's bans, json_schema and regex leave no token to give")
        return logits

    def has_masks(self, sequences: list[list[int]], wait: float) -> bool:
        """Whether its grammar has worked out what may follow each of these generated `sequences`."""
        values = [value for before in sequences if (value := self._value(before)) is not None]
        return self.grammar is None or self.grammar.prepare(values, wait)

    def _value(self, before: list[int]) -> list[int] | None:
        """What the grammar has read of them. None before a forced first token, which it does not read."""
        return before if not self._penalties.forces_first else before[1:] if before else None

    def update_for(self, token: int, row: Row, before: list[int]) -> Update:
        update = Update(token)
        if self.grammar is not None and (value := self._value(before)) is not None:
            if not self.grammar.takes(value, token):
                return Update(finish_reason="stop")
            if self.grammar.ends([*value, token]):
                update.finish_reason = "stop"
        if self.settings.logprobs is not None:
            update.logprob, update.alternatives = self._sampler.logprobs(row, token)
        return update

    def ends_with(self, tokens: list[int]) -> bool:
        """Whether it would end, had it generated `tokens`."""
        if tokens[-1] in self.eos_ids or len(tokens) == self.room:
            return True
        return bool(self.settings.stop and self._text and self._text.would_stop(tokens[len(self.generated) :]))

    def accept(self, update: Update) -> None:
        """Adds a chosen token's text and whether it is the last, and tells the listener."""
        if update.error is None:
            try:
                self._describe(update)
                if update.token is not None:
                    self.generated.append(update.token)
            except Exception as error:
                update = Update(error=error)
        self.updates.append(update)
        self.done = update.last
        if self.done:
            self._text = self.grammar = None
            vars(self).pop("_penalties", None)
        if self.listener is not None:
            self.listener(update)

    def recover(self) -> None:
        """Undoes an `accept` that was interrupted before its update was recorded."""
        self.generated[:] = [update.token for update in self.updates if update.token is not None]
        self.done = bool(self.updates) and self.updates[-1].last
        if self.open_text and not self.done:
            self._text = self.open_text()
            for token in self.generated:
                self._text.push(token)

    def _describe(self, update: Update) -> None:
        token, text, ended = update.token, self._text, update.finish_reason == "stop"
        if token in self.eos_ids:
            ended = not self._penalties.forces_last(len(self.generated))
        elif text is not None and token is not None:
            update.text = text.push(token)
            ended = ended or text.stopped
        if ended or len(self.generated) + 1 >= self.room:
            if text is not None:
                update.text += text.flush()
                ended = ended or text.stopped
            update.finish_reason = "stop" if ended else "length"
