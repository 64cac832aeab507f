"""Values that stand for "never", such as -inf, -1e9 or -1e4. They would swamp any error that they helped to scale."""

import numpy as np

FP16_MAX = 65504.0
"""A ban beyond this may become infinite when it is rounded."""
LEAST_GAP = 400.0
"""A logit that is so far below all the allowed ones is still banned. In the source the gap is about twice this."""
_LEVELS = (900.0, 9e3, 6e4, 1e8, 1e30)
_ALWAYS = 1e8  # From here on a value needs no ordinary ones beside it to stand out.
_FACTOR = 8


def set_apart(rows: np.ndarray) -> np.ndarray:
    """True for the values of each row that are infinite, or 900 and more in size and 8 times any of the rest."""
    found = np.zeros(rows.shape, bool)
    if rows.dtype.kind != "f" or -_LEVELS[0] < rows.min(initial=0) <= rows.max(initial=0) < _LEVELS[0]:
        return found
    sizes = np.abs(rows.astype(np.promote_types(rows.dtype, np.float32), copy=False))
    found |= np.isinf(rows)
    for level in _LEVELS:
        far = sizes >= level
        least, rest = sizes.min(-1, where=far, initial=np.inf), sizes.max(-1, where=~far, initial=0)
        found |= far & ((least / _FACTOR >= rest) & (~far.all(-1) | (level >= _ALWAYS)))[..., None]
    return found


def banned_in(logits: np.ndarray) -> np.ndarray:
    """True for the ids that each row rules out. A row always keeps some."""
    banned = set_apart(logits)
    if banned.any():
        banned &= logits < 0
        banned[banned.all(-1)] = False
    return banned


def leaks(logits: np.ndarray, banned: np.ndarray) -> np.ndarray:
    """For each row, whether it gives a chance, or NaN, to an id that should be `banned`."""
    highest, least = logits.max(-1, where=banned, initial=-np.inf), logits.min(-1, where=~banned, initial=np.inf)
    return np.asarray(~(highest <= least - LEAST_GAP))


def centred(logits: np.ndarray, banned: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the allowed logits: each one less its row's mean, with 0 for the banned; the means; and the spreads."""
    allowed = ~banned if banned.any() else np.True_
    means = logits.mean(1, np.float64, where=allowed)
    spreads = logits.max(1, where=allowed, initial=-np.inf) - logits.min(1, where=allowed, initial=np.inf)
    rows = logits - means[:, None]
    rows[banned] = 0
    return rows, means, spreads


def shrunk(rows: np.ndarray, apart: np.ndarray) -> np.ndarray:
    """With the values that are set `apart` on a logarithmic scale, on which -1e9 and -inf are one."""
    return np.where(apart, np.sign(rows) * np.log1p(np.minimum(np.abs(rows.astype(float)), FP16_MAX)), rows)
