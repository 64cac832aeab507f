import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt
import torch
from torch import nn

from mdha import InputError, ParityError
from mdha.export import assert_parity, build, export
from mdha.export.quantization import quantize
from mdha.export.tensorrt.network import parse_graph
from mdha.runtime import load
from mdha.runtime.backends.tensorrt.records import read_records
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import array_of, nodes_of
from tests.support import models
from tests.support.bundles import graph_of
from tests.support.fake_tensorrt import LOGGER
from tests.support.models import close, full_pass, ids

T = ir.DataType
TYPES = {  # of the stored weights, and of the products
    "fp16": (T.FLOAT16, T.FLOAT16),
    "bf16": (T.BFLOAT16, T.BFLOAT16),
    "fp8": (T.FLOAT8E4M3FN, T.FLOAT16),
    "int8": (T.INT8, T.FLOAT),
    "int4": (T.INT4, T.FLOAT),
}


@pytest.fixture
def reduced(exported):
    return lambda precision: exported(precision, lambda: models.decoder(width=256), precision=precision)


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.slow
def test_the_precision_is_in_the_graph_and_in_a_real_engine(reduced, exported, precision):
    made, (stored, computed) = reduced(precision), TYPES[precision]
    model = graph_of(made.path)
    weights = sorted((value.const_value for value in model.graph.initializers.values()), key=lambda x: x.size)
    assert weights[-1].dtype == stored and {node.domain for node in model.graph} == {""}
    assert all(x.inputs[1].is_initializer() and x.inputs[1].dtype == computed for x in nodes_of(model, "Conv"))
    assert all(node.inputs[0].dtype == T.FLOAT for node in nodes_of(model, "LayerNormalization"))
    assert set(made.report.backends.values()) == {"run" if computed == T.FLOAT else "simulated"}

    bundle = open_bundle(made.path)
    parsed = parse_graph(trt, LOGGER, bundle, "model", plugin=False)
    products = {x.get_output(0).dtype for x in parsed.network if x.type == trt.LayerType.MATRIX_MULTIPLY}
    assert products == {trt.float32}  # Casts around a half-precision product ask for an fp32 sum.
    (plan,), (wide,) = (build(x.path, archs=["sm89"]).paths for x in (made, reduced("fp32")))
    assert plan.stat().st_size < wide.stat().st_size
    assert read_records(bundle)[0].rewrites.get("fused attentions") == (None if computed == T.FLOAT else 2)


