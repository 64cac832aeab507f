"""Bundles and checkpoints of each released format still open, whole. Never regenerate these files."""

import json
from pathlib import Path

import pytest

from mdha import InputError
from mdha.export import assert_parity
from mdha.runtime import load
from mdha.runtime.diagnostics.describe import describe_bundle

RELEASED = Path(__file__).parent / "released"
BUNDLES = {str(file.parent.relative_to(RELEASED)): file.parent for file in sorted(RELEASED.rglob("manifest.json"))}
CHECKED = {"conv": ("conv state", "fused convolutions"), "recurrent": ("recurrent state", "fused recurrences")}


@pytest.mark.parametrize("kernels", ["cpu", "cpu with stock kernels"])
@pytest.mark.parametrize("name", BUNDLES)
def test_it_verifies_against_its_cases_on_the_tuned_kernels(name, kernels, prepare):
    path, stored = BUNDLES[name], json.loads((BUNDLES[name] / "manifest.json").read_text())
    report = assert_parity(path, backend=prepare(path, kernels), threads=1)
    with load(path, "cpu", threads=1) as model:
        backend = model.engine.backend
        if backend.manifest.generates and "features" not in name:
            assert len(model.generate([1, 3, 4], 2, ignore_eos=True).token_ids) == 2
    compared = {found.metric for found in report.measurements}
    for spec in backend.manifest.state:
        metric, rewrite = CHECKED.get(spec.role, ("K/V", "fused attentions"))
        only_packed = "hybrid" in name and spec.role != "conv"  # onnxruntime fuses no sinks and no recurrences.
        assert metric in compared and (rewrite in backend.rewrites or (only_packed and kernels != "cpu"))
    if stored["precision"] in ("int8", "int4"):
        assert backend.quantises_activations
    described = describe_bundle(path)
    assert described["format_version"] == stored["format_version"]
    assert backend.simulated or not described["missed_kernels"]


@pytest.mark.parametrize("checkpoint", sorted(RELEASED.glob("*/checkpoint")), ids=lambda path: path.parent.name)
def test_it_verifies_against_its_checkpoint(checkpoint):
    report = assert_parity(checkpoint.with_name("bundle"), checkpoint, backend="cpu", threads=1)
    assert not any("not compared" in note for note in report.notes)


@pytest.mark.slow
def test_a_format_1_graph_builds_and_passes_its_replay(prepare, tmp_path):
    from tests.support.bundles import copied

    path = copied(BUNDLES["format-1-kinds/rotary-fp16"], tmp_path / "bundle")
    assert "tensorrt" in assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1).backends


def test_a_format_3_bundle_keeps_its_checks():
    with load(BUNDLES["format-3-kinds/checked-fp32"], "cpu", threads=1) as model:
        assert len(model.logits([2, 5, 2])) == 3
        with pytest.raises(InputError, match="twos <= 2"):
            model.logits([2, 5, 2, 2])


def test_a_format_3_bundle_keeps_its_generation_settings():
    with load(BUNDLES["format-3-kinds/settings-int4"], "cpu", threads=1) as model:
        generated = model.generate([3, 4], logit_bias={9: 100}).token_ids
    assert len(generated) == 5 and generated.count(9) == 1
