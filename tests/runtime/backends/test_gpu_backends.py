"""What only the GPU back ends do, over the stand-ins. None of this has run on a GPU."""

import gc
import itertools
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx
from cuda.bindings import runtime as cudart

from mdha import BackendError, BundleError, ParityError
from mdha.export import build
from mdha.runtime import load
from mdha.runtime.backends.footprint import sequence_bytes
from mdha.runtime.backends.gpu import list_gpus
from mdha.runtime.backends.tensorrt.records import profiles
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.diagnostics import doctor
from mdha.runtime.diagnostics.describe import describe_bundle
from tests.support.bundles import copied
from tests.support.fake_cuda import FakeCuda, StreamSession
from tests.support.models import MAX_LENGTH, close, decoder, full_pass, ids


@pytest.fixture
def engine(tiny, fake_gpu, tmp_path, monkeypatch):
    """A bundle with an engine that this test may change, on a machine that has checked nothing yet."""
    build(tiny.path, archs=["sm89"])
    path = shutil.copytree(tiny.path, tmp_path / "bundle", ignore=shutil.ignore_patterns("rtx-[!s]*", "*sm80*"))
    fake_gpu.trt.add(path)
    monkeypatch.setenv("MDHA_CACHE", str(tmp_path / "cache"))
    return path


@pytest.fixture
def no_gpu(monkeypatch):
    cuda = FakeCuda()
    cuda.fail = "cudaGetDeviceCount"
    monkeypatch.setattr("mdha.runtime.backends.gpu.cuda_runtime", lambda: cuda)


def test_decode_steps_replay_graphs_and_state_stays_on_the_device(tiny, engine, fake_gpu):
    with load(engine, "tensorrt", device=1) as model, model.sequence() as sequence:
        launches, downloaded, tokens = fake_gpu.cuda.launches, fake_gpu.cuda.downloaded, ids(20)
        close([sequence.feed([token]) for token in tokens], full_pass(tiny.model, tokens))
        # Each of the two state buffers has a graph, from its third step.
        assert fake_gpu.cuda.launches - launches == 14
        with model.sequence():  # The state stays where it is, and so do the graphs.
            close(sequence.feed([1]), full_pass(tiny.model, [*tokens, 1])[-1])
        assert fake_gpu.cuda.launches - launches == 15
        assert fake_gpu.cuda.downloaded == downloaded and fake_gpu.cuda.started == {1}
        assert fake_gpu.cuda.cuCtxGetCurrent()[1] is None
    gc.collect()
    assert not fake_gpu.cuda.leaks() and not fake_gpu.trt.alive


@pytest.mark.parametrize("failure", ["spoilt", "refused", "cudaStreamBeginCapture", "cudaGraphInstantiate"])
def test_a_failed_capture_runs_uncaptured_and_says_so_once(tiny, prepare, fake_gpu, failure, caplog):
    with load(tiny.path, prepare(tiny.path, "tensorrt stand-in")) as model, model.sequence() as sequence:
        cuda, launches, tokens = fake_gpu.cuda, fake_gpu.cuda.launches, ids(10)
        cuda.fail, cuda.spoils_captures, fake_gpu.trt.capturable = failure, failure == "spoilt", failure != "refused"
        close([sequence.feed([token]) for token in tokens], full_pass(tiny.model, tokens))
        assert cuda.launches == launches and caplog.text.count("run uncaptured") == 1
        assert model.engine.backend.identity["cuda_graphs"] == "failed"


def test_an_engine_of_format_1_still_serves(tiny, engine, fake_gpu, monkeypatch, caplog):
    """It has the canonical graph's inputs and outputs, two profiles, and no record of its lowering."""
    record = engine / "engines" / "rtx-sm89.json"
    fields = json.loads(record.read_text())
    record.write_text(json.dumps({name: fields[name] for name in fields.keys() - {"lowering", "attention"}}))
    monkeypatch.setattr("mdha.export.tensorrt.network.step_vocabulary", lambda *_: 0)
    monkeypatch.setattr("mdha.export.tensorrt.builder_process.profiles", lambda *given: profiles(*given)[:2])
    with load(engine) as model:
        assert model.backend == "tensorrt" and not model.engine.backend.shortlists and "mdha build" in caplog.text
        for size, completion in enumerate(model.generate_batch([ids(2), ids(3)], 4), 2):
            logits = full_pass(tiny.model, ids(size) + completion.token_ids[:-1])
            assert completion.token_ids == logits[size - 1 :].argmax(1).tolist()


