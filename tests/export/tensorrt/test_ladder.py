"""A build on a machine with a GPU, over the stand-ins and with planted faults."""

import importlib
import json
import shutil

import numpy as np
import pytest

from mdha import BackendError, ParityError
from mdha.export import build, verify
from mdha.export.tensorrt import ladder
from mdha.runtime import load
from mdha.runtime.backends.tensorrt.records import profiles, read_records
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.diagnostics.describe import describe_bundle
from mdha.runtime.handoff.graphs import write_graph
from tests.support import models
from tests.support.bundles import RELEASED, copied
from tests.support.fake_tensorrt import replay_of
from tests.support.replay import dtype_of

building = importlib.import_module("mdha.export.tensorrt.build")
FORMS = ["fused", "decomposed", "wide sums", "separate products"]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Each form is really built, but only once."""
    return tmp_path_factory.mktemp("plans"), {}


@pytest.fixture
def machine(exported, fake_gpu, plans, tmp_path, monkeypatch):
    made = exported(
        "ladder",
        lambda: models.decoder(layers=1, kv_heads=1, max_length=20),
        precision="fp16",
        target="tensorrt",
        max_batch=1,
    )
    really, (kept, records) = building._build_in_child, plans
    fake_gpu.path, fake_gpu.built = copied(made.path, tmp_path / "b"), []

    def build_once(bundle, wanted, work, *rest):
        if wanted.form not in records:
            records[wanted.form] = really(bundle, wanted, kept, *rest)
        record = records[wanted.form].model_copy(deep=True)
        shutil.copy(kept / record.plans["model"], work)
        fake_gpu.trt.know(bundle, record)
        fake_gpu.built.append(record.form)
        return record

    monkeypatch.setenv("MDHA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(building, "_build_in_child", build_once)
    monkeypatch.setattr(building, "gpu_for", ladder.gpu_for)
    return fake_gpu


def spoil(machine, forms):
    def fault(call, results):
        if call.form in forms:
            results["logits"] = results["logits"][..., ::-1]

    machine.trt.fault = fault


def built_elsewhere(machine):
    machine.cuda.arch = (8, 6)
    build(machine.path, archs=["sm89"])
    machine.cuda.arch = (8, 9)
    assert not machine.trt.calls


@pytest.mark.parametrize("wrong", [0, 1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_first_form_that_passes_is_kept_and_recorded(machine, wrong):
    spoil(machine, FORMS[:wrong])
    built = build(machine.path, archs=["sm89"])
    (engine,) = describe_bundle(machine.path)["engines"]
    assert machine.built == FORMS[: wrong + 1] and list(machine.path.glob("engines/*.engine")) == built.paths
    assert (engine["form"], engine["status"]) == (FORMS[wrong], "passed here") and "Stand-in" in engine["self_check"]
    assert [form for form in FORMS if any(f"{form!r} failed" in note for note in built.notes)] == FORMS[:wrong]
    runs = len(machine.trt.calls)
    assert build(machine.path, archs=["sm89"]).reused
    with load(machine.path) as model:
        assert model.backend == "tensorrt" and len(machine.trt.calls) == runs


def test_the_hand_off_builds_the_last_form_as_mdha_does(machine, tmp_path):
    built_elsewhere(machine)
    (file,) = machine.path.glob("engines/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"form": "separate products"}))
    graph, _ = write_graph(open_bundle(machine.path), "model", "tensorrt", tmp_path)
    assert graph.trtexec.startswith("__LUNOWUD=-peep:fc_h_fusion=off trtexec ")


def test_no_engine_is_kept_if_every_form_fails(machine):
    spoil(machine, FORMS)
    with pytest.raises(ParityError, match=f"none was kept.*{', '.join(FORMS)}"):
        build(machine.path, archs=["sm89"])
    assert not read_records(open_bundle(machine.path)) and not list(machine.path.rglob("*.engine"))


def test_a_graph_that_does_not_build_is_not_blamed_on_the_self_check(machine, monkeypatch):
    def refuse(bundle, wanted, *rest):
        raise BackendError(f"cannot build {wanted.form}")

    def from_the_first_form(bundle, planned, after):
        return ladder.rungs(bundle, planned.model_copy(update={"flavour": "tensorrt", "version": "11.3.0"}))

    monkeypatch.setattr(building, "_build_in_child", refuse)
    monkeypatch.setattr(building, "rungs", from_the_first_form)
    with pytest.raises(BackendError, match=r"cannot build fused$"):
        build(machine.path, archs=["sm89"])


def test_an_engine_that_cannot_run_is_a_failure_too(machine):
    def fault(call, results):
        if call.form == "fused":
            raise RuntimeError("a kernel failed")

    machine.trt.fault = fault
    assert any("a kernel failed" in note for note in build(machine.path, archs=["sm89"]).notes)
    assert machine.built == FORMS[:2]


def test_an_engine_from_elsewhere_is_checked_before_it_is_reused(machine):
    built_elsewhere(machine)
    spoil(machine, ["fused"])
    assert not build(machine.path, archs=["sm89"]).reused and machine.built == FORMS[:2]


def test_after_a_failure_at_load_auto_goes_on_to_cuda_and_build_to_the_next_form(machine, prepare, caplog):
    built_elsewhere(machine)
    prepare(machine.path, "cuda stand-in")
    spoil(machine, ["fused"])
    for _ in range(2):
        with load(machine.path, threads=1) as model:
            assert model.backend == "cuda" and "logits" in model.backend_reason and "mdha build" in model.backend_reason
        assert machine.trt.deserialised == 1
    assert caplog.text.count("auto passes over the tensorrt") == 2
    with pytest.raises(ParityError, match="has failed its self-check here"):
        load(machine.path, "tensorrt")
    assert not build(machine.path, archs=["sm89"]).reused and machine.built == FORMS[:2]
    with load(machine.path) as model:
        assert model.backend == "tensorrt"


def test_verify_tries_a_failed_engine_again(machine):
    built_elsewhere(machine)
    spoil(machine, ["fused"])
    with pytest.raises(ParityError):
        load(machine.path, "tensorrt")
    spoil(machine, [])
    assert verify(machine.path, backend="tensorrt", threads=1).passed
    load(machine.path, "tensorrt").close()


def test_a_failure_with_cuda_graphs_does_not_bar_the_engine_without_them(machine, monkeypatch):
    built_elsewhere(machine)
    spoil(machine, ["fused"])
    with pytest.raises(ParityError):
        load(machine.path, "tensorrt")
    spoil(machine, [])
    monkeypatch.setenv("MDHA_CUDA_GRAPHS", "0")
    load(machine.path, "tensorrt").close()
    monkeypatch.delenv("MDHA_CUDA_GRAPHS")
    with pytest.raises(ParityError, match="has failed its self-check here"):
        load(machine.path, "tensorrt")


def test_a_kernel_that_crashes_the_context_is_not_held_against_the_next_form(machine):
    def fault(call, results):
        machine.cuda.fail = "cudaStreamCreateWithFlags"
        raise RuntimeError("an illegal address")

    machine.trt.fault = fault
    assert "left to the first load" in build(machine.path, archs=["sm89"]).notes[-1]
    assert [record.form for record in read_records(open_bundle(machine.path))] == ["decomposed"]


def test_a_fault_that_an_allocation_reports_is_not_taken_for_a_full_gpu(machine):
    machine.cuda.fail = "cudaMalloc"
    with pytest.raises(ParityError, match=r"none was kept.*cudaErrorUnknown"):
        build(machine.path, archs=["sm89"])


def test_a_full_gpu_leaves_the_check_to_the_first_load(machine):
    machine.cuda.free = 0
    assert "left to the first load" in build(machine.path, archs=["sm89"]).notes[-1]
    assert describe_bundle(machine.path)["engines"][0]["self_check"] is None and machine.built == ["fused"]


@pytest.mark.parametrize("version, first", [("10.16.0", "fused"), ("11.2.1", "fused"), ("11.3.0", "fused in fp32")])
def test_tensorrt_is_asked_for_fp32_sums_in_attention_from_the_release_that_fuses_them(machine, version, first):
    bundle = open_bundle(machine.path)
    planned = building._planned(bundle, building.BuildOptions(archs=["sm89"]), 0)
    assert (
        next(ladder.rungs(bundle, planned.model_copy(update={"flavour": "tensorrt", "version": version}))).form == first
    )


@pytest.mark.parametrize("name", ["alibi-bf16", "rotary-fp16", "encoder-fp8", "rotary-fp32"])
def test_every_form_computes_the_same_and_the_careful_ones_have_no_attention_layer(name):
    bundle, random = open_bundle(RELEASED / name), np.random.default_rng(0)
    replays = {form: replay_of(bundle, form=form) for form in ["fused in fp32", *FORMS[:3]]}
    shapes = profiles(bundle.manifest, "model")[0]
    given = {}
    for key, tensor in replays["fused"].inputs.items():
        shape, dtype = shapes[key][1], dtype_of(tensor.dtype)
        given[key] = (random.integers(1, 3, shape) if dtype.kind in "ib" else random.normal(size=shape)).astype(dtype)
    given |= {"window": np.arange(shapes["window"][1][0])} if "window" in given else {}
    output = bundle.manifest.graphs["model"].outputs[0].name
    expected = replays["fused"](given)[output]
    for form, replay in replays.items():
        models.close(replay(given)[output], expected, (1e-5 if "fp32" in name else 0.03) * np.abs(expected).max())
        assert any("Attention" in type(step[1]).__name__ for step in replay._steps) == ("fused" in form)
