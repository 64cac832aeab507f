"""Slice of the window, then Attention -> an attention that takes the whole KV cache and each row's length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.composites import DOMAIN
from ...graph.editing import Builder, attributes_of, inputs_of, made_by, nodes_of
from ...graph.expansions import MASKED, split_heads


class Reading(NamedTuple):
    """How one attention reads its cache."""

    settings: dict[str, Any]
    dtype: ir.DataType
    causal: bool
    """Whether the queries are the last of each row's keys, and see all that are not after them."""
    masked: bool
    """Whether it needs an additive mask instead."""


Attend = Callable[[Builder, Reading, list[ir.Value], ir.Value | None, ir.Value], ir.Value]
"""Writes a back end's operator for [q, keys, values], the mask and the int64 lengths."""


def attend_in_place(model: ir.Model, able: Callable[[Reading], bool], attend: Attend) -> int:
    """On a lifted graph. Returns how many attentions it changed."""
    made: dict[Any, ir.Value] = {}  # Layers share their lengths and masks.
    count = 0
    for node in [*nodes_of(model, "Attention", DOMAIN), *nodes_of(model, "CrossAttention", DOMAIN)]:
        if (reading := _reading(node)) is None or not able(reading):
            continue
        op, settings, (q, keys, values, *rest) = Builder(), reading.settings, inputs_of(node)
        lengths, mask = rest[0], None
        if node.op_type == "Attention":
            positions, masks = inputs_of(keys.producer())[2], (*rest, reading.dtype, keys.shape[2])
            if positions not in made:
                made[positions] = op("Add", positions, op("Shape", q, start=1, end=2))
            if reading.masked and masks not in made:
                made[masks] = _whole_mask(op, reading.dtype, keys.shape[2], *rest)
            lengths, mask = made[positions], made.get(masks)
        q = split_heads(op, q, settings["heads"], settings["head_size"])
        attended = op("Transpose", attend(op, reading, [q, keys, values], mask, lengths), perm=[0, 2, 1, 3])
        width = settings["heads"] * settings.get("value_size", settings["head_size"])
        op.replace(node, [op("Reshape", attended, [0, 0, width])])
        count += 1
    return count


def _mask_of(seen: ir.Value) -> ir.Node | None:
    while cast := made_by(seen, "Cast"):
        seen = inputs_of(cast)[0]
    return made_by(seen, "Mask")


def _reading(node: ir.Node) -> Reading | None:
    """None unless the mask is known to hide all that lies past the lengths."""
    settings, (_, keys, values, *rest) = attributes_of(node), inputs_of(node)
    if node.op_type == "CrossAttention":
        return Reading(settings, keys.dtype, False, False) if keys.is_graph_input() else None
    window, seen, *bias = rest
    mask, writes = _mask_of(seen), [made_by(cache, "CacheWrite") for cache in (keys, values)]
    places = mask and made_by(mask.inputs[0], "Positions")
    if not mask or not places or settings["softcap"] or mask.inputs[1] is not window or keys.shape is None:
        return None
    if not all(write and write.inputs[2] is places.inputs[1] for write in writes):
        return None
    masked = bool(bias or len(mask.inputs) > 2 or attributes_of(mask)["span"])
    return Reading(settings, keys.dtype, not masked, masked)


def _whole_mask(
    op: Builder, dtype: ir.DataType, capacity: int, window: ir.Value, seen: ir.Value, bias: ir.Value | None = None
) -> ir.Value:
    """Additive, and as wide as the cache."""
    low, mask = np.array(MASKED, dtype.numpy()), _mask_of(seen)
    if mask is not None and len(mask.inputs) == 2:
        scores = np.zeros_like(low) if bias is None else op("Max", bias, low)
        seen = op("Where", mask.outputs[0], scores, low)
    return op("Pad", seen, op("Concat", [0] * 7, op("Sub", [capacity], op("Shape", window)), axis=0), low)


def drop_unread_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not value.uses() and not value.is_graph_output()]:
        model.graph.inputs.remove(value)
