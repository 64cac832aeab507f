"""Running fp16, bf16 and fp8 graphs on the CPU with their real rounding and range.

onnxruntime's CPU provider has no bf16 kernels and computes much of fp16 in fp32, which hides overflow.
"""

import onnx_ir as ir

from ..graph.editing import Builder, attributes_of

NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT

# These only move or select values that are rounded already.
_EXACT = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Relu"),
    *("Reshape", "ScatterElements", "Slice", "Split", "Squeeze", "TensorScatter", "Transpose", "Unsqueeze"),
}


def emulate_narrow_floats(model: ir.Model, rounds: bool = True) -> int:
    """Makes each narrow tensor an fp32 one that holds only values of its declared type, or any without `rounds`."""
    graph, count = model.graph, 0
    for value in graph.inputs:
        if value.dtype in NARROW:
            value.type = ir.TensorType(_FLOAT)
    for value in list(graph.initializers.values()):
        if value.dtype in NARROW:
            _cast_for_consumers(value, [_FLOAT])
    for node in list(graph):
        for value in node.outputs:
            declared = value.dtype
            if declared not in NARROW:
                continue
            if node.op_type == "Cast" and not rounds:
                node.attributes.add(ir.AttrInt64("to", _FLOAT))
            elif node.op_type in ("Cast", "Constant"):
                _cast_for_consumers(value, [_FLOAT])
                count += 1
                continue
            value.type = ir.TensorType(_FLOAT)
            if "output_dtype" in attributes_of(node):
                del node.attributes["output_dtype"]
            # State is a copy of rounded rows, and must stay in the buffer that it is bound to.
            if rounds and node.op_type not in _EXACT and not value.is_graph_output():
                _cast_for_consumers(value, [declared, _FLOAT])
                count += 1
    return count


def _cast_for_consumers(value: ir.Value, types: list[ir.DataType]) -> None:
    graph, producer, name, uses = value.graph, value.producer(), value.name or "", value.uses()
    assert graph is not None
    op, result = Builder(), value
    for dtype in types:
        result = op("Cast", result, to=dtype)
        result.type, result.shape = ir.TensorType(dtype), value.shape
    op.name_nodes(f"{name}/emulated")
    if producer is None:
        graph.insert_before(graph[0], op.nodes)
    else:
        value.name, result.name = f"{name}/exact", name
        graph.insert_after(producer, op.nodes)
    for node, index in uses:
        node.replace_input_with(index, result)
