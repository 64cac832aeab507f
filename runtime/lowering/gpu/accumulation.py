"""Making half-precision products sum in fp32."""

import onnx_ir as ir

from ...graph.editing import Builder, append, inputs_of
from ..emulation import NARROW


def sum_in_fp32(model: ir.Model) -> int:
    """Casts around each such product, which TensorRT turns into half-precision inputs with an fp32 sum.

    Left to itself it may sum in half precision. Returns how many products it changed.
    """
    products = [node for node in model.graph if node.op_type in ("MatMul", "Gemm") and not node.domain]
    products = [node for node in products if node.outputs[0].dtype in NARROW]
    for node in products:
        op, result = Builder(), node.outputs[0]
        for index, value in enumerate(inputs_of(node)):
            wide = op("Cast", value, to=ir.DataType.FLOAT)
            wide.type, wide.shape = ir.TensorType(ir.DataType.FLOAT), value.shape
            node.replace_input_with(index, wide)
        op.insert_before(node, f"{node.name}/widen")
        append(node, "Cast", to=result.dtype)
        result.type = ir.TensorType(ir.DataType.FLOAT)
    return len(products)
