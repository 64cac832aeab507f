"""TensorRT computes in no integers but int32 and int64, and has no bitwise operators.

Each other integer tensor is carried in one of those two, and wrapped wherever it could leave its own range.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...graph.editing import Builder, attributes_of, inputs_of, take_over

_CARRIERS = dict.fromkeys((T.UINT8, T.INT8, T.UINT16, T.INT16), T.INT32) | dict.fromkeys((T.UINT32, T.UINT64), T.INT64)
_BYTES = (T.UINT8, T.INT8)
"""These may be an engine's inputs and outputs, next to a Cast."""
_OVERFLOWING = ("Abs", "Add", "CumSum", "Div", "MatMul", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum", "Sub", "Sum")
_MOVING = ("Gather", "Identity", "Reshape", "Transpose")
_LOGICAL = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}
_LEAST = np.int64(-(2**63))


def widen_integers(model: ir.Model) -> int:
    """Returns how many tensors and operators it changed. Inputs and outputs of 16 bits or more get the wider type."""
    graph, nodes, stored = model.graph, list(model.graph.all_nodes()), _stored(model)
    sources = [*stored, *(node.outputs[0] for node in nodes if node.op_type == "QuantizeLinear")]
    kept = {value for source in sources if source.dtype in _BYTES for value in _codes(source) or ()}
    kept |= {x for x in graph.inputs if x.dtype in _BYTES and all(_is_plain_cast(node) for node in x.consumers())}
    values = [*graph.inputs, *stored, *(value for node in nodes for value in node.outputs)]
    declared = {value: value.dtype for value in values if value.dtype in _CARRIERS and value not in kept}
    inputs, outputs = ([declared.get(value) for value in side] for side in (graph.inputs, graph.outputs))
    for value, dtype in declared.items():
        _carry(value, _CARRIERS[dtype])
    rewrites = [(node, op, result) for node in nodes if (result := _rewritten(op := Builder(), node, declared))]
    for node, op, _ in rewrites:  # Before any is replaced, so that each new node follows its operands' replacements.
        op.insert_before(node, node.name or node.op_type)
    for node, _, result in rewrites:
        assert node.graph is not None
        take_over(node.outputs, [result])
        node.graph.remove(node, safe=True)
    for value, given in zip(graph.inputs, inputs, strict=True):
        if given in _BYTES:
            uses, wide = value.uses(), (op := Builder())("Cast", value, to=T.INT32)
            value.type, wide.type, wide.shape = ir.TensorType(given), value.type, value.shape
            op.insert_before(graph[0], f"{value.name}/widen")
            for user, index in uses:
                user.replace_input_with(index, wide)
    for index, (value, given) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        if given in _BYTES:
            graph.outputs[index] = narrow = ir.Value(name=value.name, type=ir.TensorType(given), shape=value.shape)
            value.name = f"{value.name}/wide"
            graph.append(ir.node("Cast", [value], {"to": given}, outputs=[narrow], name=f"{narrow.name}/narrow"))
    return len(declared) + len(rewrites)


