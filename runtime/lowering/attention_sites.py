"""Finding each attention with the composite ops around it, which a back end may fuse into one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..graph.composites import DOMAIN
from ..graph.editing import attributes_of, inputs_of, made_by, nodes_of


@dataclass
class AttentionSite:
    attention: ir.Node
    mask: ir.Node
    writes: list[ir.Node]
    """Of K and V."""
    rotary: ir.Node | None
    """Q's, if K has the same. Then `q` and `k` are from before it."""
    q: ir.Value
    k: ir.Value
    v: ir.Value

    @property
    def settings(self) -> dict[str, Any]:
        return attributes_of(self.attention) | attributes_of(self.mask)

    @property
    def bias(self) -> ir.Value | None:
        return (*self.attention.inputs, None)[5]

    @property
    def slopes(self) -> ir.Value | None:
        return (*self.mask.inputs, None)[2]

    @property
    def packed(self) -> ir.Value | None:
        """The one tensor that Q, K and V are split from, in this order."""
        split = made_by(self.q, "Split")
        whole = split and list(split.outputs) == [self.q, self.k, self.v] and attributes_of(split).get("axis") == 2
        return split.inputs[0] if split and whole else None


def attention_sites(model: ir.Model) -> Iterator[AttentionSite]:
    """Those whose mask, positions and cache writes are all intact composite ops, with caches of their own."""
    for node in nodes_of(model, "Attention", DOMAIN):
        q, keys, values, window, seen, *_ = inputs_of(node)
        while cast := made_by(seen, "Cast"):
            seen = cast.inputs[0]
        mask, writes = made_by(seen, "Mask"), [write for x in (keys, values) if (write := made_by(x, "CacheWrite"))]
        if mask is None or len(writes) != 2 or len(keys.uses()) + len(values.uses()) != 2:
            continue
        places = made_by(mask.inputs[0], "Positions")
        if places is None or mask.inputs[1] is not window or any(x.inputs[2] is not places.inputs[1] for x in writes):
            continue
        (_, k, _), (_, v, _) = map(inputs_of, writes)
        first, second = made_by(q, "Rotary"), made_by(k, "Rotary")
        if first and second and _rotation(first) == _rotation(second) and first.inputs[3] is places.outputs[0]:
            yield AttentionSite(node, mask, writes, first, inputs_of(first)[0], inputs_of(second)[0], v)
        else:
            yield AttentionSite(node, mask, writes, None, q, k, v)


def _rotation(node: ir.Node) -> list[Any]:
    return [*node.inputs[1:], attributes_of(node) | {"heads": None}]
