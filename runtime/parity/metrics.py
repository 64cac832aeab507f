"""How errors are scaled, for the gate, for calibration and for `mdha compare`."""

from collections.abc import Iterator

import numpy as np

from ..state.shortlist import log_sum_exp
from .bans import FP16_MAX, banned_in, centred, leaks, set_apart

_LEAST_LOGPROB = -700  # Stands for a banned id's: its exponential is still a float64.
_LOGITS_AT_ONCE = 2**18


def divergence(chances: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Each row's KL, from the reference's probabilities and the change in their logarithms."""
    # Over the whole vocabulary these terms sum to the KL, and none is negative, so a sample is steady.
    return np.asarray((chances * (np.expm1(change) - change)).sum(1))


@np.errstate(all="ignore")
def logit_divergences(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Each row's KL, from whole logits [rows, vocabulary]."""
    found = [np.empty(0)]
    for pair in _pieces(theirs, ours):
        p, q = (np.maximum(x - log_sum_exp(x), _LEAST_LOGPROB) for x in pair)
        found.append(divergence(np.exp(p), q - p))
    return np.concatenate(found)


@np.errstate(all="ignore")
def logit_errors(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Each row's shift and distance as the gate scales them, from whole logits in place of their sketches."""
    found = []
    for expected, actual in _pieces(theirs, ours):
        banned = banned_in(expected)
        (rows, means, spreads), (our_rows, our_means, _) = centred(expected, banned), centred(actual, banned)
        if banned.any():
            our_means[leaks(actual, banned)] = np.nan
        norms = np.linalg.norm(rows, axis=1), np.linalg.norm(rows - our_rows, axis=1)
        found.append([shifts(means, our_means, spreads), *norms])
    shifted, sizes, distances = np.concatenate(found, 1)
    return np.asarray(np.maximum(shifted, _relative(distances, sizes, float(np.median(sizes)))))


def _pieces(theirs: np.ndarray, ours: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    size = max(1, _LOGITS_AT_ONCE // theirs.shape[1])
    return ((theirs[at : at + size], ours[at : at + size]) for at in range(0, len(theirs), size))


@np.errstate(all="ignore")
def tensor_error(theirs: np.ndarray, ours: np.ndarray, apart: np.ndarray | None = None) -> float:
    """The largest difference, relative to the reference's largest value.

    Values that are set `apart`, by default the reference's bans, are their own scale and no other's.
    """
    apart = set_apart(theirs.reshape(-1)) if apart is None else apart
    theirs, ours = theirs.reshape(-1).astype(float), ours.reshape(-1).astype(float)
    same = (theirs == ours) | (apart & (theirs <= -FP16_MAX) & (ours == -np.inf))
    finite, sizes = np.isfinite(theirs), np.abs(theirs)
    largest = sizes.max(where=finite & ~apart, initial=1.0 if (apart & finite).any() else 1e-12)
    return float((np.where(same, 0, np.abs(theirs - ours)) / np.where(apart & finite, sizes, largest)).max(initial=0))


@np.errstate(all="ignore")
def squared_error(theirs: np.ndarray, ours: np.ndarray) -> float:
    """Relative to the reference's own squares, and without its bans."""
    rest = ~set_apart(theirs.reshape(-1))
    theirs, ours = (x.reshape(-1)[rest].astype(float) for x in (theirs, ours))
    return float(np.square(theirs - ours).sum() / max(np.square(theirs).sum(), 1e-30))


def sketch_errors(expected: np.ndarray, actual: np.ndarray, typical: float) -> np.ndarray:
    distances = np.sqrt(np.mean((expected[:, :-1].astype(float) - actual[:, :-1]) ** 2, 1))
    return _relative(distances, expected[:, -1], typical)


def _relative(distances: np.ndarray, norms: np.ndarray, typical: float) -> np.ndarray:
    """Each row's distance from the reference, relative to its norm or to the `typical` one if that is larger.

    Trained models give some rows almost no norm, such as the first token's V in GPT-2.
    """
    return np.asarray(distances / np.maximum(norms, max(typical, 1e-12)))


def shifts(theirs: np.ndarray, ours: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """From each row's mean. A shift that all logits share changes no probability, so it counts once, not per token."""
    return np.asarray(np.abs(theirs - ours) / (np.maximum(spreads, 1.0) + np.abs(theirs)))
