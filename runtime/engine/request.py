"""One generation: its prompt, its choices so far, and who is listening."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..state.shortlist import Row
from ..text.detokenizer import TextStream
from .sampler import Sampler, SamplingParams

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
    source: list[int] | None
    settings: SamplingParams
    room: int
    """How many tokens it may generate."""
    eos_ids: frozenset[int]
    open_text: Callable[[], TextStream] | None
    listener: Callable[[Update], None] | None = None
    """Called on whichever thread runs the scheduler. It must not block."""
    banned: np.ndarray | None = None
    """True for the ids that it must never choose."""
    updates: list[Update] = field(default_factory=list)
    """All that has happened. The fields below follow from it."""
    generated: list[int] = field(default_factory=list)
    done: bool = False
    cached_tokens: int = 0
    cancelled: bool = False

    def __post_init__(self) -> None:
        self._sampler = Sampler(self.settings, self.banned)
        self._text = self.open_text() if self.open_text else None

    def choose(self, logits: Sequence[Row] | np.ndarray, draft: Sequence[int] = ()) -> list[Update]:
        """A token from each row of `logits`, for as long as they are those of the `draft`. It changes nothing."""
        chosen: list[Update] = []
        for index in range(len(draft) + 1):
            row = logits[index]
            try:
                update = Update(token := self._sampler(row, len(self.generated) + index))
                if self.settings.logprobs is not None:
                    update.logprob, update.alternatives = self._sampler.logprobs(row, token)
            except Exception as error:  # It ends this request, and no other.
                return [*chosen, Update(error=error)]
            chosen.append(update)
            if index < len(draft) and token != draft[index]:
                break
        return chosen

    def accept(self, update: Update) -> None:
        """Adds a chosen token's text and whether it is the last, and tells the listener."""
        if update.token is not None:
            try:
                self._describe(update, update.token)
                self.generated.append(update.token)
            except Exception as error:
                update = Update(error=error)
        self.updates.append(update)
        self.done = update.last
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

    def _describe(self, update: Update, token: int) -> None:
        ended, text = token in self.eos_ids, self._text
        if text is not None and not ended:
            update.text = text.push(token)
            ended = text.stopped
        if ended or len(self.generated) + 1 == self.room:
            if text is not None:
                update.text += text.flush()
                ended = ended or text.stopped
            update.finish_reason = "stop" if ended else "length"
