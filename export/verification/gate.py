"""The parity gate: at export, and again whenever a user asks."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from mdha._progress import Progress, silent
from mdha.errors import InputError
from mdha.runtime.backends import open_backend
from mdha.runtime.backends.base import Backend
from mdha.runtime.bundle.engine_records import check_engines
from mdha.runtime.bundle.files import Bundle, open_bundle
from mdha.runtime.parity.cases import Case, Results, load_cases
from mdha.runtime.parity.check import check, new_report
from mdha.runtime.parity.recorder import is_conv_state, is_kv_state
from mdha.runtime.parity.report import Report
from mdha.runtime.parity.self_check import remember


def run_gate(bundle: Bundle, cases: list[Case], progress: Progress = silent) -> Report:
    """Checks the canonical graph and its CPU lowering. Below fp32 it records the former's results in `cases`."""
    from mdha.runtime.backends.cpu import CpuBackend

    report = new_report(bundle.manifest)
    results = _check_canonical(bundle, cases, report, None, progress)
    if bundle.manifest.precision != "fp32":
        for case, result in zip(cases, results, strict=True):
            case.expected["canonical"] = result
    _check(CpuBackend(bundle), bundle, cases, report, progress)
    return report


def _stages(cases: list[Case]) -> list[str]:
    return [name for name in cases[0].expected["source"].traces if not (is_conv_state(name) or is_kv_state(name))]


def _check_canonical(
    bundle: Bundle, cases: list[Case], report: Report, threads: int | None, progress: Progress
) -> list[Results]:
    from mdha.runtime.backends.onnx import CanonicalBackend

    with closing(CanonicalBackend(bundle, threads, _stages(cases))) as backend:
        return check(backend, cases, report, progress)


def _check(backend: Backend, bundle: Bundle, cases: list[Case], report: Report, progress: Progress) -> None:
    """A back end is judged exactly as it serves. Only to locate a fault is it run again with its stages shown."""
    located = report.departure is not None
    with closing(backend):
        check(backend, cases, report, progress)
    if backend.name == "cpu" and report.departure is not None and not located:
        from mdha.runtime.backends.cpu import CpuBackend

        closer = new_report(bundle.manifest, report.tolerances)
        with closing(CpuBackend(bundle, probes=_stages(cases))) as probed:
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
    report = new_report(opened.manifest, dict(tolerances or {}))
    if source is not None:
        cases = _fresh_cases(opened, source, inputs, example_inputs, reference, progress)
    elif inputs is not None:
        raise InputError("--inputs needs --source, the model that computes the reference for them")
    else:
        cases = load_cases(opened)
    chosen = open_backend(opened, backend, device, threads, self_check=False)
    with closing(chosen):
        _check_canonical(opened, cases, report, threads, progress)
        _check(chosen, opened, cases, report, progress)
    if source is None and not tolerances and chosen.identity is not None:
        remember(opened, chosen, report)
    return report


def assert_parity(bundle: str | os.PathLike[str], source: Any = None, **options: Any) -> Report:
    """`verify` for test suites: raises `ParityError`, an `AssertionError` that names the faulty layer."""
    __tracebackhide__ = True
    return verify(bundle, source, **options).require()


def _fresh_cases(
    bundle: Bundle, source: Any, inputs: Any, example_inputs: Any, reference: Any, progress: Progress
) -> list[Case]:
    from ..trace.selection import adapter_for

    manifest = bundle.manifest
    specs = manifest.graphs["model"].inputs
    axes = {x.name: {i: axis for i, axis in enumerate(x.shape) if isinstance(axis, str)} for x in specs}
    adapter = adapter_for(
        source,
        example_inputs=example_inputs,
        dynamic_axes=axes if manifest.kind == "module" else None,
        reference=reference,
        max_length=manifest.limits.max_length,
        max_batch=manifest.limits.max_batch,
        heads=manifest.config.get("heads") if Path(str(source)[:255]).is_file() else None,
    )
    theirs, ours = adapter.config | {"kind": adapter.kind}, manifest.config | {"kind": manifest.kind}
    for name in ("kind", "vocab_size", "output", "labels", "image_size", "channels"):
        if theirs.get(name) != ours.get(name):
            raise InputError(f"the source is not this bundle's model: they differ in {name}")
    cases = adapter.cases() if inputs is None else adapter.cases_from(Path(inputs), manifest)
    return adapter.record(cases, progress)
