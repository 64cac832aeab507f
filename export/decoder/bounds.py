"""The least and greatest value that a term can have at each position, or pair of positions, whatever the tokens.

One thing is assumed, as it is wherever a mask is a large number: scores, and whatever is computed from numbers of
their size, stay within `ORDINARY`. No comparison is decided by that.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ir import Cells, Places, Term, Terms

HIDDEN = -5e3  # Added to a score, this gives a weight of exactly zero in fp32. The smallest mask in use is -1e4.
MARGIN = 2e3  # But only if the keys that are seen score far higher.
ORDINARY = 1e3
_HUGE = 1e30
_RISING = {"add", "maximum", "minimum", "sum", "mean", "amax", "amin", "cumsum", "relu", "exp", "exp2", "expm1"}
_RISING |= {"log", "log2", "log1p", "tanh", "sigmoid", "softplus", "erf", "atan", "floor", "ceil", "round"}
_LOGIC = dict.fromkeys(("logical_and", "bitwise_and", "mul", "minimum"), torch.minimum)
_LOGIC |= dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), torch.maximum)


class Bounds(NamedTuple):
    """Each is [*places, channels], or broadcasts to that. True and false are 1 and 0."""

    low: Tensor
    high: Tensor
    continuous: bool = False
    """Whether it depends on the tokens other than through booleans."""

    @property
    def exact(self) -> Tensor:
        return self.low == self.high

    def mapped(self, move: Callable[[Tensor], Tensor]) -> "Bounds":
        return Bounds(move(self.low), move(self.high), self.continuous)


class Evaluator:
    """`softmax` bounds attention weights. `first` has the value of boolean cells at the first token."""

    def __init__(
        self, terms: Terms, softmax: Callable[[Term, Places], Bounds], first: dict[int, bool] | None = None
    ) -> None:
        self._terms, self._softmax, self._first = terms, softmax, first or {}
        self._known: dict[Any, Bounds] = {}
        self._values: dict[Any, Tensor] = {}

    def of(self, cells: Cells, places: Places) -> Bounds:
        """With the cells flattened, and one channel where all are alike. Each of `places` has two axes."""
        cells = cells.flatten()
        cells = cells[:1] if bool((cells == cells[0]).all()) else cells
        parts = [(at, self._channels(term, local, places)) for term, at, local in self._terms.split(cells)]
        if len(parts) == 1:
            return parts[0][1]
        leading = torch.broadcast_shapes(*(end.shape[:2] for _, part in parts for end in part[:2]))
        order = torch.cat([at for at, _ in parts]).argsort()
        wide = [part.mapped(partial(torch.broadcast_to, size=(*leading, len(at)))) for at, part in parts]
        low, high = torch.cat([x.low for x in wide], 2)[..., order], torch.cat([x.high for x in wide], 2)[..., order]
        return Bounds(low, high, any(part.continuous for _, part in parts))

    def _channels(self, term: Term, local: Tensor, places: Places) -> Bounds:
        if not term.dynamic:
            values = self._terms.values(term.base + local, places, self._values).float()
            values = values if term.axes else values[None, None]
            return Bounds(values, values)
        key = (term, *map(id, places))
        if key not in self._known:
            self._known[key] = self._term(term, places)
        found = self._known[key].mapped(lambda end: end if end.shape[2] == 1 else end[..., local])
        for cell, value in self._first.items():
            if term.base <= cell < term.base + term.width:
                given = (places[0] == 0)[..., None] & (local == cell - term.base)
                found = Bounds(found.low.where(~given, float(value)), found.high.where(~given, float(value)))
        return found

    def _term(self, term: Term, places: Places) -> Bounds:
        if term.kind in ("along", "swapped"):
            return self.of(term.args[0], (places[term.data["axis"]],) if term.kind == "along" else places[::-1])
        if term.kind == "weights":
            return self._softmax(term, places)
        if term.kind == "lookup":
            table = term.data["table"].float()
            return _between(float(table.min()), float(table.max()), term.dtype != torch.bool)
        if term.compute is None or not (term.axes == 2 or "elementwise" in term.data):
            return _between(0, 1, False) if term.dtype == torch.bool else _between(-ORDINARY, ORDINARY, True)
        args = [self.of(x, places) for x in term.args]
        if "elementwise" in term.data:
            return _settled(term, self._elementwise(term, args), args, lambda flags: flags)
        rows = [_shaped(x, cells) for x, cells in zip(args, term.args, strict=True)]
        low, high = (end.reshape(*end.shape[:2], -1) for end in self._by_rows(term, rows))
        return _settled(term, (low, high), args, lambda flags: flags.all(2, keepdim=True))

    def _elementwise(self, term: Term, args: list[Bounds]) -> tuple[Tensor, Tensor]:
        kind, first, last = term.kind, args[0], args[-1]
        logical = self._terms.owners(term.args[-1])[0].dtype == torch.bool
        if kind == "where":
            low = torch.where(first.high > 0, args[1].low, torch.inf), torch.where(first.low > 0, torch.inf, last.low)
            high = args[1].high.where(first.high > 0, -torch.inf), last.high.where(first.low == 0, -torch.inf)
            return torch.minimum(*low), torch.maximum(*high)
        if logical and kind in _LOGIC:
            return _LOGIC[kind](first.low, last.low), _LOGIC[kind](first.high, last.high)
        if kind == "cast" and (logical or term.dtype in (torch.float32, torch.float64)):
            return first.low, first.high
        if kind in ("sub", "neg"):
            return (first.low - last.high, first.high - last.low) if kind == "sub" else (-first.high, -first.low)
        if kind == "mul":
            return _product(first, last)
        if kind == "div" and not term.data["options"]:
            safe = (last.low > 0) | (last.high < 0)
            return _product(first, Bounds(torch.where(safe, 1 / last.high, -_HUGE), (1 / last.low).where(safe, _HUGE)))
        return self._any_function(term, args, lambda flags: flags)

    def _by_rows(self, term: Term, args: list[Bounds]) -> tuple[Tensor, Tensor]:
        if term.kind == "linear":
            weight, bias = term.data["weight"].float().T, term.data["bias"]
            low, high, _ = args[0].mapped(lambda end: end.clamp(-_HUGE, _HUGE))
            up, down, bias = weight.clamp(min=0), weight.clamp(max=0), 0 if bias is None else bias.float()
            return low @ up + high @ down + bias, high @ up + low @ down + bias
        if term.kind == "matmul":
            low, high = _product(args[0].mapped(lambda x: x[..., None]), args[1].mapped(lambda x: x.unsqueeze(-3)))
            return low.sum(-2), high.sum(-2)
        if term.kind in ("gather", "scatter", "scatter_add"):
            return torch.full((1, 1, 1), -torch.inf), torch.full((1, 1, 1), torch.inf)
        return self._any_function(term, args, lambda flags: flags.flatten(2).all(2, keepdim=True))

    def _any_function(
        self, term: Term, args: list[Bounds], gathered: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """One that never falls is bounded by its ends. Any other is known only where its arguments are."""
        compute, types = term.compute, [self._terms.owners(x)[0].dtype for x in term.args]
        assert compute is not None
        if term.kind in _RISING:
            return compute(*(x.low for x in args)), compute(*(x.high for x in args))
        exact = reduce(torch.logical_and, (gathered(x.exact) for x in args))
        known = (x.low.where(x.exact, 1) for x in args)
        values = compute(*(x if t.is_floating_point else x.to(t) for x, t in zip(known, types, strict=True))).float()
        values = values.reshape(*values.shape[:2], -1)
        return values.where(exact, -torch.inf), values.where(exact, torch.inf)


def _between(low: float, high: float, continuous: bool) -> Bounds:
    return Bounds(torch.full((1, 1, 1), float(low)), torch.full((1, 1, 1), float(high)), continuous)


def _shaped(x: Bounds, cells: Cells) -> Bounds:
    return x.mapped(lambda end: end.expand(-1, -1, cells.numel()).unflatten(2, cells.shape))


def _product(a: Bounds, b: Bounds) -> tuple[Tensor, Tensor]:
    """Zero times a bound that is infinite, as a dropped key's is, counts as zero."""
    corners = [(x * y).nan_to_num(0, torch.inf, -torch.inf) for x in (a.low, a.high) for y in (b.low, b.high)]
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)


