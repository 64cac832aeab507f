from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import ShapeInferencePass

from mdha import BackendError
from mdha.export import build
from mdha.export.tensorrt.contract import check_contract, departures
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import Builder, nodes_of
from tests.support import models
from tests.support.bundles import copied, edited

T = ir.DataType
INT4, FP8 = ml_dtypes.int4, ml_dtypes.float8_e4m3fn


def notes_of(write, precision="fp16", target="cpu"):
    """`write(op, given)` makes the nodes. `given(*shape, dtype=)` is a new input."""
    op, inputs = Builder(), []

    def given(*shape, dtype=T.FLOAT16):
        inputs.append(ir.val(f"x{len(inputs)}", dtype, shape))
        return inputs[-1]

    result = write(op, given)
    op.name_nodes("layer")
    model = ir.Model(ir.Graph(inputs, [result], nodes=op.nodes, opset_imports={"": 24}), ir_version=12)
    ShapeInferencePass(strict_mode=False)(model)
    return departures(model, SimpleNamespace(precision=precision, target=target), "model.onnx")


def weight(op, dtype, width=256, group=0, zero=None, scale=1):
    scales = np.full((-(-width // group), 8) if group else 8, scale, np.float16)
    zeros = None if zero is None else np.full(scales.shape, zero, dtype)
    layout = {"axis": 0, "block_size": group} if group else {"axis": 1}
    return op("DequantizeLinear", np.ones((width, 8), dtype), scales, zeros, **layout)


def quantised(op, x, dtype, shape=()):
    pair = np.ones(shape, np.float16), np.zeros(shape, dtype)
    return op("DequantizeLinear", op("QuantizeLinear", x, *pair), *pair)


def wide_product(op, x, y):
    return op("MatMul", op("Cast", x, to=T.FLOAT), op("Cast", y, to=T.FLOAT))


def attention(op, given, *rest, keys="window", dtype=T.FLOAT16, **attributes):
    query, key = given(1, 2, "length", 8, dtype=dtype), given(1, 2, keys, 8, dtype=dtype)
    return op("Attention", query, key, key, *rest, **attributes)


def scatter(op, given, capacity=16, **attributes):
    return op("TensorScatter", given(1, 2, capacity, 8), given(1, 2, 1, 8), given(1, dtype=T.INT64), **attributes)


DOCUMENTED = {
    "an fp32 sum": lambda op, x: wide_product(op, x(1, 8), x(8, 8)),
    "int4 by 64": lambda op, x: wide_product(op, x(1, 256), weight(op, INT4, group=64)),
    "int4 by 128": lambda op, x: wide_product(op, x(1, 256), weight(op, INT4, group=128, zero=0)),
    "int8 on both": lambda op, x: op("MatMul", quantised(op, x(1, 256), np.int8), weight(op, np.int8)),
    "fp8 on both": lambda op, x: op("MatMul", quantised(op, x(1, 256), FP8), weight(op, FP8)),
    "a mask": lambda op, x: attention(op, x, x(1, 1, "length", "window", dtype=T.BOOL), softcap=0.0),
    "is_causal with no cache": lambda op, x: attention(op, x, keys="length", is_causal=1),
    "a cache in place": scatter,
    "a choice": lambda op, x: op("Where", x(4, dtype=T.BOOL), x(4), x(4)),
    "computed constant axes": lambda op, x: op("ReduceSum", x(4, 4), op("Neg", [1])),
}
DEPARTURES = {
    "the operator Det": lambda op, x: op("Det", x(4, 4)),
    "the operator Gelu": lambda op, x: op("com.microsoft::Gelu", x(4, 4)),
    "CumSum in int64": lambda op, x: op("CumSum", x(4, dtype=T.INT64), 0),
    "Cast in int16": lambda op, x: op("Cast", x(4), to=T.INT16),
    "Add in float64, and computes it in float32": lambda op, x: op("Add", *[x(4, dtype=T.DOUBLE)] * 2),
    "axes computed at run time": lambda op, x: op("ReduceSum", x(4, 4), x(1, dtype=T.INT64)),
    "k above 3840": lambda op, x: op.many("TopK", 2, x(5000), [4000])[0],
    "mode=cubic": lambda op, x: op("Resize", x(1, 1, 4, 4), None, None, [1, 1, 8, 8], mode="cubic"),
    "MaxPool with dilations": lambda op, x: op("MaxPool", x(1, 1, 8, 8), kernel_shape=[2, 2], dilations=[1, 2]),
    "a second output": lambda op, x: op.many("LayerNormalization", 2, x(4, 4), x(4))[1],
    "mode=circular": lambda op, x: scatter(op, x, mode="circular"),
    "no fixed capacity": lambda op, x: scatter(op, x, "capacity"),
    "not an input and an output": lambda op, x: op("Relu", scatter(op, x)),
    "softcap=30": lambda op, x: attention(op, x, softcap=30.0),
    "past_key": lambda op, x: attention(op, x, None, x(1, 2, 4, 8), x(1, 2, 4, 8)),
    "drops Attention's nonpad_kv_seqlen": lambda op, x: attention(op, x, None, None, None, x(1, dtype=T.INT64)),
    "aligns is_causal": lambda op, x: attention(op, x, is_causal=1),
    "both a mask and is_causal": lambda op, x: attention(op, x, x(1, 1, "length", "window"), is_causal=1),
    "2D mask": lambda op, x: attention(op, x, x("length", "window")),
    "over batch and heads only": lambda op, x: attention(op, x, x(1, 1, 1, "window")),
    "3D input": lambda op, x: op("Attention", *[x(1, 4, 16)] * 3, q_num_heads=2, kv_num_heads=2),
    "no fused kernel": lambda op, x: attention(op, x, dtype=T.FLOAT),
    "may sum a float16 product in float16": lambda op, x: op("MatMul", x(1, 8), x(8, 8)),
    "64 or 128, not 32": lambda op, x: wide_product(op, x(1, 256), weight(op, INT4, group=32)),
    "64 does not divide 96": lambda op, x: wide_product(op, x(1, 96), weight(op, INT4, 96, 64)),
    "only for matrix products": lambda op, x: op("Gather", weight(op, INT4, group=64), x(1, dtype=T.INT64)),
    "int8 with scales by group": lambda op, x: op(
        "MatMul", quantised(op, x(1, 256), np.int8), weight(op, np.int8, group=64)
    ),
    "int8 products only with quantised": lambda op, x: wide_product(op, x(1, 256), weight(op, np.int8)),
    "fp8 products only with quantised": lambda op, x: wide_product(op, x(1, 256), weight(op, FP8)),
    "DequantizeLinear in uint4": lambda op, x: wide_product(op, x(1, 256), weight(op, ml_dtypes.uint4, group=64)),
    "no zero point but 0": lambda op, x: wide_product(op, x(1, 256), weight(op, INT4, group=64, zero=3)),
    "positive scales": lambda op, x: wide_product(op, x(1, 256), weight(op, INT4, group=64, scale=-1)),
    "one scale for a whole activation": lambda op, x: quantised(op, x(1, 256), np.int8, 256),
}


@pytest.mark.parametrize("case", DOCUMENTED)
def test_what_tensorrt_documents_draws_no_warning(case):
    assert notes_of(DOCUMENTED[case]) == []


@pytest.mark.parametrize("problem", DEPARTURES)
def test_a_departure_draws_one_warning_with_its_node_and_advice(problem):
    *warnings, advice = notes_of(DEPARTURES[problem])
    assert all("'layer/" in warning for warning in warnings) and advice.startswith("advice: ")
    assert problem in warnings[-1] and len(warnings) == 1 + ("uint4" in problem)  # The Constant that holds them too.


def test_the_target_is_advised_only_to_a_bundle_that_lacks_it():
    write = DEPARTURES["no fused kernel"]
    assert "--target tensorrt --precision int4" in notes_of(write, "int4")[-1]
    assert len(notes_of(write, "int4", "tensorrt")) == 1 and notes_of(write, "fp32") == []


def test_our_own_graph_is_within_the_contract(tiny):
    assert check_contract(open_bundle(tiny.path), plugin=False) == []
    assert check_contract(open_bundle(tiny.path), plugin=True) == []


def test_so_is_an_encoders_count_of_positions(exported):
    bundle = open_bundle(exported("one-layer encoder", lambda: models.encoder(layers=1)).path)
    assert list(nodes_of(bundle.read_graph("model"), "CumSum")) and check_contract(bundle, plugin=False) == []


def test_a_released_int8_bundle_builds_with_warnings_that_a_reuse_repeats(tmp_path):
    path = copied(Path(__file__).parents[2] / "released/format-1/bundle", tmp_path / "b")
    built = build(path, archs=["NVIDIA L4"])
    assert "sm89" in built.paths[0].name and build(path, archs=["sm89"]).notes == built.notes
    for words in ("scales by group", "weight-only", "no fused kernel", "--target tensorrt --precision int8"):
        assert words in "\n".join(built.notes)


@pytest.mark.slow
def test_a_failed_build_tells_of_every_undocumented_node(tiny, tmp_path):
    def change(model):
        for node, op_type in zip(nodes_of(model, "Relu"), ("Det", "Unique"), strict=True):
            node.op_type = op_type

    with pytest.raises(BackendError, match=r"operator Det: .*operator Unique: "):
        build(edited(tiny.path, tmp_path / "b", change).path)
