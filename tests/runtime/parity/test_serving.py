"""The self-check refuses an engine that is wrong only in what serving does. Bundles need no new cases for it."""

import numpy as np
import pytest

from mdha import ParityError
from mdha.runtime import load
from mdha.runtime.backends.tensorrt.records import DECODE, PREFILL, SHARED
from mdha.runtime.state.pool import Pool
from tests.support import models
from tests.support.bundles import RELEASED, copied

ADDED = {"full batch", "shared prompts", "reused slot", "rewind", "restore", "fork", "shortlists"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return copied(RELEASED / "rotary-fp32", tmp_path_factory.mktemp("released") / "bundle")


@pytest.fixture
def failing_cases(prepare, tmp_path, monkeypatch):
    def refused(path):
        backend = prepare(path, "tensorrt stand-in")
        monkeypatch.setenv("MDHA_CACHE", str(tmp_path))
        with pytest.raises(ParityError, match="will not serve") as raised:
            load(path, backend)
        measurements = raised.value.report.measurements
        assert {found.case for found in measurements} >= ADDED
        return {found.case for found in measurements if not found.passed}

    return refused


def wrong_logits(when):
    def fault(call, results):
        if when(call):
            results["logits"][-1, :, 0] += 1

    return fault


def test_a_fault_in_the_last_row_of_a_full_batch(exported, fake_gpu, failing_cases):
    path = exported("six rows", lambda: models.decoder(layers=1, max_length=16), max_batch=6).path
    fake_gpu.trt.fault = wrong_logits(lambda call: call.profile == DECODE and call.shapes["tokens"][0] == 6)
    assert "full batch" in (failed := failing_cases(path)) and failed <= ADDED


@pytest.mark.parametrize(
    "when, case",
    [
        pytest.param(lambda call: call.profile == PREFILL, "prefill", marks=pytest.mark.slow),
        pytest.param(lambda call: call.profile == DECODE, "decode", marks=pytest.mark.slow),
        (lambda call: call.profile == SHARED, "shared prompts"),
        (lambda call: call.captured and call.shapes["tokens"][0] > 1, "full batch"),
    ],
    ids=["prefill", "decode", "shared", "captured"],
)
def test_a_fault_in_one_profile_or_only_in_a_captured_graph(released, fake_gpu, failing_cases, when, case):
    fake_gpu.trt.fault = wrong_logits(when)
    assert case in failing_cases(released)


def test_an_engine_that_overwrites_the_state_that_it_reads_cannot_rewind(released, fake_gpu, failing_cases):
    fake_gpu.trt.fault = lambda call, results: results.update({"layers.0.conv": results["layers.0.conv.next"]})
    assert failing_cases(released) == {"rewind"}


@pytest.mark.parametrize(
    "output",
    ["top_ids", pytest.param("totals", marks=pytest.mark.slow), pytest.param("target_logits", marks=pytest.mark.slow)],
)
def test_a_wrong_shortlist(released, fake_gpu, failing_cases, output):
    fake_gpu.trt.fault = lambda call, results: results.update({output: np.roll(results[output], 1)})
    assert failing_cases(released) == {"shortlists"}


@pytest.mark.parametrize("method, case", [("restore", "restore"), ("fork", "fork"), ("_take", "reused slot")])
def test_a_copy_that_the_device_loses(released, failing_cases, monkeypatch, method, case):
    """Only that of the convolution state is lost, and only inside one of the pool's methods."""
    real = getattr(Pool, method)

    def lossy(pool, *arguments):
        memory, size = pool.backend.memory, pool.buffers.whole[0].initial().size
        with monkeypatch.context() as patch:
            copy = memory.copy
            patch.setattr(memory, "copy", lambda to, source: source.size == size or copy(to, source))
            return real(pool, *arguments)

    monkeypatch.setattr(Pool, method, lossy)
    failed = failing_cases(released)
    assert case in failed and (method == "_take" or failed == {case})
