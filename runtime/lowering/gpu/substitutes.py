"""Operators that TensorRT's parser refuses for some types or settings, in others that it takes."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as T

from ...graph.editing import Builder, attributes_of, inputs_of, made_by, nodes_of

_INTEGERS = (T.INT32, T.INT64)
_MOST_BINS = 1024


def substitute_operators(model: ir.Model) -> int:
    count = 0
    for node in list(model.graph.all_nodes()):
        rewrite = _REWRITES.get(node.op_type)
        if rewrite and (result := rewrite(op := Builder(), node)) is not None:
            op.replace(node, [result])
            count += 1
    return count


def even_out_branches(model: ir.Model) -> None:
    """The branches of an If must agree on each shape. One that is taken where an axis is 1 is expanded along it."""
    axes = {str(size): (x, axis) for x in model.graph.inputs for axis, size in enumerate(x.shape or ())}
    axes = {name: place for name, place in axes.items() if not name.isdecimal()}

    def even_out(choice: ir.Node, shapes: list[ir.Shape | None]) -> None:
        for branch in attributes_of(choice).values():
            if inner := made_by(branch.outputs[0], "If"):
                even_out(inner, shapes)
                continue
            for index, (result, shape) in enumerate(zip(list(branch.outputs), shapes, strict=True)):
                pairs = zip(result.shape or (), shape or (), strict=False)
                places = [axes.get(str(whole)) if own != whole else None for own, whole in pairs]
                if any(places):
                    op = Builder()
                    sizes = [op("Shape", x[0], start=x[1], end=x[1] + 1) if x else [1] for x in places]
                    branch.outputs[index] = even = op("Expand", result, op("Concat", *sizes, axis=0))
                    even.type = result.type
                    op.name_nodes(f"{result.name}/even")
                    branch.extend(op.nodes)

    for node in nodes_of(model, "If"):
        even_out(node, [value.shape for value in node.outputs])


def _integer_product(op: Builder, node: ir.Node) -> ir.Value | None:
    a, b = inputs_of(node)
    if node.outputs[0].dtype not in _INTEGERS or a.shape is None or b.shape is None:
        return None
    if len(b.shape) == 1:
        return op("ReduceSum", op("Mul", a, b), [-1], keepdims=0)
    columns = b if len(a.shape) == 1 else op("Unsqueeze", b, [-3])
    return op("ReduceSum", op("Mul", op("Unsqueeze", a, [-1]), columns), [-2], keepdims=0)


def _integer_relu(op: Builder, node: ir.Node) -> ir.Value | None:
    return op("Max", node.inputs[0], np.int32(0)) if node.outputs[0].dtype == T.INT32 else None


def _bool_as_integer(op: Builder, node: ir.Node) -> ir.Value | None:
    x, *axes = inputs_of(node)
    if x.dtype != T.BOOL:
        return None
    return op("Cast", op(node.op_type, op("Cast", x, to=T.INT32), *axes, **node.attributes), to=T.BOOL)


def _scatter_add(op: Builder, node: ir.Node) -> ir.Value | None:
    """Each update is compared with each place along the axis, so only a short, fixed axis is rewritten."""
    (data, indices, updates), settings = inputs_of(node), attributes_of(node)
    if settings.get("reduction") != "add" or data.shape is None or data.dtype is None:
        return None
    rank = len(data.shape)
    axis = settings.get("axis", 0) % rank
    if not isinstance(bins := data.shape[axis], int) or bins > _MOST_BINS:
        return None
    places = np.arange(bins, dtype=np.int64).reshape(-1, *[1] * (rank - 1 - axis))
    hit = op("Equal", op("Unsqueeze", op("Mod", op("Cast", indices, to=T.INT64), bins), [axis + 1]), places)
    spread = op("Where", hit, op("Unsqueeze", updates, [axis + 1]), np.zeros((), data.dtype.numpy()))
    sums = op("ReduceSum", spread, [axis], keepdims=0)
    missing = op("Sub", op("Shape", data), op("Shape", sums))  # The indices may cover only a corner of the data.
    return op("Add", data, op("Pad", sums, op("Concat", [0] * rank, missing, axis=0)))


_REWRITES: dict[str, Callable[[Builder, ir.Node], ir.Value | None]] = {
    "MatMul": _integer_product,
    "Relu": _integer_relu,
    **dict.fromkeys(("DepthToSpace", "ReduceMax", "ReduceMin", "SpaceToDepth"), _bool_as_integer),
    "ScatterElements": _scatter_add,
}
