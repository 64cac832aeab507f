"""The weight matrices in a graph."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha._scratch import spilled
from mdha.runtime.bundle.manifest import StageSpec
from mdha.runtime.graph.editing import Builder, add_weight, array_of, attributes_of, inputs_of, nodes_of, only_consumer
from mdha.runtime.parity.bans import set_apart

from .calibration import Key

_LEAST_TABLE_SHARE = 0.02  # Smaller lookup tables, such as positions, are not worth any error.


@dataclass(eq=False)
class Matrix:
    """A weight that is only multiplied by, looked up in, or both."""

    graph: str
    value: ir.Value
    by_row: bool
    """Whether it is stored [outputs, inputs], as tables and tied weights are."""
    products: list[ir.Node] = field(default_factory=list)
    lookups: list[ir.Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def input(self) -> Key | None:
        return (self.graph, inputs_of(self.products[0])[0].name) if len(self.products) == 1 else None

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


def find_matrices(models: dict[str, ir.Model]) -> list[Matrix]:
    return [matrix for graph, model in models.items() for matrix in _matrices_in(graph, model)]


def first_layer(matrices: list[Matrix], stages: list[StageSpec]) -> list[Matrix]:
    """Those that are multiplied by before the first layer's last stage is reached."""
    ends = {stage.name for stage in stages if stage.layer == 0}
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
            if (node.op_type, index) == ("MatMul", 1):
                direct.append(node)
            elif (node.op_type, index, attributes_of(node).get("axis", 0)) == ("Gather", 0, 0):
                lookups.append(node)
            elif node.op_type == "Transpose" and (product := only_consumer(node.outputs[0], "MatMul")):
                turned += [product] * (product.inputs[1] is node.outputs[0])
        understood = len(direct) + len(turned) + len(lookups) == len(value.uses())
        worthwhile = direct or turned or sizes[value] >= _LEAST_TABLE_SHARE * sum(sizes.values())
        if understood and worthwhile and not (direct and (turned or lookups)) and not _holds_bans(value):
            found.append(Matrix(graph, value, not direct, direct + turned, lookups))
    return found
