"""The weight matrices in a graph, and exact changes that make them easier to round."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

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

from .calibration import Key, Moments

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

    def weight(self) -> Tensor:
        """[outputs, inputs]."""
        stored = torch.tensor(array_of(self.value))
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
                weight = add_weight(model.graph, f"{weight.name}.T", np.ascontiguousarray(array_of(weight).T))
            product = op("MatMul", x, weight)
            op.replace(node, [op("Add", product, *bias) if bias else product])


def find_matrices(models: dict[str, ir.Model]) -> list[Matrix]:
    return [matrix for graph, model in models.items() for matrix in _matrices_in(graph, model)]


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
        if understood and worthwhile and not (direct and (turned or lookups)):
            found.append(Matrix(graph, value, not direct, direct + turned, lookups))
    return found


def condition_inputs(matrices: list[Matrix], moments: dict[Key, Moments], smooth: bool) -> None:
    """Takes the mean out of each norm's output, and with `smooth` evens out its channels.

    A few large, nearly constant channels would otherwise set the step for their whole block, and
    multiply every rounding error in their weights. Both changes fold into the norm's own weights, and
    `moments` follow them.
    """
    groups: dict[ir.Value, list[Matrix]] = defaultdict(list)
    for matrix in (matrix for matrix in matrices if matrix.input in moments):
        groups[inputs_of(matrix.products[0])[0]].append(matrix)
    for x, group in groups.items():
        norm = x.producer()
        if norm is None or norm.op_type not in ("LayerNormalization", "RMSNormalization") or x.is_graph_output():
            continue
        _, *parameters = (value for value in inputs_of(norm) if value is not None)
        if len(x.uses()) != len(group) or not all(p.is_initializer() and len(p.shape) == 1 for p in parameters):
            continue
        found = moments[group[0].graph, x.name or ""]
        shift = found.mean if len(parameters) == 2 else torch.zeros_like(found.mean)
        scale = torch.ones_like(shift)
        if smooth:
            inputs = (found.variance + (found.mean - shift) ** 2).sqrt()
            columns = torch.cat([matrix.weight() for matrix in group]).square().mean(0).sqrt()
            ratio = (inputs + 0.05 * inputs.median() + 1e-12) / (columns + 0.05 * columns.median() + 1e-12)
            scale = (ratio / ratio.median()).sqrt().clamp(1 / 16, 16)
        for index, (parameter, minus) in enumerate(zip(parameters, (0 * shift, shift), strict=False), 1):
            _set_input(norm, index, (torch.tensor(array_of(parameter)) - minus) / scale)
        for matrix in group:
            if len(parameters) == 2:
                _add_to_bias(matrix.products[0], matrix.weight() @ shift)
            if smooth:
                _scale_columns(matrix, scale)
        found.move(shift, scale)


def _scale_columns(matrix: Matrix, scale: Tensor) -> None:
    matrix.value.const_value = ir.tensor(matrix.stored(matrix.weight() * scale), name=matrix.name)
    for node in matrix.lookups:
        append(node, "Mul", add_weight(_graph(node), f"{matrix.name}.unscale", (1 / scale).numpy()))


def _graph(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def _set_input(node: ir.Node, index: int, data: Tensor) -> None:
    """As a new weight, since equal small ones are shared between nodes."""
    node.replace_input_with(index, add_weight(_graph(node), inputs_of(node)[index].name, data.numpy()))


def _add_to_bias(product: ir.Node, extra: Tensor) -> None:
    add = only_consumer(product.outputs[0], "Add")
    if add is not None and (bias := inputs_of(add)[1]).is_initializer() and bias.shape == list(extra.shape):
        _set_input(add, 1, torch.tensor(array_of(bias)) + extra)
    else:
        append(product, "Add", add_weight(_graph(product), f"{product.name}.bias", extra.numpy()))
