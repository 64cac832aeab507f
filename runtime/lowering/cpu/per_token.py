"""Steps for the nodes between the matmuls: norms, activations and arithmetic.

onnxruntime computes some functions differently at the end of a tensor, so a token's bits would depend on its row.
Each function here returns whether it took the node. One that is left runs on onnxruntime, between two programs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.plugins.program import Kind, View

from ...graph.editing import attributes_of, inputs_of
from .emit import Writer, constant, is_constant
from .moves import MOVES, lower_concat

_UNARY = {"Sqrt": Kind.SQRT, "Exp": Kind.EXP, "Tanh": Kind.TANH, "Erf": Kind.ERF, "Softplus": Kind.SOFTPLUS}
_UNARY |= {"Log": Kind.LOG, "Sin": Kind.SIN, "Cos": Kind.COS}
_BINARY = {"Add": Kind.ADD, "Sub": Kind.SUBTRACT, "Mul": Kind.MULTIPLY, "Div": Kind.DIVIDE}
_BOUNDS = {"Max": Kind.MAXIMUM, "Min": Kind.MINIMUM}


def lower_per_token(writer: Writer, node: ir.Node) -> bool:
    if node.op_type in _BINARY or node.op_type in _BOUNDS:
        return _arithmetic(writer, node)
    if node.op_type == "Concat":
        return writer.packed is not None and lower_concat(writer, node)
    lower = _LOWERINGS.get(node.op_type) or (MOVES.get(node.op_type) if writer.packed else None)
    if lower is None or not all(is_constant(x) for x in node.inputs[1:] if x):
        return False
    x = writer.read(inputs_of(node)[0])
    return x is not None and lower(writer, node, x)


def _apply(writer: Writer, kind: Kind, x: View) -> View:
    return writer.program.add(kind, x.rows, x.shape, x=x)


def _combine(writer: Writer, kind: Kind, *operands: View | Any) -> View:
    """Of two views, or a view and a constant. The narrower one's values each stand for a run of the other's."""
    like = max((x for x in operands if isinstance(x, View)), key=lambda x: x.width)
    x, a = (x if isinstance(x, View) else writer.program.constant(x) for x in operands)
    run = like.width // min(x.width, a.width) if x.width != a.width else like.width
    return writer.program.add(kind, like.rows, like.shape, [run], x=x, a=a)


def _row(writer: Writer, array: np.ndarray, x: View, value: ir.Value) -> np.ndarray | None:
    """A constant for each value in a row of `value`, if broadcasting gives every row the same."""
    extra = max(array.ndim - len(x.shape), 0)
    rank = len(x.shape) + 2 if writer.packed and not x.rows.dropped else len(value.shape or ())
    if array.dtype != np.float32 or math.prod(array.shape[:extra]) != 1:
        return None
    if extra and array.ndim > rank:
        return None
    try:
        return np.broadcast_to(array.reshape(array.shape[extra:]), x.shape)
    except ValueError:
        return None


def _arithmetic(writer: Writer, node: ir.Node) -> bool:
    values = inputs_of(node)
    varying = [value for value in values if not is_constant(value)]
    layouts = [writer.layout(value) for value in varying]
    if len(values) != 2 or not any(layouts):
        return False
    if len(varying) == 1:
        view, first = writer.read(varying[0]), values[0] is varying[0]
        array = constant(values[first])
        if view is None or array is None or (row := _row(writer, array, view, varying[0])) is None:
            return False
        operands = [view, array if array.size == 1 else row][:: 1 if first or node.op_type in _BOUNDS else -1]
        return writer.take([node], _combine(writer, (_BINARY | _BOUNDS)[node.op_type], *operands))
    if node.op_type in _BOUNDS:
        return False
    if _same_shape(*values):
        layouts = [next((writer.layout(x) for x in values if x in writer.views), layouts[0] or layouts[1])] * 2
    if layouts[0] is None or layouts[1] is None or layouts[0][0] != layouts[1][0]:
        return False
    narrow, wide = sorted((layouts[0][1], layouts[1][1]), key=math.prod)
    if narrow not in [wide[:axis] + (1,) * (len(wide) - axis) for axis in range(len(wide) + 1)]:
        return False
    views = [writer.read(value, layout) for value, layout in zip(values, layouts, strict=True)]
    return None not in views and writer.take([node], _combine(writer, _BINARY[node.op_type], *views))


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    shape = first.shape
    return shape is not None and not shape.has_unknown_dim() and shape == second.shape and first.dtype == second.dtype


def _unary(writer: Writer, node: ir.Node, x: View) -> bool:
    return writer.take([node], _apply(writer, _UNARY[node.op_type], x))


def _gelu(writer: Writer, node: ir.Node, x: View) -> bool:
    kind = Kind.GELU_TANH if attributes_of(node).get("approximate") == "tanh" else Kind.GELU
    return writer.take([node], _apply(writer, kind, x))


def _swish(writer: Writer, node: ir.Node, x: View) -> bool:
    return attributes_of(node).get("alpha", 1) == 1 and writer.take([node], _apply(writer, Kind.SILU, x))


def _elu(writer: Writer, node: ir.Node, x: View) -> bool:
    settings, scaled = attributes_of(node), node.op_type == "Selu"
    y = writer.program.add(Kind.ELU, x.rows, x.shape, factors=[settings.get("alpha", 1.6732632 if scaled else 1)], x=x)
    return writer.take([node], _combine(writer, Kind.MULTIPLY, y, settings.get("gamma", 1.050701)) if scaled else y)


def _mish(writer: Writer, node: ir.Node, x: View) -> bool:
    gate = _apply(writer, Kind.TANH, _apply(writer, Kind.SOFTPLUS, x))
    return writer.take([node], _combine(writer, Kind.MULTIPLY, x, gate))


def _sigmoid(writer: Writer, node: ir.Node, x: View) -> bool:
    product = writer.only_reader(node.outputs[0], "Mul")
    if product and node.inputs[0] in product.inputs:
        return writer.take([node, product], _apply(writer, Kind.SILU, x))
    return writer.take([node], _apply(writer, Kind.SIGMOID, x))


def _relu(writer: Writer, node: ir.Node, x: View) -> bool:
    after = writer.only_reader(node.outputs[0], "Mul", "Pow")
    if after and (after.inputs[0] is after.inputs[1] if after.op_type == "Mul" else _exponent(after) == 2):
        return writer.take([node, after], _apply(writer, Kind.SQUARED_RELU, x))
    return writer.take([node], _combine(writer, Kind.MAXIMUM, x, 0))


def _exponent(node: ir.Node) -> float | None:
    array = constant(node.inputs[1])
    return array.item() if array is not None and array.size == 1 and array.ndim <= 1 else None


def _power(writer: Writer, node: ir.Node, x: View) -> bool:
    exponent = _exponent(node)
    if exponent is None or abs(exponent) not in (0.5, 1, 2, 3):
        return False
    result = _apply(writer, Kind.SQRT, x) if abs(exponent) == 0.5 else x
    for _ in range(int(abs(exponent)) - 1):
        result = _combine(writer, Kind.MULTIPLY, result, x)
    return writer.take([node], _combine(writer, Kind.DIVIDE, 1, result) if exponent < 0 else result)


def _clip(writer: Writer, node: ir.Node, x: View) -> bool:
    for kind, bound in zip((Kind.MAXIMUM, Kind.MINIMUM), node.inputs[1:], strict=False):
        x = x if bound is None else _combine(writer, kind, x, constant(bound))
    return writer.take([node], x)


def _norm(writer: Writer, node: ir.Node, x: View) -> bool:
    settings, (value, *given) = attributes_of(node), inputs_of(node)
    axis = writer.axis(x, settings.get("axis", -1))
    rows = [_row(writer, array, x, value) for array in map(constant, given) if array is not None]
    if axis is None or any(row is None for row in rows) or any(extra.uses() for extra in node.outputs[1:]):
        return False
    numbers = math.prod(x.shape[axis:]), node.op_type == "LayerNormalization"
    weights = dict(zip("ab", map(writer.program.constant, rows), strict=False))
    epsilon = settings.get("epsilon", 1e-5)
    return writer.take([node], writer.program.add(Kind.NORM, x.rows, x.shape, numbers, [epsilon], x=x, **weights))


def _reduce(writer: Writer, node: ir.Node, x: View) -> bool:
    axes = constant((*node.inputs, None)[1])
    if axes is None or [writer.axis(x, axis) for axis in axes.tolist()] != [len(x.shape) - 1]:
        return False
    if not attributes_of(node).get("keepdims", 1):
        return False
    if node.op_type == "ReduceL2":
        x = _combine(writer, Kind.MULTIPLY, x, x)
    numbers = x.shape[-1], x.shape[-1] if node.op_type == "ReduceMean" else 1
    result = writer.program.add(Kind.SUM, x.rows, (*x.shape[:-1], 1), numbers, x=x)
    return writer.take([node], _apply(writer, Kind.SQRT, result) if node.op_type == "ReduceL2" else result)


def _cast(writer: Writer, node: ir.Node, x: View) -> bool:
    return attributes_of(node)["to"] == ir.DataType.FLOAT and writer.take([node], x)


_Lowering = Callable[[Writer, ir.Node, View], bool]
_LOWERINGS: dict[str, _Lowering] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _norm),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceL2"), _reduce),
    "Cast": _cast,
    "Clip": _clip,
    "Elu": _elu,
    "Gelu": _gelu,
    "Identity": lambda writer, node, x: writer.take([node], x),
    "Mish": _mish,
    "Neg": lambda writer, node, x: writer.take([node], _combine(writer, Kind.MULTIPLY, x, -1)),
    "Pow": _power,
    "Reciprocal": lambda writer, node, x: writer.take([node], _combine(writer, Kind.DIVIDE, 1, x)),
    "Relu": _relu,
    "Selu": _elu,
    "Sigmoid": _sigmoid,
    "Swish": _swish,
}
