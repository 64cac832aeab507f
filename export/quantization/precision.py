"""Turning the fp32 graphs of an unfinished bundle into another precision."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from mdha._progress import Progress
from mdha.runtime.bundle.files import Draft
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.graph.composites import lift
from mdha.runtime.graph.editing import tidy
from mdha.runtime.lowering.gpu.accumulation import sum_in_fp32
from mdha.runtime.parity.cases import Case
from mdha.runtime.parity.tolerances import tolerances_for

from ..canonical import finish_graph
from ..data.edges import RARE
from .calibration import Loss, activation_peaks, activation_statistics
from .formats import Scheme
from .half_precision import HalfPrecision, floats_of
from .matrices import Matrix, find_matrices, routers
from .quantize import Quantizer
from .sampling import longest_case, sampled_cases
from .smoothing import condition_inputs

# Of the tolerances for the KL and for top-1. The rest is for unseen data.
_KL_SHARES, _MISSES_SHARE = {"int8": 0.4, "fp8": 0.4, "int4": 0.6}, 0.6
# Of the tolerance for the error, which the gate applies to its estimate at the single worst position.
_WORST_SHARES = {("int8", "tensorrt"): 0.6, ("fp8", "tensorrt"): 0.4, ("int8", "cpu"): 0.5, ("int4", "cpu"): 0.6}
_MOST_SAMPLED_IN_FP32 = 2**28


def reduce_precision(bundle: Draft, scheme: Scheme, data: list[Case], progress: Progress, built_in: bool) -> None:
    """Replaces the draft's graphs, and brings the manifest's state types and notes up to date.

    `built_in` says that `data` is ours and not the user's, so a decoder may add text of its own.
    """
    manifest = bundle.manifest
    rare, usual = ([x for x in data if x.name.startswith(RARE) == wanted] for wanted in (True, False))
    held = max(1, len(usual) // 5) if scheme.rounds_weights else 0
    held_out, seen = usual[:held], usual[held:] or usual
    if built_in and scheme.compensates and manifest.kind == "decoder":
        sampled = sampled_cases(_for_sampling(bundle, progress), progress)
        # The samples take the place of half of the running text.
        held_out, seen = held_out + sampled[:1], seen[::-2] + sampled[1:]
    elif built_in and manifest.kind == "decoder":
        seen = seen[::-3]  # It gives only each channel's mean and size.
    if scheme.rounds_activations:
        seen = seen + longest_case(seen, manifest.limits.max_length or 0)
    progress("Finding the weight matrices", 0, 0)
    with _editing(bundle) as models:
        matrices = _matrices(models, manifest)
        quantizer = Quantizer(bundle, models, matrices, scheme) if scheme.rounds_weights else None
        inputs = {matrix.input for matrix in matrices if matrix.input}
        for moments in activation_statistics(
            bundle, seen, rare * scheme.rounds_activations, inputs, scheme.compensates, progress
        ):
            condition_inputs(matrices, moments, scheme, {stage.name for stage in manifest.stages})
            if quantizer:
                quantizer.round(moments)
            moments.clear()
        if quantizer:
            quantizer.round()
            manifest.notes += quantizer.widen(held_out, _budget(manifest, scheme), progress)
            quantizer.write()
    del matrices, quantizer, models
    if scheme.in_half_precision:
        _halve(bundle, data, ir.DataType.BFLOAT16 if manifest.precision == "bf16" else ir.DataType.FLOAT16, progress)
    gc.collect()  # Graphs are cycles.


def _matrices(models: dict[str, ir.Model], manifest: Manifest) -> list[Matrix]:
    return find_matrices(models, {spec.name for spec in manifest.routes})


def _budget(manifest: Manifest, scheme: Scheme) -> Loss:
    limits = tolerances_for(manifest.precision, manifest.tolerances)
    worst = _WORST_SHARES.get((scheme.precision, scheme.target), math.inf) * limits.error
    if manifest.routes and not scheme.rounds_activations:  # A flipped route would decide.
        worst = math.inf
    shares = _KL_SHARES[scheme.precision] * limits.kl, worst**2, _MISSES_SHARE * (1 - limits.top1)
    return Loss(*(share / (1 + scheme.careful) for share in shares))


def _for_sampling(bundle: Draft, progress: Progress) -> Draft:
    """Sampling needs all the layers at once, so a large model does it in plain int8."""
    weights = (value.const_value for value in bundle.models["model"].graph.initializers.values())
    if sum(x.size for x in weights if x) <= _MOST_SAMPLED_IN_FP32:
        return bundle
    progress("Rounding a copy to sample from", 0, 0)
    copy = replace(
        bundle,
        manifest=bundle.manifest.model_copy(update={"precision": "int8", "target": "cpu"}),
        models=dict(bundle.models),
    )
    with _editing(copy) as models:
        quantizer = Quantizer(copy, models, _matrices(models, copy.manifest), Scheme("int8", "cpu"))
        quantizer.round()
        quantizer.write()
    return copy


def _halve(bundle: Draft, data: list[Case], dtype: ir.DataType, progress: Progress) -> None:
    manifest = bundle.manifest
    with _editing(bundle) as models:
        tensors = {(name, value.name or "") for name, model in models.items() for value in floats_of(model)}
        peaks = activation_peaks(bundle, data, tensors, progress) if dtype == ir.DataType.FLOAT16 else {}
        progress("Narrowing the weights", 0, 0)
        state, stages = ({spec.name for spec in specs} for specs in (manifest.state, manifest.stages))
        for graph, model in models.items():
            own = {name: peak for (owner, name), peak in peaks.items() if owner == graph}
            wide = HalfPrecision(model, dtype, own, state).apply(
                stages, routers(model, {x.name for x in manifest.routes})
            )
            manifest.notes += [f"{name} reaches {peak:.3g}, so it stays in fp32" for name, peak in wide.items()]
            if manifest.target == "tensorrt":
                sum_in_fp32(model)
        types = {value.name: value.dtype for value in models["model"].graph.inputs}
        for spec in manifest.state:
            spec.dtype = (types[spec.name] or dtype).numpy().name


@contextmanager
def _editing(bundle: Draft) -> Iterator[dict[str, ir.Model]]:
    """Copies of the graphs with their blocks lifted, which take their places when the block ends."""
    models = {name: bundle.stored_graph(name) for name in bundle.models}
    for model in models.values():
        lift(model)
    yield models
    for model in models.values():
        tidy(model)
        finish_graph(model)
    bundle.models.update(models)
