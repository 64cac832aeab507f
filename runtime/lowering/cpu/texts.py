"""A text encoder's graph over packed tokens, so that padding costs nothing.

It relies on what the gate shows: padding changes no result. Each node that works a token at a time is moved to packed
twins, and so are attention and convolutions. Any other reads padded tensors as before, so the graph stays right.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from mdha.plugins.native import KEY_TILE

from ...graph.editing import attributes_of, inputs_of, nodes_of, tidy
from .emit import PackedInputs, constant
from .packed import PLACES, SEGMENTS
from .text_mixing import attention, convolution, written_attention
from .twins import KEY_ROWS, ROWS, TEXTS, TOKENS, Dims, Twins, dims_of, fixed, layout_of, twin_axis

_Rule = Callable[[Twins, ir.Node, Dims], Sequence[ir.Value] | None]
"""Given the dims of the node's first result, returns the twins of all of them."""


def pack_texts(model: ir.Model) -> PackedInputs:
    """The graph then takes `packing` too. Each row's real tokens must come first, by the time they are looked up."""
    twins = Twins(model)
    for node in nodes_of(model, "Shape"):  # Reading a shape would keep a padded tensor alive.
        dims, settings = dims_of(inputs_of(node)[0]), attributes_of(node)
        read = (dims or [])[settings.get("start", 0) : settings.get("end")]
        if read and all(isinstance(x, int) or x in (TEXTS, TOKENS) for x in read):
            result = twins.shape(read)
            twins.op.replace(node, [result])
            twins.op.nodes.clear()
    for node in list(model.graph):
        rule, layouts = _RULES.get(node.op_type), list(map(layout_of, node.outputs))
        if rule and not node.domain and all(layouts) and all(x.dtype == ir.DataType.FLOAT for x in node.outputs):
            if results := rule(twins, node, layouts[0] or []):
                twins.move(node, results)
            else:
                twins.flush(node)
    tidy(model)
    return twins.inputs


