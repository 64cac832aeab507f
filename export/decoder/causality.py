"""The proof for attention that stays in standard operators: at no pair of positions does a later key count.

All that is computed for one query and one key is causal as it stands. Only a reduction over the keys could bring in
a later one, so each must be shown to ignore those: a softmax or a maximum hides them, and a sum finds them zero.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..capture.refusals import AHEAD, Refusal, TooLong
from .arithmetic import pointwise
from .bounds import HIDDEN, MARGIN, Bounds, Evaluator
from .ir import Cells, Places, Term, Terms
from .key_reads import REDUCTIONS, key_reads

LOWEST = -1e37
"""The step graph raises a score to this, so that a row of padding gives no NaN."""
OVER_TIME = "reduces over time, so each result depends on later tokens"
_PIECE = 2**21
_NO_KEY = (
    "has a mask that can leave a query no key, where its softmax is NaN or spreads over later tokens "
    "(let each query see itself, or the first token)"
)


class _NoKey(Refusal):
    """The tokens' values may hide every key."""


def prove_causal(terms: Terms, used: list[Term]) -> list[Cells]:
    """Returns the cells that are true for padding, wherever the proof needs the first token not to be that."""
    padding = []
    for term in (x for x in used if x.kind in REDUCTIONS):
        try:
            _Proof(terms, term, {}).check()
        except _NoKey as refusal:
            padding.append(_padding(terms, term, refusal))
    return padding


def _padding(terms: Terms, term: Term, refusal: Refusal) -> Cells:
    booleans = [x for x in key_reads(terms, term).values if terms.owners(x)[0].dtype == torch.bool]
    for cell in (cell for cells in booleans if len(cells) == 1 for cell in cells):
        for real in (False, True):
            try:
                _Proof(terms, term, {int(cell): real}).check()
            except _NoKey:
                continue
            return pointwise(terms, "logical_not", cell[None]) if real else cell[None]
    raise refusal


class _Proof:
    def __init__(self, terms: Terms, term: Term, first: dict[int, bool]) -> None:
        self._terms, self._term, self._first = terms, term, first
        self._keys = torch.arange(terms.limit)[None]

    def check(self) -> None:
        terms, term = self._terms, self._term
        pairs = [x for x in terms.ancestors(term.args[:1], lambda x: x.axes == 2 and x.dynamic) if x.axes == 2]
        try:
            for queries in pieces(terms, max((x.width for x in pairs), default=1)):
                self._bounds = Evaluator(terms, self._softmax, self._first)
                self._check((queries, self._keys))
        except IndexError:
            tables = [x.cells for x in pairs if not x.dynamic]
            if not tables:
                raise
            raise TooLong(longest(terms, tables)) from None

    def _check(self, places: Places) -> None:
        term = self._term
        if term.kind in ("amax of keys", "logsumexp of keys"):
            self._hidden(term, places)
            return
        found = self._bounds.of(term.args[0], places)
        if not term.data["cross"] and (pair := _first_ahead((found.low != 0) | (found.high != 0), places)):
            cause = f"{AHEAD}: position {pair[0]} gives position {pair[1]} a weight that need not be zero"
            remedy = "mask the weights again after whatever changes them"
            raise Refusal(f"{cause} ({remedy})" if term.kind == "mixture" else OVER_TIME, term.node)

    def _softmax(self, term: Term, places: Places) -> Bounds:
        if places[1] is not self._keys:
            raise Refusal(f"{AHEAD}: its softmax runs over the queries, and not over the keys", term.node)
        return Bounds(torch.zeros(1, 1, 1), (~self._hidden(term, places)).float(), True)

    def _hidden(self, term: Term, places: Places) -> Tensor:
        """The pairs that a softmax gives no weight. They must include every later key."""
        (queries, keys), cross = places, term.data["cross"]
        scores, later = self._bounds.of(term.args[0], places), (keys > queries)[..., None]
        # A source may have just one token.
        best = scores.low.where(keys[..., None] == 0 if cross else ~later, -torch.inf).amax(1, keepdim=True)
        for fixed in term.args[1:]:
            low = self._bounds.of(fixed, (queries,)).low
            best = best.maximum(low if low.shape[2] == 1 else low.unflatten(2, fixed.shape).amax(3))
        masked = later & term.data.get("causal", False)
        hidden = (scores.high <= (best - MARGIN).clamp(max=HIDDEN)) & (scores.high < best) | masked
        if not cross and _first_ahead(~hidden, places):
            if term.kind == "amax of keys" and _first_ahead(scores.high > HIDDEN, places):
                raise Refusal(OVER_TIME, term.node)
            if not (scores.high <= HIDDEN).any() and scores.high.shape[:2] == (1, 1):
                raise Refusal(f"{AHEAD}: its attention has no causal mask", term.node)
            if pair := _first_ahead(~hidden & ((scores.high > HIDDEN) | (best > 2 * HIDDEN)), places):
                cause = f"{AHEAD}: its mask lets position {pair[0]} attend to position {pair[1]}"
                raise Refusal(f"{cause} (fill later keys with -inf, as the last step before the softmax)", term.node)
            raise _NoKey(_NO_KEY, term.node)
        if not bool((best > LOWEST).all()):
            raise _NoKey(_NO_KEY, term.node)
        return hidden


def _first_ahead(flags: Tensor, places: Places) -> tuple[int, int] | None:
    """The first query and later key at which any channel is set."""
    queries, keys = places
    ahead = flags.any(2) & (keys > queries)
    if not ahead.any():
        return None
    row, key = divmod(int(ahead.flatten().byte().argmax()), ahead.shape[1])
    return int(queries[row]), key


def bounds_by_token(terms: Terms, cells: Cells) -> tuple[Tensor, Tensor]:
    """Of each of one token's cells, over all positions."""

    def no_softmax(term: Term, _: Places) -> Bounds:
        raise AssertionError(f"{term.kind} vary along two axes")

    found = Evaluator(terms, no_softmax).of(cells, (torch.arange(terms.limit)[None],))
    low, high = found.low.amin((0, 1)), found.high.amax((0, 1))
    return low.expand(cells.numel()).reshape(cells.shape), high.expand(cells.numel()).reshape(cells.shape)


def pieces(terms: Terms, heads: int) -> Iterator[Tensor]:
    """The queries' positions as columns, the last first, and few enough at a time to pair with every key."""
    step = max(1, _PIECE // (terms.limit * heads))
    return (torch.arange(max(stop - step, 0), stop)[:, None] for stop in range(terms.limit, 0, -step))


def longest(terms: Terms, cells: list[Cells]) -> int:
    """A table of relative positions ends before the limit: the farthest pairs that it still holds."""
    for limit in range(terms.limit, 1, -1):
        ends = torch.tensor([0, limit - 1])
        try:
            terms.values(torch.cat(cells), (ends[:, None], ends[None]))
        except IndexError:
            continue
        return min(limit, terms.limit - 1)
    return 1
