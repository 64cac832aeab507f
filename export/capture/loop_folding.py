"""Folding the three traced rounds of a loop over the tokens into one node, which runs at any length.

The third round must repeat the second, node for node. Where it reads the second's result, and the second read
something else, that value is carried. Where each reads its own row of one tensor, that tensor is scanned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten

from .nodes import ancestors, call, descendants, name_of
from .refusals import refused

_UNLIKE = (
    "computes something else for each token of its loop, as from a Python number that changes or a list that grows; "
    "carry that in a tensor of a fixed shape, and stack one loop's results before another reads them"
)
_GROWS = (
    "carries a value over two tokens, or one that grows; carry one tensor of a fixed shape, "
    "and stack one loop's results before another reads them"
)


@dataclass(eq=False)
class Loop:
    """A node's target. Its arguments are the values of `scanned`'s sources, those of `fixed`, and the start.

    The start is each carried value before the first token. Or, if the first token has code of its own, it is each
    one after that token, and then that token's result.
    """

    body: list[fx.Node]
    scanned: dict[fx.Node, int]
    """The body's reads of a token's row, with their time axes."""
    fixed: list[fx.Node]
    carried: dict[fx.Node, fx.Node]
    """What the body reads of the token before, and what takes its place for the next."""
    result: fx.Node
    dim: int
    see: Callable[[int, list[Tensor]], None] = field(default=lambda token, carried: None)
    __name__ = "loop"

    def __call__(self, sources: list[Tensor], fixed: list[Any], start: list[Tensor], length: int) -> Tensor:
        values, carried, rows = (
            dict(zip(self.fixed, fixed, strict=True)),
            start[: len(self.carried)],
            [*start[len(self.carried) :]],
        )
        for token in range(length):
            if token == len(rows):
                values |= dict(zip(self.carried, carried, strict=True))
                values |= {
                    node: x.select(dim, token) for (node, dim), x in zip(self.scanned.items(), sources, strict=True)
                }
                for node in self.body:
                    values[node] = call(node, values)
                carried = [values[node] for node in self.carried.values()]
                rows.append(values[self.result])
            self.see(token, carried)
        return torch.stack(rows, self.dim)


def fold_loops(graph: fx.Graph, paired: bool) -> None:
    """The rounds' nodes stay, but nothing needs them any more."""
    nodes = list(graph.nodes)
    results: Any = graph.output_node().args[0]
    needed, inputs = set(ancestors(nodes, [results[-1]])), graph.find_nodes(op="placeholder")
    for node in (node for node in nodes if name_of(node) == "looped" and node in needed):
        _Folding(node, inputs[-1 - paired :]).fold()


def _operands(late: fx.Node, early: fx.Node) -> list[tuple[fx.Node, fx.Node]] | None:
    """None unless they differ in nothing but their nodes."""
    if late.op != "call_function" or late.target != early.target:
        return None
    (ours, layout), (theirs, other) = (tree_flatten((x.args, x.kwargs)) for x in (late, early))
    pairs = list(zip(ours, theirs, strict=False))
    alike = all(isinstance(b, fx.Node) if isinstance(a, fx.Node) else type(a) is type(b) and a == b for a, b in pairs)
    return [(a, b) for a, b in pairs if isinstance(a, fx.Node)] if alike and layout == other else None


class _Folding:
    def __init__(self, node: Any, ids: list[fx.Node]) -> None:
        self._node, self._ids, self._order = node, ids, {x: at for at, x in enumerate(node.graph.nodes)}
        self._earlier: dict[fx.Node, fx.Node] = {}
        """For each node of the third round, and each carried one, what stood in its place a round before."""
        self._scanned: dict[fx.Node, int] = {}
        self._carried: list[fx.Node] = []
        self._varying: set[fx.Node] = set()
        self._same = cache(self._is_same)

    def _is_same(self, a: fx.Node, b: fx.Node) -> bool:
        return a is b or ((pairs := _operands(a, b)) is not None and all(self._same(*pair) for pair in pairs))

    def _is_row(self, late: Any, early: Any, token: int) -> bool:
        rows = name_of(late) == name_of(early) == "select" and (late.args[1:], early.args[1:]) == (
            (late.args[1], 2),
            (late.args[1], token),
        )
        return rows and self._same(late.args[0], early.args[0])

    def _match(self, late: fx.Node, early: fx.Node) -> None:
        if late in self._earlier:
            if not self._same(self._earlier[late], early):
                raise refused(_UNLIKE, late)
            return
        self._earlier[late] = early
        if self._same(late, early):
            return
        if self._order[late] < self._order[self._node.args[1][0]]:
            self._carried.append(late)
        elif self._is_row(late, early, 1):
            self._scanned[late] = late.args[1]  # type: ignore[assignment]
        elif (pairs := _operands(late, early)) is None:
            raise refused(_UNLIKE, late)
        else:
            for pair in pairs:
                self._match(*pair)
        self._varying.add(late)

    def fold(self) -> None:
        (first, second, third), (earlier, later), length, dim = self._node.args
        if len(earlier.args[0]) != len(later.args[0]):
            raise refused(_UNLIKE, self._node)
        for pair in (*zip(later.args[0], earlier.args[0], strict=True), (third, second)):
            self._match(*pair)
        following = {early: late for late, early in self._earlier.items()}
        used, waiting, carried = set[fx.Node](), [third], dict[fx.Node, fx.Node]()
        while waiting:
            if (node := waiting.pop()) not in used:
                used.add(node)
                if node in self._carried:
                    if node not in following or node.meta["val"].shape != self._earlier[node].meta["val"].shape:
                        raise refused(_GROWS, node)
                    carried[node] = following[node]
                    waiting.append(carried[node])
                elif node in self._varying and node not in self._scanned:
                    waiting += node.all_input_nodes
        ordered = sorted(used, key=self._order.__getitem__)
        scanned = {x: self._scanned[x] for x in ordered if x in self._scanned}
        body = [x for x in ordered if x in self._varying and x not in scanned and x not in carried]
        loop = Loop(body, scanned, [x for x in ordered if x not in self._varying], carried, third, dim)
        start = self._initial(loop, first) or [*(self._earlier[x] for x in carried), first]
        with self._node.graph.inserting_before(self._node):
            folded = self._node.graph.create_node(
                "call_function", loop, ([x.args[0] for x in scanned], loop.fixed, start, length), name="loop"
            )
        folded.meta = (body[0] if body else self._node).meta | {"val": self._node.meta["val"]}
        self._node.replace_all_uses_with(folded)

    def _initial(self, loop: Loop, first: fx.Node) -> list[fx.Node] | None:
        """The constants that the first round reads in the place of what is carried, if it is like the others."""
        found, seen = dict[fx.Node, fx.Node](), set[tuple[fx.Node, fx.Node]]()
        waiting = [(loop.result, first), *((late, self._earlier[x]) for x, late in loop.carried.items())]
        while waiting:
            if (pair := waiting.pop()) in seen:
                continue
            seen.add(pair)
            late, early = pair
            if late in loop.carried:
                alike = self._same(found.setdefault(late, early), early) and late.meta["val"].shape == getattr(
                    early.meta["val"], "shape", None
                )
            elif late in loop.scanned or late not in self._varying:
                alike = self._is_row(late, early, 0) if late in loop.scanned else self._same(late, early)
            else:
                alike = (pairs := _operands(late, early)) is not None
                waiting += pairs or []
            if not alike:
                return None
        varying = descendants(self._order, self._ids)
        return (
            [found[x] for x in loop.carried]
            if found.keys() == loop.carried.keys() and not varying & {*found.values()}
            else None
        )
