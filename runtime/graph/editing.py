"""Small helpers for changing an ONNX graph."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

IN_FP16 = "mdha.in_fp16"
"""In the `meta` of a weight that was widened: its tensor as it is stored."""


class Builder:
    """Collects new nodes: `op("Add", a, b)`. A list or an array as input becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.many(op_type, 1, *inputs, **attributes)[0]

    def many(self, op_type: str, outputs: int, /, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        domain, _, op_type = op_type.rpartition("::")
        values = [x if x is None or isinstance(x, ir.Value) else self._constant(x) for x in inputs]
        self.nodes.append(ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs))
        return self.nodes[-1].outputs

    def _constant(self, value: Any) -> ir.Value:
        array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else np.int64)
        return self("Constant", value=ir.tensor(array))

    def insert_before(self, node: ir.Node, name: str) -> None:
        assert node.graph is not None
        self.name_nodes(name)
        node.graph.insert_before(node, self.nodes)

    def name_nodes(self, name: str) -> None:
        for index, node in enumerate(self.nodes):
            node.name = f"{name}/{node.op_type}_{index}"
            for position, value in enumerate(node.outputs):
                value.name = value.name or f"{node.name}:{position}"

    def replace(self, old: ir.Node, results: Sequence[ir.Value]) -> None:
        """Puts the new nodes in the place of `old`. `results` take over its outputs' names and types."""
        assert old.graph is not None
        self.insert_before(old, old.name or old.op_type)
        take_over(old.outputs, results)
        old.graph.remove(old, safe=True)


def take_over(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    for before, after in zip(old, new, strict=True):
        after.name, after.type, after.shape = before.name, before.type, before.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def append(node: ir.Node, op_type: str, *operands: ir.Value, **attributes: Any) -> None:
    """Passes the node's first result through one more operator, whose result takes over its name."""
    assert node.graph is not None
    op, inner = Builder(), node.outputs[0]
    result = op(op_type, None, *operands, **attributes)
    op.name_nodes(f"{node.name}/then")
    node.graph.insert_after(node, op.nodes)
    take_over([inner], [result])
    inner.name = f"{inner.name}/before_{op_type}"
    op.nodes[0].replace_input_with(0, inner)


def read_graph(path: Path) -> ir.Model:
    """The weights stay on disk until something reads them."""
    return ir.load(path)


def nodes_of(model: ir.Model, op_type: str, domain: str = "") -> Iterator[ir.Node]:
    return iter([node for node in model.graph if (node.op_type, node.domain) == (op_type, domain)])


def inputs_of(node: ir.Node) -> list[Any]:
    """The node's inputs, for code that knows which of them are present."""
    return list(node.inputs)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def only_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    nodes = value.consumers()
    alone = len(nodes) == 1 and nodes[0].op_type == op_type and not value.is_graph_output()
    return nodes[0] if alone else None


def array_of(value: ir.Value) -> np.ndarray:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None, f"{value.name} is not a constant"
    return tensor.numpy()


def add_weight(graph: ir.Graph, name: str, data: np.ndarray | ir.TensorProtocol) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(data) if isinstance(data, np.ndarray) else data
    tensor.name = name
    value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    graph.register_initializer(value)
    return value


def _widened(value: ir.Value) -> ir.TensorProtocol:
    """A stored tensor in fp32, which is made anew at each use."""
    tensor = value.const_value
    assert tensor is not None
    return ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(np.float32)), ir.DataType.FLOAT, ir.Shape(tensor.shape.numpy())
    )


def widen_halves(model: ir.Model) -> None:
    """Scales and matrices that are stored in fp16 behind a Cast become fp32, the one form that the rewrites know."""
    widened: dict[ir.Value, ir.Value] = {}
    for cast in nodes_of(model, "Cast"):
        half, to = inputs_of(cast)[0], attributes_of(cast)["to"]
        if half.is_initializer() and (half.dtype, to) == (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            if half not in widened:
                widened[half] = add_weight(model.graph, f"{half.name}.wide", _widened(half))
                widened[half].meta[IN_FP16] = half.const_value
            for node, index in cast.outputs[0].uses():
                node.replace_input_with(index, widened[half])
    if widened:
        RemoveUnusedNodesPass()(model)


def values_of(model: ir.Model) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(model.graph)


def tidy(model: ir.Model) -> None:
    """Drops what nothing uses any more, and declares the domains that are in use."""
    RemoveUnusedNodesPass()(model)
    domains = {node.domain for node in model.graph.all_nodes()} | {""}
    imports = {domain: model.opset_imports.get(domain, 1) for domain in sorted(domains)}
    model.opset_imports.clear()
    model.opset_imports.update(imports)
