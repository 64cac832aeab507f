"""The parity gate: at export, and again whenever a user asks."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mdha._progress import Progress, silent
from mdha._scratch import release_memory, scratch_in
from mdha.errors import InputError
from mdha.runtime.backends.base import Backend
from mdha.runtime.backends.cpu import CpuBackend
from mdha.runtime.backends.tensorrt.records import check_engines
from mdha.runtime.bundle.files import Bundle, open_bundle
from mdha.runtime.loading import open_backend
from mdha.runtime.lowering.cpu.packed import is_simulated
from mdha.runtime.parity.cases import Case, Results, load_cases
from mdha.runtime.parity.check import check, check_in_parts, new_report
from mdha.runtime.parity.parts import CanonicalPart, CpuPart
from mdha.runtime.parity.report import BEFORE_ROUNDING, Report
from mdha.runtime.parity.routes import each_routing
from mdha.runtime.parity.self_check import remember
from mdha.runtime.parity.tolerances import before_rounding, check_overrides, tolerances_of
from mdha.runtime.text.tokenizer import open_tokenizer

from .rounding import measure_rounding

_FOR_MEANS = "text"  # This case steadies the means that judge rounding. It takes no path that the others miss.


class _BeforeRounding(CanonicalPart):
    name = BEFORE_ROUNDING


def check_before_rounding(bundle: Bundle, cases: list[Case], progress: Progress = silent) -> Report:
    """Holds a graph that is still in fp32 to fp32's tolerances, or raises. Rounding would hide a small fault."""
    manifest = bundle.manifest.model_copy(update={"precision": "fp32", "tolerances": {}})
    report = new_report(manifest, asdict(before_rounding(tolerances_of(bundle.manifest, {}))))
    chosen = [case for case in cases if case.name != _FOR_MEANS]
    for routed in each_routing(replace(bundle, manifest=manifest)):
        check_in_parts(_BeforeRounding, routed, chosen, report, progress, _stages(bundle))
    return report.require(
        "; no bundle was written (if the model is this sensitive in fp32, raise the tolerance unrounded)"
    )


def run_gate(bundle: Bundle, cases: list[Case], progress: Progress = silent, unrounded: Report | None = None) -> Report:
    """Checks the canonical graph and its CPU lowering. Below fp32 it records the former's results in `cases`.

    The report opens with the measurements of `unrounded`.
    """
    report = new_report(bundle.manifest)
    report.measurements += unrounded.measurements if unrounded else []
    for case in cases:
        case.expected.pop("canonical", None)
    results = _check_canonical(bundle, cases, report, None, progress)
    if bundle.manifest.precision != "fp32":
        for case, result in zip(cases, results, strict=True):
            case.expected["canonical"] = result
        if bundle.manifest.target == "tensorrt" and report.passed:
            bundle.manifest.rounding = measure_rounding(bundle, cases, progress)
            report.tolerances = new_report(bundle.manifest).tolerances
    for routed in each_routing(bundle):
        if is_simulated(routed.read_graph("model")):
            check_in_parts(CpuPart, routed, cases, report, progress)
        else:
            progress("Packing the weights", 0, 0)
            release_memory()
            _check(CpuBackend(routed), routed, cases, report, progress)
    return report


def _stages(bundle: Bundle) -> list[str]:
    return [stage.name for stage in bundle.manifest.stages]


def _check_canonical(
    bundle: Bundle, cases: list[Case], report: Report, threads: int | None, progress: Progress
) -> list[Results]:
    for routed in each_routing(bundle):
        results = check_in_parts(CanonicalPart, routed, cases, report, progress, _stages(bundle), threads)
    return results


def _check(backend: Backend, bundle: Bundle, cases: list[Case], report: Report, progress: Progress) -> None:
    """A back end is judged exactly as it serves. Only to locate a fault is it run again with its stages shown."""
    located = report.departure is not None
    with closing(backend):
        check(backend, cases, report, progress)
    if backend.name == "cpu" and report.departure is not None and not located:
        closer = new_report(bundle.manifest, report.tolerances)
        with closing(CpuBackend(bundle, probes=_stages(bundle))) as probed:
            check(probed, cases, closer)
        report.departure = closer.departure or report.departure


