"""Opening format 1, which is brought up to date in memory. Format 2 is format 3 without its optional parts."""

import json
from typing import Any

import onnx_ir as ir

from ..graph import expansions
from ..graph.composites import CALL, DOMAIN, MEMBER, expand, lift
from ..graph.divisions import may_trap, wrap_overflow
from ..graph.editing import Builder, attributes_of, inputs_of, nodes_of

_STAGES = {
    "projection": "projection",
    "convolution": "convolution",
    "attention": "attention",
    "cross_attention": "cross-attention",
    "feed_forward": "feed-forward",
}


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept its settings in the untyped `config`, and what a state tensor is in its name."""
    if fields.get("format_version") != 1:
        return fields
    config, kind = fields["config"], fields["kind"]

    def taken(*names: str) -> dict[str, Any]:
        return {name: config[name] for name in names if name in config}

    # Format 1 only sampled whether a module's rows affect each other, so its requests never share a run.
    added: dict[str, Any] = {"independent_rows": kind != "module"}
    if "vocab_size" in config:
        added["text"] = taken("vocab_size", "source_vocab_size", "eos_ids", "start_id")
    if kind in ("encoder", "vision"):
        added["head"] = {"output": "scores"} | taken("output", "pooling", "labels")
    if kind == "vision":
        sizes = {name: config[f"image_{name}"] for name in ("size", "mean", "std")}
        added["image"] = sizes | taken("channels", "resample")
    if kind != "module":
        added["stages"] = _stages(config, kind)
    parts = [(spec, *spec["name"].split(".")) for spec in fields["state"]]
    return added | fields | {"state": [spec | {"layer": int(layer), "role": role} for spec, _, layer, role in parts]}


def _stages(config: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    parts = {part: part for part in _STAGES}
    if config.get("attention") == "convolutional":
        parts |= {f"{part}_{of}": part for part in ("projection", "convolution") for of in "qkv"}
        del parts["projection"], parts["convolution"]
    elif config["conv"] in ("none", "full"):
        del parts["convolution" if config["conv"] == "none" else "projection"]
    if kind != "encoder_decoder":
        del parts["cross_attention"]
    layers = [
        {"name": f"layers.{layer}.{name}", "stage": _STAGES[part], "layer": layer}
        for layer in range(config["layers"])
        for name, part in parts.items()
    ]
    return [{"name": "embedding_sum", "stage": "embedding", "layer": None}, *layers]


def migrate_divisions(model: ir.Model) -> None:
    """Before format 3, a module's graph divided integers as they came. onnxruntime itself refuses a zero divisor."""
    for node in [node for node in model.graph.all_nodes() if may_trap(node)]:
        wrap_overflow(node)


def migrate_graph(model: ir.Model, format_version: int) -> None:
    """Format 1's `Layout` and `CachedAttention` each become the composite ops that share their work now."""
    if format_version != 1:
        return
    for metadata in (node.metadata_props for node in model.graph):
        if "mdha.block" in metadata:
            metadata[MEMBER] = metadata.pop("mdha.block")
        if "mdha.call" in metadata:
            kind, inputs, attributes = json.loads(metadata.pop("mdha.call"))
            metadata[CALL] = json.dumps({"op": kind, "version": 1, "inputs": inputs, "attributes": attributes})
    lift(model, {("Layout", 1): _layout, ("CachedAttention", 1): _cached_attention})
    _split_composites(model)
    expand(model)


def _split_composites(model: ir.Model) -> None:
    for node in nodes_of(model, "Layout", DOMAIN):
        op, (tokens, positions, *rest) = Builder(), inputs_of(node)
        places = op(f"{DOMAIN}::Positions", tokens, positions, **attributes_of(node))
        op.replace(node, [places, op(f"{DOMAIN}::Mask", places, *rest, span=0)])
    for node in nodes_of(model, "CachedAttention", DOMAIN):
        op, settings = Builder(), attributes_of(node)
        qkv, keys, values, positions, window, mask, *rotary = inputs_of(node)
        size = settings["head_size"]
        shapes = [{"heads": settings[name], "head_size": size} for name in ("heads", "kv_heads", "kv_heads")]
        q, k, v = op.many("Split", 3, qkv, [shape["heads"] * size for shape in shapes], axis=2)
        if rotary:
            q, k = (
                op(f"{DOMAIN}::Rotary", x, *rotary, **shape, rotated=size, interleaved=0)
                for x, shape in zip((q, k), shapes, strict=False)
            )
        caches = [
            op(f"{DOMAIN}::CacheWrite", old, new, positions, **shapes[1]) for old, new in ((keys, k), (values, v))
        ]
        attended = op(f"{DOMAIN}::Attention", q, *caches, window, mask, **settings, value_size=size, softcap=0.0)
        for value in (value for new in op.nodes if new.op_type != "Constant" for value in new.outputs):
            value.type = qkv.type and ir.TensorType(qkv.dtype)
        op.replace(node, [attended, *caches])


def _layout(op: Builder, tokens: ir.Value, positions: ir.Value, *rest: ir.Value, last: int) -> list[ir.Value]:
    (places,) = expansions.positions(op, tokens, positions, last=last)
    return [places, *expansions.mask(op, places, *rest, span=0)]


def _cached_attention(
    op: Builder, *inputs: ir.Value, heads: int, kv_heads: int, head_size: int, scale: float
) -> list[ir.Value]:
    qkv, keys, values, positions, window, mask, *rotary = inputs
    counts = (heads, kv_heads, kv_heads)
    parts = op.many("Split", 3, qkv, [count * head_size for count in counts], axis=2)
    q, k, v = (expansions.split_heads(op, x, count, head_size) for x, count in zip(parts, counts, strict=True))
    if rotary:
        q, k = op("RotaryEmbedding", q, *rotary), op("RotaryEmbedding", k, *rotary)
    caches = [op("TensorScatter", old, new, positions, axis=2) for old, new in ((keys, k), (values, v))]
    return [expansions.attend(op, q, caches, mask, window, heads * head_size, scale), *caches]
