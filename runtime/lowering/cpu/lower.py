"""The lowering for the CPU: mdha's own kernels where they apply, and onnxruntime's for the rest.

onnxruntime's fused kernels ignore `counts`, so the back end that uses them gives each row of a call either the
whole chunk or nothing. Each rewrite returns how many sites it changed.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ...bundle.manifest import StateSpec
from ...graph.composites import DOMAIN, expand, lift
from ...graph.editing import Builder, attributes_of, inputs_of, nodes_of, take_over, tidy
from ..attention_sites import AttentionSite, attention_sites
from ..emulation import emulate_narrow_floats
from ..integer import fuse_integer_products, gather_integer_rows
from ..matmuls import expert_matmuls, fuse_transposed_weights, matmuls_of, other_matmuls
from .emit import Target
from .packed import is_simulated, obstacles, pack
from .programs import lower_to_programs
from .texts import pack_texts


def lower_for_cpu(
    model: ir.Model,
    target: Target | None,
    keep: Collection[str] = (),
    state: Sequence[StateSpec] | None = None,
    kv_dtype: ir.DataType = ir.DataType.FLOAT,
    texts: bool = False,
) -> dict[str, int]:
    """With a `target`, mdha's own kernels are used. The stages named in `keep` stay visible.

    Given a generator's `state`, its graph becomes a packed step if it can, with K/V in `kv_dtype`.
    With `texts` it is a text encoder's, which then runs over packed tokens.
    """
    lift(model)
    integers = sum(site.bits < 32 for site in (*matmuls_of(model), *expert_matmuls(model)))
    composites = Counter(node.op_type for node in model.graph if node.domain == DOMAIN)
    packed, convolutions, attentions = None, 0, 0
    if target and state is not None and not is_simulated(model) and not obstacles(model, state):
        packed = pack(model, state, kv_dtype)
        convolutions, attentions = composites["CausalConv"], composites["Attention"] + composites["SinkAttention"]
    elif target and texts and not keep and not is_simulated(model):
        packed = pack_texts(model)
        convolutions, attentions = (len([*nodes_of(model, x, DOMAIN)]) for x in ("TextConv", "TextAttention"))
    products = lower_to_programs(model, target, keep, packed) if target else 0
    fuse_integer_products(model)
    tidy(model)
    sites = {
        "packed texts" if texts else "packed steps": int(packed is not None),
        "packed products": products,
        "integer products": integers,
        "integer lookups": gather_integer_rows(model),
        "emulated roundings": 0 if packed else emulate_narrow_floats(model),
        "fused convolutions": convolutions + fuse_convolutions(model),
        "fused attentions": attentions + fuse_attentions(model),
        "fused recurrences": composites["Recurrence"] if packed else 0,
        "sparse experts": composites["Experts"] - len([*nodes_of(model, "Experts", DOMAIN)]),
        "transposed products": fuse_transposed_weights(model),
    }
    expand(model)
    return {name: count for name, count in sites.items() if count}


def missed_kernels(model: ir.Model, state: Sequence[StateSpec] | None = None) -> list[str]:
    """A sentence for each part of a canonical graph that misses mdha's CPU kernels, on any machine.

    `state` is for a generator's step. It reads no weights, and leaves `model` lifted.
    """
    lift(model)
    if is_simulated(model):
        return ["the CPU has no kernels for 16-bit or 8-bit floats, so it simulates them on onnxruntime's"]
    dense = (
        "so on the CPU every attention, convolution and recurrence runs on onnxruntime's kernels, without packed steps"
    )
    missed = [f"{obstacle}, {dense}" for obstacle in ([] if state is None else obstacles(model, state))]
    return missed + [
        f"{x.name} {why}, so on the CPU it runs on onnxruntime's kernel" for x, why in other_matmuls(model)
    ]


def fuse_convolutions(model: ir.Model) -> int:
    """Concat, Transpose, grouped Conv, Transpose and Gather -> one token-major operator."""
    sites = [node for node in nodes_of(model, "CausalConv", DOMAIN) if _is_depthwise(node)]
    for node in sites:
        x, state, _, weight, bias, *_ = *node.inputs, None
        op = Builder()
        op.replace(node, op.many("com.microsoft::CausalConvWithState", 2, x, weight, bias, state, channels_last=1))
    return len(sites)


def _is_depthwise(node: ir.Node) -> bool:
    shape, groups = inputs_of(node)[3].shape, attributes_of(node)["groups"]
    return shape is not None and groups > 1 and list(shape[:2]) == [groups, 1]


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
        qkv = [site.packed, None, None] if site.packed else [site.q, site.k, site.v]
        tables: list[ir.Value | None] = [None, None]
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
