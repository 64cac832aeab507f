import os
import subprocess
import sys

import pytest
import torch

from mdha import InputError
from mdha.export import build, export
from tests.support import models

EXPORT = """
import sys
from mdha.export import export
from tests.support import models
for precision, target in [("fp32", "cpu"), ("fp16", "cpu"), ("int4", "cpu"), ("int8", "tensorrt")]:
    model = models.decoder(width=64, layers=1, positions="rotary")
    export(model, f"{sys.argv[1]}/{precision}", precision, target=target, tolerances={"kl": 1})
"""


def test_exporting_again_keeps_the_engines_until_a_weight_changes(tmp_path, caplog):
    model, path = models.decoder(layers=1), tmp_path / "bundle"
    export(model, path)
    (plan,) = build(path, archs=["L4"]).paths
    before = plan.read_bytes()

    export(model, path, label="again")
    assert plan.read_bytes() == before and build(path, archs=["L4"]).reused and "engine" not in caplog.text

    (mine := plan.with_name("notes.txt")).write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        export(model, path)
    mine.unlink()

    with torch.no_grad():
        next(model.parameters())[0, 0] += 1e-3
    export(model, path)
    assert not (path / "engines").exists() and "rtx-sm89 was built from another graph or other weights" in caplog.text


@pytest.mark.slow
def test_two_processes_export_the_same_graph_and_weights(tmp_path):
    for seed in "12":
        subprocess.run(
            [sys.executable, "-c", EXPORT, tmp_path / seed], env=os.environ | {"PYTHONHASHSEED": seed}, check=True
        )
    first, second = (
        {x.relative_to(root): x.read_bytes() for x in root.glob("*/*.onnx*")} for root in tmp_path.iterdir()
    )
    assert len(first) == 8 and [name for name in first if first[name] != second[name]] == []
