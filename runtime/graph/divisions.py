"""Integer divisions that cannot trap. On x86 the lowest integer over -1 ends the process, as a zero divisor would."""

import numpy as np
import onnx_ir as ir

from .editing import Builder, inputs_of


def may_trap(node: ir.Node) -> bool:
    if node.op_type not in ("Div", "Mod") or node.domain:
        return False
    dtype, divisor = type_of(node), ir.convenience.get_const_tensor(inputs_of(node)[1])
    return dtype.is_integer() and (divisor is None or bool(np.isin(divisor.numpy(), (0, -1)).any()))


def type_of(node: ir.Node) -> ir.DataType:
    known = (x.dtype for x in (*inputs_of(node), *node.outputs) if x.dtype is not None)
    return next(known, ir.DataType.FLOAT)


def wrap_overflow(node: ir.Node) -> None:
    """Divides the lowest integer by 1 in place of -1, which gives the result that wrapping around would."""
    if (dtype := type_of(node)) in (ir.DataType.INT32, ir.DataType.INT64):  # Narrower ones are widened by the CPU.
        op, (dividend, divisor), number = Builder(), inputs_of(node), dtype.numpy().type
        overflows = op("And", op("Equal", dividend, number(dtype.min)), op("Equal", divisor, number(-1)))
        node.replace_input_with(1, op("Where", overflows, number(1), divisor))
        op.insert_before(node, f"{node.outputs[0].name}/overflow")
