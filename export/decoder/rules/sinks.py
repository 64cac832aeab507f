"""Recognising attention sinks however they are spelled: one more score in a softmax, whose value is zero.

Code writes them as a column of the scores, as a factor made from `logsumexp`, or as a term in the divisor. So the
weights are evaluated on random scores, and compared with what a sink would give.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from ..ir import Cells, Term, Terms

_KEYS, _TRIALS = (
    5,
    ((0, 3), (-40, 30), (40, 30), (0, 100)),
)  # Each is the scores' distance from the sink, and their spread.
_OVER_KEYS: dict[str, Callable[[Tensor], Tensor]] = {
    "weights": partial(torch.softmax, dim=0),
    **{f"{name} of keys": partial(getattr(torch, name), dim=0, keepdim=True) for name in ("amax", "sum", "logsumexp")},
}


class _Unknown(Exception):
    pass


def reads_all_keys(terms: Terms, cells: Cells) -> bool:
    """Whether they come from a reduction over the keys, with no product in between."""
    return any(term.kind in _OVER_KEYS for term in terms.ancestors([cells], _is_transparent))


def _is_transparent(term: Term) -> bool:
    return term.kind == "along" or (term.compute is not None and term.kind not in ("linear", "lookup", "matmul"))


class _Evaluation:
    """For one query, in fp64. Whatever depends on the tokens, and not on all the keys, is drawn at random."""

    def __init__(self, terms: Terms, seed: int, centre: float, spread: float) -> None:
        self._terms, self._random, self._centre, self._spread = (
            terms,
            torch.Generator().manual_seed(seed),
            centre,
            spread,
        )
        self.scores: list[tuple[Cells, Tensor]] = []
        self.others: list[tuple[Cells, Tensor]] = []
        self._value = cache(self._computed)

    def of(self, cells: Cells) -> Tensor:
        """[keys, *cells.shape]."""
        parts = [(at, self._value(term).expand(_KEYS, -1)[:, local]) for term, at, local in self._terms.split(cells)]
        order = torch.cat([at for at, _ in parts]).argsort()
        return torch.cat([values for _, values in parts], 1)[:, order].reshape(_KEYS, *cells.shape)

    def _computed(self, term: Term) -> Tensor:
        if term.kind == "constant":
            values: Tensor = term.data["values"][None]
            return values.double() if values.is_floating_point() else values
        if term.kind in _OVER_KEYS and not term.data.get("causal"):
            return _OVER_KEYS[term.kind](self.of(term.data.get("written", term.args[0])))
        if term.kind == "along" and not term.data["axis"]:
            return self.of(term.args[0])
        if (
            _is_transparent(term)
            and term.compute
            and (reads_all_keys(self._terms, term.cells) or (term.kind == "exp" and term.dynamic))
        ):
            return (
                term.compute(*map(self.of, term.args))
                .reshape(_KEYS, -1)
                .to(torch.bool if term.dtype == torch.bool else torch.float64)
            )
        if term.kind in _OVER_KEYS or not term.dtype.is_floating_point or (term.axes == 2 and not term.scored):
            raise _Unknown
        drawn = torch.randn(_KEYS if term.scored else 1, term.width, generator=self._random, dtype=torch.float64)
        if term.scored:
            drawn = drawn * self._spread + self._centre
        (self.scores if term.scored else self.others).append((term.cells, drawn))
        return drawn


def as_sinks(terms: Terms, weights: Cells) -> tuple[Cells, Cells] | None:
    """Each head's scores and its sink, if the weights are a softmax over those."""
    try:
        first = _Evaluation(terms, 0, 0.0, 1)
        found = first.of(weights)
        if len(first.scores) != 1:
            return None
        (cells, drawn), shares = first.scores[0], found.sum(0)
        heads = torch.cdist((found / shares).T, drawn.softmax(0).T).argmin(1)
        levels = drawn[:, heads].logsumexp(0) + (1 / shares - 1).log()
        if not levels.isfinite().all() or levels.min() < -25:  # Too small to be told from rounding.
            return None
        sinks = terms.constant(levels.float())
        for others, values in first.others:
            gaps, nearest = (values - levels[:, None]).abs().min(1)
            sinks = torch.where(gaps < 1e-9, others[nearest], sinks)
        for seed, (distance, spread) in enumerate(_TRIALS, 1):
            trial = _Evaluation(terms, seed, float(levels.median()) + distance, spread)
            found, column = trial.of(weights), torch.cat([trial.of(cells[heads]), trial.of(sinks)[:1]])
            if not torch.allclose(found, column.softmax(0)[:-1], 1e-5, 1e-12):
                return None
    except _Unknown:
        return None
    return cells[heads], sinks
