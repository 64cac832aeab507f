"""Rewrites for onnxruntime's CPU kernels. Each returns how many sites it changed.

The fused kernels ignore `counts`, so the back end that uses them gives each row of a call either the
whole chunk or nothing.
"""

from collections.abc import Collection

import onnx_ir as ir

from mdha.plugins import native

from .composites import DOMAIN, expand, lift
from .editing import Builder, attributes_of, inputs_of, made_by, nodes_of, tidy
from .emulation import emulate_narrow_floats
from .integer import fuse_integer_products, gather_integer_rows
from .matmuls import matmuls_of
from .native import native_convolutions, native_products


def lower_for_cpu(model: ir.Model, arena: native.Arena | None, keep: Collection[str] = ()) -> dict[str, int]:
    """With an `arena`, mdha's own operators are used where they apply. The stages named in `keep` stay visible."""
    lift(model)
    integers = sum(site.bits < 32 for site in matmuls_of(model))
    packed = native_products(model, arena) if arena else 0
    tidy(model)
    fuse_integer_products(model, quantise_activations=True)
    tidy(model)
    sites = {
        "packed products": packed,
        "integer products": integers,
        "integer lookups": gather_integer_rows(model),
        "emulated roundings": emulate_narrow_floats(model),
        "fused convolutions": (native_convolutions(model, arena, keep) if arena else 0) + fuse_convolutions(model),
        "fused attentions": (native_attentions(model) if arena else 0) + fuse_attentions(model),
        "transposed products": fuse_transposed_weights(model),
    }
    expand(model)
    return {name: count for name, count in sites.items() if count}


def fuse_convolutions(model: ir.Model) -> int:
    """Concat, Transpose, grouped Conv, Transpose and Gather -> one token-major operator."""
    sites = [node for node in nodes_of(model, "CausalConv", DOMAIN) if attributes_of(node)["groups"] > 1]
    for node in sites:
        x, state, _, weight, bias, *_ = *node.inputs, None
        op = Builder()
        op.replace(node, op.many("com.microsoft::CausalConvWithState", 2, x, weight, bias, state, channels_last=1))
    return len(sites)


def native_attentions(model: ir.Model) -> int:
    """Split, RotaryEmbedding, TensorScatter, Slice and Attention -> our own operator, which needs no mask."""
    count = 0
    for node in nodes_of(model, "CachedAttention", DOMAIN):
        layout, settings = _layout(node), attributes_of(node)
        if layout and settings["head_size"] % 16 == 0 and settings["head_size"] <= native.MAX_HEAD_SIZE:
            operands = (*node.inputs[:4], *(node.inputs[6:8] or (None, None)), *layout.inputs[3:])
            op, chosen = Builder(), {name: settings[name] for name in ("heads", "scale")}
            op.replace(node, op.many(f"{native.DOMAIN}::InPlaceAttention", 3, *operands, **chosen))
            count += 1
    return count


def fuse_attentions(model: ir.Model) -> int:
    """Split, RotaryEmbedding, TensorScatter, Slice and Attention -> GroupQueryAttention, in place."""
    lengths: dict[ir.Node, tuple[ir.Value, ir.Value]] = {}
    sites = [(node, layout) for node in nodes_of(model, "CachedAttention", DOMAIN) if (layout := _layout(node))]
    for node, layout in sites:
        qkv, keys, values, positions, window, mask, *rotary = node.inputs
        op, settings = Builder(), attributes_of(node)
        if layout not in lengths:
            last = op("Add", positions, op("Sub", op("Shape", layout.inputs[0], start=1), [1]))
            total = op("Squeeze", op("Shape", window))
            lengths[layout] = (
                op("Cast", last, to=ir.DataType.INT32),
                op("Cast", total, to=ir.DataType.INT32),
            )
        # One more row, for a full sequence that idles in a batch.
        tables = [op("Pad", rotary[index], [0, 0, 1, 0]) if rotary else None for index in range(2)]
        alibi = mask if len(layout.inputs) > 3 else None
        results = op.many(
            "com.microsoft::GroupQueryAttention",
            3,
            *(qkv, None, None, keys, values, *lengths[layout], *tables, None, alibi),
            num_heads=settings["heads"],
            kv_num_heads=settings["kv_heads"],
            scale=settings["scale"],
            do_rotary=int(bool(rotary)),
        )
        op.replace(node, results)
    return len(sites)


def _layout(attention: ir.Node) -> ir.Node | None:
    """The block that gives `attention` its mask and positions, if the fused kernel can stand for both."""
    _, _, _, positions, window, mask, *rotary = inputs_of(attention)
    while cast := made_by(mask, "Cast"):
        mask = cast.inputs[0]
    layout = made_by(mask, "Layout")
    if layout is None or attributes_of(attention)["head_size"] % (16 if rotary else 8):
        return None
    same = list(layout.inputs[1:3]) == [positions, window] and (not rotary or rotary[2] is layout.outputs[0])
    return layout if same else None


def fuse_transposed_weights(model: ir.Model) -> int:
    """MatMul(x, Transpose(tied weight)) -> FusedMatMul, which spares a transposed copy."""
    sites = [site for site in matmuls_of(model) if site.transposed]
    for site in sites:
        op = Builder()
        op.replace(site.product, [op("com.microsoft::FusedMatMul", site.x, *site.weights, transB=1)])
    return len(sites)
