"""One graph out of several, with `If` nodes that choose by the inputs' shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.errors import InputError
from mdha.runtime.graph.editing import Builder, tidy

from ..capture.guards import evaluate
from .branches import Branch, Branches
from .refusing import renumber
from .regions import Region

UNEVEN = "mdha.uneven"
"""In the `meta` of a joined graph whose branches give an output different sizes: which, and where."""


def joined(branches: Branches) -> ir.Model:
    main, *others = branches.found
    if not others:
        return main.model
    for branch in branches.found if branches.checks else ():
        renumber(branch.model, branch.checks, branches.checks)
    old, op = main.model.graph, Builder()
    inputs = [ir.Value(name=x.name, type=x.type, shape=x.shape) for x in old.inputs]
    sizes = sizes_of(inputs, op)
    results = [ir.Value(name=x.name, type=x.type, shape=x.shape) for x in old.outputs]
    uneven = None
    for branch in others:
        for result, value in zip(results, branch.model.graph.outputs, strict=True):
            ours, theirs = result.shape or ir.Shape([]), value.shape or ir.Shape([])
            if value.type != result.type or len(ours) != len(theirs):
                raise InputError(
                    f"{result.name} has another rank or type where {branches.reason(branch.regions[0].sizes)}; "
                    "make it the same at every shape (squeeze() needs a dim), or leave the axis out of dynamic_axes"
                )
            pinned = branch.regions[0].pinned()
            single = [axis for axis in pinned if branch.regions[0].sizes[axis] == 1]
            if any(a != b and str(a) not in single for a, b in zip(ours, theirs, strict=True)):
                uneven = uneven or f"{result.name} has another shape where {branches.reason(branch.regions[0].sizes)}"
            result.shape = ir.Shape(
                [a if a == b or str(a) in pinned else None for a, b in zip(ours, theirs, strict=True)]
            )
    graph = ir.Graph(inputs, results, nodes=[], name=old.name, opset_imports=old.opset_imports)
    graph.meta[UNEVEN] = uneven
    rest = _subgraph(main, graph, "branch_0")
    for number, branch in enumerate(others, 1):
        chosen = inside_any(branch.regions, sizes, op)
        arms = {"then_branch": _subgraph(branch, graph, f"branch_{number}"), "else_branch": rest}
        last = branch is others[-1]
        outputs = results if last else [ir.Value(name=f"choice_{number}/{x.name}", type=x.type) for x in results]
        choice = ir.node("If", [chosen], arms, outputs=outputs, name=f"choice_{number}")
        if not last:
            rest = ir.Graph([], outputs, nodes=[choice], name=f"choice_{number}")
    op.name_nodes("shapes")
    graph.extend([*op.nodes, choice])
    main.model.graph = graph
    tidy(main.model)
    return main.model


def sizes_of(inputs: Sequence[ir.Value], op: Builder) -> dict[str, ir.Value]:
    return {
        str(axis): op("Cast", op("Gather", op("Shape", x), index), to=ir.DataType.DOUBLE)
        for x in inputs
        for index, axis in enumerate(x.shape or ())
        if not isinstance(axis, int)
    }


def inside_any(regions: Sequence[Region], sizes: dict[str, ir.Value], op: Builder) -> Any:
    tests = [[evaluate(x.expr, sizes, op) for x in region.conditions] for region in regions]
    inside = [functools.reduce(functools.partial(op, "And"), [np.True_, *each]) for each in tests]
    return functools.reduce(functools.partial(op, "Or"), [np.False_, *inside])


def _subgraph(branch: Branch, outer: ir.Graph, name: str) -> ir.Graph:
    """Its inputs and weights become those of `outer`, where equal weights are one."""
    graph = branch.model.graph
    for node in graph.all_nodes():
        node.name = f"{name}/{node.name}"
        for value in node.outputs:
            value.name = f"{name}/{value.name}"
    ir.convenience.replace_all_uses_with(list(graph.inputs), list(outer.inputs))
    graph.inputs.clear()
    for key, value in list(graph.initializers.items()):
        del graph.initializers[key]
        known = outer.initializers.get(key)
        if known is not None and _equal(known, value):
            value.replace_all_uses_with(known)
        else:
            value.name = key if known is None else f"{name}/{key}"
            outer.register_initializer(value)
    graph.name = name
    return graph


def _equal(a: ir.Value, b: ir.Value) -> bool:
    assert a.const_value is not None and b.const_value is not None
    return a.dtype == b.dtype and np.array_equal(a.const_value.numpy(), b.const_value.numpy())
