"""Rewrites for TensorRT. The grouped Conv and the in-place TensorScatter stay as they are."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from mdha.plugins.causal_conv import NAME, NAMESPACE

from .accumulation import sum_in_fp32
from .composites import DOMAIN, expand, lift
from .editing import Builder, add_weight, array_of, attributes_of, inputs_of, made_by, nodes_of, tidy
from .in_place import Reading, attend_in_place, drop_unread_inputs
from .matmuls import matmuls_of
from .shortlist import add_shortlist

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def lower_for_tensorrt(
    model: ir.Model, plugin: bool, fused_attention: bool, in_place: bool = True, vocab_size: int = 0
) -> dict[str, int]:
    """`in_place` needs the `TRT_Attention` operator, which TensorRT 10 lacks. A step has a `vocab_size`."""
    lift(model)
    sites = {"plugin convolutions": insert_plugin(model) if plugin else 0}
    direct = attend_in_place(model, lambda x: x.dtype in _HALF, _attend) if fused_attention and in_place else 0
    expand(model)
    restore_side_by_side(model)
    sum_in_fp32(model)
    count_in_fp32(model)
    sites |= {"fused attentions": direct + mark_attentions(model, fused_attention), "attentions in place": direct}
    if vocab_size:
        add_shortlist(model, vocab_size)
        drop_unread_inputs(model)
    return {name: count for name, count in sites.items() if count}


def _attend(op: Builder, reading: Reading, qkv: list[ir.Value], mask: ir.Value | None, lengths: ir.Value) -> ir.Value:
    """It applies no scale. Only its fused kernel skips the keys past the lengths, so fp32 keeps the Slice."""
    q, *caches = qkv
    q = op("Mul", q, np.array(reading.settings["scale"], reading.dtype.numpy()))
    kind = {"causal_kind": "lower_right"} if reading.causal else {}
    return op("TRT_Attention", q, *caches, mask, None, op("Cast", lengths, to=ir.DataType.INT32), **kind)


def restore_side_by_side(model: ir.Model) -> None:
    """TensorRT-RTX 1.7 cannot build two products of one input that have biases and int8 weights in groups.

    It is given the weights that their codes stand for.
    """
    sites = [x for x in matmuls_of(model) if x.bits == 8 and x.block and x.bias is not None and not x.transposed]
    readers = Counter(site.x for site in sites)
    shared = [site for site in sites if readers[site.x] > 1]
    for site in shared:
        codes, scales = map(array_of, site.weights)
        restored = codes * scales.repeat(site.block or 1, 0)[: len(codes)]
        site.product.replace_input_with(1, add_weight(model.graph, f"{site.weights[0].name}.restored", restored))
    if shared:
        tidy(model)


def count_in_fp32(model: ir.Model) -> None:
    """TensorRT documents CumSum only for floats, which count a mask's places exactly up to 2**24."""
    for node in nodes_of(model, "CumSum"):
        x, axis = inputs_of(node)
        cast = made_by(x, "Cast")
        if cast and inputs_of(cast)[0].dtype == ir.DataType.BOOL and x.dtype in (ir.DataType.INT32, ir.DataType.INT64):
            op = Builder()
            counts = op("CumSum", op("Cast", inputs_of(cast)[0], to=ir.DataType.FLOAT), axis, **node.attributes)
            op.replace(node, [op("Cast", counts, to=x.dtype)])


def mark_attentions(model: ir.Model, fused: bool) -> int:
    """TensorRT fuses attention only in half precision, and fails on any other unless it may decompose it.

    A node left unmarked makes a build that succeeds a proof that the fused kernel was taken.
    """
    count = 0
    for node in nodes_of(model, "Attention"):
        if fused and inputs_of(node)[0].dtype in _HALF:
            count += 1
        else:
            node.attributes.add(ir.AttrInt64("TRT_decomposable", 1))
    return count


def insert_plugin(model: ir.Model) -> int:
    """Concat, Transpose, grouped Conv, Transpose and Gather -> the plugin's one kernel."""
    sites = [node for node in nodes_of(model, "CausalConv", DOMAIN) if attributes_of(node)["groups"] > 1]
    for node in sites:
        x, state, counts, weight, *given = inputs_of(node)
        by_tap = np.ascontiguousarray(array_of(weight)[:, 0].T)
        taps = add_weight(model.graph, f"{weight.name}.by_tap", by_tap)
        bias = given[0] if given else add_weight(model.graph, f"{weight.name}.zeros", np.zeros_like(by_tap[0]))
        op = Builder()
        results = op.many(
            f"{NAMESPACE}::{NAME}",
            2,
            *(x, state, op("Cast", counts, to=ir.DataType.INT32), taps, bias),
            plugin_namespace=NAMESPACE,
            aot=1,
        )
        op.replace(node, results)
    return len(sites)
