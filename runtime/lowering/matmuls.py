"""Finding the products with a constant weight, which several rewrites replace."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.composites import DOMAIN
from ..graph.editing import Builder, attributes_of, inputs_of, made_by, nodes_of, only_consumer

_BITS = {ir.DataType.FLOAT: 32, ir.DataType.INT8: 8, ir.DataType.INT4: 4}
_STORED_BITS = _BITS | {ir.DataType.FLOAT16: 32, ir.DataType.BFLOAT16: 32, ir.DataType.FLOAT8E4M3FN: 8}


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
    """Of a code, and 32 for a matrix that is not quantised."""
    block: int | None

    @property
    def x(self) -> ir.Value | None:
        return self.product.inputs[0]

    @property
    def fp8(self) -> bool:
        return self.weights[0].dtype == ir.DataType.FLOAT8E4M3FN


def matmuls_of(model: ir.Model, as_stored: bool = False) -> Iterator[MatMul]:
    """Those in fp32 whose input is not rounded. `as_stored` adds the rest, in half precision or with fp8 codes."""
    known = _STORED_BITS if as_stored else _BITS
    for node in nodes_of(model, "MatMul"):
        if not as_stored and made_by(node.inputs[0], "DequantizeLinear"):  # It must not be rounded again.
            continue
        transpose = made_by(node.inputs[1], "Transpose")
        weights = inputs_of(transpose)[:1] if transpose else inputs_of(node)[1:]
        settings, transposed = {}, transpose is not None
        if dequantise := made_by(weights[0], "DequantizeLinear"):
            weights, settings = inputs_of(dequantise), attributes_of(dequantise)
            if len(weights) != 2 or settings.get("axis") != int(transposed == bool(settings.get("block_size"))):
                continue
        if not all(x.is_initializer() for x in weights) or weights[0].dtype not in known or len(weights[0].shape) != 2:
            continue
        if not weights[0].const_value.size or (transpose and list(attributes_of(transpose).get("perm", ())) != [1, 0]):
            continue
        inputs, outputs = weights[0].shape[::-1] if transposed else weights[0].shape
        last, bias = node, None
        if (add := only_consumer(node.outputs[0], "Add")) is not None:
            other = inputs_of(add)[1]
            if other.is_initializer() and other.shape == [outputs]:
                last, bias = add, other
        bits = known[weights[0].dtype]
        if (bits == 32) == (dequantise is None) and (as_stored or weights[-1].dtype == ir.DataType.FLOAT):
            yield MatMul(node, last, weights, bias, transposed, inputs, outputs, bits, settings.get("block_size"))


def expert_matmuls(model: ir.Model) -> Iterator[MatMul]:
    """The `Experts` of a lifted graph, in fp32. `outputs` counts those of all the experts."""
    for node in nodes_of(model, "Experts", DOMAIN):
        dequantise = made_by(node.inputs[2], "DequantizeLinear")
        weights, settings = (
            (inputs_of(dequantise), attributes_of(dequantise)) if dequantise else (inputs_of(node)[2:], {})
        )
        block, plain = settings.get("block_size"), all(x.is_initializer() for x in weights) and len(weights) <= 2
        plain = plain and settings.get("axis", 0) == int(bool(block))
        if plain and weights[0].dtype in _BITS and weights[-1].dtype == ir.DataType.FLOAT:
            outputs, inputs = weights[0].shape
            yield MatMul(node, node, weights, None, True, inputs, outputs, _BITS[weights[0].dtype], block)


def fuse_transposed_weights(model: ir.Model, as_stored: bool = False) -> int:
    """MatMul(x, Transpose(tied weight)) -> FusedMatMul, which spares a transposed copy."""
    sites = [site for site in matmuls_of(model, as_stored) if site.transposed and site.bits == 32]
    for site in sites:
        op = Builder()
        op.replace(site.product, [op("com.microsoft::FusedMatMul", site.x, *site.weights, transB=1)])
    return len(sites)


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