def _settled(
    term: Term, ends: tuple[Tensor, Tensor], args: Sequence[Bounds], everywhere: Callable[[Tensor], Tensor]
) -> Bounds:
    """Applies the assumption, in both directions: an ordinary number is also never known to be small."""
    low, high = (
        ends[0].nan_to_num(-torch.inf, torch.inf, -torch.inf),
        ends[1].nan_to_num(torch.inf, torch.inf, -torch.inf),
    )
    if term.dtype == torch.bool:
        return Bounds(low.clamp(0, 1), high.clamp(0, 1))
    continuous = any(x.continuous for x in args)
    if not continuous or term.kind == "where":
        return Bounds(low, high, continuous)

    def of_all(test: Callable[[Bounds], Tensor]) -> Tensor:
        return reduce(torch.logical_and, (everywhere(test(x)) for x in args))

    certain = (low == high) if term.kind in ("mul", "div", "linear", "matmul") else of_all(lambda x: x.exact)
    certain = certain | ~of_all(lambda x: x.high > HIDDEN)
    ordinary = of_all(lambda x: (x.low >= -ORDINARY) & (x.high <= ORDINARY))
    low = low.where(certain, torch.where(ordinary, -ORDINARY, low.clamp(max=-ORDINARY)))
    return Bounds(low, high.where(certain, torch.where(ordinary, ORDINARY, high.clamp(min=ORDINARY))), True)
