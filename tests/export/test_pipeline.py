import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mdha import InputError, ParityError
from mdha.export import assert_parity, export
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.support import models
from tests.support.bundles import copied
from tests.support.models import close, full_pass, ids


def test_the_canonical_graph_is_standard_with_grouped_convolutions(tiny):
    path = str(tiny.path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 24)] and not model.functions
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    assert [(shapes[x.input[1]], onnx.helper.get_node_attr_value(x, "group")) for x in convolutions] == [
        ([72, 1, 3], 72)
    ] * 2
    assert os.getcwd().encode() not in (tiny.path / "model.onnx").read_bytes()


def test_any_onnx_tool_can_decode_with_it_from_right_padded_rows(tiny):
    """Five tokens in a bucket of 16, beside a row that is all padding, then four steps."""
    session = onnxruntime.InferenceSession(tiny.path / "model.onnx", providers=["CPUExecutionProvider"])
    specs = json.loads((tiny.path / "manifest.json").read_text())["state"]
    tokens = ids(9)
    for batch, pad in ((1, 0), (2, 60)):
        state = {spec["name"]: np.zeros([batch, *spec["shape"]], np.float32) for spec in specs}
        for start, count, bucket in [(0, 5, 16), (5, 1, 1), (6, 1, 3), (7, 1, 1), (8, 1, 1)]:
            inputs = {
                "tokens": [tokens[start : start + count] + [pad] * (bucket - count), [pad] * bucket][:batch],
                "positions": [start, 0][:batch],
                "counts": [count, 0][:batch],
                "select": [[count - 1], [0]][:batch],
                "window": range(start + bucket),
            }
            names = ["logits", *(spec["output"] for spec in specs)]
            logits, *new = session.run(names, {name: np.array(x) for name, x in inputs.items()} | state)
            state = dict(zip(state, new, strict=True))
            close(logits[0, 0], full_pass(tiny.model, tokens)[start + count - 1])
            assert np.isfinite(logits).all() and not state["layers.1.conv"][1:].any()


@pytest.mark.parametrize(
    "precision, size", [*(pytest.param(*x, marks=pytest.mark.slow) for x in [("fp32", 4), ("fp16", 2)]), ("int8", 1.1)]
)
def test_a_tied_head_is_stored_once(tmp_path, precision, size):
    model = models.decoder(vocab_size=20_000, width=64, layers=1, tie_head=True, max_length=16)
    export(model, tmp_path / "bundle", precision)
    stored = sum(file.stat().st_size for file in tmp_path.glob("bundle/model.onnx*"))
    assert stored <= 1.1 * size * sum(parameter.numel() for parameter in model.parameters())


def test_a_failed_gate_publishes_nothing_and_leaves_the_old_bundle(tiny, tmp_path):
    before = open_bundle(copied(tiny.path, tmp_path / "bundle")).manifest
    with pytest.raises(ParityError, match="no bundle was written"):
        export(models.decoder(layers=1), tmp_path / "bundle", reference=models.decoder(seed=1, layers=1))
    assert open_bundle(tmp_path / "bundle").manifest == before and os.listdir(tmp_path) == ["bundle"]


@pytest.mark.slow
def test_a_killed_export_leaves_the_old_bundle_and_the_next_one_tidies_up(tiny, tmp_path):
    before = open_bundle(copied(tiny.path, tmp_path / "bundle")).manifest
    script = """
import os, sys
from mdha.export import export
from tests.support.models import decoder
export(decoder(layers=1), sys.argv[1], progress=lambda text, *_: "parity" in text and os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "bundle"]).returncode == -9
    assert open_bundle(tmp_path / "bundle").manifest == before and len(os.listdir(tmp_path)) == 2

    model = models.decoder(layers=1).double().train()
    export(model, tmp_path / "bundle", max_length=9, max_batch=1)
    assert model.training and model.embedding.weight.dtype == torch.float64
    assert os.listdir(tmp_path) == ["bundle"]
    with load(tmp_path / "bundle", "cpu") as loaded, pytest.raises(InputError, match="at most 9"):
        loaded.logits(ids(10))


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_with_the_users_files_is_never_replaced(tiny, tmp_path, name):
    folder = copied(tiny.path, tmp_path / "bundle")
    (folder / name).write_text('{"name": "mine"}')
    with pytest.raises(InputError, match="left alone"):
        export("demo", folder)
    assert (folder / name).read_text() == '{"name": "mine"}'


@pytest.mark.parametrize(
    "options",
    [{"precision": "int3"}, {"max_length": 513}, {"max_batch": 0}, {"tolerances": {"k": 1}}, {"heads": 3}],
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(InputError):
        export("demo", tmp_path / "bundle", **options)


@pytest.mark.slow
def test_weights_over_2_gb(tmp_path):
    model = models.decoder(vocab_size=140_000, width=2048, heads=16, layers=1, ffn_width=64, max_length=8)
    export(model, tmp_path / "bundle")
    assert (tmp_path / "bundle" / "model.onnx.data").stat().st_size > 2.1 * 2**30
    assert_parity(os.rename(tmp_path / "bundle", tmp_path / "moved") or tmp_path / "moved")
