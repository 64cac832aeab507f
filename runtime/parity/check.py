"""Checking a back end against cases."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import asdict
from importlib import metadata

from mdha import __version__
from mdha._progress import Progress, silent

from ..backends.base import Backend
from ..bundle.files import Bundle
from ..bundle.manifest import Manifest
from .cases import Case, Results, shares_done
from .compare import Comparison
from .parts import PartBackend, each_part, parts_of
from .report import Report
from .runner import run_cases
from .serving import check_serving
from .tolerances import Tolerances, tolerances_of


def versions(*packages: str) -> dict[str, str]:
    """Of mdha and those of `packages` that are installed."""
    found = {"mdha": __version__}
    for name in packages:
        for package in metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found


def new_report(manifest: Manifest, overrides: dict[str, float] | None = None) -> Report:
    limits = tolerances_of(manifest, overrides or {})
    tools = manifest.tools | versions("onnxruntime", "onnxruntime-gpu", "numpy")
    return Report(
        manifest.precision,
        asdict(limits),
        notes=list(manifest.notes),
        versions=tools,
        reference=str(manifest.reference),
        label=manifest.label,
    )


def check(backend: Backend, cases: list[Case], report: Report, progress: Progress = silent) -> list[Results]:
    """Adds the back end's measurements to `report`."""
    results: list[Results] = []
    with closing(run_cases(backend, cases)) as runs:
        for done in shares_done(cases):
            progress(f"Checking parity on {backend.name}", round(1000 * done), 1000)
            results.append(next(runs))
    comparison = Comparison(backend, cases, results, Tolerances(**report.tolerances))
    comparison.add_to(report)
    if backend.identity is not None and backend.manifest.generates:
        progress(f"Checking batches, forks and restores on {backend.name}", 0, 0)
        check_serving(backend, cases, comparison, report)
    return results


def check_in_parts(
    kind: type[PartBackend],
    bundle: Bundle,
    cases: list[Case],
    report: Report,
    progress: Progress = silent,
    probes: Collection[str] = (),
    threads: int | None = None,
) -> list[Results]:
    """The same for a back end that holds fp32 weights, and so takes a few layers at a time."""
    results, simulated = [Results() for _ in cases], False
    for backend in each_part(kind, parts_of(bundle, probes), threads):
        simulated |= backend.simulated
        with closing(run_cases(backend, cases)) as runs:
            for done, merged in zip(shares_done(cases), results, strict=True):
                progress(f"Checking parity on {kind.name}", backend.part.done(done), 1000)
                result = next(runs)
                merged.arrays |= result.arrays
                merged.traces |= result.traces
    backend.manifest, backend.simulated = bundle.manifest, simulated
    Comparison(backend, cases, results, Tolerances(**report.tolerances)).add_to(report)
    return results
