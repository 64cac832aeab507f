"""A text encoder's attention and convolutions, on packed twins. Each returns None for a form that it does not know."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.plugins.native import MAX_HEAD_SIZE

from ...graph.composites import DOMAIN
from ...graph.editing import attributes_of, inputs_of, made_by
from .emit import constant, is_constant
from .twins import TEXTS, TOKENS, Dims, Twins, fixed, layout_of

_HIDDEN = -1e4  # A score that is set to this or less has no weight.


def attention(twins: Twins, node: ir.Node, _: Dims) -> Sequence[ir.Value] | None:
    (q, k, v, mask, *past), settings = (*inputs_of(node), None), attributes_of(node)
    if any(past) or len(node.outputs) > 1 or not _fit([q, k, v], 2):
        return None
    if mask is not None and mask.dtype != ir.DataType.FLOAT:
        mask = twins.op("Where", mask, np.float32(0), np.float32(-np.inf))
    scale = settings.get("scale", fixed(layout_of(q) or [])[1] ** -0.5)
    return _attend(twins, [q, k, v], mask, scale, settings.get("softcap", 0), settings.get("is_causal", 0))


def written_attention(twins: Twins, node: ir.Node) -> Sequence[ir.Value] | None:
    """Softmax(Q Kᵀ, scaled, with anything added or masked) V."""
    weights, v = inputs_of(node)
    softmax = made_by(weights, "Softmax")
    if softmax is None or attributes_of(softmax).get("axis", -1) not in (-1, 3):
        return None
    if (found := _scores(twins, inputs_of(softmax)[0], 0)) is None:
        return None
    product, scale, bias = found
    operands = [*inputs_of(product), v]
    return _attend(twins, operands, bias, scale, 0, 0) if _fit(operands, 3) else None


def _scores(twins: Twins, value: ir.Value, depth: int) -> tuple[ir.Node, float, ir.Value | None] | None:
    """As a product, times a factor, plus a bias."""
    if (node := value.producer()) is None or depth > 8:
        return None
    if node.op_type == "MatMul":
        return node, 1.0, None
    if node.op_type not in ("Add", "Mul", "Div", "Where"):
        return None
    given, op = inputs_of(node), twins.op
    for at in (0,) if node.op_type == "Div" else (len(given) - 2, len(given) - 1):
        if (found := _scores(twins, given[at], depth + 1)) is None:
            continue
        (product, scale, bias), other = found, given[-1 if at == len(given) - 2 else -2]
        if node.op_type == "Add":
            return product, scale, other if bias is None else op("Add", bias, other)
        if (array := constant(other)) is None or array.size != 1:
            return None
        if node.op_type != "Where":
            factor = array.item() if node.op_type == "Mul" else 1 / array.item()
            return product, scale * factor, bias and op("Mul", bias, np.float32(factor))
        if array.item() <= _HIDDEN:
            given[at] = np.float32(0) if bias is None else bias
            return product, scale, op("Where", *given)
    return None


def _fit(operands: list[ir.Value], key_axis: int) -> bool:
    """Whether they are [texts, heads, tokens, size], but for the keys' tokens being on `key_axis`."""
    layouts = [layout_of(value) or [] for value in operands]
    for dims, axis in zip(layouts, (2, key_axis, 2), strict=True):
        if len(dims) != 4 or (dims[0], dims[axis]) != (TEXTS, TOKENS) or fixed(dims)[1] > MAX_HEAD_SIZE:
            return False
    heads, keys, values = (dims[1] for dims in layouts)
    return bool(keys == values and heads % keys == 0)


def _attend(
    twins: Twins, operands: list[ir.Value], bias: Any, scale: float, softcap: float, causal: int
) -> list[ir.Value]:
    packed = [twins.packed(value, layout_of(value) or []) for value in operands]
    biases = [] if bias is None else [twins.op("Expand", bias, twins.shape([1, 1, 1, TOKENS]))]
    settings = {"scale": float(scale), "softcap": float(softcap), "causal": causal}
    return [twins.op(f"{DOMAIN}::TextAttention", *packed, *biases, **settings)]


def convolution(twins: Twins, node: ir.Node, dims: Dims) -> Sequence[ir.Value] | None:
    """Along the tokens, with as many zeros around each text as keep its length."""
    (x, *weights), settings = inputs_of(node), attributes_of(node)
    plain = all(set(settings.get(name, [1])) == {1} for name in ("strides", "dilations"))
    if dims[::2] != [TEXTS, TOKENS] or len(dims) != 3 or not plain or settings.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    (before, after), axes = settings.get("pads", (0, 0)), [0, 1, 2]
    while x not in twins.of and (earlier := x.producer()) and (layout_of(x) is None or earlier.op_type == "Transpose"):
        if earlier.op_type == "Transpose":
            axes = [attributes_of(earlier)["perm"][axis] for axis in axes]
        elif (pads := _zero_pads(earlier)) is not None and not pads[:, axes[:2]].any():
            before, after = (before, after) + pads[:, axes[2]]
        else:
            return None
        x = inputs_of(earlier)[0]
    given = layout_of(x)
    if not given or [given[axis] for axis in axes[::2]] != dims[::2] or not all(is_constant(y) for y in weights if y):
        return None
    if min(before, after) < 0 or before + after != weights[0].shape[2] - 1:
        return None
    sizes = {"groups": settings.get("group", 1), "before": int(before)}
    return [twins.op(f"{DOMAIN}::TextConv", twins.packed(x, given), *weights, **sizes)]


def _zero_pads(node: ir.Node) -> np.ndarray | None:
    """[before and after, axis]."""
    _, pads, filling, axes, *_ = *node.inputs, None, None, None
    if node.op_type != "Pad" or axes or attributes_of(node).get("mode", "constant") != "constant":
        return None
    sizes, value = constant(pads), constant(filling) if filling else np.zeros(1)
    return None if sizes is None or value is None or value.any() else sizes.reshape(2, -1)