def verify(
    bundle: str | os.PathLike[str],
    source: Any = None,
    *,
    backend: str = "auto",
    inputs: str | os.PathLike[str] | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    tolerances: Mapping[str, float] | None = None,
    threads: int | None = None,
    device: int = 0,
    progress: Progress = silent,
) -> Report:
    """Checks the canonical graph and one back end, and returns the report whether they pass or not.

    By default the bundle's recorded cases are used, which needs no torch. With `source`, a model or a
    SOURCE, the references are computed anew, on the file `inputs` if one is given.
    """
    opened = open_bundle(bundle)
    check_engines(opened)
    check_overrides(opened.manifest.precision, tolerances or {}, exporting=False)
    given = {"example_inputs": example_inputs, "reference": reference, "weights": weights}
    idle = [name for name, value in given.items() if value is not None] + ["trust_remote_code"] * trust_remote_code
    if inputs is not None and not os.path.exists(inputs):
        raise InputError(f"the file of inputs {inputs} does not exist")
    if source is not None:
        with scratch_in(None):
            opened, cases = _from_source(
                opened, source, inputs, given | {"trust_remote_code": trust_remote_code}, progress
            )
    elif inputs is not None:
        raise InputError("--inputs needs --source, the model that computes the reference for them")
    elif idle:
        raise InputError(f"{idle[0]} is for reading a source; give --source, or leave it out")
    else:
        cases = load_cases(opened)
    report = new_report(opened.manifest, dict(tolerances or {}))
    report.fingerprint = opened.fingerprint
    chosen = open_backend(opened, backend, device, threads, self_check=False)
    with closing(chosen):
        _check_canonical(opened, cases, report, threads, progress)
        _check(chosen, opened, cases, report, progress)
    if opened.manifest.routes and chosen.name == "cpu":  # An engine cannot be given its routes.
        routed = next(each_routing(opened))
        _check(CpuBackend(routed, threads), routed, cases, report, progress)
    if source is None and not tolerances and chosen.identity is not None:
        remember(opened, chosen, report)
    return report


def assert_parity(bundle: str | os.PathLike[str], source: Any = None, **options: Any) -> Report:
    """`verify` for test suites: raises `ParityError`, an `AssertionError` that names the faulty layer."""
    __tracebackhide__ = True
    return verify(bundle, source, **options).require()


def _from_source(
    bundle: Bundle, source: Any, inputs: Any, given: dict[str, Any], progress: Progress
) -> tuple[Bundle, list[Case]]:
    """Cases with new references, and the bundle with a manifest that says where they came from."""
    from ..tasks.select import Options, task_for

    manifest, options = bundle.manifest, Options(**given)
    if manifest.generates:
        options.task, options.output = "generate", manifest.config.get("output")
        options.tokenizer = open_tokenizer(bundle.file("tokenizer.json"))
    if manifest.kind == "module":
        specs = manifest.graphs["model"].inputs
        options.dynamic_axes = {x.name: {i: n for i, n in enumerate(x.shape) if isinstance(n, str)} for x in specs}
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        options.heads = manifest.config.get("heads")
    task = task_for(source, options, manifest.limits.max_length, manifest.limits.max_batch, progress)
    pairs = {
        "kind": (task.kind, manifest.kind),
        "vocab_size": (task.text.vocab_size if task.text else 0, manifest.vocab_size),
        "output or labels": [x and x.model_dump(exclude={"activation"}) for x in (task.head, manifest.head)],
        "image size": [x and x.shape for x in (task.image, manifest.image)],
    }
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise InputError(f"the source is not this bundle's model: they differ in {name}")
    cases = task.cases() if inputs is None else task.cases_from(Path(inputs), manifest)
    # A bundle from another release may keep other state for the same model, such as that of identity taps.
    shapes = {spec.name: spec.shape for spec in task.state()}
    excused = [spec.name for spec in manifest.state if shapes.get(spec.name) != spec.shape]
    for case in cases:
        case.excused = frozenset(excused)
    notes = [f"not compared, as the source has no such state: {', '.join(excused)}"] * bool(excused)
    changes = {"reference": task.reference, "notes": [*manifest.notes, *notes]}
    return replace(bundle, manifest=manifest.model_copy(update=changes)), task.record(cases, progress)
