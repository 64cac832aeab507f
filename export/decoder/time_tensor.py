"""A tensor of the model that has time axes, and how several are lined up in time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from ..capture.refusals import AHEAD, LENGTH, Refusal, TooLong
from .blocks import PAIRS, Axis, Block, assembled, block, blocks_of
from .convolution import delayed
from .ir import Cells, Terms

MIXES = "mixes the time axis with another"
PICKED = "uses tokens that a mask picked other than one by one, so each result depends on which others it picked"


class Size(NamedTuple):
    """`factor * length + extra`."""

    factor: int
    extra: int
    source: bool = False


@dataclass(frozen=True)
class TimeTensor:
    cells: Cells
    axes: tuple[Axis, ...]
    lead: int = 0
    """Rows of left padding before the first token's. Below zero, so many of the first rows were cut off."""
    head: tuple[Cells, ...] = ()
    """The cells in those rows: constants, or cells that stand for their value at the first token."""
    tail: int = 0
    """Rows after the last token's, which must be cut off unread. Below zero, so many of the last are gone."""
    rows: Literal["all", "last"] | int = "all"
    """A number means that many first rows. A single row has no entry in `axes`."""
    blame: Node | None = None
    """What added the tail, or took the last row."""
    picked: Hashable = None
    """Set if the model holds only the rows that this mask picked."""
    foot: tuple[Cells, ...] = ()
    """The constants in the rows of the tail, if all are known. Attention may read those, as keys and values."""

    def __post_init__(self) -> None:
        if len(self.foot) != self.tail:
            object.__setattr__(self, "foot", ())

    def moved(self, move: Callable[[Cells], Cells], axes: Sequence[Axis]) -> "TimeTensor":
        head, foot = tuple(map(move, self.head)), tuple(map(move, self.foot))
        return replace(self, cells=move(self.cells), head=head, foot=foot, axes=tuple(axes))

    def axis_at(self, dim: int) -> Axis | None:
        return next((axis for axis in self.axes if axis.dim == dim % max(self.cells.dim(), 1)), None)


Value = TimeTensor | Tensor


def unbordered(cells: Cells, axis: Axis, blame: Node | None) -> TimeTensor:
    """Undoes `Context.bordered`."""
    if not axis.fixed:
        return TimeTensor(cells, (axis.bare,))
    if cells.shape[axis.dim] != axis.fixed + 1:
        raise Refusal(MIXES)
    rows, blame = cells.split(1, axis.dim), blame if axis.after else None
    head, foot = rows[: axis.before], rows[axis.before + 1 :]
    return TimeTensor(rows[axis.before], (axis.bare,), axis.before, head, axis.after, blame=blame, foot=foot)


