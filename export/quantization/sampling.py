"""More calibration data: text that a decoder writes itself, and a row that reaches its late positions."""

from contextlib import closing

import numpy as np

from mdha._progress import Progress
from mdha.runtime.backends.cpu import CpuBackend
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.engine.sampler import NonFiniteError, Sampler
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.inputs.sources import ids_of
from mdha.runtime.parity.cases import Case, Row
from mdha.runtime.state.pool import Pool

_ROWS, _LENGTH, _BATCH, _ROWS_PER_CASE = 48, 96, 24, 6
_LONGEST = 2048


def longest_case(data: list[Case], max_length: int) -> list[Case]:
    """The rows of `data` end to end, unless one is that long already.

    Late positions wake other channels than early ones do, and an input past its calibrated range is clipped.
    """
    rows, length = [row for case in data for row in case.rows], min(max_length, _LONGEST)
    if not rows or max(len(row.tokens) for row in rows) > length:
        return []
    tokens = np.resize([token for row in reversed(rows) for token in row.tokens], length + 1).tolist()
    sources = [token for row in reversed(rows) for token in ids_of(row.source) or ()]
    return [
        Case(
            "longest",
            [Row(tokens, [length], [], [], np.resize(sources, length).tolist() if sources else rows[0].source)],
        )
    ]


def sampled_cases(bundle: Bundle, progress: Progress) -> list[Case]:
    """Seeded samples from the model, each after a random first token. They are as varied as what it has learnt."""
    limits = bundle.manifest.limits
    assert limits.max_length
    length, size = min(_LENGTH, limits.max_length), bundle.manifest.vocab_size
    rows = np.random.default_rng(0).integers(size, size=(_ROWS, 1)).tolist()
    samplers = [Sampler(SamplingParams(temperature=1, seed=seed)) for seed in range(_ROWS)]
    with closing(CpuBackend(bundle)) as backend, closing(Pool(backend, slots=_BATCH)) as pool:
        for first in range(0, _ROWS, _BATCH):
            batch = range(first, first + _BATCH)
            slots = [pool.acquire() for _ in batch]
            for place in range(length):
                progress("Sampling calibration text", first * length + place * _BATCH, _ROWS * length)
                for row, outputs in zip(batch, pool.step(slots, [rows[row][-1:] for row in batch]), strict=True):
                    try:
                        rows[row].append(samplers[row](outputs["logits"][0], place))
                    except NonFiniteError:
                        return []  # Calibration or the gate will name the tensor.
            for slot in slots:
                pool.release(slot)
    # Each row is fed whole, and nothing of it is recorded.
    plans = [Row(tokens, [length], [], []) for tokens in rows]
    return [Case("sampled", plans[at : at + _ROWS_PER_CASE]) for at in range(0, _ROWS, _ROWS_PER_CASE)]
