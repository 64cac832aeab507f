"""Rewrites for TensorRT. The grouped Conv and the in-place TensorScatter stay as they are."""

import numpy as np
import onnx_ir as ir

from mdha.plugins.causal_conv import NAME, NAMESPACE

from .composites import DOMAIN, expand, lift
from .editing import Builder, add_weight, array_of, attributes_of, inputs_of, nodes_of


def lower_for_tensorrt(model: ir.Model, plugin: bool, fused_attention: bool) -> dict[str, int]:
    sites = {}
    if plugin:
        lift(model)
        sites["plugin convolutions"] = insert_plugin(model)
        expand(model)
    fused = mark_attentions(model, fused_attention)
    return {name: count for name, count in (sites | {"fused attentions": fused}).items() if count}


def mark_attentions(model: ir.Model, fused: bool) -> int:
    """TensorRT fuses attention only in half precision, and fails on any other unless it may decompose it.

    A node left unmarked makes a build that succeeds a proof that the fused kernel was taken.
    """
    count = 0
    for node in nodes_of(model, "Attention"):
        if fused and inputs_of(node)[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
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
