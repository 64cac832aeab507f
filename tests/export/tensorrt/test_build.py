import json
import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt
import torch

from mdha import BackendError, BundleError, InputError, ParityError
from mdha.export import assert_parity, build, export, verify
from mdha.export.tensorrt import builder_process
from mdha.export.tensorrt.network import parse_graph
from mdha.runtime.backends.tensorrt import records as engine_records
from mdha.runtime.backends.tensorrt.records import BuildOptions, read_records
from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.diagnostics.describe import describe_bundle
from mdha.runtime.graph.editing import Builder, nodes_of, values_of
from tests.support import models
from tests.support.bundles import RELEASED, copied, edited, mdha
from tests.support.fake_tensorrt import LOGGER, configured, replay_of
from tests.support.replay import Replay, ReplayError


@pytest.fixture
def bundle(tiny, tmp_path):
    return copied(tiny.path, tmp_path / "my bundle")


@pytest.mark.slow
def test_real_engines_build_for_each_architecture_without_torch(bundle):
    for arch in ("sm80", "sm89", "sm120"):
        result = mdha("build", bundle, "--arch", arch, without=["torch"])
        assert result.returncode == 0 and f"rtx-{arch}" in result.stdout, result.stderr
    plans = [plan.read_bytes() for plan in bundle.glob("engines/*.engine")]
    assert len(set(plans)) == 3 and all(len(plan) > 100_000 for plan in plans)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.iterdir()))
def test_a_released_bundle_builds_and_passes_its_replay(name, prepare, tmp_path):
    path = copied(RELEASED / name, tmp_path / "b")
    assert "tensorrt" in assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1).backends


def test_an_engine_is_reused_until_an_option_or_one_weight_changes(tmp_path):
    steps, bundle = [], tmp_path / "my bundle"
    export(torch.nn.Linear(64, 64), bundle, example_inputs={"input": torch.randn(2, 64)}, dynamic_axes={})
    assert not build(bundle, archs=["8.9"], progress=lambda *step: steps.append(step)).reused and steps
    assert build(bundle, archs=["sm_89"]).reused
    options = {"archs": ["sm89"], "workspace_bytes": 2**28}
    assert not build(bundle, **options).reused

    manifest, weights = open_bundle(bundle).manifest, bundle / "model.onnx.data"
    weights.write_bytes(bytes([weights.read_bytes()[0] ^ 1]) + weights.read_bytes()[1:])
    seal(bundle, manifest)
    rebuilt = build(bundle, **options)
    assert not rebuilt.reused and list(bundle.glob("engines/*.engine")) == rebuilt.paths


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_replay_catches_is_causal_while_decoding(tiny, tmp_path, prepare):
    path = edited(tiny.path, tmp_path / "b", rely_on_is_causal).path
    assert_parity(path, backend="cpu")
    with pytest.raises(ParityError, match=r"failed on tensorrt.*step 1"):
        assert_parity(path, backend=prepare(path, "tensorrt stand-in"))


