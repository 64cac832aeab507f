"""A tensor of the model that has time axes, and how several are lined up in time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from .errors import AHEAD, LENGTH, Refusal, TooLong
from .terms import Cells, Terms
from .windows import delayed

MIXES = "mixes the time axis with another"
PICKED = "uses tokens that a mask picked other than one by one, so each result depends on which others it picked"


class Axis(NamedTuple):
    dim: int
    inner: int = 1
    """Where a view merged time with other axes: how many entries one token has next to each other."""
    source: bool = False
    """Whether it runs over an encoder-decoder's source."""


class Size(NamedTuple):
    """`factor * length + extra`."""

    factor: int
    extra: int
    source: bool = False


@dataclass(frozen=True)
class Flow:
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

    def moved(self, move: Callable[[Cells], Cells], axes: Sequence[Axis]) -> "Flow":
        return replace(self, cells=move(self.cells), head=tuple(map(move, self.head)), axes=tuple(axes))

    def axis_at(self, dim: int) -> Axis | None:
        return next((axis for axis in self.axes if axis.dim == dim % max(self.cells.dim(), 1)), None)


Value = Flow | Tensor


class Context:
    """The terms so far, and the sizes of the node being read."""

    def __init__(self, limit: int, symbols: dict[sympy.Symbol, bool]) -> None:
        self.terms, self.limit, self.symbols = Terms(limit), limit, symbols
        self.node: Any = None

    @property
    def result(self) -> Tensor:
        """The traced stand-in for the node's result, or for its first."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    def size(self, value: Any) -> Size:
        if isinstance(value, int):
            return Size(0, value)
        expr = value.node.expr if isinstance(value, torch.SymInt) else value
        expr = sympy.expand(expr.replace(lambda part: type(part).__name__ in ("Min", "Max"), self._extreme))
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
        return [x.factor or x.extra for x in sizes], {dim: x for dim, x in enumerate(sizes) if x.factor}

    def sequence(self, values: Tensor, dim: int, size: Size) -> Flow:
        """The first `size` entries of a constant along `dim`, as a flow."""
        if size.factor != 1:
            raise Refusal(LENGTH)
        if values.shape[dim] < self.limit + size.extra:
            raise TooLong(values.shape[dim] - size.extra)
        rows, lead = values.movedim(dim, 0)[: self.limit + size.extra].unsqueeze(dim + 1), max(size.extra, 0)
        rows = torch.cat([rows, rows[-1:].expand(-size.extra, *rows.shape[1:])]) if size.extra < 0 else rows
        head, axes = tuple(map(self.terms.constant, rows[:lead])), (Axis(dim, 1, size.source),)
        return Flow(self.terms.table(rows[lead:]), axes, lead, head, min(size.extra, 0))

    def filled(self, cells: Cells) -> Flow:
        """Constant cells at every position of the result."""
        shape, times = self.shape()
        extras = [size.extra // size.factor for size in times.values()]
        if len(times) > 2 or (len(times) == 2 and any(extras)):
            raise Refusal(MIXES)
        cells, lead = cells.expand(shape), max(extras[0], 0)
        axes = tuple(Axis(dim, size.factor, size.source) for dim, size in times.items())
        return Flow(cells, axes, lead, (cells,) * lead, min(extras[0], 0))

    def settled(self, flow: Flow) -> Flow:
        """Where its last rows were cut off, each row is restated as an earlier token's."""
        if flow.tail >= 0:
            return flow
        lead = flow.lead + flow.tail
        cells = delayed(self.terms, flow.cells, flow.head, -flow.tail)
        return replace(flow, cells=cells, lead=lead, head=flow.head[: max(lead, 0)], tail=0)

    def exact(self, flow: Flow) -> Flow:
        """With one row for each token."""
        flow = self.settled(flow)
        if flow.tail:
            raise Refusal(f"{AHEAD}: the padding after the last token is not cut off again", flow.blame)
        if flow.lead or flow.rows != "all" or flow.picked:
            raise self.misfit(flow)
        return flow

    def per_token(
        self, compute: Callable[..., Any], values: Sequence[Value], dims: Sequence[Callable[[int], int]]
    ) -> Any:
        """Applies a function of cells. `dims` gives the place in the result of each value's time axes."""
        flows = [self.settled(x) if isinstance(x, Flow) else self.terms.constant(x) for x in values]
        timed = [
            (x, [axis._replace(dim=at(axis.dim)) for axis in x.axes])
            for x, at in zip(flows, dims, strict=True)
            if isinstance(x, Flow)
        ]
        varying = [(x, axes) for x, axes in timed if not self._uniform(x)] or timed
        like = next((x for x, _ in varying if self.terms.is_dynamic(x.cells)), varying[0][0])
        axes: dict[int, Axis] = {}
        for x, own in sorted(varying, key=lambda entry: -len(entry[1])):
            if (x.lead, x.tail, x.rows, x.picked) != (like.lead, like.tail, like.rows, like.picked):
                raise self.misfit(x, like)
            if any(axes.setdefault(axis.dim, axis) != axis for axis in own):
                raise Refusal(MIXES)
        for axis in (axis for _, own in timed for axis in own):
            axes.setdefault(axis.dim, axis)
        if len(axes) > 2:
            raise Refusal("has more than two time axes")
        if len(axes) == 2:
            self.exact(like)
            order = list(axes)
            flows = [
                self._paired(x, [order.index(at(axis.dim)) for axis in x.axes]) if isinstance(x, Flow) else x
                for x, at in zip(flows, dims, strict=True)
            ]

        def row(index: int | None) -> Any:
            return compute(
                *(
                    x if isinstance(x, Tensor) else x.cells if index is None or self._uniform(x) else x.head[index]
                    for x in flows
                )
            )

        cells, head = row(None), [row(index) for index in range(len(like.head))]
        like = replace(like, axes=tuple(axes.values()))
        if isinstance(cells, Tensor):
            return replace(like, cells=cells, head=tuple(head))
        return [replace(like, cells=x, head=tuple(rows[i] for rows in head)) for i, x in enumerate(cells)]

    def _uniform(self, flow: Flow) -> bool:
        constant = all(term.axes == 0 for term in self.terms.owners(flow.cells)) and flow.blame is None
        return constant and all(torch.equal(row, flow.cells) for row in flow.head)

    def _paired(self, flow: Flow, slots: list[int]) -> Flow:
        if len(slots) == 1:
            return replace(flow, cells=self.terms.along(flow.cells, slots[0]))
        return replace(flow, cells=self.terms.swapped(flow.cells)) if slots == [1, 0] else flow

    def misfit(self, *flows: Flow) -> Refusal:
        for flow in flows:
            if flow.picked:
                return Refusal(PICKED)
            if flow.rows == "last":
                cause = f"{AHEAD}: it takes the last token" if self.terms.is_dynamic(flow.cells) else LENGTH
                return Refusal(cause, flow.blame)
            if flow.tail:
                return Refusal(f"{AHEAD}: its window is not padded on the left alone", flow.blame)
        if any(flow.rows != "all" for flow in flows):
            return Refusal("spreads the first tokens over all later ones, which is no finite window")
        return Refusal("has more or fewer rows than there are tokens, as with a learned prefix")
