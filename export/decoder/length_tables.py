"""Masks, biases and tables whose code uses the length as a number, though it may cancel out.

Where no rule reads such a value, it is computed at every length. Each must be the start of the longest. Or it may
differ from that by a constant, as ALiBi counted from the end does, and then only a softmax may take it.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ..capture.guards import at_sizes
from ..capture.nodes import BY_SHAPE, call, is_scalar, name_of
from ..capture.refusals import Refusal, TooLong
from .ir import Term, content
from .rules.attention_mask import HIDDEN
from .time_tensor import Axis, Context, TimeTensor, Value

_MOST_VALUES, _GLANCE = 2**32, 32


class Tabulator:
    def __init__(self, context: Context, values: Mapping[fx.Node, Any]) -> None:
        self._context, self._values, self._known = context, values, dict[Hashable, Value]()

    def value(self, node: fx.Node, refusal: Refusal) -> Value:
        """`refusal` is the rules', and stands unless the lengths agree."""
        try:
            key, at = self._recipe(node)
            if key not in self._known:
                self._known[key] = self._tabulated(at, refusal)
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError):
            raise refusal from None
        return self._known[key]

    def _recipe(self, node: fx.Node) -> tuple[Hashable, Callable[[int], Tensor]]:
        """A key that layers with the same code and weights share, and the node's value at a length."""
        context, leaves, steps = self._context, dict[fx.Node, Callable[[int], Any]](), list[fx.Node]()
        lengths = {str(x): np.arange(context.limit + 1.0) for x, source in context.symbols.items() if not source}
        names: dict[fx.Node, Any] = {}

        def scalar(x: Any) -> Callable[[int], Any]:
            kind = {torch.SymFloat: float, torch.SymBool: bool}.get(type(x), int)
            found = np.broadcast_to(x if isinstance(x, int) else at_sizes(x.node.expr, lengths), context.limit + 1)
            return lambda length: kind(found[length])

        def visit(x: fx.Node) -> Any:
            known, traced = self._values.get(x), x.meta["val"]
            if x in names:
                return names[x]
            if isinstance(known, Tensor | int | float):
                leaves[x], names[x] = lambda _: known, content(known) if isinstance(known, Tensor) else known
            elif is_scalar(x):
                leaves[x], names[x] = scalar(traced), str(traced)
            elif name_of(x) in BY_SHAPE:
                sizes, fill = list(map(scalar, traced.shape)), x.args[1] if len(x.args) > 1 else 0
                leaves[x] = lambda length: torch.full([size(length) for size in sizes], fill, dtype=traced.dtype)  # type: ignore[arg-type]
                names[x] = str((traced.shape, traced.dtype, fill))
            else:
                names[x] = hash(repr((x.target, fx.node.map_arg((x.args, x.kwargs), visit))))
                steps.append(x)
            return names[x]

        def at(length: int) -> Tensor:
            values = {x: make(length) for x, make in leaves.items()}
            for step in steps:
                values[step] = call(step, values)
            return values[node]

        return visit(node), at

    def _tabulated(self, at: Callable[[int], Tensor], refusal: Refusal) -> Value:
        terms, limit, first = self._context.terms, self._context.limit, at(2)
        dims = [dim for dim, size in enumerate(at(3).shape) if size != first.shape[dim]]

        def fails(length: int) -> bool:
            try:
                return list(at(length).shape) != [length if dim in dims else n for dim, n in enumerate(first.shape)]
            except (RuntimeError, IndexError):
                return True

        if len(dims) > 2 or fails(2) or fails(3):
            raise refusal
        counts = first.numel() // 2 ** len(dims) * np.cumsum(np.arange(limit + 1.0) ** len(dims))
        affordable = int((counts <= _MOST_VALUES).sum()) - 1
        if affordable >= 2 and fails(affordable):
            raise TooLong(1 + bisect_left(range(2, affordable), True, key=fails))
        longest = limit if affordable == limit else min(_GLANCE, limit)
        whole, drifts = at(longest), False
        for length in range(2, longest):
            found, start = at(length), whole[tuple(slice(length if d in dims else None) for d in range(whole.dim()))]
            if not torch.equal(found, start):
                drifts = True
                if not dims or not found.is_floating_point() or not _differ_by_a_constant(found, start, dims):
                    raise refusal
        if longest < limit:
            cause = f"computes with the length, which can be shown to cancel out only up to --max-length {affordable}"
            raise Refusal(cause, refusal.node)
        if not dims:
            return whole
        shape = [1 if dim in dims else size for dim, size in enumerate(whole.shape)]
        rows = whole.movedim(dims, list(range(len(dims)))).reshape(*[limit] * len(dims), *shape)
        cells = terms.table(rows) if len(dims) == 1 else terms.grid(rows)
        if drifts:
            term = Term("drifting", [cells.flatten()], whole.dtype, axes=len(dims), dynamic=True, refusal=str(refusal))
            cells, term.node = terms.add(term, shape), refusal.node
        return TimeTensor(cells, tuple(map(Axis, dims)))


def _differ_by_a_constant(a: Tensor, b: Tensor, dims: list[int]) -> bool:
    """But for rounding, and for the scores that both hide."""
    hidden = (a <= HIDDEN) & (b <= HIDDEN)
    a, b = a.masked_fill(hidden, 0), b.masked_fill(hidden, 0)
    difference = a - b
    constant = difference[tuple(slice(1 if dim in dims else None) for dim in range(a.dim()))]
    noise = 4e-7 * max(float(a.abs().max()), float(b.abs().max()))
    return noise < torch.inf and bool((((difference - constant).abs() <= noise) | hidden).all())
