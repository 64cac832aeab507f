"""Evaluating a fused attention's masks and biases at all pairs of positions: the proof that the future is hidden."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...capture.refusals import TooLong
from ..arithmetic import lookup, pointwise
from ..bounds import HIDDEN, MARGIN
from ..causality import longest, pieces
from ..ir import Cells, Places, Terms, content, distinct

_known: WeakKeyDictionary[Terms, dict[Any, "Pattern"]] = WeakKeyDictionary()


class NotFused(Exception):
    """The fused operator does not compute this attention, which may be causal or not."""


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
    relative: bool = False
    """Whether each query's scores are taken less its own key's bias, which a softmax notices only beside a sink."""


def pattern_of(terms: Terms, biases: list[Cells], gates: list[Cells], causal: bool, cross: bool) -> Pattern:
    """Each argument has a cell per head, with the query on the first time axis. Layers often share the answer."""
    if not biases and not gates and causal != cross:
        return Pattern()
    if not biases and not cross and not causal:
        raise NotFused
    key = (causal, cross, len(biases), *map(content, biases + gates))
    known = _known.setdefault(terms, {})
    if key not in known:
        biases = biases or [terms.constant(0.0).expand(gates[0].shape if gates else 1)]
        try:
            known[key] = _pattern(terms, biases, gates, causal, cross)
        except IndexError:
            raise TooLong(longest(terms, biases + gates)) from None
    return known[key]


def hides_all(terms: Terms, biases: list[Cells]) -> bool:
    """Whether their sum hides every key from every query."""
    keys = torch.arange(terms.limit)[None]
    return bool(biases) and all(
        bool((_total(terms, biases, (queries, keys), {}) <= HIDDEN).all()) for queries in pieces(terms, len(biases[0]))
    )


def _total(terms: Terms, biases: list[Cells], places: Places, memo: dict[Any, Tensor]) -> Tensor:
    return reduce(torch.add, (terms.values(x, places, memo).float() for x in biases))


def _pattern(terms: Terms, biases: list[Cells], gates: list[Cells], causal: bool, cross: bool) -> Pattern:
    limit, (heads, order) = terms.limit, distinct(torch.stack(biases + gates, 1))
    keys, regular, sees_first = torch.arange(limit)[None], True, True
    by_distance: Tensor | None = None
    for queries in pieces(terms, len(heads)):
        distance, memo = queries - keys, dict[Any, Tensor]()
        total = _total(terms, [x[heads] for x in biases], (queries, keys), memo).expand(len(queries), limit, len(heads))
        best = total.masked_fill(distance[..., None] < 0, -torch.inf).amax(1, keepdim=True)
        seen = ~(total <= (best - MARGIN).clamp(max=HIDDEN)) & (distance[..., None] >= 0 if causal else True)
        if not cross and not bool((best > HIDDEN).all()):
            raise NotFused
        if any(bool((seen & (terms.values(x[heads], (queries, keys), memo) != 1)).any()) for x in gates):
            raise NotFused
        if cross:
            if causal or bool(total.any()):
                raise NotFused
            continue
        if bool((seen.any(2) & (distance < 0)).any()):
            raise NotFused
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
    return replace(_by_distance(terms, by_distance, order), sees_first=sees_first, relative=True)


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
