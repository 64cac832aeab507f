"""Making a graph say where PyTorch would raise, in its output `REFUSED`, and stay safe to run there."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mdha.runtime.bundle.manifest import REFUSED
from mdha.runtime.graph.divisions import may_trap, type_of, wrap_overflow
from mdha.runtime.graph.editing import Builder, attributes_of, inputs_of, made_by

from ..capture.places import Place

_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
_FROM_THE_END = re.compile(r"aten\.(_unsafe_)?(index|index_put|select|take)\.")  # Only these take negative indices.
_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def add_refusals(model: ir.Model, checks: Sequence[str], by_shapes: bool) -> list[str]:
    """Returns the causes. The graph's last outputs, which go, say whether each of the module's own `checks` holds.

    With `by_shapes`, indices that follow from shapes alone are checked too.
    """
    op, failures = Builder(), dict[str, list[ir.Value]]()
    for cause, holds in zip(checks, reversed([model.graph.outputs.pop() for _ in checks]), strict=True):
        failures.setdefault(cause, []).append(op("Not", op("Cast", holds, to=ir.DataType.BOOL)))
    for node in list(_following_inputs(model.graph, by_shapes)):
        guard, divides = Builder(), may_trap(node)
        if divides:
            failures.setdefault(f"an integer is divided by zero{_place(node)}", []).append(_safe_divisor(node, guard))
        elif node.op_type in _INDEXING and not is_plain_lookup(node):
            failures.setdefault(f"an index is out of range{_place(node)}", []).append(_safe_indices(node, guard))
        elif node.op_type in _LOSSES:
            failures.setdefault(f"a target is no class{_place(node)}", []).append(_safe_targets(node, guard))
        guard.insert_before(node, f"{node.name}/check")
        if divides:
            wrap_overflow(node)
    if failures:
        counts = [
            functools.reduce(functools.partial(op, "Add"), [_count(op, x) for x in found])
            for found in failures.values()
        ]
        _declare(op("Concat", *counts, axis=0), len(failures), op, model.graph)
    return list(failures)


def renumber(model: ir.Model, own: Sequence[str], causes: Sequence[str]) -> None:
    """Makes a graph whose checks are `own` report on `causes`, which include them."""
    op, found = Builder(), [np.zeros(1, np.int32)]
    if own:
        old = model.graph.outputs.pop()
        old.name = f"{REFUSED}/own"
        found.append(old)  # type: ignore[arg-type]
    places = [own.index(cause) + 1 if cause in own else 0 for cause in causes]
    _declare(op("Gather", op("Concat", *found, axis=0), places), len(causes), op, model.graph, "renumbered")


def is_plain_lookup(node: ir.Node) -> bool:
    """An input's ids in a stored table. The manifest has their bound, which the host checks."""
    if node.op_type != "Gather" or attributes_of(node).get("axis", 0):
        return False
    table, ids = inputs_of(node)
    while copy := made_by(ids, "Identity"):
        ids = copy.inputs[0]
    return bool(table.is_initializer() and ids.is_graph_input())


def _declare(refused: ir.Value, count: int, op: Builder, graph: ir.Graph, scope: str = "checks") -> None:
    refused.name, refused.type, refused.shape = REFUSED, ir.TensorType(_INT32), ir.Shape([count])
    op.name_nodes(scope)
    graph.extend(op.nodes)
    graph.outputs.append(refused)


def _count(op: Builder, failed: ir.Value) -> ir.Value:
    return op("ReduceSum", op("Reshape", op("Cast", failed, to=_INT32), [-1]))


def _following_inputs(graph: ir.Graph, by_shapes: bool) -> Iterator[ir.Node]:
    """The nodes whose second operand depends on the inputs' values, and the divisions whose first does."""
    following = set(graph.inputs)
    for node in graph:
        if following.intersection(node.inputs) and (by_shapes or node.op_type not in ("Shape", "Size")):
            following.update(node.outputs)
            if following.intersection(node.inputs[1:2]) or may_trap(node):
                yield node


def _safe_divisor(node: ir.Node, op: Builder) -> ir.Value:
    divisor = inputs_of(node)[1]
    zero = op("Equal", op("Cast", divisor, to=_INT64), 0)
    safe = op("Add", divisor, op("Cast", zero, to=type_of(node)))
    safe.type = ir.TensorType(type_of(node))
    node.replace_input_with(1, safe)
    return zero


def _safe_indices(node: ir.Node, op: Builder) -> ir.Value:
    data, given = inputs_of(node)[:2]
    indices, shape, settings = op("Cast", given, to=_INT64), op("Shape", data), attributes_of(node)
    if node.op_type.endswith("ND"):
        first = [settings.get("batch_dims", 0)]
        size = op("Slice", shape, first, op("Add", op("Shape", given, start=-1), first))
    else:
        size = op("Gather", shape, settings.get("axis", 0))
    from_the_end = _FROM_THE_END.search(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
    inside = op("And", op("GreaterOrEqual", indices, op("Neg", size) if from_the_end else 0), op("Less", indices, size))
    node.replace_input_with(1, op("Where", inside, indices, 0))
    return op("Not", inside)


def _safe_targets(node: ir.Node, op: Builder) -> ir.Value:
    scores, targets = inputs_of(node)[:2]
    inside = op("And", op("GreaterOrEqual", targets, 0), op("Less", targets, op("Gather", op("Shape", scores), 1)))
    inside = op("Or", inside, op("Equal", targets, attributes_of(node).get("ignore_index", 0)))
    node.replace_input_with(1, op("Where", inside, targets, 0))
    return op("Not", inside)


def _place(node: ir.Node) -> str:
    frames = re.findall(r'File "(.*?)", line (\d+)', node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
    return f" ({Place(frames[-1][0], int(frames[-1][1])).short})" if frames else ""
