"""Changing a bundle's graph, as a fault in the exporter would."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir

from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.graph.editing import read_graph

RELEASED = Path(__file__).parents[1] / "released" / "format-1-kinds"


def copied(path, target):
    return shutil.copytree(path, target, ignore=shutil.ignore_patterns("engines"))


def edited(path, target, change):
    """A sealed copy of the bundle with `change(model)` applied. The recorded cases stay."""
    model, manifest = read_graph(path / "model.onnx"), open_bundle(path).manifest
    copied(path, target)
    change(model)
    model.graph.sort()
    ir.save(model, target / "model.onnx", external_data="model.onnx.data")
    return seal(target, manifest)


def resealed(path, target, **fields):
    """A copy of the bundle with other `fields` in its manifest."""
    return seal(copied(path, target), open_bundle(path).manifest.model_copy(update=fields))


def graph_of(path):
    return read_graph(path / "model.onnx")


def mdha(*arguments, without=(), **options):
    """Runs the command in a new process, where the modules in `without` cannot be imported."""
    start = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); from mdha.cli import main; main()"
    command = [sys.executable, "-P", "-c", start, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
