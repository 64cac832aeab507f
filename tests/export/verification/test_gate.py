"""The gate can fail, names the place, and raises no false alarm."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mdha import InputError, ParityError
from mdha.export import assert_parity, export, verify
from mdha.export.canonical import finish_graph
from mdha.export.verification.gate import check_before_rounding, run_gate
from mdha.export.verification.html_report import render_page
from mdha.export.verification.polygraphy_cases import write_polygraphy_cases
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.lowering.cpu import lower as cpu
from mdha.runtime.parity.cases import load_cases
from tests.export.verification.faults import GRAPH_FAULTS, before, change
from tests.export.verification.state_faults import STATE_FAULTS, with_inputs
from tests.support import models
from tests.support.bundles import edited, mdha

FAULTS = GRAPH_FAULTS | STATE_FAULTS
# Once the graph is rounded, these hide within the error of int8 or fp8.
SUBTLE = {"wrong_norm_epsilon", "wrong_scale", "feed_forward_bias_dropped", "convolution_bias_dropped", "gelu_for_relu"}


@pytest.fixture
def subject(exported):
    def made(precision):
        options = {"precision": precision, "max_batch": 4}
        return exported(f"gate-{precision}", lambda: models.decoder(width=64, layers=3), **options)

    return made


def planted(path, name, tmp_path, monkeypatch):
    if name in GRAPH_FAULTS:
        return edited(path, tmp_path / "faulty", GRAPH_FAULTS[name][0])
    STATE_FAULTS[name][0](monkeypatch)
    return open_bundle(path)


def at_export(bundle):
    """The gate as an export runs it, where only the source model's results exist."""
    cases = load_cases(bundle.path)
    for case in cases:
        case.expected.pop("canonical", None)
    return run_gate(bundle, cases)


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_caught_and_located_in_fp32(subject, name, tmp_path, monkeypatch):
    report = at_export(planted(subject("fp32").path, name, tmp_path, monkeypatch))
    assert not report.passed and (report.departure.layer, report.departure.stage) == FAULTS[name][1:]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in SUBTLE)) for x in FAULTS])
def test_each_fault_is_caught_and_located_before_rounding(subject, name, precision, tmp_path, monkeypatch):
    """Tolerances that are meant for the rounding let none through."""
    bundle = planted(subject("fp32").path, name, tmp_path, monkeypatch)
    bundle.manifest.precision, bundle.manifest.tolerances = precision, {"error": 9, "state": 9, "kl": 9, "top1": 0}
    with pytest.raises(ParityError, match="failed on canonical before rounding") as raised:
        check_before_rounding(bundle, load_cases(bundle))
    departure = raised.value.report.departure
    assert (departure.layer, departure.stage) == FAULTS[name][1:]


def test_an_export_checks_its_graph_before_rounding_and_says_so(subject, tmp_path, monkeypatch):
    report = subject("int8").report
    assert "(and in fp32 before rounding)" in report.verdict() and "canonical before rounding" in render_page(report)
    found = {x.metric: x.tolerance for x in report.measurements if x.backend == "canonical before rounding"}
    assert found.items() >= {"logits": 2e-4, "K/V": 5e-4, "conv state": 5e-4, "KL": 1e-6, "top-1": 1}.items()

    def faulty(model):
        change(before(model, "logits", "Add"), 1, lambda bias: bias * 1.2)
        finish_graph(model)

    monkeypatch.setattr("mdha.export.canonical.finish_graph", faulty)
    model = models.decoder(layers=1, max_length=16)
    with pytest.raises(ParityError, match=r"before rounding.*head"):
        export(model, tmp_path / "b", "fp8")
    assert not (tmp_path / "b").exists()
    assert export(model, tmp_path / "b", "fp8", tolerances={"unrounded": 0.1}).passed


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in SUBTLE)) for x in FAULTS])
def test_verify_catches_each_fault_in_a_bundle_of_int8(subject, name, tmp_path, monkeypatch):
    bundle = planted(subject("int8").path, name, tmp_path, monkeypatch)
    assert not verify(bundle.path, backend="cpu", threads=1).passed


@pytest.mark.parametrize(
    "options",
    [{"weights": "a.pt"}, {"trust_remote_code": True}, {"example_inputs": {}}, {"backend": "cpu", "device": 1}]
    + [{"tolerances": {name: 1}} for name in ("unrounded", "lowering", "activations")],
)
def test_verify_refuses_an_option_that_does_not_apply(tiny, options):
    with pytest.raises(InputError, match="leave it out"):
        verify(tiny.path, **options)


