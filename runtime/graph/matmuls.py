"""Finding the products with a constant weight, which several rewrites replace."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from .editing import attributes_of, inputs_of, made_by, nodes_of, only_consumer

_BITS = {ir.DataType.FLOAT: 32, ir.DataType.INT8: 8, ir.DataType.INT4: 4}


@dataclass
class MatMul:
    product: ir.Node
    last: ir.Node
    """The MatMul, or the Add of its bias."""
    weights: list[ir.Value]
    """The matrix, or its codes and scales."""
    bias: ir.Value | None
    transposed: bool
    """Whether they are stored [outputs, inputs]."""
    inputs: int
    outputs: int
    bits: int
    block: int | None

    @property
    def x(self) -> ir.Value | None:
        return self.product.inputs[0]


def matmuls_of(model: ir.Model) -> Iterator[MatMul]:
    for node in nodes_of(model, "MatMul"):
        if made_by(node.inputs[0], "DequantizeLinear"):  # Its input is rounded already, and must not be again.
            continue
        transpose = made_by(node.inputs[1], "Transpose")
        weights = inputs_of(transpose)[:1] if transpose else inputs_of(node)[1:]
        settings, transposed = {}, transpose is not None
        if dequantise := made_by(weights[0], "DequantizeLinear"):
            weights, settings = inputs_of(dequantise), attributes_of(dequantise)
            if len(weights) != 2 or settings.get("axis") != int(transposed == bool(settings.get("block_size"))):
                continue
        if not all(x.is_initializer() for x in weights) or weights[0].dtype not in _BITS or len(weights[0].shape) != 2:
            continue
        if not weights[0].const_value.size or (transpose and list(attributes_of(transpose).get("perm", ())) != [1, 0]):
            continue
        inputs, outputs = weights[0].shape[::-1] if transposed else weights[0].shape
        last, bias = node, None
        if (add := only_consumer(node.outputs[0], "Add")) is not None:
            other = inputs_of(add)[1]
            if other.is_initializer() and other.shape == [outputs]:
                last, bias = add, other
        bits = _BITS[weights[0].dtype]
        if (bits == 32) == (dequantise is None) and weights[-1].dtype == ir.DataType.FLOAT:
            yield MatMul(node, last, weights, bias, transposed, inputs, outputs, bits, settings.get("block_size"))


def other_matmuls(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """The products with stored weights that `matmuls_of` does not give, each with the reason."""
    found = {site.product for site in matmuls_of(model)}
    for node in model.graph:
        if node.op_type not in ("MatMul", "Gemm", "Einsum") or node in found:
            continue
        stored = [_is_stored(value) for value in inputs_of(node)[:2]]
        if any(stored) and not all(stored):
            if node.op_type != "MatMul":
                yield node, f"is a {node.op_type} and not a MatMul"
            elif stored[0]:
                yield node, "has its weights on the left"
            else:
                yield node, "has weights that are not one matrix of fp32, or of int8 or int4 with fp32 scales"


def _is_stored(value: ir.Value) -> bool:
    node = made_by(value, "Transpose") or made_by(value, "DequantizeLinear")
    return _is_stored(inputs_of(node)[0]) if node else value.is_initializer()
