"""A GPU back end must pass the bundle's recorded cases once on each machine before it serves."""

import json
import logging
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mdha import __version__
from mdha._folders import write_file
from mdha._progress import Progress, silent
from mdha.errors import InputError

from ..backends.base import Backend
from ..bundle.files import Bundle, digest, file_hash
from .cases import load_cases
from .check import check, new_report
from .report import Report

_log = logging.getLogger("mdha")


def cache_folder() -> Path:
    """Outside the bundle, which may be read-only."""
    if chosen := os.environ.get("MDHA_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "mdha"


def kernels_folder() -> Path:
    return cache_folder() / "kernels"


@cache
def _code() -> list[str]:
    """Of the code that lowers a graph, runs it and checks it. An engine's own hash is in `identity`."""
    runtime = Path(__file__).parents[1]
    folders = ("backends", "bundle", "graph", "lowering", "parity", "state")
    return [file_hash(file) for folder in folders for file in sorted((runtime / folder).rglob("*.py"))]


def _folder(bundle: Bundle) -> Path:
    return cache_folder() / "verdicts" / digest([bundle.manifest.files, bundle.manifest.tolerances, _code()])[:32]


def _file(bundle: Bundle, backend: Backend) -> Path:
    return _folder(bundle) / f"{digest([backend.name, backend.identity, __version__])[:32]}.json"


def ensure_checked(bundle: Bundle, backend: Backend) -> None:
    """Runs the cases, unless this back end has passed them here."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads(_file(bundle, backend).read_text("utf-8"))["passed"] is True:
            return
    _log.info("first use of this bundle on %s here: running its recorded cases", backend.name)
    remedy = "run `mdha build` here for a more careful engine" if backend.name == "tensorrt" else "use another one"
    self_check(bundle, backend).require(f"; the {backend.name} back end will not serve this bundle, so {remedy}")
    backend.keep_kernels()


def self_check(bundle: Bundle, backend: Backend, progress: Progress = silent) -> Report:
    report = new_report(bundle.manifest)
    check(backend, load_cases(bundle), report, progress)
    remember(bundle, backend, report)
    return report


def remember(bundle: Bundle, backend: Backend, report: Report) -> None:
    file = _file(bundle, backend)
    verdict = {"backend": backend.name, "passed": report.passed, "verdict": report.verdict()}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_file(file, json.dumps(verdict | (backend.identity or {})).encode())
    except (OSError, InputError):
        _log.warning("the self-check will run at each load, as %s is not writable; set MDHA_CACHE", cache_folder())


def failures(bundle: Bundle) -> list[dict[str, Any]]:
    return [verdict for verdict in verdicts(bundle) if isinstance(verdict, dict) and verdict.get("passed") is False]


def verdicts(bundle: Bundle) -> list[dict[str, Any]]:
    """This machine's self-checks of the bundle."""
    found = []
    for file in sorted(_folder(bundle).glob("*.json")):
        with suppress(OSError, ValueError):
            found.append(json.loads(file.read_text("utf-8")))
    return found
