"""Steps for the nodes that only move values about within a token's row. Most need no step at all."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from mdha.plugins.program import MAX_RANK, Kind, View

from ...graph.editing import attributes_of, inputs_of
from .emit import Writer, constant

_Move = Callable[[Writer, ir.Node, View, np.ndarray], list[np.ndarray] | None]
"""Does to an array of each value's place in its row what the node does to the values."""


def lower_concat(writer: Writer, node: ir.Node) -> bool:
    parts = [view for value in inputs_of(node) if (view := writer.read(value))]
    if len(parts) < len(node.inputs) or len({part.rows for part in parts}) > 1:
        return False
    if (axis := writer.axis(y := parts[0], attributes_of(node)["axis"])) is None:
        return False
    for part in parts[1:]:
        shape = *y.shape[:axis], y.shape[axis] + part.shape[axis], *y.shape[axis + 1 :]
        y = writer.program.add(Kind.CONCAT, y.rows, shape, [math.prod(x.shape[axis:]) for x in (y, part)], x=y, a=part)
    return writer.take([node], y)


def _lowering(move: _Move) -> Callable[[Writer, ir.Node, View], bool]:
    def lower(writer: Writer, node: ir.Node, x: View) -> bool:
        moved = None if x.rows.dropped else move(writer, node, x, np.arange(x.width, dtype=np.int32).reshape(x.shape))
        if moved is None or not all(places.size and 0 < places.ndim <= MAX_RANK for places in moved):
            return False
        return writer.take([node], *(_gathered(writer, x, places) for places in moved))

    return lower


def _gathered(writer: Writer, x: View, places: np.ndarray) -> View:
    flat = places.reshape(-1)
    run = math.gcd(flat.size, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist())
    if run == flat.size:
        return View(x.buffer, places.shape, x.offset + 4 * int(flat[0]))
    starts = writer.program.weights(writer.target.arena.add(flat[::run]), flat.size // run)
    return writer.program.add(Kind.GATHER, x.rows, places.shape, [run], x=x, a=starts)


def _operands(node: ir.Node, count: int) -> list[np.ndarray | None]:
    return [*map(constant, node.inputs[1:]), *[None] * count][:count]


def _reshape(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    (target,) = _operands(node, 1)
    if target is None or attributes_of(node).get("allowzero") or target[:2].tolist() != [0, 0]:
        return None
    return [places.reshape([size or x.shape[axis] for axis, size in enumerate(target[2:].tolist())])]


def _squeeze(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    (axes,), adds = _operands(node, 1), node.op_type == "Unsqueeze"
    if axes is None or (axes := axes % (places.ndim + 2 + adds * axes.size) - 2).min() < 0:
        return None
    return [(np.expand_dims if adds else np.squeeze)(places, tuple(axes.tolist()))]


def _transpose(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    order = list(attributes_of(node).get("perm", ()))
    return [places.transpose([axis - 2 for axis in order[2:]])] if order[:2] == [0, 1] else None


def _gather(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    (indices,), axis = _operands(node, 1), writer.axis(x, attributes_of(node).get("axis", 0))
    return None if axis is None or indices is None else [np.asarray(places.take(indices, axis))]


def _split(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    (sizes,), axis = _operands(node, 1), writer.axis(x, attributes_of(node).get("axis", 0))
    if axis is None:
        return None
    sizes = np.full(len(node.outputs), -(-x.shape[axis] // len(node.outputs))) if sizes is None else sizes
    return np.split(places, np.cumsum(sizes)[:-1], axis)


def _slice(writer: Writer, node: ir.Node, x: View, places: np.ndarray) -> list[np.ndarray] | None:
    starts, stops, axes, steps = _operands(node, 4)
    if starts is None or stops is None or axes is None:
        return None
    steps = np.ones_like(axes) if steps is None else steps
    for start, stop, given, step in zip(*(numbers.tolist() for numbers in (starts, stops, axes, steps)), strict=True):
        if (axis := writer.axis(x, given)) is None:
            return None
        places = places[(*[slice(None)] * axis, slice(start, stop, step))]
    return [places]


MOVES = {
    "Gather": _lowering(_gather),
    "Reshape": _lowering(_reshape),
    "Slice": _lowering(_slice),
    "Split": _lowering(_split),
    "Squeeze": _lowering(_squeeze),
    "Transpose": _lowering(_transpose),
    "Unsqueeze": _lowering(_squeeze),
}
