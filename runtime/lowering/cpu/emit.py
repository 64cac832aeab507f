"""Gathering a run of nodes into a program, and putting its one operator in their place."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from mdha.plugins import native
from mdha.plugins.arena import Arena
from mdha.plugins.program import MAX_RANK, Program, Role, Rows, View

from ...graph.editing import Builder, take_over

WEIGHTS = "mdha.weights"
Layout = tuple[Rows, tuple[int, ...]]
"""A tensor's rows, and the shape of one."""
_T = TypeVar("_T")


@dataclass
class Target:
    """What a graph is lowered for."""

    arena: Arena
    instruction_set: str
    threads: int


@dataclass
class PackedInputs:
    """The inputs of a packed step, but for its state."""

    tokens: ir.Value
    select: ir.Value
    places: ir.Value
    segments: ir.Value
    key_rows: ir.Value | None = None
    """For whole texts: as long as their tokens are, with each text's filled up to whole tiles of keys."""

    @property
    def rows(self) -> Rows:
        return Rows(self.tokens)

    def layout(self, value: ir.Value) -> Layout | None:
        """Of a tensor whose declared shape shows that it has a row for each token, or for each selected one."""
        dims = list(value.shape or ())
        shape = tuple(size for size in dims[2:] if isinstance(size, int))
        if value.dtype != ir.DataType.FLOAT or not 0 < len(shape) == len(dims) - 2 <= MAX_RANK or 0 in shape:
            return None
        for like in (self.tokens, self.select):
            if like.shape and dims[1] == like.shape[1] and dims[0] in (1, like.shape[0]):
                return Rows(like), shape
        return None


class Writer:
    """`views` has the results of the open program's nodes. The values named in `keep` stay in the graph."""

    def __init__(self, model: ir.Model, target: Target, keep: Collection[str], packed: PackedInputs | None) -> None:
        self.model, self.target, self.keep, self.packed = model, target, keep, packed
        self.program, self.views = Program(target.arena), dict[ir.Value, View]()
        self.taken: set[ir.Node] = set()
        self._nodes: list[ir.Node] = []
        self._layouts: dict[ir.Value, Layout] = {}
        self._made: dict[Hashable, Any] = {}
        self._weights: ir.Value | None = None
        self._previous: list[ir.Value] = []

    def layout(self, value: ir.Value) -> Layout | None:
        if value in self.views:
            return self.views[value].rows, self.views[value].shape
        return (self.packed and self.packed.layout(value)) or self._layouts.get(value)

    def read(self, value: ir.Value, layout: Layout | None = None) -> View | None:
        """`layout` is one that the caller knows it to have. None if the open program cannot give it so."""
        if value in self.views:
            return self.views[value] if layout in (None, self.layout(value)) else None
        layout = layout or self.layout(value)
        return self.program.input(Role.INPUT, value, *layout) if layout else None

    def axis(self, x: View, axis: int) -> int | None:
        """A tensor's axis counted within a row, if it is one of a row's."""
        if axis >= 0 and (not self.packed or x.rows.dropped):
            return None
        axis = axis + len(x.shape) if axis < 0 else axis - 2
        return axis if 0 <= axis < len(x.shape) else None

    def take(self, nodes: Sequence[ir.Node], *results: View) -> bool:
        """The program now stands for `nodes`, the last of which gives `results`."""
        self._nodes += nodes
        self.taken.update(nodes)
        self.views.update(zip(nodes[-1].outputs, results, strict=False))
        return True

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def only_reader(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        nodes = value.consumers()
        alone = len(nodes) == 1 and not value.is_graph_output() and value.name not in self.keep
        return nodes[0] if alone and nodes[0].op_type in op_types else None

    def close(self, before: ir.Node | None) -> None:
        """Ends the open program, whose operator goes before that node, or last."""
        if not self._nodes:
            return
        graph, inside = self.model.graph, set(self._nodes)
        needed = [
            value
            for value in self.views
            if value.is_graph_output() or value.name in self.keep or not inside.issuperset(value.consumers())
        ]
        for value in needed:
            self.program.output(self.views[value])
        if self._weights is None:
            graph.inputs.append(weights := ir.val(WEIGHTS, ir.DataType.UINT8, ["bytes"]))
            self._weights = weights
        offset = self.program.finish(self.target.instruction_set, self.target.threads)
        op, inputs = Builder(), [self._weights, *self.program.inputs, *self._previous]
        memory, *results = op.many(f"{native.DOMAIN}::Program", len(needed) + 1, *inputs, offset=offset)
        op.name_nodes(self._nodes[0].name or f"program_{offset}")
        if before is None:
            graph.extend(op.nodes)
        else:
            graph.insert_before(before, op.nodes)
        for value, result in zip(needed, results, strict=True):
            self._layouts[result] = self.views[value].rows, self.views[value].shape
        take_over(needed, results)
        for result in results:
            result.type = ir.TensorType(ir.DataType.FLOAT)
        graph.remove(self._nodes, safe=True)
        # The graph does not show that a program reads the K/V that an earlier one wrote, so this keeps them in order.
        self._previous = [memory] if self.packed else []
        self.program, self.views, self._nodes = Program(self.target.arena), {}, []


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None