def test_a_fault_that_shows_only_when_the_last_row_alone_is_selected(subject, monkeypatch):
    path = subject("fp32").path
    with_inputs(monkeypatch, lambda arrays: {"select": arrays["select"] * (arrays["select"].shape[1] > 1)})
    failed = {x.case for x in at_export(open_bundle(path)).measurements if not x.passed}
    assert "prefill" in failed


def test_lost_state_is_located_at_the_first_continued_step(subject, tmp_path):
    bundle = planted(subject("fp32").path, "convolution_state_dropped", tmp_path, None)
    with pytest.raises(AssertionError, match=r"layer 1, convolution .* at step 1 of case 'chunks'"):
        assert_parity(bundle.path)


def test_a_fault_in_a_lowering_is_located_too(subject, monkeypatch):
    path, lower = subject("fp32").path, cpu.lift

    def faulty(model):
        before(model, "layers.2.feed_forward", "Relu").op_type = "Gelu"
        return lower(model)

    monkeypatch.setattr(cpu, "lift", faulty)
    departure = verify(path, backend="cpu").departure
    assert (departure.backend, departure.layer, departure.stage) == ("cpu", 2, "feed-forward")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(1, 21)])
def test_clean_exports_raise_no_false_alarm(seed, tmp_path):
    for precision in ("fp32", "int8"):
        assert export(models.decoder(seed, width=64), tmp_path / precision, precision).passed


def test_tolerances_can_be_overridden_but_never_let_nan_pass(subject, tmp_path):
    path = subject("fp32").path
    assert not verify(path, tolerances={"error": 1e-12}).passed
    lax = dict.fromkeys(["error", "state", "kl", "perplexity"], 1e30) | {"top1": 0}
    report = verify(planted(path, "nan_weight", tmp_path, None).path, tolerances=lax)
    assert not report.passed and json.loads(json.dumps(report.to_dict(), allow_nan=False))["passed"] is False
    assert "Parity failed" in render_page(report)


@pytest.mark.slow
def test_the_reported_kl_is_the_kl_over_the_whole_vocabulary(exported):
    import torch

    from mdha.runtime import load

    made = exported("wide vocabulary", lambda: models.decoder(vocab_size=3000, layers=1), precision="int4")
    rows = [row.tokens[:-1] for case in load_cases(made.path) for row in case.rows if case.name != "maximum length"]
    with load(made.path, "cpu") as model:
        ours = torch.tensor(np.concatenate([model.logits(row) for row in rows])).log_softmax(1)
    theirs = torch.tensor(np.concatenate([models.full_pass(made.model, row) for row in rows])).log_softmax(1)
    (reported,) = (x.value for x in made.report.measurements if (x.backend, x.metric) == ("cpu", "KL"))
    assert reported == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=0.1)


@pytest.mark.slow
def test_the_users_own_inputs_against_a_source(tiny, tmp_path):
    (tmp_path / "ids.txt").write_text(", ".join(map(str, models.ids(100))))
    report = assert_parity(tiny.path, tiny.model, inputs=tmp_path / "ids.txt")
    assert {found.case for found in report.measurements} == {"input 1", "input 2", "input 3", "all"}
    with pytest.raises(ParityError):
        assert_parity(tiny.path, models.decoder(seed=5, width=24, heads=3), inputs=tmp_path / "ids.txt")
    with pytest.raises(InputError, match="--source"):
        verify(tiny.path, inputs=tmp_path / "ids.txt")


def test_verify_exits_1_with_json_and_a_page_and_needs_no_torch(subject, tmp_path):
    bundle = planted(subject("fp32").path, "reversed_taps", tmp_path, None)
    result = mdha("verify", bundle.path, "--json", "--report", tmp_path / "r.html", without=["torch"])
    assert result.returncode == 1 and json.loads(result.stdout)["departure"]["layer"] == 1
    page = (tmp_path / "r.html").read_text()
    assert page.count("<svg") == 2 and "layer 1, convolution" in page and "http" not in page


def test_the_page_keeps_users_text_as_text(tiny):
    report = verify(tiny.path)
    report.notes.append("<script>alert(1)</script>")
    assert "<script>" not in render_page(report)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.slow
def test_polygraphy_repeats_the_cases_and_can_fail_them(subject, tmp_path, precision):
    path = subject(precision).path
    command = shlex.split(write_polygraphy_cases(path, tmp_path / "the cases"))
    command[0] = str(Path(sys.executable).with_name("polygraphy"))
    assert subprocess.run(command, capture_output=True).returncode == 0
    command[2] = str(planted(path, "reversed_taps", tmp_path, None).path / "model.onnx")
    assert b"Difference exceeds tolerance" in subprocess.run(command, capture_output=True).stdout
