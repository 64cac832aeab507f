"""Turning the fp32 graphs of an unfinished bundle into another precision."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from mdha._progress import Progress
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.graph.composites import lift
from mdha.runtime.graph.editing import read_graph, tidy
from mdha.runtime.parity.cases import Case
from mdha.runtime.parity.tolerances import tolerances_for

from ..trace.canonical import write_graph
from .calibration import activation_peaks, activation_statistics
from .half_precision import HalfPrecision, floats_of
from .quantize import quantize
from .smoothing import condition_inputs, find_matrices, split_gemms

_HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp8": ir.DataType.FLOAT16}
_BUDGET_SHARE = 0.4  # Of the KL tolerance. The rest is for unseen data and the back ends' own rounding.


def reduce_precision(bundle: Bundle, data: list[Case], progress: Progress) -> None:
    """Rewrites the graph files, and brings the manifest's state types and notes up to date."""
    manifest = bundle.manifest
    rounds = manifest.precision in ("int8", "int4", "fp8")
    held = max(1, len(data) // 5) if rounds else 0
    progress("Calibrating", 0, 0)
    with _editing(bundle) as models:
        for model in models.values():
            split_gemms(model)
        matrices = find_matrices(models)
        inputs = {matrix.input for matrix in matrices if matrix.input}
        moments = activation_statistics(bundle, data[held:] or data, inputs, manifest.precision == "int4")
        condition_inputs(matrices, moments, smooth=manifest.precision in ("int8", "int4"))
    if rounds:
        budget = _BUDGET_SHARE * tolerances_for(manifest.precision, manifest.tolerances).kl
        with _editing(bundle) as models:
            manifest.notes += quantize(bundle, find_matrices(models), moments, data[:held], budget, progress)
    if manifest.precision in _HALVES:
        _halve(bundle, data, _HALVES[manifest.precision])


def _halve(bundle: Bundle, data: list[Case], dtype: ir.DataType) -> None:
    manifest = bundle.manifest
    with _editing(bundle) as models:
        tensors = {(name, value.name or "") for name, model in models.items() for value in floats_of(model)}
        peaks = activation_peaks(bundle, data, tensors) if dtype == ir.DataType.FLOAT16 else {}
        state = {spec.name for spec in manifest.state}
        for graph, model in models.items():
            own = {name: peak for (owner, name), peak in peaks.items() if owner == graph}
            wide = HalfPrecision(model, dtype, own, state).apply()
            manifest.notes += [f"{name} reaches {peak:.3g}, so it stays in fp32" for name, peak in wide.items()]
        types = {value.name: value.dtype for value in models["model"].graph.inputs}
        for spec in manifest.state:
            spec.dtype = (types[spec.name] or dtype).numpy().name


@contextmanager
def _editing(bundle: Bundle) -> Iterator[dict[str, ir.Model]]:
    """The graphs with their blocks lifted. The files stay as they were until the block ends."""
    files = {name: spec.file for name, spec in bundle.manifest.graphs.items()}
    models = {name: read_graph(bundle.path / file) for name, file in files.items()}
    for model in models.values():
        lift(model)
    yield models
    with tempfile.TemporaryDirectory(dir=bundle.path) as work:
        for name, model in models.items():
            tidy(model)
            write_graph(model, Path(work) / files[name])
        for file in Path(work).iterdir():
            file.replace(bundle.path / file.name)
