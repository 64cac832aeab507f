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
    certain = row.logits > row.logits.min()
    return bool(np.count_nonzero(certain if banned is None else certain & ~banned[row.ids]) >= top)


def is_finite(row: Row) -> bool:
    return math.isfinite(row.total if isinstance(row, Shortlist) else row.sum())


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    """Over the last axis, which is kept. It takes a few rows at a time, so that they stay in the processor's cache."""
    rows = logits.reshape(-1, logits.shape[-1])
    totals, count = np.empty((len(rows), 1)), max(1, 2**16 // rows.shape[1])
    for start in range(0, len(rows), count):
        part = rows[start : start + count]
        peak = part.max(-1, keepdims=True)
        totals[start : start + count] = peak + np.log(np.exp(part - peak).sum(-1, keepdims=True, dtype=np.float64))
    return totals.reshape(*logits.shape[:-1], 1)
