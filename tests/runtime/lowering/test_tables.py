"""A quantised table is stored so that a lookup dequantises only its own rows."""

import numpy as np
import onnx_ir as ir
import pytest

from mdha.runtime import load
from mdha.runtime.backends.onnx import open_session, session_options
from mdha.runtime.graph.editing import Builder, add_weight, made_by, nodes_of, tidy
from mdha.runtime.graph.tables import dequantise_first, dequantise_last
from mdha.runtime.lowering.integer import fuse_integer_products, gather_integer_rows
from tests.runtime.backends.test_cuda_provider import tied
from tests.support.bundles import graph_of


@pytest.mark.parametrize("width, block", [(64, 32), (24, None)])
def test_each_form_gives_the_same_bits(tmp_path, width, block):
    random, op, ids = np.random.default_rng(0), Builder(), np.array([[3, 0, 9], [9, 9, 1]])
    codes = random.integers(-127, 128, (10, width)).astype(np.int8)
    scales = np.float32(random.uniform(0.1, 1, (10, width // block) if block else 10))
    table = codes * (scales.repeat(block, 1) if block else scales[:, None])
    graph = ir.Graph([ir.val("ids", ir.DataType.INT64, [2, 3])], [], nodes=[], opset_imports={"": 24}, name="g")
    stored = add_weight(graph, "codes", codes), add_weight(graph, "scales", scales)
    layout = {"axis": 1, "block_size": block} if block else {"axis": 0}
    rows = op("Gather", op("DequantizeLinear", *stored, **layout), graph.inputs[0])
    turned = op("Transpose", op("DequantizeLinear", *stored, **layout), perm=[1, 0])
    graph.outputs.extend([rows, op("MatMul", rows, turned), turned])
    op.name_nodes("table")
    graph.extend(op.nodes)
    for value in graph.outputs:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    model = ir.Model(graph, ir_version=11)

    def check(last_op):
        tidy(model)
        session = open_session(model, session_options(model, tmp_path, 1), ["CPUExecutionProvider"])
        found, _, whole = session.run(None, {"ids": ids})
        assert made_by(graph.outputs[0], last_op) and (found == table[ids]).all() and (whole == table.T).all()

    dequantise_last(rows.producer())
    dequantise_last(turned.producer())
    check("DequantizeLinear")
    dequantise_first(model)
    check("Gather")
    assert fuse_integer_products(model) == gather_integer_rows(model) == 1
    check("Reshape" if block else "Slice")


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_tied_table_is_dequantised_whole_only_for_the_head_and_stays_on_the_tuned_kernels(exported, precision):
    path = tied(exported, precision).path
    for node in nodes_of(graph_of(path), "DequantizeLinear"):
        readers = {reader.op_type for reader in node.outputs[0].consumers()}
        assert made_by(node.inputs[0], "Gather") or readers == {"MatMul"}
    with load(path, "cpu", threads=1) as model:
        rewrites = model.engine.backend.rewrites
    # Our kernels read the tied table's rows from the head's matrix. The other lookup is that of the positions.
    assert rewrites["integer products"] == 5 and rewrites["integer lookups"] == 2 - rewrites.get("packed steps", 0)
