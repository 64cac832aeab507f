"""Beam search, as transformers does it, with its `length_penalty` and `early_stopping`."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from ..state.pool import Pool
from ..state.shortlist import Row, likeliest, log_sum_exp
from ..state.slots import Feed, Slot
from .request import Request, Update
from .sampler import not_finite

_BANNED = 750  # So many nats behind the best, a probability is 0 even in float64.


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    updates: list[Update]
    slot: Slot
    """It holds the prompt, and all of `tokens` but the last."""


class BeamSearch:
    """Has a slot for each beam, from its start. After an interrupt, start another, unless this one is `over`."""

    def __init__(self, request: Request, pool: Pool, slot: Slot) -> None:
        self._request, self._pool, self._width = request, pool, request.settings.num_beams
        self.slots = [slot, *(pool.fork(slot) for _ in range(self._width - 1))]
        self._holds: dict[Slot, list[int]] = {slot: []}  # What follows the prompt, in those that have the prompt
        self._beams = [_Beam(0.0, [], [], slot)]
        self._finished: list[_Beam] = []
        self.feeds: list[Feed] = []
        self.over = False

    @property
    def started(self) -> bool:
        """Whether the prompt has been read."""
        return bool(self._beams[0].tokens)

    @property
    def sequences(self) -> list[list[int]]:
        """What each running beam has generated."""
        return [beam.tokens for beam in self._beams]

    def plan(self) -> list[Feed]:
        """Beams with one parent need a slot each. They take those of beams that died, and copy what differs."""
        spare = [slot for slot in self.slots if all(beam.slot is not slot for beam in self._beams)]
        for index, beam in enumerate(self._beams):
            if any(other.slot is beam.slot for other in self._beams[:index]):
                slot, same = spare.pop(0), 0
                if slot in self._holds:
                    same = len(self._request.prompt) + len(commonprefix([self._holds[slot], beam.tokens[:-1]]))  # noqa: RUF071
                self._pool.copy(slot, beam.slot, same)
                self._beams[index] = beam._replace(slot=slot)
        self._holds |= {beam.slot: beam.tokens for beam in self._beams}
        self.feeds = [Feed(beam.slot, beam.tokens[-1:]) for beam in self._beams]
        return self.feeds

    def advance(self, rows: Sequence[Row] | np.ndarray) -> None:
        """Takes each beam's logits."""
        request, width, length = self._request, self._width, len(self._beams[0].tokens) + 1
        penalty, early = request.settings.length_penalty, request.settings.early_stopping
        logits = np.stack(rows)  # type: ignore[arg-type]
        if not np.isfinite(totals := log_sum_exp(logits)).all():
            raise not_finite()
        beams = zip(self._beams, logits - totals, strict=True)
        scores = np.concatenate([request.adjusted(row, beam.tokens) + np.float64(beam.score) for beam, row in beams])
        # So many that `width` go on, even if each beam's likeliest tokens are the end ids.
        best = likeliest(scores, max(2, 1 + len(request.eos_ids)) * width)
        running = []
        for rank, place in enumerate(best[scores[best] > scores[best[0]] - _BANNED].tolist()):
            index, token = divmod(place, logits.shape[1])
            parent, score = self._beams[index], float(scores[place])
            update = request.update_for(token, logits[index], parent.tokens)
            tokens = parent.tokens + [token] * (update.token is not None)
            beam = _Beam(score, tokens, [*parent.updates, update], parent.slot)
            if not (update.last or request.ends_with(tokens)):
                running.append(beam)
            elif rank < width and all(other.tokens != tokens for other in self._finished):
                self._finished.append(beam._replace(score=score / length**penalty))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]
        self._beams = running[:width]
        full = len(self._finished) == width
        hoped = request.room if early == "never" and penalty > 0 else length
        self.over = not running or (
            full and (early is True or running[0].score / hoped**penalty <= self._finished[-1].score)
        )
        if request.admit is not None and not self.over:
            for beam in self._beams:
                request.admit(beam.tokens)

    def result(self, rank: int) -> list[Update]:
        """A grammar may leave fewer results than were asked for. The last one is then repeated."""
        return [replace(update) for update in self._finished[min(rank, len(self._finished) - 1)].updates]
