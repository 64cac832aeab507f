"""One generation: its prompt, its choices so far, and who is listening."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..text.detokenizer import TextStream
from .sampler import Sampler, SamplingParams, likeliest, log_sum_exp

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
    text: TextStream | None
    listener: Callable[[Update], None] = lambda update: None
    """Called on whichever thread runs the scheduler. It must not block."""
    generated: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    done: bool = False
    cancelled: bool = False

    def __post_init__(self) -> None:
        self._sample = Sampler(self.settings)

    def advance(self, logits: np.ndarray) -> int:
        """Chooses the next token from `logits` and tells the listener."""
        token = self._sample(logits)
        self.generated.append(token)
        update = Update(token)
        if self.settings.logprobs is not None:
            logprobs = logits - log_sum_exp(logits)
            update.logprob = float(logprobs[token])
            update.alternatives = {int(i): float(logprobs[i]) for i in likeliest(logits, self.settings.logprobs)}
        ended = token in self.eos_ids
        if self.text is not None and not ended:
            update.text = self.text.push(token)
            ended = self.text.stopped
        if ended or len(self.generated) == self.room:
            if self.text is not None:
                update.text += self.text.flush()
                ended = ended or self.text.stopped
            update.finish_reason = "stop" if ended else "length"
        self.tell(update)
        return token

    def tell(self, update: Update) -> None:
        self.done = update.last
        self.listener(update)
