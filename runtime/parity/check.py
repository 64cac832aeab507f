"""Checking a back end against cases."""

from dataclasses import asdict
from importlib import metadata

from mdha import __version__
from mdha._progress import Progress, silent

from ..backends.base import Backend
from ..bundle.manifest import Manifest
from .cases import Case, Results
from .compare import Comparison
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
    progress(f"Checking parity on {backend.name}", 0, len(cases))
    for result in run_cases(backend, cases):
        results.append(result)
        progress(f"Checking parity on {backend.name}", len(results), len(cases))
    comparison = Comparison(backend, cases, results, Tolerances(**report.tolerances))
    comparison.add_to(report)
    if backend.identity is not None and backend.manifest.generates:
        progress(f"Checking batches, forks and restores on {backend.name}", 0, 0)
        check_serving(backend, cases, comparison, report)
    return results
