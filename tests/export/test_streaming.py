"""A large model's export, on a small one: its weights lie in files, and its graph runs a few layers at a time."""

import gc
import os
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from mdha import InputError, MdhaError, _scratch
from mdha.export import export, verify
from mdha.export.capture.module_copy import fresh_copy, prepared
from mdha.export.quantization.calibration import Trial
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import array_of
from mdha.runtime.lowering.matmuls import matmuls_of
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.parity.parts import parts_of
from tests.support import models


def as_if_large(monkeypatch):
    monkeypatch.setattr("mdha.runtime.parity.parts.PART_WEIGHTS", 1)
    monkeypatch.setattr("mdha._scratch.LEAST_BYTES", 4096)
    monkeypatch.setattr("mdha._scratch._FILE_BYTES", 2**16)


@pytest.mark.parametrize(
    ("precision", "target"),
    [
        ("int4", "cpu"),
        ("fp16", "tensorrt"),
        *(pytest.param(x, "tensorrt", marks=pytest.mark.slow) for x in ("int8", "fp8")),
    ],
)
def test_layer_by_layer_gives_the_weights_that_the_whole_graph_gives(precision, target, tmp_path, monkeypatch):
    model = models.decoder(width=64, max_length=24, tie_head=True)
    whole = export(model, tmp_path / "whole", precision, target=target)
    as_if_large(monkeypatch)
    cut = export(model, tmp_path / "cut", precision, target=target)
    assert len(parts_of(open_bundle(tmp_path / "cut"))) == 6
    for ours, theirs in zip(cut.measurements, whole.measurements, strict=True):
        assert (ours.backend, ours.case, ours.metric) == (theirs.backend, theirs.case, theirs.metric)
    ours, theirs = (open_bundle(tmp_path / x).read_graph("model").graph.initializers for x in ("cut", "whole"))
    assert ours.keys() == theirs.keys()
    for name in ours:  # onnxruntime fuses nothing across a cut, so a last bit may differ, and with it a few codes.
        assert np.isclose(*(array_of(x[name]).astype(float) for x in (ours, theirs)), 2e-3, 1e-5).mean() > 0.97, name
    with load(tmp_path / "cut", "cpu") as loaded:
        models.close(
            loaded.logits(ids := models.ids(20)), models.full_pass(model, ids), 1 if precision != "fp16" else 0.02
        )


def test_a_model_too_large_to_sample_in_fp32_samples_in_int8(tmp_path, monkeypatch):
    monkeypatch.setattr("mdha.export.quantization.precision._MOST_SAMPLED_IN_FP32", 1)
    stages = []
    report = export(
        models.decoder(layers=1, max_length=8), tmp_path / "b", "int4", progress=lambda x, *_: stages.append(x)
    )
    assert "Rounding a copy to sample from" in stages and "in int4" in report.notes[1]


def test_each_weights_cost_is_the_same_in_parts(tiny, monkeypatch):
    bundle = open_bundle(tiny.path)
    values = [site.weights[0] for site in matmuls_of(bundle.read_graph("model"))]
    variants = [{("model", x.name): lambda x=x: 0.9 * array_of(x)} for x in values]

    def costs():
        return Trial(bundle, load_cases(bundle)[:1], [key for x in variants for key in x]).costs(variants)

    whole = np.array(costs())
    as_if_large(monkeypatch)
    assert verify(tiny.path).passed and whole.shape == (len(values), 3) and whole.min() > 0
    np.testing.assert_allclose(costs(), whole, rtol=1e-3)


def test_a_copy_of_spilled_weights_is_its_own_and_their_files_go_with_them(tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    module, before = torch.nn.Linear(64, 64).half(), len(_scratch._files)
    with _scratch.scratch_in(tmp_path):
        ready = prepared(module)
    copy = fresh_copy(ready, own_weights=True)
    copy.weight.data.add_(1)
    assert torch.equal(ready.weight, module.weight.float()) and torch.equal(copy.weight, ready.weight + 1)
    assert len(_scratch._files) == before + 1 and not list(tmp_path.iterdir())
    del ready, copy
    gc.collect()
    assert len(_scratch._files) <= before


@pytest.fixture
def only_a_config(tmp_path):
    from transformers import LlamaConfig

    LlamaConfig(
        num_hidden_layers=32, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256
    ).save_pretrained(tmp_path / "8b")
    return tmp_path / "8b"


@pytest.mark.parametrize(
    ("memory", "disk", "needs"), [(7e9, 1e12, "8.3 GB of memory, and 7.0"), (1e12, 2e10, "40.4 GB of disk")]
)
def test_an_export_that_cannot_fit_says_so_before_it_reads_a_weight(only_a_config, memory, disk, needs, monkeypatch):
    monkeypatch.setattr("mdha.export.room.free_memory", lambda: memory)
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(disk))
    with pytest.raises(InputError, match=f"8.03 billion weights in int8 needs {needs}"):
        export(only_a_config, only_a_config.parent / "b", "int8")
    assert os.listdir(only_a_config.parent) == ["8b"]


def test_weights_that_change_on_their_way_to_the_disk_fail_the_export(tmp_path, monkeypatch):
    from mdha.export import canonical

    def damaged(path, read=canonical.read_graph):
        with open(f"{path}.data", "r+b") as stream:
            stream.write(b"wrong")
        return read(path)

    monkeypatch.setattr(canonical, "read_graph", damaged)
    with pytest.raises(MdhaError, match="changed as it was written"):
        export(models.decoder(layers=1, max_length=8), tmp_path / "b")
    assert not os.listdir(tmp_path)


_KILLED = """
import os, signal, sys
from mdha import _scratch
from mdha.export import export
from tests.support import models
_scratch.LEAST_BYTES = 4096
def kill(stage, *_):
    if stage == "Checking parity on cpu":
        os.kill(os.getpid(), signal.SIGKILL)
export(models.decoder(width=128, layers=1, max_length=8), sys.argv[1], "int8", progress=kill)
"""


@pytest.mark.slow
def test_a_killed_export_leaves_no_weights_behind(tmp_path):
    done = subprocess.run([sys.executable, "-c", _KILLED, tmp_path / "b"], cwd=Path(__file__).parents[2])
    assert (
        done.returncode == -signal.SIGKILL and sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < 4096
    )
