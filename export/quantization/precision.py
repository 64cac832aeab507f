"""Turning the fp32 graphs of an unfinished bundle into another precision."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from mdha._progress import Progress
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.graph.composites import lift
from mdha.runtime.graph.editing import read_graph, tidy
from mdha.runtime.lowering.gpu.accumulation import sum_in_fp32
from mdha.runtime.parity.cases import Case
from mdha.runtime.parity.tolerances import tolerances_for

from ..canonical import write_graph
from ..data.edges import RARE
from .calibration import Loss, activation_peaks, activation_statistics
from .formats import Scheme
from .half_precision import HalfPrecision, floats_of
from .matrices import find_matrices, split_gemms
from .quantize import quantize
from .sampling import longest_case, sampled_cases
from .smoothing import condition_inputs

# Of the KL tolerance. The rest is for unseen data, and for the back ends' own rounding, which is little beside int4's.
_BUDGET_SHARES = {"int8": 0.4, "fp8": 0.4, "int4": 0.6}
# Of the tolerance for the error, which the gate applies to the single worst position. In fp8 that one stands out more.
_WORST_SHARES = {"int8": 0.6, "fp8": 0.4}


def reduce_precision(bundle: Bundle, data: list[Case], progress: Progress, built_in: bool = True) -> None:
    """Rewrites the graph files, and brings the manifest's state types and notes up to date.

    `built_in` says that `data` is ours and not the user's, so a decoder may add text of its own.
    """
    manifest = bundle.manifest
    scheme = Scheme(manifest.precision, manifest.target)
    rare, usual = ([x for x in data if x.name.startswith(RARE) == wanted] for wanted in (True, False))
    held = max(1, len(usual) // 5) if scheme.rounds_weights else 0
    held_out, seen = usual[:held], usual[held:] or usual
    if built_in and scheme.compensates and manifest.kind == "decoder":
        sampled = sampled_cases(bundle, progress)
        # The samples take the place of half of the running text.
        held_out, seen = held_out + sampled[:1], seen[::-2] + sampled[1:]
    if scheme.rounds_activations:
        seen = seen + longest_case(seen, manifest.limits.max_length or 0)
    progress("Calibrating", 0, 0)
    with _editing(bundle) as models:
        for model in models.values():
            split_gemms(model)
        matrices = find_matrices(models)
        inputs = {matrix.input for matrix in matrices if matrix.input}
        moments = activation_statistics(bundle, seen, rare, inputs, scheme.compensates)
        condition_inputs(matrices, moments, scheme, {stage.name for stage in manifest.stages})
    if scheme.rounds_weights:
        share, limits = _BUDGET_SHARES[manifest.precision], tolerances_for(manifest.precision, manifest.tolerances)
        # One scale for all of a product's inputs hurts a few positions far more than the rest.
        worst = _WORST_SHARES[manifest.precision] * limits.error if scheme.rounds_activations else math.inf
        budget = Loss(share * limits.kl, worst**2)
        with _editing(bundle) as models:
            manifest.notes += quantize(bundle, find_matrices(models), moments, held_out, budget, progress)
    del moments
    if scheme.float_bytes == 2:
        _halve(bundle, data, ir.DataType.BFLOAT16 if manifest.precision == "bf16" else ir.DataType.FLOAT16)


def _halve(bundle: Bundle, data: list[Case], dtype: ir.DataType) -> None:
    manifest = bundle.manifest
    with _editing(bundle) as models:
        tensors = {(name, value.name or "") for name, model in models.items() for value in floats_of(model)}
        peaks = activation_peaks(bundle, data, tensors) if dtype == ir.DataType.FLOAT16 else {}
        state, stages = ({spec.name for spec in specs} for specs in (manifest.state, manifest.stages))
        for graph, model in models.items():
            own = {name: peak for (owner, name), peak in peaks.items() if owner == graph}
            wide = HalfPrecision(model, dtype, own, state).apply(stages)
            manifest.notes += [f"{name} reaches {peak:.3g}, so it stays in fp32" for name, peak in wide.items()]
            if manifest.target == "tensorrt":
                sum_in_fp32(model)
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