def test_auto_passes_over_a_cuda_provider_that_loads_but_cannot_run(tiny, prepare, tmp_path, monkeypatch):
    def failing(*_):
        raise RuntimeError("no kernel image is available for execution on the device")

    prepare(tiny.path, "cuda stand-in")
    monkeypatch.setattr(StreamSession, "run", failing, raising=False)
    with load(copied(tiny.path, tmp_path / "b")) as model:
        assert model.backend == "cpu" and re.search("no kernel image.*cuDNN", model.backend_reason)


def test_graphs_can_be_turned_off(tiny, engine, fake_gpu, monkeypatch):
    monkeypatch.setenv("MDHA_CUDA_GRAPHS", "0")
    with load(engine, "tensorrt") as model:
        assert len(model.generate([1], 9).token_ids) == 9 and fake_gpu.cuda.launches == 0


def test_each_corner_of_each_profile_runs_and_one_past_it_is_refused(tiny, engine):
    manifest = open_bundle(engine).manifest
    for shapes in profiles(manifest, "model"):
        assert all(np.all(np.diff(sizes, axis=0) >= 0) for sizes in shapes.values())
        assert len({tuple(size[0] for size in sizes) for name, sizes in shapes.items() if name != "window"}) == 1
    with load(engine, "tensorrt") as model:
        pool = model.engine.pool
        slots = [pool.acquire() for _ in range(4)]

        def call(batch, length, selected, window, rows=None):
            arrays = {name: np.zeros((batch, selected), np.int64) for name in ("select", "targets")}
            arrays |= {name: np.zeros(batch, np.int64) for name in ("positions", "counts")}
            arrays |= {"tokens": np.zeros((batch, length), np.int64), "window": np.arange(window)}
            return model.engine.backend.run_shortlisted(arrays, pool._step.bindings(0, rows or batch, 0), [])

        corners = [(1, 1, 1), (4, 1, 1), (1, MAX_LENGTH, MAX_LENGTH), (4, MAX_LENGTH, 16)]
        for corner, window in itertools.product(corners, [1, 2 * MAX_LENGTH]):
            assert np.isfinite(call(*corner, window)["totals"]).all()
        for corner, name in [((1, MAX_LENGTH + 1, 1), "tokens"), ((4, MAX_LENGTH, 17), "select")]:
            with pytest.raises(BackendError, match=f"{name} with shape"):
                call(*corner, 9)
        with pytest.raises(BackendError, match="infer_shapes"):
            call(2, 1, 1, 9, rows=1)
        close(pool.step(slots[:1], [ids(3)])[0]["logits"][0], full_pass(tiny.model, ids(3))[-1])


@pytest.mark.parametrize("call", ["cudaMemcpyAsync", "cudaGraphLaunch"])
def test_a_failed_cuda_call_is_an_error_and_the_sequence_survives(tiny, engine, fake_gpu, call):
    with load(engine, "tensorrt") as model, model.sequence() as sequence:
        for token in ids(2 if call == "cudaMemcpyAsync" else 7):
            sequence.feed([token])
        fake_gpu.cuda.fail = call
        with pytest.raises(BackendError, match=f"{call} failed with cudaErrorUnknown"):
            sequence.feed([1])
        fake_gpu.cuda.fail = None
        close(sequence.feed([2]), full_pass(tiny.model, [*ids(sequence.length - 1), 2])[-1])


@pytest.mark.parametrize(
    "field, value, sides",
    [
        ("version", "1.2.3", f"1.2.3.*{tensorrt_rtx.__version__}"),
        ("targets", ["sm75"], "sm75.*sm89"),
        ("graph_hash", "0", "other weights"),
    ],
)
def test_a_mismatch_names_both_sides_before_deserialising(engine, fake_gpu, field, value, sides):
    record = engine / "engines" / "rtx-sm89.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {field: value}))
    with pytest.raises(BackendError, match=sides):
        load(engine, "tensorrt")
    assert fake_gpu.trt.deserialised == 0


def test_an_altered_plan_is_never_deserialised(engine, fake_gpu):
    (plan,) = engine.glob("engines/*.engine")
    plan.write_bytes(plan.read_bytes()[:-1])
    with pytest.raises(BundleError, match="altered"):
        load(engine, "tensorrt")
    assert fake_gpu.trt.deserialised == 0


def test_the_self_check_runs_once_per_machine_and_refuses_a_wrong_engine(engine, fake_gpu):
    assert describe_bundle(engine)["engines"][0]["status"] == "built, not run here"
    with load(engine) as model:
        assert model.backend == "tensorrt"
    runs, state = len(fake_gpu.trt.calls), [x for x in open_bundle(engine).manifest.state if x.role == "conv"][1].output
    fake_gpu.trt.fault = lambda call, results: results.update({state: results[state] + 0.01})
    load(engine).close()
    assert len(fake_gpu.trt.calls) == runs > 50
    assert describe_bundle(engine)["engines"][0]["status"] == "passed here"
    fake_gpu.cuda.driver += 10
    for _ in range(2):
        with pytest.raises(ParityError, match=r"layer 1, convolution.*will not serve"):
            load(engine, "tensorrt")


