"""The weight matrices in a graph."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha._scratch import spilled
from mdha.runtime.bundle.manifest import StageSpec
from mdha.runtime.graph.editing import (
    Builder,
    add_weight,
    append,
    array_of,
    attributes_of,
    inputs_of,
    nodes_of,
    only_consumer,
)
from mdha.runtime.parity.bans import set_apart

from .calibration import Key

_MOST_ROUTES = 1024
_LEAST_TABLE_SHARE = 0.02  # Smaller lookup tables, such as positions, are not worth any error.


@dataclass(eq=False)
class Matrix:
    """A weight that is only multiplied by, looked up in, or both."""

    graph: str
    value: ir.Value
    by_row: bool
    """Whether it is stored [outputs, inputs], as tables, tied weights and experts are."""
    products: list[ir.Node] = field(default_factory=list)
    lookups: list[ir.Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def input(self) -> Key | None:
        """None where each expert has inputs of its own, whose channels have nothing to do with another's."""
        alone = len(self.products) == 1 and attributes_of(self.products[0]).get("shared", 1)
        return (self.graph, inputs_of(self.products[0])[0].name) if alone else None

    @property
    def of_experts(self) -> bool:
        return any(node.op_type == "Experts" for node in self.products)

    @property
    def _shape(self) -> tuple[int, ...]:
        assert self.value.shape is not None
        return self.value.shape.numpy()

    @property
    def inputs(self) -> int:
        return int(self._shape[self.by_row])

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def weight(self) -> Tensor:
        """[outputs, inputs]. It may be the stored tensor itself."""
        stored = torch.from_numpy(np.require(array_of(self.value), requirements="W"))
        return stored if self.by_row else stored.T

    def lookups_alone(self) -> "Matrix":
        """With the same values under another name, which no graph has."""
        tensor, shape = self.value.const_value, ir.Shape(self._shape)
        assert tensor is not None
        same = ir.LazyTensor(lambda: ir.tensor(tensor.numpy()), tensor.dtype, shape)
        return Matrix(
            self.graph, ir.val(f"{self.name}.rows", tensor.dtype, shape, const_value=same), True, [], self.lookups
        )

    def add_table(self, values: np.ndarray) -> "Matrix":
        """Each lookup then gives the sum of its row and the new table's."""
        assert self.value.graph is not None
        table = Matrix(self.graph, add_weight(self.value.graph, f"{self.name}.rest", values), True)
        for node in self.lookups:
            op = Builder()
            rows = op("Gather", table.value, node.inputs[1])
            op.insert_before(node, f"{node.name}/rest")
            append(node, "Add", rows)
            table.lookups += op.nodes
        return table

    def stored(self, weight: Tensor) -> np.ndarray:
        return (weight if self.by_row else weight.T).contiguous().numpy()


def split_gemms(model: ir.Model) -> None:
    """Gemm with a constant weight -> MatMul and Add, the one form that the rest handles."""
    for node in nodes_of(model, "Gemm"):
        (x, weight, *bias), settings = inputs_of(node), attributes_of(node)
        plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
        if plain and weight.is_initializer():
            op = Builder()
            if settings.get("transB") and len(weight.consumers()) > 1:
                weight = op("Transpose", weight, perm=[1, 0])
            elif settings.get("transB"):
                weight = add_weight(model.graph, f"{weight.name}.T", spilled(np.ascontiguousarray(array_of(weight).T)))
            product = op("MatMul", x, weight)
            op.replace(node, [op("Add", product, *bias) if bias else product])


def find_matrices(models: dict[str, ir.Model], routes: Collection[str] = ()) -> list[Matrix]:
    """But for the routers, which decide the `routes`: they are small, and a flipped choice costs much."""
    found = [matrix for graph, model in models.items() for matrix in _matrices_in(graph, model)]
    spared = routers(models["model"], routes)
    return [matrix for matrix in found if not spared.intersection(matrix.products)]


def routers(model: ir.Model, routes: Collection[str]) -> set[ir.Node]:
    """The last products before the `routes`, unless they are so wide that they do more than route."""
    waiting, seen = [node for node in model.graph if any(x.name in routes for x in node.outputs)], set[ir.Node]()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [] if node.op_type == "MatMul" or node.domain else node.predecessors()
    weights = {node: inputs_of(node)[1].shape for node in seen if node.op_type == "MatMul"}
    return {
        node for node, shape in weights.items() if shape and isinstance(shape[-1], int) and shape[-1] <= _MOST_ROUTES
    }


def before(matrices: list[Matrix], stages: list[StageSpec]) -> list[Matrix]:
    """Those that are multiplied by before the last of these stages is reached."""
    ends = {stage.name for stage in stages}
    nodes = next((list(x.value.graph or ()) for x in matrices if x.graph == "model"), [])
    last = max((index for index, node in enumerate(nodes) if any(x.name in ends for x in node.outputs)), default=-1)
    early = set(nodes[: last + 1])
    return [matrix for matrix in matrices if matrix.products and early.issuperset(matrix.products)]


def _holds_bans(value: ir.Value) -> bool:
    """As a table of the ids that may follow each id does. They would set the step for all the rest."""
    return bool(set_apart(array_of(value).reshape(-1)).any())


def _matrices_in(graph: str, model: ir.Model) -> list[Matrix]:
    weights = [value for value in model.graph.initializers.values() if value.dtype == ir.DataType.FLOAT]
    sizes = {value: value.const_value.size for value in weights if value.const_value}
    found = []
    for value in (value for value in weights if value.shape and len(value.shape) == 2 and value.uses()):
        direct, turned, lookups = [], [], []
        for node, index in value.uses():
            if node.graph is not model.graph:  # What a loop or a branch reads stays in fp32.
                continue
            if (node.op_type, index) == ("MatMul", 1):
                direct.append(node)
            elif (node.op_type, index) == ("Experts", 2):
                turned.append(node)
            elif (node.op_type, index, attributes_of(node).get("axis", 0)) == ("Gather", 0, 0):
                lookups.append(node)
            elif node.op_type == "Transpose" and (product := only_consumer(node.outputs[0], "MatMul")):
                turned += [product] * (product.inputs[1] is node.outputs[0])
        understood = len(direct) + len(turned) + len(lookups) == len(value.uses())
        worthwhile = direct or turned or sizes[value] >= _LEAST_TABLE_SHARE * sum(sizes.values())
        if understood and worthwhile and not (direct and (turned or lookups)) and not _holds_bans(value):
            found.append(Matrix(graph, value, not direct, direct + turned, lookups))
    return found
