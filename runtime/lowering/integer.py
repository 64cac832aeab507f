"""Rewrites that let onnxruntime read integer weights directly, with no dequantised copy."""

import numpy as np
import onnx_ir as ir

from ..graph.editing import Builder, add_weight, array_of, attributes_of, inputs_of, made_by, nodes_of
from .matmuls import MatMul, matmuls_of

_PACKED = "packed"


def fuse_integer_products(model: ir.Model) -> int:
    """DequantizeLinear, MatMul and the bias's Add -> MatMulNBits, with int8 activations.

    They are quantised per row and block, so a row never depends on its batch neighbours.
    """
    sites = [site for site in matmuls_of(model) if site.bits < 32]
    for site in sites:
        op = Builder()
        product = integer_product(op, site, site.x, site.bias, site.block or 32, ir.DataType.FLOAT, accuracy_level=4)
        op.replace(site.last, [product])
    return len(sites)


def integer_product(
    op: Builder, site: MatMul, x: ir.Value | None, bias: ir.Value | None, block: int, dtype: ir.DataType, **more: int
) -> ir.Value:
    """A MatMulNBits in `dtype`. The codes remember their packed form, which other readers of them then share."""
    graph, forms = site.product.graph, site.weights[0].meta.setdefault(_PACKED, {})
    assert graph is not None
    if (form := (site.weights[1], site.transposed, site.block, dtype)) not in forms:
        codes, scales = (array if site.transposed else array.T for array in map(array_of, site.weights))
        scales = scales if site.block else scales[:, None].repeat(-(-site.inputs // block), 1)
        packed = _pack(codes, site.bits, block), np.ascontiguousarray(scales, dtype.numpy())
        forms[form] = [add_weight(graph, f"{site.weights[0].name}.packed", array) for array in packed]
    sizes = {"K": site.inputs, "N": site.outputs, "bits": site.bits, "block_size": block}
    return op("com.microsoft::MatMulNBits", x, *forms[form], None, None, bias, **sizes, **more)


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
        tied = [x for form, x in codes.meta.get(_PACKED, {}).items() if form[:3] == (scales, True, block)]
        if tied:
            packed, steps = tied[0]
            op.replace(node, [_packed_rows(op, packed, steps, inputs_of(node)[1], codes.shape[1])])
        else:
            rows, steps = (op("Gather", table, node.inputs[1]) for table in (codes, scales))
            steps = op("Unsqueeze", steps, [-1])
            if block:
                spread, padded = op("Mul", steps, np.ones(block, np.float32)), scales.shape[1] * block
                steps = _joined(op, spread, inputs_of(node)[1], padded, codes.shape[1])
            op.replace(node, [op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), steps)])
        count += 1
    return count


def _packed_rows(op: Builder, packed: ir.Value, scales: ir.Value, ids: ir.Value, width: int) -> ir.Value:
    """From the int8 table that a MatMulNBits holds already."""
    assert packed.shape is not None
    rows, steps = (op("Cast", op("Gather", table, ids), to=ir.DataType.FLOAT) for table in (packed, scales))
    blocks = op("Mul", op("Sub", rows, np.float32(128)), op("Unsqueeze", steps, [-1]))
    return _joined(op, blocks, ids, packed.shape.numpy()[1] * packed.shape.numpy()[2], width)


def _joined(op: Builder, blocks: ir.Value, ids: ir.Value, padded: int, width: int) -> ir.Value:
    """Each id's blocks, as one row without their padding."""
    joined = op("Reshape", blocks, op("Concat", op("Shape", ids), [padded], axis=0), allowzero=1)
    return joined if padded == width else op("Slice", joined, [0], [width], [-1])


def _pack(codes: np.ndarray, bits: int, block: int) -> np.ndarray:
    """Signed [outputs, inputs] -> offset binary [outputs, blocks, bytes per block], low nibble first."""
    middle = 1 << (bits - 1)
    unsigned = (np.ascontiguousarray(codes.view(np.uint8)) ^ middle) & (2 * middle - 1)
    if short := -unsigned.shape[1] % block:
        unsigned = np.pad(unsigned, ((0, 0), (0, short)), constant_values=middle)
    if bits == 4:
        unsigned = unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)
    return unsigned.reshape(len(codes), -1, block * bits // 8)
