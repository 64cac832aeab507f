"""Composite ops: runs of standard operators that node metadata marks as one.

While a graph is being made or rewritten, each is one node in the `mdha` domain. `expand` writes it out for
the canonical graph. `lift` folds it up again, but only where the nodes still are exactly what `expand`
writes, so a lowering can never hide a fault in the canonical graph.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .editing import Builder, attributes_of, take_over, tidy, values_of
from .expansions import EXPANSIONS, Expansion

DOMAIN = "mdha"
MEMBER, CALL = "mdha.composite", "mdha.composite.call"
"""On each node, its composite's name. On the first, JSON with the op, version, inputs and attributes."""

_VERSIONS = dict(sorted(EXPANSIONS))  # The newest of each op.
_RESULT_TYPES = dict.fromkeys(("Equal", "Greater", "Less", "LessOrEqual"), ir.DataType.BOOL)
_RESULT_TYPES |= dict.fromkeys(("ArgMax", "Shape"), ir.DataType.INT64)


def expand(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        op, attributes, version = Builder(), attributes_of(node), _VERSIONS[node.op_type]
        results = EXPANSIONS[node.op_type, version](op, *node.inputs, **attributes)
        inputs = [value.name for value in node.inputs if value]
        for new in op.nodes:
            new.metadata_props[MEMBER] = node.name or ""
            _set_type(new)
        call = {"op": node.op_type, "version": version, "inputs": inputs, "attributes": attributes}
        op.nodes[0].metadata_props[CALL] = json.dumps(call)
        op.replace(node, results)
    tidy(model)


def _set_type(node: ir.Node) -> None:
    """For the passes that ask for a value's precision, without shape inference over the whole graph."""
    settings = attributes_of(node)
    if node.op_type in ("Constant", "Cast"):
        dtype = ir.DataType(settings["to"]) if "to" in settings else settings["value"].dtype
    else:
        like = node.inputs[node.op_type in ("Where", "CastLike")]
        dtype = _RESULT_TYPES.get(node.op_type, like and like.dtype)
    for value in node.outputs if dtype is not None else ():
        value.type = ir.TensorType(dtype)


def lift(model: ir.Model, expansions: Mapping[tuple[str, int], Expansion] = EXPANSIONS) -> None:
    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if MEMBER in node.metadata_props:
            groups[node.metadata_props[MEMBER]].append(node)
    values = values_of(model)
    for name, nodes in groups.items():
        call = json.loads(nodes[0].metadata_props.get(CALL, "{}"))
        if (expansion := expansions.get((call.get("op"), call.get("version")))) is None:
            continue
        kind, inputs, attributes = call["op"], call["inputs"], call["attributes"]
        model_nodes = Builder()
        results = expansion(model_nodes, *(ir.Value(name=x) for x in inputs), **attributes)
        if _signature(model_nodes.nodes) != _signature(nodes):
            continue
        pairs = zip(_outputs(model_nodes.nodes), _outputs(nodes), strict=True)
        actual = dict(pairs)
        outputs = [actual.pop(result) for result in results]
        if any(v.is_graph_output() or not set(v.consumers()) <= set(nodes) for v in actual.values()):
            continue
        op = Builder()
        lifted = op.many(f"{DOMAIN}::{kind}", len(outputs), *(values[x] for x in inputs), **attributes)
        op.insert_before(nodes[-1], name)
        op.nodes[0].name = name
        take_over(outputs, lifted)
        values.update({value.name or "": value for value in lifted})
        model.graph.remove(nodes, safe=True)


def _outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def _signature(nodes: Sequence[ir.Node]) -> list[Any]:
    """What the nodes compute, without the names of their inner values."""
    inner = {value: index for index, value in enumerate(_outputs(nodes))}

    def plain(value: Any) -> Any:
        if isinstance(value, ir.TensorProtocol):
            return value.dtype, value.numpy().tolist()
        return np.float32(value) if isinstance(value, float) else value

    return [
        (
            node.op_identifier(),
            [x and inner.get(x, x.name) for x in node.inputs],
            {name: plain(value) for name, value in attributes_of(node).items()},
        )
        for node in nodes
    ]