def test_cuda_fails_when_onnxruntime_would_carry_on_on_the_cpu(tiny, fake_gpu):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mdha.runtime.backends.gpu.cuda_runtime", lambda: cudart)
            list_gpus()
        pytest.skip("this machine has a GPU")
    except BackendError:
        pass
    with pytest.raises(BackendError, match=r"cuda back end is unavailable.*CUDA"):
        load(tiny.path, "cuda")


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_without_a_gpu_asking_fails_and_auto_says_why(tiny, no_gpu, backend):
    build(tiny.path, archs=["sm89"])
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        load(tiny.path, backend)
    with load(tiny.path) as model:
        assert model.backend == "cpu" and "no NVIDIA GPU" in model.backend_reason and backend in model.backend_reason


def test_doctor_names_clashing_wheels(monkeypatch, no_gpu):
    assert not any("clash" in line for line in doctor.diagnose()["advice"])
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version="1.0")])
    assert any("clash" in line and "pip uninstall" in line for line in doctor.diagnose()["advice"])


@pytest.mark.parametrize("old", [{"attention": {"model": "in place"}}, {"rewrites": {"attentions in place": 2}}])
def test_an_engine_whose_attention_has_lengths_is_stale_even_without_a_hash_of_its_lowering(engine, fake_gpu, old):
    record = engine / "engines" / "rtx-sm89.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | old | {"lowering": None}))
    with pytest.raises(BackendError, match=r"K/V lengths.*mdha build"):
        load(engine, "tensorrt")
    assert fake_gpu.trt.deserialised == 0 and not describe_bundle(engine)["engines"][0]["up_to_date"]


def test_a_load_that_cannot_fit_says_so_before_it_allocates(engine, fake_gpu):
    (needs,) = describe_bundle(engine)["device_memory"]
    assert needs["engine"] == "rtx-sm89" and min(needs[f"{x}_mib"] for x in ("weights", "scratch", "state")) > 0
    for free, options in [(needs["total_mib"] - 1, {"state_bytes": 2**20}), (64, {"prefix_cache_bytes": 2**26})]:
        fake_gpu.cuda.free = free << 20
        with pytest.raises(BackendError, match=rf"needs \d+ MiB \(weights.*scratch.*state.*has {free} MiB free"):
            load(engine, "tensorrt", **options)
    assert fake_gpu.cuda.allocations == fake_gpu.trt.deserialised == 0


def test_so_does_one_on_cuda_and_auto_warns_of_it(tiny, prepare, fake_gpu, tmp_path, caplog):
    path, fake_gpu.cuda.free = copied(tiny.path, tmp_path / "b"), 2**20
    prepare(path, "cuda stand-in")
    with load(path, threads=1, prefix_cache_bytes=2**20) as model:
        assert model.backend == "cpu" and "has 1 MiB free" in model.backend_reason and not fake_gpu.cuda.allocations
    assert "auto passes over the cuda back end" in caplog.text


def test_compiled_kernels_are_kept_between_starts_and_a_damaged_file_is_replaced(tiny, engine, fake_gpu, tmp_path):
    def compiled_by_a_start():
        before = fake_gpu.trt.compiled
        with load(engine, "tensorrt") as model:
            assert list(tmp_path.glob("cache/kernels/*.cache"))
            close(model.logits(ids(23)), full_pass(tiny.model, ids(23)))
            one_slot = model.engine.pool.buffers.size / model.engine.pool.max_slots
            assert sequence_bytes(model.engine.manifest) == pytest.approx(one_slot, rel=0.05)
        return fake_gpu.trt.compiled - before

    assert compiled_by_a_start() > 1 and compiled_by_a_start() == 0
    next(tmp_path.glob("cache/kernels/*.cache")).write_bytes(b"damaged")
    assert compiled_by_a_start() == 1 and compiled_by_a_start() == 0


def test_the_log_does_not_advise_int8_to_an_int8_bundle(exported, caplog):
    options = {"precision": "int8", "target": "tensorrt", "max_batch": 4}
    load(exported("primer int8", lambda: decoder(width=64, layers=1), **options).path, "cpu", threads=1).close()
    assert "without --target tensorrt" in caplog.text and "no int8 kernels" not in caplog.text