def _stored(model: ir.Model) -> list[ir.Value]:
    constants = [node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Constant"]
    return constants + [value for graph in model.graphs() for value in graph.initializers.values()]


def _is_plain_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and attributes_of(node)["to"] in (T.FLOAT, T.FLOAT16, T.INT32)


def _codes(value: ir.Value) -> list[ir.Value] | None:
    """It and what is made of it, if all of them are quantised codes that are only moved and then restored."""
    found = [value]
    for node, index in value.uses():
        if node.op_type in _MOVING and index == 0 and (further := _codes(node.outputs[0])):
            found += further
        elif not (node.op_type.endswith("uantizeLinear") or (value.dtype == T.INT8 and _is_plain_cast(node))):
            return None
    return None if value.is_graph_output() else found


def _carry(value: ir.Value, carrier: T) -> None:
    value.type, node = ir.TensorType(carrier), value.producer()
    if value.const_value is not None:
        value.const_value = ir.tensor(value.const_value.numpy().astype(carrier.numpy()), name=value.name)
    if node is not None and node.op_type in ("Constant", "ConstantOfShape"):
        wide = attributes_of(node)["value"].numpy().astype(carrier.numpy())
        node.attributes.add(ir.AttrTensor("value", ir.tensor(wide)))


def _rewritten(op: Builder, node: ir.Node, declared: dict[ir.Value, T]) -> ir.Value | None:
    result, x, kind = node.outputs[0], inputs_of(node), node.op_type
    dtype = declared.get(result, result.dtype)
    if dtype is None:
        return None
    if kind in ("Cast", "CastLike"):
        source = declared.get(x[0])
        if source == T.UINT64 and dtype.is_floating_point():
            upper = op("Mul", op("Cast", op("Less", x[0], 0), to=T.FLOAT), np.float32(2**64))
            return op("Cast", op("Add", op("Cast", x[0], to=T.FLOAT), upper), to=dtype)
        wraps = result in declared or (source == T.UINT32 and dtype == T.INT32)
        return _wrapped(op, x[0], dtype) if wraps else None
    if kind in _LOGICAL:
        return _bit_by_bit(op, _LOGICAL[kind], x, dtype)
    if kind == "BitwiseNot":
        return _wrapped(op, op("Sub", -1, op("Cast", x[0], to=T.INT64)), dtype)
    if kind == "BitShift":
        return _wrapped(op, _shifted(op, x, dtype.bitwidth, attributes_of(node)["direction"] == "LEFT"), dtype)
    if _only_picks(node) and result in declared and dtype.bitwidth <= 16:  # fp32 holds each such value.
        picked = op(kind, op("Cast", x[0], to=T.FLOAT), *x[1:], **node.attributes)
        return op("Cast", picked, to=T.INT32)
    if kind in _OVERFLOWING and result in declared:
        exact = op(kind, *x, **node.attributes)
        exact.type, exact.shape = result.type, result.shape
        return _wrapped(op, exact, dtype)
    return None


def _only_picks(node: ir.Node) -> bool:
    """Whether it is one that TensorRT has for floats alone, and each of its results is one of its inputs."""
    if node.op_type == "Resize":
        return bool(attributes_of(node).get("mode", "nearest") == "nearest")
    return node.op_type == "MaxPool" and len(node.outputs) == 1


def _wrapped(op: Builder, x: ir.Value, dtype: T) -> ir.Value:
    """Into the range of `dtype`, and in the type that carries it."""
    x = op("Cast", x, to=T.INT64)
    if dtype.bitwidth < 64:
        x = op("Mod", x, 2**dtype.bitwidth)
        if dtype.is_signed():
            x = op("Where", op("Less", x, 2 ** (dtype.bitwidth - 1)), x, op("Sub", x, 2**dtype.bitwidth))
    return op("Cast", x, to=_CARRIERS.get(dtype, dtype))


def _floored(op: Builder, x: ir.Value, divisor: Any) -> ir.Value:
    return op("Div", op("Sub", x, op("Mod", x, divisor)), divisor)


def _low_masks(operands: list[ir.Value]) -> Iterator[tuple[int, int]]:
    """The place and the modulus of each operand that is a constant 2**k - 1."""
    for index, value in enumerate(operands):
        if (tensor := ir.convenience.get_const_tensor(value)) is not None and not len(tensor.shape):
            modulus = tensor.numpy().item() + 1
            if 0 < modulus < 2**63 and modulus.bit_count() == 1:
                yield index, modulus


def _bit_by_bit(op: Builder, logical: str, operands: list[ir.Value], dtype: T) -> ir.Value:
    wide, carrier = [op("Cast", x, to=T.INT64) for x in operands], _CARRIERS.get(dtype, dtype)
    if logical == "And" and (mask := next(_low_masks(operands), None)):
        return op("Cast", op("Mod", wide[1 - mask[0]], mask[1]), to=carrier)
    signed = dtype.is_signed() or dtype == T.UINT64  # which is carried as the int64 of the same bits
    count = dtype.bitwidth - signed
    powers = 2 ** np.arange(count, dtype=np.int64)
    bits = [op("Equal", op("Mod", _floored(op, op("Unsqueeze", x, [-1]), powers), 2), 1) for x in wide]
    total = op("ReduceSum", op("Where", op(logical, *bits), powers, 0), [-1], keepdims=0)
    if signed:
        total = op("Add", total, op("Where", op(logical, *(op("Less", x, 0) for x in wide)), -(2**count), 0))
    return op("Cast", total, to=carrier)


def _shifted(op: Builder, operands: list[ir.Value], width: int, left: bool) -> ir.Value:
    """ONNX shifts unsigned numbers only. A shift by the width or more leaves nothing."""
    x, by = (op("Cast", value, to=T.INT64) for value in operands)
    within = op("And", op("GreaterOrEqual", by, 0), op("Less", by, width))
    by, powers = op("Where", within, by, 0), 1 << np.arange(width, dtype=np.int64)
    if left:
        moved = op("Mul", x, op("Gather", powers, by))
    else:  # The first halving clears the highest bit, which is the carrier's sign.
        half = op("Sub", _floored(op, x, 2), op("Where", op("Less", x, 0), _LEAST, 0))
        moved = op("Where", op("Equal", by, 0), x, op("Div", half, op("Gather", np.r_[1, powers[:-1]], by)))
    return op("Where", within, moved, 0)
