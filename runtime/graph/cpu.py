"""Rewrites for onnxruntime's CPU kernels. Each returns how many sites it changed.

The fused kernels ignore `counts`, so the back end that uses them gives each row of a call either the
whole chunk or nothing.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from mdha.plugins import native

from .attention_sites import AttentionSite, attention_sites
from .composites import DOMAIN, expand, lift
from .editing import Builder, attributes_of, inputs_of, nodes_of, take_over, tidy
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
    """Split, Rotary, CacheWrite and Attention -> our own operator, which needs no mask."""
    count = 0
    for site in attention_sites(model):
        settings, size = site.settings, site.settings["head_size"]
        turning = attributes_of(site.rotary) if site.rotary else {"rotated": size, "interleaved": 0}
        unusual = site.bias or settings["softcap"] or settings["span"] or turning["interleaved"]
        if unusual or not site.packed or size % 16 or size > native.MAX_HEAD_SIZE:
            continue
        if size == turning["rotated"] == settings["value_size"]:
            caches, tables = [x.inputs[0] for x in site.writes], site.rotary.inputs[1:3] if site.rotary else [None] * 2
            operands = (site.packed, *caches, site.writes[0].inputs[2], *tables, site.slopes)
            op, chosen = Builder(), {name: settings[name] for name in ("heads", "scale")}
            _replace(site, op, op.many(f"{native.DOMAIN}::InPlaceAttention", 3, *operands, **chosen))
            count += 1
    return count


def fuse_attentions(model: ir.Model) -> int:
    """Split, Rotary, CacheWrite and Attention -> GroupQueryAttention, in place."""
    lengths: list[ir.Value] = []
    sites = [x for x in attention_sites(model) if x.settings["head_size"] == x.settings["value_size"]]
    sites = [x for x in sites if x.settings["head_size"] % 8 == 0]
    for site in sites:
        op, settings, (q, _, _, window, mask, *_) = Builder(), site.settings, inputs_of(site.attention)
        if not lengths:
            tokens, positions = inputs_of(site.mask)[0].producer().inputs
            last = op("Add", positions, op("Sub", op("Shape", tokens, start=1), [1]))
            lengths = [op("Cast", x, to=ir.DataType.INT32) for x in (last, op("Squeeze", op("Shape", window)))]
        turning = attributes_of(site.rotary) if site.rotary else {}
        qkv, tables = [site.packed, None, None] if site.packed else [site.q, site.k, site.v], [None, None]
        if site.rotary and turning["rotated"] % 16 == settings["head_size"] % 16 == 0:
            # One more row, for a full sequence that idles in a batch.
            tables = [op("Pad", table, [0, 0, 1, 0]) for table in site.rotary.inputs[1:3]]
        elif site.rotary:
            qkv = [q, *(write.inputs[1] for write in site.writes)]
        bias = mask if site.slopes else site.bias
        results = op.many(
            "com.microsoft::GroupQueryAttention",
            3,
            *(*qkv, *(write.inputs[0] for write in site.writes), *lengths, *tables, None, bias),
            num_heads=settings["heads"],
            kv_num_heads=settings["kv_heads"],
            scale=settings["scale"],
            softcap=settings["softcap"],
            local_window_size=settings["span"] or -1,
            do_rotary=int(tables[0] is not None),
            rotary_interleaved=turning.get("interleaved", 0),
        )
        _replace(site, op, results)
    return len(sites)


def _replace(site: AttentionSite, op: Builder, results: Sequence[ir.Value]) -> None:
    op.replace(site.attention, results[:1])
    take_over([write.outputs[0] for write in site.writes], results[1:])
    for write in site.writes:
        write.outputs[0].name = f"{write.name}/unfused"


def fuse_transposed_weights(model: ir.Model) -> int:
    """MatMul(x, Transpose(tied weight)) -> FusedMatMul, which spares a transposed copy."""
    sites = [site for site in matmuls_of(model) if site.transposed]
    for site in sites:
        op = Builder()
        op.replace(site.product, [op("com.microsoft::FusedMatMul", site.x, *site.weights, transB=1)])
    return len(sites)
