"""Making a traced `Attention` node's mask mean in every runtime what it meant in PyTorch."""

import numpy as np
import onnx_ir as ir

from mdha.runtime.graph.editing import Builder, append, inputs_of, nodes_of


def _masked(model: ir.Model) -> list[ir.Node]:
    return [node for node in nodes_of(model, "Attention") if len(node.inputs) > 3 and node.inputs[3] is not None]


def expand_masks(model: ir.Model) -> None:
    """onnxruntime and TensorRT broadcast a mask over batch and heads only, not over queries or keys."""
    for node in _masked(model):
        (q, k, _, mask, *_), op = node.inputs, Builder()
        shape = op("Concat", [1, 1], op("Shape", q, start=2, end=3), op("Shape", k, start=2, end=3), axis=0)
        node.replace_input_with(3, op("Expand", mask, shape))
        op.insert_before(node, f"{node.name}/mask")


def zero_fully_masked_rows(model: ir.Model) -> None:
    """PyTorch gives zeros to a query that may see no key. Runtimes give NaN, or the mean of all values."""
    for node in _masked(model):
        mask, op = inputs_of(node)[3], Builder()
        source = inputs_of(mask.producer())[0]  # from before `expand_masks`, which knows its type
        allowed = mask if source.dtype == ir.DataType.BOOL else op("Greater", mask, np.float32("-inf"))
        empty = op("Equal", op("ReduceSum", op("Cast", allowed, to=ir.DataType.INT32), [3]), np.int32(0))
        # Such a query attends to everything, which is finite, and its result is then dropped.
        opened = op("Or", mask, empty) if source.dtype == ir.DataType.BOOL else op("Where", empty, np.float32(0), mask)
        kept = op("Cast", op("Not", empty), to=ir.DataType.FLOAT)
        node.replace_input_with(3, opened)
        op.insert_before(node, f"{node.name}/guard")
        append(node, "Mul", kept)
