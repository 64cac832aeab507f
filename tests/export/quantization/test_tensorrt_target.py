"""`--target tensorrt`: graphs within TensorRT's contract, which build, replay, and are judged by their own rounding."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt
import torch

from mdha import ParityError
from mdha.export import assert_parity, export
from mdha.export.tensorrt.contract import check_contract
from mdha.runtime import load
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.backends.tensorrt.records import read_records
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import attributes_of, made_by, nodes_of
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.parity.check import check, new_report
from mdha.runtime.parity.tolerances import tolerances_for
from tests.export.decoder.decoders import NanoPrimer
from tests.export.decoder.families import tiny
from tests.export.verification.faults import before, change
from tests.export.verification.test_gate import FAULTS, planted
from tests.support import models
from tests.support.bundles import edited, graph_of
from tests.support.fake_tensorrt import replay_of

T = ir.DataType
WEIGHTS = {"fp16": T.FLOAT16, "bf16": T.BFLOAT16, "int8": T.INT8, "fp8": T.FLOAT8E4M3FN, "int4": T.INT4}
DERIVED = {"task": "generate", "example_inputs": {"idx": torch.tensor([models.ids(9, vocab=37)] * 2)}, "max_length": 40}
MODELS = {
    "primer": (lambda: models.decoder(width=64, layers=1), {}),
    "three layers": (lambda: models.decoder(width=64, layers=3), {}),
    "derived nanoGPT": (lambda: models.randomised(NanoPrimer()), DERIVED),
    "derived llama": (lambda: tiny("llama", hidden_size=64, head_dim=32, intermediate_size=128), {"max_length": 40}),
    "alibi": (lambda: models.decoder(width=64, positions="alibi"), {}),
    "encoder-decoder": (lambda: models.encoder_decoder(width=64), {}),
    "encoder": (lambda: models.encoder(width=64, output="embedding"), {}),
    "vision": (lambda: models.vision(width=64, attention="convolutional"), {}),
}


def slow_but(quick, cases):
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in quick)) for case in cases]


@pytest.fixture
def made(exported):
    def bundle(name, precision):
        make, options = MODELS[name]
        return exported(f"{name} {precision}", make, precision=precision, target="tensorrt", max_batch=4, **options)

    return bundle


@pytest.mark.parametrize("precision", WEIGHTS)
def test_the_graph_has_the_forms_that_tensorrt_documents(made, precision):
    path, half = made("primer", precision).path, T.BFLOAT16 if precision == "bf16" else T.FLOAT16
    bundle, model = open_bundle(path), graph_of(path)
    assert check_contract(bundle, plugin=False) == []
    assert {spec.dtype for spec in bundle.manifest.state} == {half.numpy().name}
    assert [node.inputs[0].dtype for node in nodes_of(model, "Attention")] == [half]
    products = list(nodes_of(model, "MatMul"))
    assert len(products) == 5
    for node in products:
        x, weight = (cast.inputs[0] if (cast := made_by(value, "Cast")) else value for value in node.inputs)
        assert node.outputs[0].dtype == T.FLOAT
        restored = made_by(weight, "DequantizeLinear")
        assert (restored.inputs[0] if restored else weight).dtype == WEIGHTS[precision]
        assert not restored or attributes_of(restored).get("block_size") == (64 if precision == "int4" else None)
        rounded = made_by(x, "DequantizeLinear")
        assert (rounded and rounded.inputs[0].dtype) == (WEIGHTS[precision] if precision in ("int8", "fp8") else None)


QUICK = [("primer", "int8"), ("primer", "int4")]


@pytest.mark.parametrize("backend", ["tensorrt stand-in", pytest.param("tensorrt", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name, precision", slow_but(QUICK, [(name, x) for name in MODELS for x in WEIGHTS if name != "three layers"])
)
def test_it_builds_with_fused_attention_and_passes_its_replay(made, prepare, name, precision, backend):
    path = made(name, precision).path
    report = assert_parity(path, backend=prepare(path, backend), threads=1)
    assert {x.tolerance for x in report.measurements if x.reference == "canonical"} == {report.tolerances["lowering"]}
    (record,) = read_records(bundle := open_bundle(path))
    if backend == "tensorrt stand-in":
        assert record.attention["model"] == "fused"
        assert record.notes == []
        layers = [step[1] for step in replay_of(bundle)._steps]
        assert {x.get_output(0).dtype for x in layers if isinstance(x, trt.IMatrixMultiplyLayer)} == {trt.float32}


@pytest.mark.slow
def test_a_width_that_no_group_divides_stays_fp16_and_is_reported(made):
    notes = "\n".join(made("derived nanoGPT", "int4").report.notes)
    assert "33% of the weights outside lookup tables are in int4" in notes
    assert "h.{0,1}.c_attn, h.{0,1}.c_proj, h.{0,1}.c_fc" in notes and "down" not in notes


@pytest.mark.slow
def test_late_positions_are_calibrated(tmp_path):
    """Calibration text has 512 tokens to a row. Past them, this model's inputs would be clipped."""
    model = models.decoder(layers=1, max_length=600)
    with torch.no_grad():
        model.positions.weight[560:, 0] = 50
    report = export(model, tmp_path / "b", "int8", target="tensorrt", max_batch=4)
    assert "100% of the weights outside lookup tables are in int8, and so are their inputs" in report.notes


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4"])
def test_the_tolerance_of_an_engine_comes_from_measured_rounding(made, precision):
    bundle, default = made("primer", precision), tolerances_for(precision, {})
    rounding, limits = open_bundle(bundle.path).manifest.rounding, dict(bundle.report.tolerances)
    assert default.lowering < limits.pop("lowering") == 3 * rounding
    assert limits == {name: getattr(default, name) for name in limits}


