"""Operators that onnxruntime computes otherwise than torch on some values, rewritten so that it does not.

The gate's inputs need not have those values: integers past 2**31, a sigmoid's far tail under a logarithm, or NaN.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.runtime.graph.divisions import type_of
from mdha.runtime.graph.editing import Builder, attributes_of, inputs_of

_INT64, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT
_KEEP_SMALL = ("Add", "Mul", "Clip", "Max", "Where", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice")


def make_exact(model: ir.Model, data: Iterable[ir.Value], nan: bool) -> None:
    """For what follows from the values of `data`. With `nan`, a maximum over NaN is NaN."""
    for node in list(_following(model.graph, data)):
        rewrite = _REWRITES.get((node.op_type, type_of(node))) or (_NAN.get(node.op_type) if nan else None)
        if rewrite and (result := rewrite(op := Builder(), node)) is not None:
            op.replace(node, [result])


def _following(graph: ir.Graph, data: Iterable[ir.Value]) -> Iterator[ir.Node]:
    following = set(data)
    for node in graph:
        if following.intersection(node.inputs) and node.op_type not in ("Shape", "Size", "Positions"):
            following.update(node.outputs)
            yield node


def _bounded(op: Builder, x: Any, bounds: Iterable[tuple[str, Any]]) -> ir.Value:
    """onnxruntime 1.32's Max, Min, Clip and Sign misorder 64-bit integers. Its comparisons do not."""
    for beyond, bound in bounds:
        x = x if bound is None else op("Where", op(beyond, x, bound), bound, x)
    return op("Identity", x)


def _extreme(op: Builder, node: ir.Node) -> ir.Value:
    first, *rest = inputs_of(node)
    return _bounded(op, first, (("Less" if node.op_type == "Max" else "Greater", x) for x in rest))


def _clip(op: Builder, node: ir.Node) -> ir.Value:
    x, *bounds = inputs_of(node)
    return _bounded(op, x, zip(("Less", "Greater"), bounds, strict=False))


def _sign(op: Builder, node: ir.Node) -> ir.Value:
    return _bounded(op, inputs_of(node)[0], (("Less", np.int64(-1)), ("Greater", np.int64(1))))


def _where(op: Builder, node: ir.Node) -> ir.Value | None:
    """onnxruntime has none for truth values."""
    chosen, a, b = inputs_of(node)
    if node.outputs[0].dtype != ir.DataType.BOOL:
        return None
    return op("Or", op("And", chosen, a), op("And", op("Not", chosen), b))


def _reduced(op: Builder, node: ir.Node) -> ir.Value:
    """By 16-bit digits: the highest first, and each next one among those that tie."""
    (x, *axes), settings = inputs_of(node), attributes_of(node)
    kept, loser = settings | {"keepdims": 1}, np.int64(-1 if node.op_type == "ReduceMax" else 2**16)
    total, tied = None, None
    for shift in (48, 32, 16, 0):
        digit = op("Div", op("Sub", x, op("Mod", x, 2**shift)), 2**shift)
        digit = digit if tied is None else op("Where", tied, op("Mod", digit, 2**16), loser)
        best = op(node.op_type, digit, *axes, **kept)
        tied = op("Equal", digit, best)
        total = best if total is None else op("Add", op("Mul", total, 2**16), best)
    return op("Reshape", total, op("Shape", op(node.op_type, x, *axes, **settings)), allowzero=1)


def _sigmoid(op: Builder, node: ir.Node) -> ir.Value | None:
    """onnxruntime's is right to 1e-7, which is all of a small result."""
    if not _reaches_log(node.outputs[0], 4):
        return None
    return op("Reciprocal", op("Add", op("Exp", op("Neg", inputs_of(node)[0])), np.float32(1)))


def _reaches_log(x: ir.Value, depth: int) -> bool:
    for node in x.consumers():
        onward = depth and node.op_type in _KEEP_SMALL and _reaches_log(node.outputs[0], depth - 1)
        if onward or node.op_type in ("Log", "Reciprocal") or (node.op_type == "Div" and node.inputs[1] is x):
            return True
    return False


def _with_nan(op: Builder, node: ir.Node) -> ir.Value | None:
    (x, *axes), settings = inputs_of(node), attributes_of(node)
    if x.dtype != _FLOAT:
        return None
    if node.op_type.startswith("Arg"):
        first = np.float32(np.inf if node.op_type == "ArgMax" else -np.inf)
        return op(node.op_type, op("Where", op("IsNaN", x), first, x), **settings)
    spoilt = op("ReduceSum", op("Where", op("IsNaN", x), x, np.float32(0)), *axes, **settings)
    return op("Add", op(node.op_type, x, *axes, **settings), spoilt)


Rewrite = Callable[[Builder, ir.Node], ir.Value | None]
_REWRITES: dict[tuple[str, ir.DataType], Rewrite] = {
    **dict.fromkeys([("Max", _INT64), ("Min", _INT64)], _extreme),
    **dict.fromkeys([("ReduceMax", _INT64), ("ReduceMin", _INT64)], _reduced),
    ("Where", ir.DataType.BOOL): _where,
    ("Clip", _INT64): _clip,
    ("Sign", _INT64): _sign,
    ("Sigmoid", _FLOAT): _sigmoid,
}
_NAN: dict[str, Rewrite] = dict.fromkeys(("ReduceMax", "ReduceMin", "ArgMax", "ArgMin"), _with_nan)
