"""The contract check: which nodes of a graph lie outside what TensorRT documents.

A build that succeeds does not show that: the parser drops some inputs unread, and builds some quantised forms by
dequantising whole matrices. So the check reads the lowered graph, and its findings go into the engine's notes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import onnx_ir as ir
from onnx_ir import DataType as T

from mdha.plugins.causal_conv import NAMESPACE
from mdha.runtime.backends.tensorrt.records import step_vocabulary
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.graph.editing import array_of, attributes_of, inputs_of, made_by
from mdha.runtime.lowering.gpu.tensorrt import lower_for_tensorrt

from . import operators

Rule = Callable[[ir.Node], Iterator[str]]
INT4_GROUPS = (64, 128)
_PRODUCTS = ("MatMul", "Gemm")
_TRANSPARENT = ("Cast", "Transpose")
_NAMED = 3


def check_contract(bundle: Bundle, plugin: bool) -> list[str]:
    notes = []
    for graph, spec in bundle.manifest.graphs.items():
        model = bundle.read_graph(graph)
        lower_for_tensorrt(model, plugin, "fused", step_vocabulary(bundle.manifest, graph))
        notes += departures(model, bundle.manifest, spec.file)
    return notes


def departures(model: ir.Model, manifest: Manifest, file: str) -> list[str]:
    """One note for each kind of departure, with its nodes, and after them what to do."""
    retarget = f"for a graph made for the GPU, export with --target tensorrt --precision {manifest.precision}"
    precision: list[Rule] = [_quantisation, _accumulation]
    if manifest.precision != "fp32":
        precision.append(_unfused_attention)
    remedies: list[tuple[list[Rule], str | None]] = [
        ([_operator, _restrictions, _attention], "the self-check judges the engine; else use the cuda back end"),
        (precision, retarget if manifest.target == "cpu" else None),
    ]
    notes = []
    for rules, remedy in remedies:
        found: dict[str, list[str]] = defaultdict(list)
        for node in model.graph.all_nodes():
            for problem in dict.fromkeys(problem for rule in rules for problem in rule(node)):
                found[problem].append(repr(node.name or node.outputs[0].name))
        for problem, names in found.items():
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            notes.append(f"warning: {problem}: {', '.join(names[:_NAMED])}{more} in {file}")
        if found and remedy:
            notes.append(f"advice: {remedy}")
    return notes


def _operator(node: ir.Node) -> Iterator[str]:
    if node.domain == NAMESPACE:
        return
    if node.op_type not in operators.TYPES or node.domain:
        yield f"TensorRT does not document the operator {node.op_type}"
        return
    typed = [] if node.op_type in operators.TYPED_BY_RESULT else inputs_of(node)[:1]
    if not typed or node.op_type == "Cast":
        typed += node.outputs[:1]
    for dtype in (value.dtype for value in typed):
        if dtype is not None and dtype not in operators.TYPES[node.op_type]:
            narrowed = ", and computes it in float32" if dtype == T.DOUBLE else ""
            yield f"TensorRT does not document {node.op_type} in {_spelled(dtype)}{narrowed}"


def _restrictions(node: ir.Node) -> Iterator[str]:
    name, inputs, attributes = node.op_type, inputs_of(node), attributes_of(node)
    refusal = f"TensorRT does not document {name} with"
    for key, allowed in operators.ATTRIBUTES.get(name, {}).items():
        value = attributes.get(key, ())
        if not set(value if isinstance(value, tuple | list) else [value]) <= allowed:
            yield f"{refusal} {key}={value}"
    if name in operators.RANKS and inputs[0].shape is not None and len(inputs[0].shape) not in operators.RANKS[name]:
        yield f"{refusal} a {len(inputs[0].shape)}D input"
    if name in operators.CONSTANT_INPUTS and any(x is not None and not is_constant(x) for x in inputs[1:2]):
        yield f"{refusal} its {operators.CONSTANT_INPUTS[name]} computed at run time"
    if name in operators.ONE_OUTPUT and any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        yield f"{refusal} a second output"
    if name == "TopK" and _is_stored(inputs[1]) and array_of(inputs[1]).item() > operators.MOST_TOP_K:
        yield f"{refusal} k above {operators.MOST_TOP_K}"
    if name == "RotaryEmbedding" and any(x is not None and x.dtype not in (None, T.INT64) for x in inputs[3:]):
        yield f"{refusal} positions other than int64"
    if name == "TensorScatter":
        cache = inputs[0]
        if not (cache.is_graph_input() and node.outputs[0].is_graph_output()):
            yield f"{refusal} a cache that is not an input and an output of the graph"
        elif cache.shape is not None and not isinstance(cache.shape[-2], int):
            yield f"{refusal} a cache of no fixed capacity"


def _attention(node: ir.Node) -> Iterator[str]:
    if node.op_type != "Attention":
        return
    query, key = inputs_of(node)[:2]
    mask, past_key, past_value, lengths = [*node.inputs, None, None, None, None][3:7]
    if past_key is not None or past_value is not None:
        yield "TensorRT does not support Attention's past_key and past_value"
    if lengths is not None:
        yield "TensorRT drops Attention's nonpad_kv_seqlen unread"
    rows, columns = (None if value.shape is None else value.shape[-2] for value in (query, key))
    if attributes_of(node).get("is_causal"):
        if mask is not None:
            yield "TensorRT does not take both a mask and is_causal"
        elif rows is None or rows != columns:
            yield "TensorRT aligns is_causal to the first key, which is wrong after cached keys"
    if mask is not None and mask.shape is not None:
        if len(mask.shape) != 4:
            yield f"TensorRT does not document Attention with a {len(mask.shape)}D mask"
        elif any(mask.shape[axis] == 1 and full not in (None, 1) for axis, full in ((2, rows), (3, columns))):
            yield "TensorRT documents broadcasting of Attention's mask over batch and heads only"


def _unfused_attention(node: ir.Node) -> Iterator[str]:
    if node.op_type == "Attention" and inputs_of(node)[0].dtype == T.FLOAT:
        yield "TensorRT has no fused kernel for attention in float32"


def _accumulation(node: ir.Node) -> Iterator[str]:
    """Casts to fp32 around a product ask for an fp32 sum. One of two quantised operands has its own wide sum."""
    if node.op_type in (*_PRODUCTS, "Einsum") and inputs_of(node)[0].dtype == T.FLOAT16 and not _all_quantised(node):
        yield "TensorRT may sum a float16 product in float16"


def _quantisation(node: ir.Node) -> Iterator[str]:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return
    (data, scale), zero = inputs_of(node)[:2], [*node.inputs, None][2]
    if zero is not None and (not _is_stored(zero) or array_of(zero).astype(float).any()):
        yield "TensorRT takes no zero point but 0"
    if not _is_stored(scale):
        if not is_constant(scale):
            yield "TensorRT needs scales that are known at build time"
    elif not (array_of(scale).astype(float) > 0).all():
        yield "TensorRT needs positive scales"
    if node.op_type == "QuantizeLinear":  # Its DequantizeLinear has the same layout.
        return
    if not is_constant(data):
        if data.dtype == T.INT4:
            yield "TensorRT documents int4 for weights only"
        if scale.shape is not None and any(size != 1 for size in scale.shape):
            yield "TensorRT documents one scale for a whole activation tensor"
        return
    readers = list(_readers(node.outputs[0]))
    if data.dtype == T.INT4:
        yield from _int4_layout(node, data)
        if any(reader.op_type not in _PRODUCTS for reader in readers):
            yield "TensorRT documents int4 weights only for matrix products"
    elif data.dtype == T.INT8 and attributes_of(node).get("block_size"):
        yield "TensorRT does not document int8 with scales by group"
    if data.dtype in (T.INT8, T.FLOAT8E4M3FN) and not all(map(_all_quantised, readers)):
        yield f"TensorRT documents {_spelled(data.dtype)} products only with quantised activations, not weight-only"


def _int4_layout(node: ir.Node, weight: ir.Value) -> Iterator[str]:
    group, axis = attributes_of(node).get("block_size", 0), attributes_of(node).get("axis", 1)
    if group not in INT4_GROUPS:
        yield f"TensorRT documents int4 in groups of 64 or 128, not {group or 'whole channels'}"
    if group and weight.shape is not None:
        if axis % len(weight.shape) < len(weight.shape) - 2:
            yield "TensorRT documents int4 groups only along one of the last two axes"
        if isinstance(width := weight.shape[axis], int) and width % group:
            yield f"TensorRT needs int4 groups that divide the width, and {group} does not divide {width}"


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield from _readers(node.outputs[0]) if node.op_type in _TRANSPARENT else [node]


def _all_quantised(node: ir.Node) -> bool:
    def quantised(value: ir.Value | None) -> bool:
        inner = next(filter(None, (made_by(value, kind) for kind in _TRANSPARENT)), None)
        return quantised(inner.inputs[0]) if inner else made_by(value, "DequantizeLinear") is not None

    return all(map(quantised, node.inputs[:2]))


def _is_stored(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def is_constant(value: ir.Value) -> bool:
    """Stored, or computed from stored values alone."""
    pending, seen = [value], {value}
    while pending:
        if not _is_stored(current := pending.pop()):
            if (node := current.producer()) is None:
                return False
            pending += (new := {x for x in node.inputs if x is not None} - seen)
            seen |= new
    return True


def _spelled(dtype: T) -> str:
    return "fp8" if dtype == T.FLOAT8E4M3FN else dtype.numpy().name