def packing(padding_mask: np.ndarray) -> dict[str, np.ndarray]:
    counts = np.maximum(padding_mask.shape[1] - padding_mask.sum(1), 1)
    real, tiles = np.arange(padding_mask.shape[1]) < counts[:, None], -(-counts // KEY_TILE)
    rows, segments = np.full(real.shape, counts.sum()), np.zeros((len(counts), 9), np.int64)
    rows[real] = np.arange(counts.sum())
    segments[:, [0, 1, 2, 8]] = np.column_stack([counts.cumsum() - counts, counts, tiles.cumsum() - tiles, counts])
    key_rows = np.zeros(KEY_TILE * tiles.sum(), np.uint8)
    return {PLACES: np.flatnonzero(real)[None], ROWS: rows, SEGMENTS: segments, KEY_ROWS: key_rows}


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    return value.is_initializer() or (
        node is not None and node.op_type in ("Transpose", "DequantizeLinear") and _is_stored(inputs_of(node)[0])
    )


def _product(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
    x, weights = inputs_of(node)
    if not _is_stored(weights):
        return written_attention(twins, node)
    given = layout_of(x)
    if given is None or given[:-1] != dims[:-1] or not isinstance(given[-1], int):
        return None
    return [twins.op("MatMul", twins.packed(x, given), weights)]


def _lookup(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
    table, ids = inputs_of(node)
    if _is_stored(table) and not attributes_of(node).get("axis", 0) and (given := layout_of(ids)):
        return [twins.op("Gather", table, twins.packed(ids, given))]
    return None


def _elementwise(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
    """Adding a mask stays padded, since what it adds to padding must reach whatever sums over the tokens."""
    given = [value for value in node.inputs if value is not None]
    if not any(value in twins.of for value in given):
        return None
    masks = [x for x in given if x not in twins.of and (own := layout_of(x)) and math.prod(fixed(own)) == 1]
    if masks and node.op_type != "Mul":
        return None
    operands = {value: twins.operand(value, dims) for value in given}
    if None in operands.values():
        return None
    return [twins.op(node.op_type, *(x and operands[x] for x in node.inputs), **attributes_of(node))]


def _zeroing(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
    hidden, zero, x = inputs_of(node)
    if x not in twins.of or layout_of(x) != dims or (array := constant(zero)) is None or array.any():
        return None
    kept = twins.op("Cast", twins.op("Not", hidden), to=ir.DataType.FLOAT)
    kept.shape, kept.type = hidden.shape, x.type
    return [twins.op("Mul", twins.of[x], factor)] if (factor := twins.operand(kept, dims)) else None


def _of_a_twin(rule: Callable[[Twins, ir.Node, Dims, ir.Value, Dims], Sequence[ir.Value] | None]) -> _Rule:
    """For a node whose first input has one. The rule is also given that twin, and that input's dims."""

    def moved(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
        x = inputs_of(node)[0]
        return rule(twins, node, dims, twins.of[x], layout_of(x) or []) if x in twins.of else None

    return moved


@_of_a_twin
def _norm(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, _: Dims) -> Sequence[ir.Value] | None:
    over = dims[(settings := attributes_of(node)).get("axis", -1) :]
    if over != fixed(over) or len(node.outputs) > 1 or not all(_is_stored(y) for y in node.inputs[1:] if y):
        return None
    return [twins.op(node.op_type, x, *node.inputs[1:], **settings | {"axis": -len(over)})]


@_of_a_twin
def _transpose(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, given: Dims) -> Sequence[ir.Value] | None:
    order = [twin_axis(given, axis) for axis in attributes_of(node).get("perm", range(len(given))[::-1])]
    order = [0, 1, *(axis for axis in order if axis is not None)]
    return [x if order == list(range(len(order))) else twins.op("Transpose", x, perm=order)]


@_of_a_twin
def _reshape(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, given: Dims) -> Sequence[ir.Value] | None:
    def runs(sizes: Dims) -> Dims:
        merged = [
            [math.prod(run)] if whole else list(run) for whole, run in groupby(sizes, lambda y: isinstance(y, int))
        ]
        return [size for run in merged for size in run if size != 1]

    return [twins.op("Reshape", x, [0, 0, *fixed(dims)])] if runs(given) == runs(dims) else None


@_of_a_twin
def _expand(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, given: Dims) -> Sequence[ir.Value] | None:
    if len(given) != len(dims):
        return None
    sizes = fixed(given)
    for axis, size in enumerate(fixed(dims)):
        if size != sizes[axis]:
            sizes[axis] = size
            x = twins.typed(twins.op("Gather", x, [0] * size, axis=axis + 2), sizes)
    return [x]


@_of_a_twin
def _along_an_axis(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, given: Dims) -> Sequence[ir.Value] | None:
    settings, rest = attributes_of(node), inputs_of(node)[1:]
    if (axis := twin_axis(given, settings.get("axis", 0))) is None:
        return None
    if node.op_type == "Concat":
        if not all(layouts := list(map(layout_of, rest))):
            return None
        rest = [twins.packed(value, own or []) for value, own in zip(rest, layouts, strict=True)]
    return twins.op.many(node.op_type, len(node.outputs), x, *rest, **settings | {"axis": axis})


@_of_a_twin
def _along_axes(twins: Twins, node: ir.Node, dims: Dims, x: ir.Value, given: Dims) -> Sequence[ir.Value] | None:
    rest, at = inputs_of(node)[1:], 2 * (node.op_type == "Slice")
    named = constant(rest[at]) if len(rest) > at else None
    if named is None or not named.size or None in (axes := [twin_axis(given, axis) for axis in named.tolist()]):
        return None
    rest[at] = axes
    return [twins.op(node.op_type, x, *rest, **attributes_of(node))]


_PER_VALUE = (
    "Add Sub Mul Div Pow Max Min Neg Sqrt Reciprocal Exp Log Sin Cos Tanh Erf Sigmoid Softplus Clip Identity Cast"
)
_ACTIVATIONS = "Gelu Relu Elu Selu Mish Swish"
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(f"{_PER_VALUE} {_ACTIVATIONS}".split(), _elementwise),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _norm),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Split", "Concat"), _along_an_axis),
    **dict.fromkeys(("Slice", "ReduceMean", "ReduceSum", "ReduceL2"), _along_axes),
    "Attention": attention,
    "Conv": convolution,
    "Expand": _expand,
    "Gather": _lookup,
    "MatMul": _product,
    "Transpose": _transpose,
    "Where": _zeroing,
}
