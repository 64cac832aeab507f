"""Boiling a run down to `Results`. The source model and every back end go through this one recorder."""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from ..engine.sampler import likeliest
from ..state.shortlist import log_sum_exp
from .cases import Case, Results

_SKETCH, _TOP, _DRAWN, _WHOLE_ROWS, _OUTPUT_VALUES = 8, 64, 32, 16, 2**16
_LOGITS_AT_ONCE = 2**21


@lru_cache(maxsize=32)
def _directions(channels: int) -> np.ndarray:
    # RandomState's stream is frozen across numpy releases, which Generator's is not.
    return np.random.RandomState(channels).standard_normal((channels, _SKETCH))


def sketch(rows: np.ndarray) -> np.ndarray:
    """[n, channels] -> [n, 9]: 8 seeded projections, which keep distances on average, and the row's norm."""
    rows = rows.astype(np.float64)
    projected = np.einsum("nc,cs->ns", rows, _directions(rows.shape[1]))  # BLAS threads would keep spinning
    return np.column_stack([projected, np.linalg.norm(rows, axis=1)]).astype(np.float32)


def _spaced(size: int, count: int) -> np.ndarray:
    return np.arange(size) if size <= count else np.arange(count) * (size - 1) // (count - 1)


def trace_steps(case: Case, update: str | None, size: int) -> np.ndarray:
    """The step that produced each row of a trace. `update` is a state's rule, and None for a stage."""
    if not case.rows or update == "constant":
        return np.zeros(size, int)
    if update == "replace":
        return np.concatenate([np.flatnonzero(row.chunks) for row in case.rows])
    return np.concatenate([row.steps_at(row.traced) for row in case.rows])


class Recorder:
    """Takes each row's tensors in order of position. Rows may be interleaved."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._arrays: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        self._traces: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def tokens(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        """[n, channels] for the positions from `start`."""
        picked = _within(self._case.rows[row].traced, start, len(values))
        self._traces[name][row].append(sketch(values[picked]))

    def window(self, name: str, row: int, values: np.ndarray) -> None:
        """The convolution state after a step."""
        self._traces[name][row].append(sketch(values.reshape(1, -1)))

    def whole(self, name: str, row: int, values: np.ndarray) -> None:
        """A tensor that arrives at once, [..., channels]."""
        values = values.reshape(-1, values.shape[-1])
        self._traces[name][row].append(sketch(values[_spaced(len(values), _WHOLE_ROWS)]))

    def logits(self, row: int, start: int, values: np.ndarray) -> None:
        """[n, vocabulary] for the positions from `start`."""
        picked = _within(self._case.rows[row].scored, start, len(values))
        self.logits_at(row, (start + picked).tolist(), values[picked])

    def logits_at(self, row: int, positions: list[int], values: np.ndarray) -> None:
        """For scored positions that follow each other. A few at a time, as their float64 copies are large."""
        plan, before = self._case.rows[row], sum(len(earlier.scored) for earlier in self._case.rows[:row])
        size = max(1, _LOGITS_AT_ONCE // values.shape[1])
        for start in range(0, len(positions), size):
            places, logits = np.array(positions[start : start + size]), values[start : start + size]
            logprobs = self._distribution(row, before + int(np.searchsorted(plan.scored, places[0])), logits)
            self._arrays["next"][row].append(logprobs[np.arange(len(places)), np.array(plan.tokens)[places + 1]])
            means = logits.mean(1, np.float64)
            self._arrays["mean"][row].append(means)
            self._arrays["sketch"][row].append(sketch(logits - means[:, None]))

    def output(self, name: str, values: np.ndarray, classes: bool) -> None:
        """A stateless model's result. NaN anywhere in it spoils the sample."""
        flat = values.reshape(-1).astype(np.float32)
        if flat.size > _OUTPUT_VALUES:
            spoilt = np.isnan(flat).any()
            flat = flat[np.random.RandomState(0).randint(flat.size, size=_OUTPUT_VALUES)]
            flat = flat * np.nan if spoilt else flat
        self._arrays[f"output:{name}"][0].append(flat)
        self._arrays[f"shape:{name}"][0].append(np.array(values.shape, np.int64))
        if classes:
            self._distribution(0, 0, values)

    def _distribution(self, row: int, offset: int, logits: np.ndarray) -> np.ndarray:
        """Keeps the log-probabilities of the tokens that the source model's run chose to keep."""
        logprobs = logits - log_sum_exp(logits)
        source = self._case.expected.get("source")
        if source is None:
            ids, weights = _stand_ins(logprobs)
            self._arrays["ids"][row].append(ids.astype(np.int32))
            self._arrays["weights"][row].append(weights)
        else:
            ids = source.arrays["ids"][offset : offset + len(logits)]
        self._arrays["logprobs"][row].append(np.take_along_axis(logprobs, ids, 1))
        self._arrays["best"][row].append(logits.argmax(1))
        self._arrays["spread"][row].append(logits.max(1) - logits.min(1))
        return np.asarray(logprobs)

    def results(self) -> Results:
        def joined(parts: dict[int, list[np.ndarray]]) -> np.ndarray:
            array = np.concatenate([part for row in sorted(parts) for part in parts[row]])
            return array.astype(np.float32) if array.dtype == np.float64 else array

        arrays, traces = ({name: joined(x) for name, x in kept.items()} for kept in (self._arrays, self._traces))
        return Results(arrays, traces)


def _stand_ins(logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ids that stand for the whole vocabulary, and the probability that each stands for.

    The likeliest stand for themselves. The others are drawn by probability, and share what is left.
    """
    ids, chances = likeliest(logprobs, _TOP), np.exp(logprobs)
    weights = np.take_along_axis(chances, ids, 1)
    np.put_along_axis(chances, ids, 0, 1)
    edges = chances.cumsum(1)
    quantiles = (np.arange(_DRAWN) + 0.5) / _DRAWN
    drawn = np.array([np.searchsorted(row, quantiles * row[-1]) for row in edges], int).reshape(-1, _DRAWN)
    shares = np.repeat(edges[:, -1:] / _DRAWN, _DRAWN, 1)
    return np.hstack([ids, drawn.clip(max=logprobs.shape[1] - 1)]), np.hstack([weights, shares])


def _within(positions: list[int], start: int, count: int) -> np.ndarray:
    return np.array([position - start for position in positions if start <= position < start + count], int)
