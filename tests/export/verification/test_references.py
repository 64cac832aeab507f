"""The gate fails closed, says what its reference was, and blames only what it compared."""

import onnx
import pytest

from mdha import InputError, ParityError
from mdha.export import export
from mdha.export.tasks.select import Options, task_for
from mdha.export.verification.gate import run_gate
from mdha.models import map_decoder
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.parity.cases import load_cases
from tests.support import models


@pytest.mark.parametrize("lost", ["layers.1.conv", "layers.0.value"])
def test_state_without_a_reference_fails(tiny, lost):
    cases = load_cases(tiny.path)
    for case in cases:
        traces = case.expected["source"].traces
        traces[f"renamed {lost}"] = traces.pop(lost)
    report = run_gate(open_bundle(tiny.path), cases)
    assert not report.passed and report.departure.tensor == lost


def test_a_mapping_is_a_reimplementation_unless_its_reference_is_given(tmp_path):
    mine = models.decoder(layers=1, activation="gelu")
    names = {name: name for name in mine.state_dict()}
    wrong = map_decoder(mine.state_dict(), mine.config.model_copy(update={"activation": "relu"}), names)
    assert "reimplementation" in export(wrong, tmp_path / "bundle").verdict()
    with pytest.raises(ParityError, match="nothing before it that was compared") as failure:
        export(wrong, tmp_path / "bundle", reference=mine)
    assert (failure.value.report.departure.stage, failure.value.report.departure.layer) == ("output", None)


def test_options_that_do_not_apply_are_refused_and_own_calibration_keeps_first_tokens(tmp_path):
    model = models.decoder(layers=1)
    for name, value in {"dynamic_axes": {"tokens": {0: "batch"}}, "heads": 7}.items():
        with pytest.raises(InputError, match=f"{name} does not apply"):
            task_for(model, Options(**{name: value}), None, 4)
    adapter = task_for(model, Options(), None, 4)
    (tmp_path / "ids.txt").write_text("1 2 3 4 5 6")
    names = [case.name for case in adapter.calibration_from(tmp_path / "ids.txt", None)]
    assert [name for name in names if name.startswith("input")] == ["input 1"] and "starts" in names


def test_the_graph_says_what_it_is(tiny):
    model = onnx.load(tiny.path / "model.onnx")
    said = {entry.key: entry.value for entry in model.metadata_props}
    assert (said["mdha.kind"], said["mdha.format_version"], model.ir_version) == ("decoder", "3", 12)
    convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
    assert [name.partition("/")[0] for name in convolutions] == ["layers.0", "layers.1"]
