"""Boiling a run down to `Results`. The source model and every back end go through this one recorder."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..state.shortlist import likeliest, log_sum_exp
from .bans import banned_in, centred, leaks, set_apart, shrunk
from .cases import Case, Results
from .routes import PREFIX

_SKETCH, _TOP, _DRAWN, _WHOLE_ROWS, _OUTPUT_VALUES = 8, 64, 32, 16, 2**16
_LOGITS_AT_ONCE = 2**21
_BANNED_LOGPROB = -1e4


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
    if update in ("replace", "recur"):
        return np.concatenate([np.flatnonzero(row.chunks) for row in case.rows])
    return np.concatenate([row.steps_at(row.traced) for row in case.rows])


class Recorder:
    """Takes each row's tensors in order of position. Rows may be interleaved.

    The source model's run decides which values are bans, and keeps a bit for each. Other runs are read by those bits.
    """

    def __init__(self, case: Case) -> None:
        self._case, self._source = case, case.expected.get("source")
        self._arrays: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        self._traces: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))

    def tokens(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        """[n, channels] for the positions from `start`."""
        picked = _within(self._case.rows[row].traced, start, len(values))
        self._trace(name, row, sum(len(earlier.traced) for earlier in self._case.rows[:row]), values[picked])

    def window(self, name: str, row: int, values: np.ndarray) -> None:
        """The convolution or recurrent state after a step."""
        before = sum(np.count_nonzero(earlier.chunks) for earlier in self._case.rows[:row])
        self._trace(name, row, int(before), values.reshape(1, -1))

    def routes(self, name: str, row: int, values: np.ndarray) -> None:
        """The source's choices for all of a row's tokens."""
        self._arrays[PREFIX + name][row].append(values[: len(self._case.rows[row].tokens) - 1].astype(np.int32))

    def whole(self, name: str, row: int, values: np.ndarray) -> None:
        """A tensor that arrives at once, [..., channels]."""
        values = values.reshape(-1, values.shape[-1])
        before = sum(len(part) for earlier in range(row) for part in self._traces[name].get(earlier, ()))
        self._trace(name, row, before, values[_spaced(len(values), _WHOLE_ROWS)])

    def _trace(self, name: str, row: int, before: int, values: np.ndarray) -> None:
        """`before` is how many rows of this trace the case's earlier rows give."""
        parts = self._traces[name][row]
        apart = self._bits(f"bans:{name}", row, before + sum(map(len, parts)), values, set_apart)
        parts.append(sketch(shrunk(values, apart) if apart.any() else values))

    def _bits(
        self, name: str, row: int, offset: int, values: np.ndarray, find: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """What `find` gave for these rows in the source model's run."""
        if self._source is None:
            found = find(values)
            self._arrays[name][row].append(np.packbits(found, 1))
            return found
        kept = self._source.arrays.get(name, np.empty(0, np.uint8))[offset : offset + len(values)]
        if kept.shape != (len(values), -(-values.shape[1] // 8)):
            return np.zeros(values.shape, bool)
        return np.unpackbits(kept, 1, values.shape[1]).view(bool)

    def logits(self, row: int, start: int, values: np.ndarray) -> None:
        """[n, vocabulary] for the positions from `start`."""
        picked = _within(self._case.rows[row].scored, start, len(values))
        size = max(1, _LOGITS_AT_ONCE // values.shape[1])
        for part in (picked[at : at + size] for at in range(0, len(picked), size)):
            self.logits_at(row, (start + part).tolist(), values[part])

    def logits_at(self, row: int, positions: list[int], values: np.ndarray) -> None:
        """For scored positions that follow each other. A few at a time, as their float64 copies are large."""
        plan, before = self._case.rows[row], sum(len(earlier.scored) for earlier in self._case.rows[:row])
        size = max(1, _LOGITS_AT_ONCE // values.shape[1])
        for start in range(0, len(positions), size):
            places, logits = np.array(positions[start : start + size]), values[start : start + size]
            logprobs, rows, means = self._distribution(
                row, before + int(np.searchsorted(plan.scored, places[0])), logits
            )
            following = np.array(plan.tokens)[places + 1] % logits.shape[1]  # A start token may have no logit.
            self._arrays["next"][row].append(logprobs[np.arange(len(places)), following])
            self._arrays["mean"][row].append(means)
            self._arrays["sketch"][row].append(sketch(rows))

    def output(self, name: str, values: np.ndarray, classes: bool) -> None:
        """A stateless model's result. Integers and booleans keep their type. NaN anywhere in it spoils the sample."""
        flat = values.flatten() if values.dtype.kind in "biu" else values.reshape(-1).astype(np.float32)
        if flat.size > _OUTPUT_VALUES:
            spoilt = np.isnan(flat).any()
            flat = flat[np.random.RandomState(0).randint(flat.size, size=_OUTPUT_VALUES)]
            flat = flat * np.nan if spoilt else flat
        self._arrays[f"output:{name}"][0].append(flat)
        self._arrays[f"shape:{name}"][0].append(np.array(values.shape, np.int64))
        self._bits(f"bans:output:{name}", 0, 0, flat[None], set_apart)
        if classes:
            self._distribution(0, 0, values.reshape(-1, values.shape[-1]))

    def _distribution(self, row: int, offset: int, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keeps the log-probabilities of the tokens that the source model's run chose to keep.

        Returns all of them, the centred logits and their means. A row that lifts a ban has the mean NaN.
        """
        banned = self._bits("bans:", row, offset, logits, banned_in)
        logprobs, (rows, means, spreads) = logits - log_sum_exp(logits), centred(logits, banned)
        if banned.any():
            logprobs[banned], means[leaks(logits, banned)] = _BANNED_LOGPROB, np.nan
        if self._source is None:
            ids, weights = _stand_ins(logprobs)
            self._arrays["ids"][row].append(ids.astype(np.int32))
            self._arrays["weights"][row].append(weights)
        else:
            ids = self._source.arrays["ids"][offset : offset + len(logits)]
        self._arrays["logprobs"][row].append(np.take_along_axis(logprobs, ids, 1))
        self._arrays["best"][row].append(logits.argmax(1))
        self._arrays["spread"][row].append(spreads)
        return logprobs, rows, means

    def results(self) -> Results:
        def joined(parts: dict[int, list[np.ndarray]]) -> np.ndarray:
            array = np.concatenate([part for row in sorted(parts) for part in parts[row]])
            return array.astype(np.float32) if array.dtype == np.float64 else array

        arrays, traces = ({name: joined(x) for name, x in kept.items()} for kept in (self._arrays, self._traces))
        return Results({name: x for name, x in arrays.items() if not name.startswith("bans:") or x.any()}, traces)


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