def test_the_replay_catches_nonpad_kv_seqlen(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("mdha.export.tensorrt.network.describe", lambda *_: None)  # No profile has the new input.

    def change(model):
        model.graph.inputs.append(lengths := ir.val("nonpad_kv_seqlen", ir.DataType.INT64, ["batch"]))
        rely_on_is_causal(model, lengths)

    with pytest.raises(ReplayError, match="does not read the input nonpad_kv_seqlen"):
        replay_of(edited(tiny.path, tmp_path / "b", change))


def test_the_replay_refuses_a_layer_that_it_does_not_know(tiny):
    parsed = parse_graph(trt, LOGGER, open_bundle(tiny.path), "model", plugin=False)
    values = np.ones((2, 3), np.float32)
    parsed.network.add_non_zero(parsed.network.add_constant((2, 3), values).get_output(0))
    with pytest.raises(ReplayError, match="NON_ZERO"):
        Replay(trt, parsed)


def test_the_builders_config_has_tf32_off_three_profiles_and_the_limit(tiny):
    bundle = open_bundle(tiny.path)
    parsed = parse_graph(trt, LOGGER, bundle, "model", plugin=False)
    record = SimpleNamespace(flavour="rtx", targets=["sm120"], options=BuildOptions(workspace_bytes=2**27))
    config, added = configured(parsed, bundle, "model", record)
    limits, state = bundle.manifest.limits, bundle.manifest.state[0]
    assert [x["tokens"][2] for x in added] == [(1, limits.max_chunk), (4, 2), (4, limits.max_chunk)]
    assert [x["select"][2] for x in added] == [x["targets"][2] for x in added] == [(1, 48), (4, 1), (4, 16)]
    assert [x[state.name][2] for x in added] == [(rows, *state.shape) for rows in (1, 4, 4)]
    assert all(x["tokens"][0] == (1, 1) and x["window"][0] == (1,) for x in added)
    assert all(x["window"][2][0] >= limits.max_length for x in added)
    assert not config.get_flag(trt.BuilderFlag.TF32) and config.num_optimization_profiles == 3
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**27
    assert config.get_compute_capability(0) == trt.ComputeCapability.SM120


def test_shared_prompts_take_a_bounded_share_of_an_engines_memory(tiny):
    manifest = open_bundle(tiny.path).manifest.model_copy(deep=True)
    manifest.limits.max_batch, manifest.limits.max_chunk = 256, 256
    tokens, select = (engine_records.profiles(manifest, "model")[2][name][2] for name in ("tokens", "select"))
    assert np.prod(tokens) <= 4 * 256 and np.prod(select) <= 256 and tokens[0] == 16


@pytest.mark.parametrize("name, lacking", [("encoder-fp8", ["sm80", "sm86"]), ("module-fp32", [])])
def test_a_record_lists_exactly_the_targets_in_its_plan(name, lacking, tmp_path):
    path = copied(RELEASED / name, tmp_path / "b")
    (plan,) = build(path).paths
    (record,) = read_records(bundle := open_bundle(path))
    assert set(record.targets) == {arch.decode() for arch in re.findall(rb"sm\d{2,3}", plan.read_bytes())}
    assert sorted(record.targets + lacking) == ["sm120", "sm121", "sm80", "sm86", "sm89"]
    for arch in lacking:
        for listed in (record, record.model_copy(update={"targets": []})):  # The second is as format 1 wrote it.
            assert engine_records.gpu_mismatch(listed, bundle.manifest, "a card", arch)
        with pytest.raises(InputError, match=f"{arch} has no fp8; build for sm89"):
            build(path, archs=[arch, "sm89"])


@pytest.mark.parametrize(
    "asked, failures, form, note",
    [
        ("fused", 0, "fused", None),
        ("fused in fp32", 1, "fused", None),
        ("fused", 1, "decomposed", "no fused attention"),
    ],
)
def test_a_build_falls_back_through_the_forms_of_attention_and_says_so(asked, failures, form, note, monkeypatch):
    plans = iter([None] * failures + [b"plan"])
    monkeypatch.setattr(builder_process, "make_config", lambda *_: None)
    monkeypatch.setattr(builder_process, "_build_plan", lambda *_: next(plans))
    record = SimpleNamespace(form=asked, options=BuildOptions(), attention={}, notes=[])
    bundle, logger = open_bundle(RELEASED / "rotary-fp16"), builder_process._logger(trt)
    parsed, plan = builder_process._best_plan(trt, logger, None, bundle, "model", record, None)
    assert plan and record.attention == {"model": form} and ("fused attentions" in parsed.rewrites) == (form == "fused")
    assert [note in said for said in record.notes] == [True] * bool(note)


@pytest.mark.slow
def test_an_engine_of_linked_files_builds_and_is_then_checked_by_verify_and_inspect(bundle, tmp_path, monkeypatch):
    for file in list(bundle.iterdir()):
        file.symlink_to(file.rename(tmp_path / file.name))
    monkeypatch.setenv("MDHA_CACHE", str(tmp_path / "cache"))
    (plan,) = build(bundle, archs=["sm89"]).paths
    (record,) = bundle.glob("engines/*.json")

    def refused(cause):
        (engine,) = describe_bundle(bundle)["engines"]
        assert not engine["up_to_date"] and cause in engine["status"]
        with pytest.raises(BundleError, match=cause):
            verify(bundle, backend="cpu")

    def other_lowering(model, *_):
        next(nodes_of(model, "Relu")).op_type = "Abs"

    for name, change in (("lower_for_tensorrt", other_lowering), ("profiles", lambda *_: [])):
        with monkeypatch.context() as patch:
            patch.setattr(engine_records, name, change)
            refused("lowers the graph otherwise")
            patch.setattr("mdha.export.tensorrt.build._WORKER", [sys.executable, "-c", ""])
            with pytest.raises(BackendError, match="crashed"):  # It is not reused.
                build(bundle, archs=["sm89"])
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "lowering"}))
    assert describe_bundle(bundle)["engines"][0]["status"] == "built, not run here"
    os.truncate(plan, 100)
    refused("truncated")
    plan.unlink()
    refused("missing")

    (timings,) = tmp_path.glob("cache/timing/*.cache")
    timings.write_bytes(b"damaged")
    (mine := plan.with_name("rtx-sm89.backup.engine")).write_text("mine")
    assert not build(bundle, archs=["sm89"]).reused and mine.exists() and timings.read_bytes() != b"damaged"


@pytest.mark.parametrize("width", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_scratch_for_sixteen_rows_of_2304_tokens_is_at_most_48_mib(width, tmp_path):
    sizes = {"heads": 16, "kv_heads": 4, "head_size": 64, "max_length": 2048, "positions": "rotary"}
    model = models.decoder(width=width, layers=1 + (width > 64), **sizes)
    export(model, tmp_path / "b", "fp16", target="tensorrt", max_batch=16)
    build(tmp_path / "b", archs=["sm89"])
    (record,) = read_records(bundle := open_bundle(tmp_path / "b"))
    assert bundle.manifest.state[-1].shape == [4, 2304, 64] and record.attention == {"model": "fused"}
    scratch = record.scratch_bytes["model"]
    assert len(scratch) == 3 and 2**20 < max(scratch) <= 48 * 2**20
    assert describe_bundle(tmp_path / "b")["device_memory"][0]["scratch_mib"] == -(-max(scratch) // 2**20)
