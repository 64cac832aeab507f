"""What a GPU brings back of a row of logits when the caller reads only its likeliest ids."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Shortlist:
    """The largest logits of one row, in any order. Of those tied with the smallest here, any may be missing."""

    ids: np.ndarray
    logits: np.ndarray
    total: float
    """The log-sum-exp of the whole row."""

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.logits.nbytes

    def copy(self) -> "Shortlist":
        return Shortlist(self.ids.copy(), self.logits.copy(), self.total)


Row = np.ndarray | Shortlist
"""The logits after one token."""


def holds(row: Row, top: int | None, banned: np.ndarray | None) -> bool:
    """Whether it has the `top` likeliest ids that are not banned, with all their ties. None asks for every id."""
    if not isinstance(row, Shortlist) or top == 0:
        return True
    if top is None or not math.isfinite(row.total):
        return False
    if (least := row.logits.min()) == -np.inf:  # The model bans all that it lacks.
        return True
    certain = row.logits > least
    return bool(np.count_nonzero(certain if banned is None else certain & ~banned[row.ids]) >= top)


def is_finite(row: Row) -> bool:
    """Whether each row is a distribution: minus infinity may ban ids, but not all of them."""
    return math.isfinite(row.total) if isinstance(row, Shortlist) else bool(np.isfinite(row.max(-1)).all())


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    """Over the last axis, which is kept. It takes a few rows at a time, so that they stay in the processor's cache."""
    rows = logits.reshape(-1, logits.shape[-1])
    totals, count = np.empty((len(rows), 1)), max(1, 2**16 // rows.shape[1])
    for start in range(0, len(rows), count):
        part = rows[start : start + count]
        peak = part.max(-1, keepdims=True)
        totals[start : start + count] = peak + np.log(np.exp(part - peak).sum(-1, keepdims=True, dtype=np.float64))
    return totals.reshape(*logits.shape[:-1], 1)


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest values on the last axis, largest first."""
    count = min(count, logits.shape[-1])
    ids = np.argpartition(-logits, max(count - 1, 0), -1)[..., :count]
    return np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, -1), -1, kind="stable"), -1)
