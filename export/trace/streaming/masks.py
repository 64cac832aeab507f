"""Evaluating an attention's masks and biases over all pairs of positions: the proof that the future is hidden."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .arithmetic import lookup, pointwise
from .errors import AHEAD, Refusal, TooLong
from .terms import Cells, Places, Terms, content, distinct

HIDDEN = -5e3  # Added to a score, this gives a weight of exactly zero in fp32. The smallest mask in use is -1e4.
_MARGIN = 2e3  # But only if the keys that are seen score far higher.
_PIECE = 2**21

_known: WeakKeyDictionary[Terms, dict[Any, "Pattern"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Pattern:
    span: int = 0
    """How many keys a query sees, if that is a sliding window."""
    bias: Cells | None = None
    """What is added to the scores that the causal mask and the window leave."""
    slopes: Tensor | None = None
    """Set if `bias` is ALiBi."""
    sees_first: bool = True
    """Whether every query sees the first key."""


def pattern_of(terms: Terms, biases: list[Cells], gates: list[Cells], causal: bool, cross: bool) -> Pattern:
    """Each argument has a cell per head, with the query on the first time axis. Layers often share the answer."""
    if not biases and not gates and causal != cross:
        return Pattern()
    if not biases and not cross and not causal:
        raise Refusal(f"{AHEAD}: its attention has no causal mask")
    key = (causal, cross, len(biases), *map(content, biases + gates))
    known = _known.setdefault(terms, {})
    if key not in known:
        biases = biases or [terms.constant(0.0).expand(gates[0].shape if gates else 1)]
        try:
            known[key] = _pattern(terms, biases, gates, causal, cross)
        except IndexError:
            raise TooLong(_longest(terms, biases + gates)) from None
    return known[key]


def hides_all(terms: Terms, biases: list[Cells]) -> bool:
    """Whether their sum hides every key from every query."""
    keys = torch.arange(terms.limit)[None]
    return bool(biases) and all(
        bool((_total(terms, biases, (queries, keys), {}) <= HIDDEN).all()) for queries in _pieces(terms, len(biases[0]))
    )


def _pieces(terms: Terms, heads: int) -> Iterator[Tensor]:
    """The queries' positions as columns, the last first, and few enough at a time to pair with every key."""
    step = max(1, _PIECE // (terms.limit * heads))
    return (torch.arange(max(stop - step, 0), stop)[:, None] for stop in range(terms.limit, 0, -step))


def _total(terms: Terms, biases: list[Cells], places: Places, memo: dict[Any, Tensor]) -> Tensor:
    return reduce(torch.add, (terms.values(x, places, memo).float() for x in biases))


def _longest(terms: Terms, cells: list[Cells]) -> int:
    """A table of relative positions ends before the limit: the farthest pairs that it still holds."""
    for limit in range(terms.limit, 1, -1):
        ends = torch.tensor([0, limit - 1])
        try:
            terms.values(torch.cat(cells), (ends[:, None], ends[None]))
        except IndexError:
            continue
        return min(limit, terms.limit - 1)
    return 1


def _pattern(terms: Terms, biases: list[Cells], gates: list[Cells], causal: bool, cross: bool) -> Pattern:
    limit, (heads, order) = terms.limit, distinct(torch.stack(biases + gates, 1))
    keys, regular, sees_first = torch.arange(limit)[None], True, True
    by_distance: Tensor | None = None
    for queries in _pieces(terms, len(heads)):
        distance, memo = queries - keys, dict[Any, Tensor]()
        total = _total(terms, [x[heads] for x in biases], (queries, keys), memo).expand(len(queries), limit, len(heads))
        best = total.masked_fill(distance[..., None] < 0, -torch.inf).amax(1, keepdim=True)
        seen = ~(total <= (best - _MARGIN).clamp(max=HIDDEN)) & (distance[..., None] >= 0 if causal else True)
        if not cross and not bool((best > HIDDEN).all()):
            raise Refusal("has a mask that leaves a query no key, so its softmax spreads over later tokens")
        if any(bool((seen & (terms.values(x[heads], (queries, keys), memo) != 1)).any()) for x in gates):
            ahead = not cross and bool((seen & (distance[..., None] < 0)).any())
            raise Refusal(
                f"{AHEAD}: its mask does not hide them"
                if ahead
                else "multiplies attention scores by a function of both positions"
            )
        if cross:
            if causal or bool(total.any()):
                raise Refusal("has a mask or a bias in cross-attention, which has no rule")
            continue
        if (leaks := (seen.any(2) & (distance < 0)).nonzero()).numel():
            query, key = int(queries[leaks[0, 0]]), int(leaks[0, 1])
            raise Refusal(f"{AHEAD}: its mask lets position {query} attend to position {key}")
        sees_first = sees_first and bool(seen[:, 0].all())
        if regular:
            # What a whole row shares drops out of the softmax, so each is taken relative to the query's own score.
            own = total.gather(1, queries[..., None].expand(-1, 1, len(heads)))
            relative = torch.where(seen, total - own, -torch.inf)
            by_distance = relative[-1].flip(0) if by_distance is None else by_distance
            expected = torch.where(distance[..., None] >= 0, by_distance[distance.clamp(min=0)], -torch.inf)
            noise = 4e-7 * float(own.abs().max())
            regular = bool((own > HIDDEN).all()) and (
                torch.equal(relative, expected) or torch.allclose(relative, expected, 1e-6, noise)
            )
    if cross:
        return Pattern()
    if not regular or by_distance is None:
        return Pattern(bias=reduce(lambda a, b: pointwise(terms, "add", a, b), biases), sees_first=sees_first)
    return replace(_by_distance(terms, by_distance, order), sees_first=sees_first)


def _by_distance(terms: Terms, table: Tensor, order: Tensor) -> Pattern:
    """`table` is [distance, kinds of head], and `order` has each head's kind."""
    reach = int(table.isfinite().any(1).nonzero().max()) + 1
    span, table = reach * (reach < terms.limit), table[:reach]
    if not table.any():
        return Pattern(span)
    slopes = -table[-1] / (reach - 1)
    linear = torch.allclose(table, -slopes * torch.arange(reach)[:, None], 1e-6, 1e-6 * float(table[-1].abs().max()))
    distance = pointwise(terms, "sub", *(terms.along(terms.positions(), axis) for axis in (0, 1)))
    distance = pointwise(terms, "minimum", pointwise(terms, "maximum", distance, 0), reach - 1)
    bias = lookup(terms, table.clamp(min=2 * HIDDEN).contiguous(), distance)[order]
    return Pattern(span, bias, slopes[order] if linear and bool(table.isfinite().all()) else None)
