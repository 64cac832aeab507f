"""The forms that a build falls back on when the fastest one cannot be built, or fails its self-check."""

import numpy as np
import onnx_ir as ir

from ...graph.editing import Builder, add_weight, append, array_of, attributes_of, inputs_of
from ..emulation import NARROW

_FLOAT = ir.DataType.FLOAT
_HIDDEN = np.float32(-1e30)
SUMMING = (
    *("AveragePool", "Conv", "ConvTranspose", "CumSum", "Einsum", "GlobalAveragePool", "LayerNormalization"),
    *("LogSoftmax", "ReduceL2", "ReduceMean", "ReduceSum", "RMSNormalization", "Softmax"),
)
"""Beside the matrix products, whose sums are wide in every form."""


def decompose_attention(nodes: list[ir.Node], wide: bool) -> None:
    """Writes each attention out, as TensorRT takes its fused kernel even where it is allowed not to.

    Both products sum in fp32. Unless `wide`, the weights between them are rounded to the values' type.
    """
    for node in nodes:
        (q, k, v, mask, *rest), settings = [*inputs_of(node), None], attributes_of(node)
        if any(x is not None for x in rest) or settings.get("softcap") or "q_num_heads" in settings:
            continue
        op, dtype = Builder(), _type_of(node)
        q, k, v = (op("Cast", x, to=_FLOAT) for x in (q, k, v))
        rows, keys = op("Shape", q, end=3), op("Shape", k, start=2, end=3)
        scores = op("MatMul", _by_group(op, q, k), op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = op("Reshape", scores, op("Concat", rows, keys, axis=0))
        if "scale" in settings:
            scores = op("Mul", scores, np.float32(settings["scale"]))
        else:
            scores = op("Div", scores, op("Sqrt", op("Cast", op("Shape", q, start=3), to=_FLOAT)))
        if settings.get("is_causal"):
            queries, places = (op("Range", 0, op("Gather", op("Shape", x), 2), 1) for x in (q, k))
            scores = op("Where", op("LessOrEqual", places, op("Unsqueeze", queries, [1])), scores, _HIDDEN)
        if mask is not None and mask.dtype in (*NARROW, _FLOAT):
            scores = op("Add", scores, op("Max", op("Cast", mask, to=_FLOAT), _HIDDEN))
        elif mask is not None:
            scores = op("Where", mask, scores, _HIDDEN)
        weights = _by_group(op, op("Softmax", scores, axis=3), k)
        if not wide:
            weights = op("Cast", op("Cast", weights, to=dtype), to=_FLOAT)
        attended = op("Reshape", op("MatMul", weights, v), op("Concat", rows, op("Shape", v, start=3), axis=0))
        op.replace(node, [op("Cast", attended, to=dtype)])


def _type_of(attention: ir.Node) -> ir.DataType:
    return next(x.dtype for x in (*attention.outputs, *inputs_of(attention)) if x.dtype is not None)


def _by_group(op: Builder, x: ir.Value, keys: ir.Value) -> ir.Value:
    """The heads that share a K/V head become more rows of it, so that K and V are not repeated."""
    return op("Reshape", x, op("Concat", op("Shape", keys, end=2), [-1], op("Shape", x, start=3), axis=0))


def compute_in_fp32(model: ir.Model, op_types: tuple[str, ...]) -> None:
    """Casts around each half-precision node of these types."""
    for node in [x for x in model.graph if x.op_type in op_types and x.outputs[0].dtype in NARROW]:
        op, result = Builder(), node.outputs[0]
        for index, value in enumerate(node.inputs):
            if value is None or value.dtype not in NARROW:
                continue
            if value.is_initializer():  # A convolution wants its kernel stored.
                wide = add_weight(model.graph, f"{value.name}.wide", array_of(value).astype(np.float32))
            else:
                wide = op("Cast", value, to=_FLOAT)
                wide.type, wide.shape = ir.TensorType(_FLOAT), value.shape
            node.replace_input_with(index, wide)
        op.insert_before(node, f"{node.name}/widen")
        append(node, "Cast", to=result.dtype)
        result.type = ir.TensorType(_FLOAT)
