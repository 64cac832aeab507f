"""Rewrites that let onnxruntime read integer weights directly, with no dequantised copy."""

import numpy as np
import onnx_ir as ir

from .editing import Builder, add_weight, array_of, attributes_of, inputs_of, made_by, nodes_of
from .matmuls import matmuls_of


def fuse_integer_products(model: ir.Model, quantise_activations: bool) -> int:
    """DequantizeLinear, MatMul and the bias's Add -> MatMulNBits.

    Activations are quantised per row and block, so a row never depends on its batch neighbours.
    """
    sites = [site for site in matmuls_of(model) if site.bits < 32]
    for site in sites:
        codes, scales = (x if site.transposed else x.T for x in map(array_of, site.weights))
        block = site.block or 32
        scales = scales if site.block else scales[:, None].repeat(-(-site.inputs // block), 1)
        packed = _pack(codes, site.bits, block), np.ascontiguousarray(scales)
        weights = (add_weight(model.graph, f"{site.weights[0].name}.packed", array) for array in packed)
        op, sizes = Builder(), {"K": site.inputs, "N": site.outputs, "bits": site.bits, "block_size": block}
        operands = (site.x, *weights, None, None, site.bias)
        op.replace(
            site.last, [op("com.microsoft::MatMulNBits", *operands, **sizes, accuracy_level=4 * quantise_activations)]
        )
    return len(sites)


def gather_integer_rows(model: ir.Model) -> int:
    """Gather(DequantizeLinear(codes, scales), ids) -> Gather(codes, ids) * Gather(scales, ids)."""
    count = 0
    for node in nodes_of(model, "Gather"):
        dequantise = made_by(node.inputs[0], "DequantizeLinear")
        if dequantise is None or len(dequantise.inputs) != 2 or attributes_of(node).get("axis", 0):
            continue
        (codes, scales), settings = inputs_of(dequantise), attributes_of(dequantise)
        block = settings.get("block_size")
        op = Builder()
        if codes.dtype == ir.DataType.INT4 and settings.get("axis") == 1 and block in (16, 32, 64, 128, 256):
            operands = codes, node.inputs[1], scales
            op.replace(node, [op("com.microsoft::GatherBlockQuantized", *operands, block_size=block, quantize_axis=1)])
            count += 1
        if codes.dtype != ir.DataType.INT8 or settings.get("axis") != int(bool(block)):
            continue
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