def test_the_default_tolerance_would_refuse_a_correct_engine(made, prepare):
    path = made("primer", "int8").path
    with pytest.raises(ParityError, match="failed on tensorrt"):
        assert_parity(path, backend=prepare(path, "tensorrt stand-in"), tolerances={"lowering": 5e-4}, threads=1)


def test_the_self_check_still_refuses_a_wrong_engine(made, prepare, fake_gpu, tmp_path, monkeypatch):
    """In int4 this error is far within the tolerance against the source, so only the measured one can see it."""
    backend = prepare(path := made("primer", "int4").path, "tensorrt stand-in")
    monkeypatch.setenv("MDHA_CACHE", str(tmp_path))
    fake_gpu.trt.fault = lambda call, results: results.update({"logits": 1.02 * results["logits"]})
    with pytest.raises(ParityError, match="will not serve") as raised:
        load(path, backend)
    assert all(x.passed for x in raised.value.report.measurements if x.reference == "source")


def wrong_weight_scale(model):
    product = before(model, "layers.1.projection", "MatMul")
    restored = product.inputs[1].producer()
    while restored.op_type == "Cast" and restored.inputs[0].producer():
        restored = restored.inputs[0].producer()
    index = int(restored.op_type == "DequantizeLinear")
    change(restored, index, lambda x: (x * np.where(np.arange(x.shape[-1]) == 5, 8, 1)).astype(x.dtype))


# These move the results no further than rounding the inputs to 8 bits does. An export sees them before it rounds.
HIDDEN = {"int8": {"wrong_norm_epsilon", "wrong_scale", "feed_forward_bias_dropped"}}
HIDDEN["fp8"] = HIDDEN["int8"] | {"convolution_bias_dropped", "gelu_for_relu"}


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8", "int4"])
@pytest.mark.slow
def test_planted_faults_still_fail(made, precision, tmp_path):
    path, passed = made("three layers", precision).path, set()
    for name in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            if name == "one_wrong_quantisation_scale":
                bundle = edited(path, tmp_path / name, wrong_weight_scale)
            else:
                bundle = planted(path, name, tmp_path / name, patch)
            with closing(CanonicalBackend(bundle, threads=1)) as backend:
                check(backend, load_cases(bundle), report := new_report(bundle.manifest))
        passed |= {name} if report.passed else set()
    assert passed <= HIDDEN.get(precision, set())
