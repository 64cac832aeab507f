"""The shapes at which the module raises, as a small graph that the host runs on each request."""

import numpy as np
import onnx_ir as ir

from mdha.runtime.bundle.manifest import REFUSED, GraphSpec, TensorSpec
from mdha.runtime.graph.editing import Builder

from .branches import Branches
from .if_graph import inside_any, sizes_of
from .to_onnx import OPSET, Traced


def shape_preconditions(branches: Branches, specs: list[TensorSpec]) -> Traced | None:
    refusals = branches.refusals()
    if not refusals:
        return None
    op, inputs = Builder(), [ir.val(x.name, ir.DataType.from_numpy(np.dtype(x.dtype)), x.shape) for x in specs]
    sizes = sizes_of(inputs, op)
    failed = [
        op("And", inside_any(regions, sizes, op), op("Not", inside_any(unless, sizes, op)))
        for regions, unless in refusals.values()
    ]
    refused = op("Concat", *(op("Reshape", op("Cast", x, to=ir.DataType.INT32), [1]) for x in failed), axis=0)
    refused.name, refused.type, refused.shape = REFUSED, ir.TensorType(ir.DataType.INT32), ir.Shape([len(failed)])
    op.name_nodes("shapes")
    graph = ir.Graph(inputs, [refused], nodes=op.nodes, name="preconditions", opset_imports={"": OPSET})
    spec = GraphSpec(
        file="preconditions.onnx", inputs=specs, outputs=[], axes=branches.shapes.limits, checks=list(refusals)
    )
    return Traced(ir.Model(graph, ir_version=10), spec)
