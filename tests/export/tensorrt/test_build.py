import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt

from mdha import BackendError, InputError, ParityError
from mdha.export import assert_parity, build
from mdha.export.tensorrt.network import parse_graph
from mdha.runtime.bundle.engine_records import read_records
from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.graph.editing import Builder, nodes_of, values_of
from tests.support.bundles import copied, edited, mdha
from tests.support.fake_tensorrt import LOGGER, replay_of
from tests.support.replay import Replay, ReplayError


@pytest.fixture
def bundle(tiny, tmp_path):
    return copied(tiny.path, tmp_path / "my bundle")


def test_real_engines_build_for_each_architecture_without_torch(bundle):
    for arch in ("sm80", "sm89", "sm120"):
        result = mdha("build", bundle, "--arch", arch, without=["torch"])
        assert result.returncode == 0 and f"rtx-{arch}" in result.stdout, result.stderr
    plans = [plan.read_bytes() for plan in bundle.glob("engines/*.engine")]
    assert len(set(plans)) == 3 and all(len(plan) > 100_000 for plan in plans)


def test_an_engine_is_reused_until_an_option_or_one_weight_changes(bundle):
    steps = []
    assert not build(bundle, archs=["8.9"], progress=lambda *step: steps.append(step)).reused and steps
    assert build(bundle, archs=["sm_89"]).reused
    options = {"archs": ["sm89"], "workspace_bytes": 2**28}
    assert not build(bundle, **options).reused

    manifest, weights = open_bundle(bundle).manifest, bundle / "model.onnx.data"
    weights.write_bytes(bytes([weights.read_bytes()[0] ^ 1]) + weights.read_bytes()[1:])
    seal(bundle, manifest)
    rebuilt = build(bundle, **options)
    assert not rebuilt.reused and list(bundle.glob("engines/*.engine")) == rebuilt.paths


def test_an_abort_in_the_builder_is_a_message_and_the_bundle_stays_whole(bundle, monkeypatch):
    (plan,) = build(bundle, archs=["sm89"]).paths
    before = plan.read_bytes(), read_records(open_bundle(bundle))
    monkeypatch.setattr("mdha.export.tensorrt.build._WORKER", [sys.executable, "-c", "import os; os.abort()"])
    with pytest.raises(BackendError, match="crashed with SIGABRT"):
        build(bundle, archs=["sm89"], workspace_bytes=2**28)
    assert (plan.read_bytes(), read_records(open_bundle(bundle))) == before


def test_a_parser_error_names_the_node(tiny, tmp_path):
    def change(model):
        node = next(nodes_of(model, "Relu"))
        node.op_type, node.name = "Det", "the odd one"

    with pytest.raises(BackendError, match="'the odd one'"):
        build(edited(tiny.path, tmp_path / "b", change).path)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"plugin": True}, "RTX does not support plugins"),
        ({"archs": ["sm90"]}, "sm80"),
        ({"archs": ["ada"]}, "sm89"),
    ],
)
def test_what_rtx_cannot_do_is_refused_before_it_could_abort(bundle, options, message):
    with pytest.raises(InputError, match=message):
        build(bundle, **{"archs": ["sm89"]} | options)
    assert not (bundle / "engines").exists()


def test_the_network_keeps_grouped_convolutions_and_updates_the_cache_in_place(tiny):
    replay = replay_of(open_bundle(tiny.path))
    assert [layer.num_groups for _, layer, *_ in replay._steps if isinstance(layer, trt.IConvolutionLayer)] == [72, 72]
    assert replay.aliases == {f"layers.{i}.{x}.next": f"layers.{i}.{x}" for i in (0, 1) for x in ("key", "value")}


def rely_on_is_causal(model, lengths=None):
    """By ONNX's rules this is right, given the lengths. TensorRT reads neither them nor the offset."""
    for node in nodes_of(model, "Attention"):
        op, values = Builder(), values_of(model)
        total = lengths or op("Add", values["positions"], op("Shape", values["tokens"], start=1))
        op.replace(node, [op("Attention", *node.inputs[:3], None, None, None, total, is_causal=1, **node.attributes)])


def test_the_replay_catches_is_causal_while_decoding(tiny, tmp_path, prepare):
    path = edited(tiny.path, tmp_path / "b", rely_on_is_causal).path
    assert_parity(path, backend="cpu")
    with pytest.raises(ParityError, match=r"failed on tensorrt.*step 1"):
        assert_parity(path, backend=prepare(path, "tensorrt stand-in"))


def test_the_replay_catches_nonpad_kv_seqlen(tiny, tmp_path):
    def change(model):
        model.graph.inputs.append(lengths := ir.val("nonpad_kv_seqlen", ir.DataType.INT64, ["batch"]))
        rely_on_is_causal(model, lengths)

    with pytest.raises(ReplayError, match="does not read the input nonpad_kv_seqlen"):
        replay_of(edited(tiny.path, tmp_path / "b", change))


def test_the_replay_refuses_a_layer_that_it_does_not_know(tiny):
    parsed = parse_graph(trt, LOGGER, open_bundle(tiny.path), "model", plugin=False, fused_attention=True)
    values = np.ones((2, 3), np.float32)
    parsed.network.add_topk(parsed.network.add_constant((2, 3), values).get_output(0), trt.TopKOperation.MAX, 1, 2)
    with pytest.raises(ReplayError, match="TOPK"):
        Replay(trt, parsed)


def test_the_builders_config_has_tf32_off_both_profiles_and_the_limit(tiny, monkeypatch):
    from mdha.export.tensorrt.builder_process import make_config
    from mdha.runtime.bundle.engine_records import BuildOptions

    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    monkeypatch.setattr("polygraphy.config.USE_TENSORRT_RTX", True)
    bundle = open_bundle(tiny.path)
    parsed = parse_graph(trt, LOGGER, bundle, "model", plugin=False, fused_attention=True)
    record = SimpleNamespace(flavour="rtx", targets=["sm120"], options=BuildOptions(workspace_bytes=2**27))
    config = make_config(trt, parsed, bundle, "model", record, None)
    assert not config.get_flag(trt.BuilderFlag.TF32) and config.num_optimization_profiles == 2
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**27
    assert config.get_compute_capability(0) == trt.ComputeCapability.SM120