class Context:
    """The terms so far, and the sizes of the node being read."""

    def __init__(self, limit: int, symbols: dict[sympy.Symbol, bool]) -> None:
        self.terms, self.limit, self.symbols = Terms(limit), limit, symbols
        self.node: Any = None
        self.read: Callable[..., Any] = lambda *_: None
        """Applies the rules to a node, given its operands' values. A loop's body is read through it."""
        self.mixed: dict[Any, tuple[Cells, Cells, Cells]] = {}
        """For an attention's term: its weights, its V and its results, by head."""

    @property
    def result(self) -> Tensor:
        """The traced stand-in for the node's result, or for its first."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    def expression(self, value: Any) -> Any:
        expr = sympy.sympify(value.node.expr if isinstance(value, torch.SymInt) else value)
        expr = expr.replace(lambda part: type(part).__name__ in ("Min", "Max"), self._extreme)
        return sympy.expand(expr.replace(lambda part: type(part).__name__ == "FloorDiv", _quotient))

    def size(self, value: Any) -> Size:
        if isinstance(value, int):
            return Size(0, value)
        expr = self.expression(value)
        if not expr.free_symbols:
            return Size(0, int(expr))
        symbol, *others = expr.free_symbols
        if symbol not in self.symbols:
            raise Refusal("makes a tensor whose size depends on the data")
        factor, extra = expr.coeff(symbol, 1), expr.coeff(symbol, 0)
        if others or not (factor.is_Integer and extra.is_Integer):
            raise Refusal(f"{LENGTH} (a size of {expr.subs(dict.fromkeys(self.symbols, sympy.Symbol('length')))})")
        return Size(int(factor), int(extra), self.symbols[symbol])

    def _extreme(self, expr: Any) -> Any:
        """The argument of a `min` or `max` that wins at every length."""
        for part in expr.args:
            if all(not (part - expr).subs(dict.fromkeys(self.symbols, n)) for n in (2, self.limit)):
                return part
        return expr

    def shape(self) -> tuple[list[int], dict[int, Size]]:
        """The result's shape for one token, and the size of each time axis."""
        sizes = [self.size(size) for size in self.result.shape]
        times = {dim: x for dim, x in enumerate(sizes) if x.factor}
        return [x.factor + max(x.extra, 0) if len(times) == 2 else x.factor or x.extra for x in sizes], times

    def sequence(self, values: Tensor, dim: int, size: Size) -> TimeTensor:
        """The first `size` entries of a constant along `dim`, along time."""
        if size.factor != 1:
            raise Refusal(LENGTH)
        if values.shape[dim] < self.limit + size.extra:
            raise TooLong(values.shape[dim] - size.extra)
        rows, lead = values.movedim(dim, 0)[: self.limit + size.extra].unsqueeze(dim + 1), max(size.extra, 0)
        rows = torch.cat([rows, rows[-1:].expand(-size.extra, *rows.shape[1:])]) if size.extra < 0 else rows
        head, axes = tuple(map(self.terms.constant, rows[:lead])), (Axis(dim, 1, size.source),)
        return TimeTensor(self.terms.table(rows[lead:]), axes, lead, head, min(size.extra, 0))

    def filled(self, cells: Cells) -> TimeTensor:
        """Constant cells at every position of the result."""
        shape, times = self.shape()
        extras = [size.extra // size.factor for size in times.values()]
        if len(times) > 2 or (len(times) == 2 and min(extras) < 0):
            raise Refusal(MIXES)
        cells, lead = cells.expand(shape), max(extras[0], 0)
        axes = tuple(Axis(dim, size.factor, size.source) for dim, size in times.items())
        if len(axes) == 2:
            return TimeTensor(cells, tuple(axis._replace(before=n) for axis, n in zip(axes, extras, strict=True)))
        return TimeTensor(cells, axes, lead, (cells,) * lead, min(extras[0], 0))

    def settled(self, x: TimeTensor) -> TimeTensor:
        """Where its last rows were cut off, each row is restated as an earlier token's."""
        if x.tail >= 0:
            return x
        lead = x.lead + x.tail
        cells = delayed(self.terms, x.cells, x.head, -x.tail)
        return replace(x, cells=cells, lead=lead, head=x.head[: max(lead, 0)], tail=0)

    def exact(self, x: TimeTensor) -> TimeTensor:
        """With one row for each token."""
        x = self.settled(x)
        if x.tail:
            raise Refusal(f"{AHEAD}: the padding after the last token is not cut off again", x.blame)
        if x.lead or x.rows != "all" or x.picked:
            raise self.misfit(x)
        return x

    def bordered(self, x: TimeTensor) -> TimeTensor:
        """With its constant rows among its cells, as a tensor with two time axes holds them."""
        x = self.settled(x)
        if not (x.head or x.foot) or any(map(self.terms.is_dynamic, x.head)):
            return self.exact(x)
        self.exact(replace(x, lead=min(x.lead, 0), tail=x.tail - len(x.foot)))
        (axis,) = x.axes
        if x.cells.shape[axis.dim] != 1:
            raise Refusal(MIXES)
        cells = torch.cat([*x.head, x.cells, *x.foot], axis.dim)
        return TimeTensor(cells, (axis._replace(before=x.lead, after=x.tail),))

    def per_token(
        self, compute: Callable[..., Any], values: Sequence[Value], dims: Sequence[Callable[[int], int]]
    ) -> Any:
        """Applies a function of cells. `dims` gives the place in the result of each value's time axes."""
        tensors = [self.settled(x) if isinstance(x, TimeTensor) else self.terms.constant(x) for x in values]
        timed = [(x, at) for x, at in zip(tensors, dims, strict=True) if isinstance(x, TimeTensor)]
        varying = [(x, at) for x, at in timed if not self._uniform(x)] or timed
        count = len({(at(axis.dim), axis.minor) for x, at in timed for axis in x.axes})
        if count > 2:
            raise Refusal("has more than two time axes")
        if count == 2:
            return self._per_pair(compute, tensors, dims)
        like = next((x for x, _ in varying if self.terms.is_dynamic(x.cells)), varying[0][0])
        for x, _ in varying:
            if (x.lead, x.tail, x.rows, x.picked) != (like.lead, like.tail, like.rows, like.picked):
                raise self.misfit(x, like)
        axes = _lined_up(varying, timed)
        steady = [isinstance(x, Tensor) or self._uniform(x) for x in tensors]

        def row(pick: Callable[[Any], Cells]) -> Any:
            given = zip(tensors, steady, strict=True)
            return compute(*(x if isinstance(x, Tensor) else x.cells if same else pick(x) for x, same in given))

        cells = row(lambda x: x.cells)
        head = [row(lambda x: x.head[index]) for index in range(len(like.head))]  # noqa: B023
        foot = [row(lambda x: x.foot[index]) for index in range(min(len(x.foot) for x, _ in varying))]  # noqa: B023
        if isinstance(cells, Tensor):
            return replace(like, axes=axes, cells=cells, head=tuple(head), foot=tuple(foot))
        return [
            replace(like, axes=axes, cells=x, head=tuple(y[i] for y in head), foot=tuple(y[i] for y in foot))
            for i, x in enumerate(cells)
        ]

    def _per_pair(
        self, compute: Callable[..., Any], values: Sequence[Value], dims: Sequence[Callable[[int], int]]
    ) -> Any:
        """Block by block. Constants are cells already."""
        steady = [isinstance(x, Tensor) or self._uniform(x) for x in values]
        values = [
            x if isinstance(x, Tensor) or (same and not x.head) else self.bordered(x)
            for x, same in zip(values, steady, strict=True)
        ]
        timed = [(x, at) for x, at in zip(values, dims, strict=True) if isinstance(x, TimeTensor)]
        varying = [(x, at) for x, at, same in zip(values, dims, steady, strict=True) if not same]
        axes = _lined_up(varying or timed, timed)  # type: ignore[arg-type]
        order = [(axis.dim, axis.minor) for axis in axes]

        def part(x: Value, at: Callable[[int], int], same: bool, which: Block) -> Cells:
            if isinstance(x, Tensor):
                return x
            slots = [order.index((at(axis.dim), axis.minor)) for axis in x.axes]
            if same:  # It fits wherever the others have their fixed entries.
                cells = block(x.cells, x.axes, (False,) * len(slots))
                for axis, slot in zip(x.axes, slots, strict=True):
                    cells = cells.repeat_interleave(axes[slot].fixed, axis.dim) if which[slot] else cells
                return cells
            cells = block(x.cells, x.axes, tuple(which[slot] for slot in slots))
            if which != PAIRS or slots == [0, 1]:
                return cells
            return self.terms.along(cells, slots[0]) if len(slots) == 1 else self.terms.swapped(cells)

        parts = {
            which: compute(*(part(*given, which) for given in zip(values, dims, steady, strict=True)))
            for which in blocks_of(axes)
        }
        if isinstance(parts[PAIRS], Tensor):
            return TimeTensor(assembled(parts, axes), axes)
        results = zip(*parts.values(), strict=True)
        return [TimeTensor(assembled(dict(zip(parts, x, strict=True)), axes), axes) for x in results]

    def _uniform(self, x: TimeTensor) -> bool:
        """Whether it is the same constant all along time."""
        if x.blame is not None or any(term.axes for term in self.terms.owners(x.cells)):
            return False
        bordered = (axis.dim for axis in x.axes if axis.fixed)
        return all(torch.equal(row, x.cells) for row in x.head) and all(
            bool((x.cells == x.cells.narrow(dim, 0, 1)).all()) for dim in bordered
        )

    def misfit(self, *tensors: TimeTensor) -> Refusal:
        for x in tensors:
            if x.picked:
                return Refusal(PICKED)
            if x.rows == "last":
                cause = f"{AHEAD}: it takes the last token" if self.terms.is_dynamic(x.cells) else LENGTH
                return Refusal(cause, x.blame)
            if x.tail:
                return Refusal(f"{AHEAD}: its window is not padded on the left alone", x.blame)
        if any(x.rows != "all" for x in tensors):
            return Refusal("spreads the first tokens over all later ones, which is no finite window")
        return Refusal("has more or fewer rows than there are tokens (cut a learned prefix off before returning)")


def _quotient(expr: Any) -> Any:
    """torch leaves `length**2 // length` as it is."""
    exact = sympy.cancel(expr.args[0] / expr.args[1])
    return exact if exact.is_polynomial() and exact.is_integer else expr


_Placed = Sequence[tuple[TimeTensor, Callable[[int], int]]]


def _lined_up(varying: _Placed, timed: _Placed) -> tuple[Axis, ...]:
    """The result's time axes. All that varies along one must agree on it."""
    axes: dict[tuple[int, bool], Axis] = {}
    for strict, given in ((True, sorted(varying, key=lambda entry: -len(entry[0].axes))), (False, timed)):
        for axis in (axis._replace(dim=at(axis.dim)) for x, at in given for axis in x.axes):
            if axes.setdefault((axis.dim, axis.minor), axis) != axis and strict:
                raise Refusal(MIXES)
    return tuple(axes.values())