@pytest.mark.parametrize(
    "precision, backend",
    [
        *(pytest.param(name, "tensorrt stand-in", marks=pytest.mark.slow) for name in TYPES),
        *(pytest.param(name, "tensorrt", marks=pytest.mark.gpu) for name in TYPES),
    ],
)
def test_tensorrt_is_held_to_the_canonical_graphs_results(reduced, prepare, precision, backend):
    report = assert_parity(path := reduced(precision).path, backend=prepare(path, backend))
    against = {x.tolerance for x in report.measurements if (x.backend, x.reference) == ("tensorrt", "canonical")}
    assert against == {report.tolerances["lowering"]}


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("backend", ["cpu", "cpu with stock kernels"])
def test_a_row_never_depends_on_its_neighbours(reduced, prepare, precision, backend):
    assert_parity(reduced(precision).path, backend=prepare(reduced(precision).path, backend), threads=1)
    with load(reduced(precision).path, "cpu", threads=1) as model:
        pool, results = model.engine.pool, []
        assert ("integer products" in model.engine.backend.rewrites) == precision.startswith("int")
        for other in (1, 2):
            slots = [pool.acquire(), pool.acquire()]
            pool.step(slots, [ids(5), ids(9, other)])
            for state in pool.buffers.whole:  # The neighbour's activations become huge.
                view = state.used(slots[1])
                pool.backend.memory.upload(view, np.full(view.size // 4, 100.0**other, np.float32))
            results.append(pool.step(slots, [[3], [other]])[0]["logits"][0])
        with model.sequence() as alone:
            alone.feed(ids(5))
            close(alone.feed([3]), results[0], 0.1 if precision == "bf16" else 0.02)
    assert np.array_equal(*results)


def overflowing():
    """One squared ReLU takes 300, and one residual channel stands near 400."""
    model = models.decoder()
    with torch.no_grad():
        model.layers[1].feed_forward.up.bias[0] = 300
        model.layers[1].feed_forward.down.weight[:, 0] *= 1e-4
        model.positions.weight[:, 0] = 400
    return model


def test_a_layer_that_overflows_fp16_stays_wide_and_says_so(tmp_path):
    report = export(model := overflowing(), tmp_path / "b", "fp16")
    assert [note.split()[0] for note in report.notes if "stays in fp32" in note] == ["layers.1.feed_forward"]
    with load(tmp_path / "b", "cpu") as loaded:
        close(loaded.logits(ids(9)), full_pass(model, ids(9)), 0.01)


def test_the_emulation_sees_overflow_and_names_the_layer(tmp_path, monkeypatch):
    monkeypatch.setattr("mdha.export.quantization.half_precision.FP16_LIMIT", np.inf)
    with pytest.raises(ParityError, match="layer 1, feed-forward"):
        export(overflowing(), tmp_path / "b", "fp16")


class Masked(nn.Module):
    """Scores near -100 under a mask constant that fp16 cannot hold, and a norm written out by hand."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, x, padding):
        h = self.inner(x)
        scores = (h @ h.mT / 32 - 100).masked_fill(padding[:, None], -1e12)
        h = scores.softmax(-1) @ h + 400 * (torch.arange(32) == 0)
        return self.head((h * (h * h).mean(-1, keepdim=True).rsqrt()).mean(1))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_users_masks_and_norms_stay_safe(tmp_path, precision):
    example = {"x": torch.randn(2, 6, 32), "padding": torch.arange(6) >= torch.tensor([[6], [3]])}
    export(models.randomised(Masked()), tmp_path / "b", precision, example_inputs=example, max_length=16)
    stored = [x for x in graph_of(tmp_path / "b").graph.initializers.values() if x.dtype == TYPES[precision][0]]
    assert len(stored) >= 2 and all(np.isfinite(array_of(value)).all() for value in stored)


@pytest.mark.parametrize("overshoots", [False, True])
def test_the_sensitive_matrix_is_found_by_measurement(tmp_path, monkeypatch, overshoots):
    if overshoots:  # The matrix goes to int8, and then to floats. As if the costs then said that three others must too.
        counts = iter([1, 4])
        monkeypatch.setattr(quantize, "_costliest", lambda x, *_: sorted(x, key=lambda m: -x[m][0])[: next(counts)])
    model = models.decoder(width=64)
    with torch.no_grad():  # Each block of one matrix gets a huge weight on an input that is always zero.
        model.layers[0].feed_forward.up.bias[::32] = -1e3
        model.layers[0].feed_forward.down.weight[:, ::32] = 64  # Smoothing takes at most a factor of 16.
    report = export(model, tmp_path / "b", "int4")
    assert report.notes[-1] == "kept wider, by measurement: layers.0.feed_forward.down"


def test_large_channels_that_follow_no_norm_cost_int8_nothing(tmp_path):
    def error(size):
        model = models.decoder(width=64, layers=1)
        with torch.no_grad():  # One input of each group is nearly constant, and hardly counts.
            model.layers[0].feed_forward.up.bias[::64] = size
            model.layers[0].feed_forward.down.weight[:, ::64] *= 1e-3
        assert not any("wider" in note for note in export(model, tmp_path / "b", "int8").notes)
        with load(tmp_path / "b", "cpu") as loaded:
            return np.std(loaded.logits(ids(40)) - full_pass(model, ids(40)))

    assert error(40) < 1.3 * error(0)


def test_a_matrix_whose_inputs_int8_cannot_hold_is_kept_in_fp16(tmp_path, prepare):
    model = models.decoder(width=64, layers=1)
    with torch.no_grad():  # Two inputs of each group are huge for some tokens, and cancel. No weight rounds badly.
        up, down = model.layers[0].feed_forward.up, model.layers[0].feed_forward.down
        up.weight[::64] *= 30
        up.weight[1::64], up.bias[1::64], down.weight[:, 1::64] = up.weight[::64], up.bias[::64], -down.weight[:, ::64]
    report = export(model, path := tmp_path / "b", "int8")
    assert "kept wider, by measurement: layers.0.feed_forward.down" in report.notes
    assert [x.shape for x in graph_of(path).graph.initializers.values() if x.dtype == T.FLOAT16] == [
        down.weight.T.shape
    ]
    for backend in ("cpu", "cpu with stock kernels"):
        with load(path, prepare(path, backend)) as loaded:
            assert not loaded.engine.backend.simulated
            close(loaded.logits(ids(20)), full_pass(model, ids(20)), 0.1)


def test_a_tied_table_whose_rows_are_sensitive_keeps_its_head_in_int8(tmp_path, prepare):
    model = models.decoder(width=64, layers=1, tie_head=True, vocab_size=400)
    with torch.no_grad():  # Sharp attention amplifies the error of its input.
        model.layers[0].attention.qkv.weight[:128] *= 6
    report = export(model, path := tmp_path / "b", "int8")
    assert any("a second table" in note for note in report.notes)
    assert [x.dtype for x in graph_of(path).graph.initializers.values() if x.shape == [400, 64]] == [T.INT8] * 2
    for backend in ("cpu", "cpu with stock kernels"):
        with load(path, prepare(path, backend)) as loaded:
            close(loaded.logits(ids(20)), full_pass(model, ids(20)), 0.15)


def test_a_narrow_miss_gets_a_second_attempt_and_a_wide_one_none(tmp_path):
    model, stages = models.decoder(width=64), []
    worst = max(x.value for x in export(model, tmp_path / "b", "int8").measurements if x.metric == "K/V")
    report = export(model, tmp_path / "b", "int8", tolerances={"state": 0.9 * worst})
    assert any("first attempt" in note for note in report.notes) and assert_parity(tmp_path / "b").passed
    with pytest.raises(ParityError):
        export(
            model, tmp_path / "b", "int8", tolerances={"state": 0.4 * worst}, progress=lambda x, *_: stages.append(x)
        )
    assert stages.count("Finding the weight matrices") == 1


OTHERS = {
    "llama": (lambda: models.decoder(**models.DECODERS["llama-like"]), "fp8"),
    "alibi": (lambda: models.decoder(**models.DECODERS["alibi, taps on q and v"]), "fp16"),
    "odd width": (lambda: models.decoder(width=24, heads=3, tie_head=True, vocab_size=400), "int4"),
    "paired fp16": (models.encoder_decoder, "fp16"),
    "paired int8": (models.encoder_decoder, "int8"),
    "encoder": (lambda: models.encoder(output="embedding"), "bf16"),
    "vision": (lambda: models.vision(attention="convolutional"), "int8"),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow
def test_other_architectures_reduce_build_and_replay(tmp_path, prepare, name):
    make, precision = OTHERS[name]
    assert export(make(), path := tmp_path / "b", precision).passed
    assert "tensorrt" in assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1).backends


@pytest.mark.slow
def test_calibration_takes_the_users_text_or_arrays(tmp_path):
    (tmp_path / "ids.txt").write_text(" ".join(map(str, ids(200))), "utf-16")
    np.savez(tmp_path / "ids.npz", tokens=np.reshape(ids(200, 1), (5, 40)))
    for name in ("ids.txt", "ids.npz"):
        export(models.decoder(layers=1), tmp_path / f"{name}.b", "int8", calibration=tmp_path / name)
    assert len({open_bundle(path).graph_hash for path in tmp_path.glob("*.b")}) == 2
    (tmp_path / "ids.txt").write_text("")
    with pytest.raises(InputError, match="no tokens"):
        export(models.decoder(layers=1), tmp_path / "b", "int8", calibration=tmp_path / "ids.txt")


@pytest.mark.slow
def test_int4_spares_the_first_layer_of_a_deep_model_only(reduced, tmp_path):
    def wide_layers(path):
        weights = graph_of(path).graph.initializers
        return [name.split(".")[1] for name, x in weights.items() if x.dtype == T.INT8 and name.startswith("layers")]

    report = export(models.decoder(layers=16, max_length=16), tmp_path / "b", "int4", tolerances={"kl": 1e3})
    assert wide_layers(tmp_path / "b") == ["0"] * 4 and "the first layer is kept wider than int4" in report.notes
    assert not any("first layer" in note for note in reduced("int4").report.notes)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_rounded_inputs_spare_the_first_layer_of_a_deep_model(precision, tmp_path):
    model, loose = models.decoder(layers=16, max_length=16), {"kl": 1e3, "error": 1e3, "state": 1e3, "top1": 0}
    report = export(model, tmp_path / "b", precision, target="tensorrt", tolerances=loose | {"perplexity": 1e3})
    weights = graph_of(tmp_path / "b").graph.initializers
    rounded = {int(name.split(".")[1]) for name in weights if name.startswith("layers") and name.endswith(".codes")}
    assert rounded == set(range(1, 16)) and f"the first layer is kept wider than {precision}" in report.notes


def test_int4_takes_four_and_a_half_bits_a_weight(reduced):
    weights = {name: x.const_value for name, x in graph_of(reduced("int4").path).graph.initializers.items()}
    narrow = [name for name, x in weights.items() if x.dtype == T.INT4]
    assert narrow and all(8 * weights[x.replace("codes", "scales")].nbytes == weights[x].nbytes for x in narrow)
