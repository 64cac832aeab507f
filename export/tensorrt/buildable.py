"""Refusing, at export, what TensorRT would refuse to build. It needs no TensorRT.

The contract check warns of all that is undocumented. These are the nodes that the parser or the builder rejects.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType as T

from mdha.errors import InputError
from mdha.runtime.backends.tensorrt.records import step_vocabulary
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.bundle.manifest import GraphSpec
from mdha.runtime.graph.editing import attributes_of, inputs_of
from mdha.runtime.lowering.gpu.tensorrt import lower_for_tensorrt

from ..capture.places import PLACE, Place
from ..capture.refusals import described
from ..stateless.if_graph import UNEVEN
from . import operators
from .contract import is_constant

_MOST_AXES = 8


def require_buildable(bundle: Bundle, traced: Iterable[ir.Model]) -> None:
    """`traced` are the graphs as they were written, in the manifest's order. Only they know the source lines."""
    for (graph, spec), original in zip(bundle.manifest.graphs.items(), traced, strict=True):
        if uneven := original.graph.meta.get(UNEVEN):
            raise _refusal(f"{uneven}, and its branches must agree on that")
        model = bundle.read_graph(graph)
        lower_for_tensorrt(model, False, "fused", step_vocabulary(bundle.manifest, graph))
        for node in model.graph.all_nodes():
            if cause := obstacle(node, spec):
                places = {x.name: x.meta.get(PLACE) for x in original.graph.all_nodes()}
                raise _refusal(f"{described(_place(node.name or '', places))} {cause}")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"TensorRT cannot build this model: {cause}; change that, or export without --target tensorrt and use the "
        "cuda back end"
    )


def _place(name: str, places: Mapping[str | None, Place | None]) -> Place | None:
    """A lowering names its nodes after the one that they replace."""
    while name and name not in places:
        name = name.rpartition("/")[0]
    return places.get(name)


def obstacle(node: ir.Node, spec: GraphSpec) -> str | None:
    kind, inputs = node.op_type, inputs_of(node)
    if kind in operators.SIZED_BY_DATA:
        return f"makes a tensor whose size depends on the data ({kind})"
    if kind not in operators.TYPES or kind in operators.NOT_IN_EVERY_PARSER:
        return f"needs the operator {kind}, which TensorRT lacks"
    for value in node.outputs:
        if value.dtype in (T.COMPLEX64, T.COMPLEX128):
            return "computes with complex numbers"
        if value.shape is not None and len(value.shape) > _MOST_AXES:
            return f"makes a tensor of {len(value.shape)} axes, where TensorRT takes {_MOST_AXES}"
    if kind in operators.NO_INTEGERS and (dtype := node.outputs[0].dtype) and dtype.is_integer():
        return f"needs {kind} on integers"
    if kind == "DequantizeLinear" and inputs[0].dtype not in (None, *operators.TYPES[kind]):
        return f"quantises to {inputs[0].dtype.name.lower()}"
    for key, value in attributes_of(node).items():
        if not _takes(kind, key, value):
            return f"needs {kind} with {key}={value}"
    if kind in operators.ONE_OUTPUT and any(x.uses() or x.is_graph_output() for x in node.outputs[1:]):
        return f"needs the {'indices' if kind == 'MaxPool' else 'second output'} of {kind}"
    if kind in operators.CONSTANT_INPUTS and any(x is not None and not is_constant(x) for x in inputs[1:2]):
        return f"computes the {operators.CONSTANT_INPUTS[kind]} of {kind} at run time"
    if kind == "TopK" and (count := _most_taken(node, spec)) > operators.MOST_TOP_K:
        return f"sorts or picks up to {count} values, where TensorRT takes {operators.MOST_TOP_K} (see --max-length)"
    return None


def _takes(kind: str, key: str, value: Any) -> bool:
    allowed = operators.ATTRIBUTES.get(kind, {}).get(key)
    if allowed is None or (kind, key) in operators.BUILD_ALL_THE_SAME:
        return True
    return set(value if isinstance(value, tuple | list) else [value]) <= allowed


def _most_taken(node: ir.Node, spec: GraphSpec) -> int:
    """A count that is computed at run time may be the whole axis."""
    x, count = inputs_of(node)
    if (stored := ir.convenience.get_const_tensor(count)) is not None:
        return int(stored.numpy().item())
    size = 0 if x.shape is None else x.shape[attributes_of(node).get("axis", -1)]
    return size if isinstance(size, int) else spec.axes.get(size.value, (0, 0))[1]
