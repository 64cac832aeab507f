"""Rewrites for TensorRT. The grouped Conv and the in-place TensorScatter stay as they are."""

from collections import Counter
from typing import Literal

import numpy as np
import onnx_ir as ir

from mdha.plugins.causal_conv import NAME, NAMESPACE

from ...graph.composites import DOMAIN, expand, lift
from ...graph.editing import Builder, add_weight, array_of, attributes_of, inputs_of, made_by, nodes_of, tidy
from ..matmuls import matmuls_of
from .accumulation import sum_in_fp32
from .careful import SUMMING, compute_in_fp32, decompose_attention
from .in_place import drop_unread_inputs
from .integers import widen_integers
from .shortlist import add_shortlist
from .substitutes import even_out_branches, substitute_operators

Form = Literal["fused in fp32", "fused", "decomposed", "wide sums", "separate products"]
"""Fastest first. The last is the graph of "wide sums", which the builder is told to merge no products of."""
BUILDER_ENVIRONMENT: dict[Form, dict[str, str]] = {"separate products": {"__LUNOWUD": "-peep:fc_h_fusion=off"}}
"""What NVIDIA's TensorRT-Edge-LLM sets, so that products of one input are not merged."""
_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def lower_for_tensorrt(model: ir.Model, plugin: bool, form: Form = "fused", vocab_size: int = 0) -> dict[str, int]:
    """A step has a `vocab_size`. Returns how often each rewrite applied.

    Attention keeps its explicit mask over a slice of the cache. Given the whole cache and each row's length instead,
    TensorRT 11.1 and 11.2 attend past that length.
    """
    lift(model)
    sites = {"plugin convolutions": insert_plugin(model) if plugin else 0, "sparse experts": gather_experts(model)}
    expand(model)
    restore_side_by_side(model)
    sites |= {"widened integers": widen_integers(model), "substituted operators": substitute_operators(model)}
    even_out_branches(model)
    sum_in_fp32(model)
    count_in_fp32(model)
    if form in ("wide sums", "separate products"):
        compute_in_fp32(model, SUMMING)
    fused = form in ("fused in fp32", "fused")
    attentions = [node for node in model.graph.all_nodes() if node.op_type == "Attention"]
    # TensorRT-RTX 1.7 cannot build the operator in a branch of an If.
    decompose_attention([x for x in attentions if not fused or x.graph is not model.graph], form != "decomposed")
    sites["fused attentions"] = mark_attentions(model, fused)
    if form == "fused in fp32":
        compute_in_fp32(model, ("Attention",))
    if form != "fused" or sites["widened integers"]:
        tidy(model)
    if vocab_size:
        add_shortlist(model, vocab_size)
        drop_unread_inputs(model)
    return {name: count for name, count in sites.items() if count}


def gather_experts(model: ir.Model) -> int:
    """A token reads its own experts' weights alone. TensorRT fuses this form, but would copy them for a MatMul."""
    sites = list(nodes_of(model, "Experts", DOMAIN))
    for node in sites:
        (x, ids, weight), settings, op = inputs_of(node), attributes_of(node), Builder()
        inputs, outputs = settings["inputs"], settings["outputs"]
        chosen = op("Gather", op("Reshape", weight, [settings["count"], outputs, inputs]), ids)
        wide = (op("Cast", y, to=ir.DataType.FLOAT) for y in (chosen, op("Reshape", x, [0, 0, -1, 1, inputs])))
        sums = op("Reshape", op("ReduceSum", op("Mul", *wide), [4], keepdims=0), [0, 0, settings["slots"] * outputs])
        op.replace(node, [op("Cast", sums, to=node.outputs[0].dtype)])
    return len(sites)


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
