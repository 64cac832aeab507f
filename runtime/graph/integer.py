"""Rewrites that let onnxruntime read integer weights directly, with no dequantised copy."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from mdha.plugins import native
from mdha.runtime.graph.editing import (
    Builder,
    add_weight,
    array_of,
    attributes_of,
    inputs_of,
    made_by,
    nodes_of,
    only_consumer,
)

_BITS = {ir.DataType.INT8: 8, ir.DataType.INT4: 4}


def fuse_integer_products(model: ir.Model, kernel: Literal["native", "integer", "float"]) -> int:
    """DequantizeLinear, MatMul and the bias's Add -> our own operator, or MatMulNBits.

    Except with "float", activations are quantised too: per row and block, so that a row never depends on
    its batch neighbours.
    """
    count = 0
    for node in nodes_of(model, "MatMul"):
        x, weight = node.inputs
        transpose = made_by(weight, "Transpose")
        dequantise = made_by(transpose.inputs[0] if transpose else weight, "DequantizeLinear")
        if dequantise is None or len(dequantise.inputs) != 2:
            continue
        (codes, scales), settings = inputs_of(dequantise), attributes_of(dequantise)
        blocked = bool(settings.get("block_size"))
        if codes.dtype not in _BITS or settings.get("axis") != int(bool(transpose) == blocked):
            continue
        bits, block = _BITS[codes.dtype], settings.get("block_size") or 32
        by_output = [array_of(value) if transpose else array_of(value).T for value in (codes, scales)]
        outputs, inputs = by_output[0].shape
        last, bias = node, None
        if (add := only_consumer(node.outputs[0], "Add")) is not None:
            other = inputs_of(add)[1]
            if other.is_initializer() and other.shape == [outputs]:
                last, bias = add, other
        if kernel == "native" and blocked and block % 16 == 0 and inputs % block == 0:
            name, sizes = f"{native.DOMAIN}::IntegerProduct", {"columns": outputs, "block": block}
            packed, rest = native.pack_weights(by_output[0].T, by_output[1].T, bits), [bias]
        else:
            name, sizes = "com.microsoft::MatMulNBits", {"K": inputs, "N": outputs, "block_size": block}
            sizes["accuracy_level"] = 0 if kernel == "float" else 4
            factors = by_output[1] if blocked else by_output[1][:, None].repeat(-(-inputs // block), 1)
            packed, rest = (
                (_pack(by_output[0], bits, block), np.ascontiguousarray(factors)),
                [None, None, bias],
            )
        weights = (add_weight(model.graph, f"{codes.name}.packed", array) for array in packed)
        op = Builder()
        product = op(name, x, *weights, *rest, bits=bits, **sizes)
        op.replace(last, [product])
        count += 1
    return count


def gather_integer_rows(model: ir.Model) -> int:
    """Gather(DequantizeLinear(codes, scales), ids) -> Gather(codes, ids) * Gather(scales, ids)."""
    count = 0
    for node in nodes_of(model, "Gather"):
        dequantise = made_by(node.inputs[0], "DequantizeLinear")
        if dequantise is None or len(dequantise.inputs) != 2 or attributes_of(node).get("axis", 0):
            continue
        (codes, scales), settings = inputs_of(dequantise), attributes_of(dequantise)
        block = settings.get("block_size")
        if codes.dtype != ir.DataType.INT8 or settings.get("axis") != int(bool(block)):
            continue
        op = Builder()
        rows, steps = (op("Gather", table, node.inputs[1]) for table in (codes, scales))
        if block:
            steps = op("Gather", steps, np.arange(codes.shape[1]) // block, axis=-1)
        else:
            steps = op("Unsqueeze", steps, [-1])
        op.replace(node, [op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), steps)])
        count += 1
    return count


def _pack(codes: np.ndarray, bits: int, block: int) -> np.ndarray:
    """Signed [outputs, inputs] -> offset binary [outputs, blocks, bytes per block], low nibble first."""
    middle = 1 << (bits - 1)
    unsigned = (np.ascontiguousarray(codes.view(np.uint8)) ^ middle) & (2 * middle - 1)
    if short := -unsigned.shape[1] % block:
        unsigned = np.pad(unsigned, ((0, 0), (0, short)), constant_values=middle)
    if bits == 4:
        unsigned = unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)
    return unsigned.reshape(len(codes), -1, block * bits // 8)
