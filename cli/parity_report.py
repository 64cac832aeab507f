"""Showing a parity report, whether it passed or not."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from mdha._folders import check_overwritable, write_file
from mdha.errors import ParityError

from .terminal import print_table

if TYPE_CHECKING:
    from mdha.runtime.parity.report import Report


@contextmanager
def showing_parity(as_json: bool, page: Path | None) -> Iterator[Callable[["Report"], None]]:
    """Prints the report that the block hands over or fails with, once the block's progress bar is gone."""
    if page is not None:
        check_overwritable(page, lambda file: b"<title>mdha parity" in _head(file), "a report")
    reports: list[Report] = []
    try:
        with redirect_stdout(sys.stderr):  # Whatever the user's model prints is no result.
            yield reports.append
    except ParityError as error:
        reports += [error.report] if error.report else []
        raise
    finally:
        for report in reports:
            if as_json:
                print(json.dumps(report.to_dict(), indent=1))
            else:
                _print(report)
            if page is not None:
                from mdha.export.verification.html_report import render_page

                write_file(page, render_page(report).encode())


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(512)


def _print(report: "Report") -> None:
    for note in filter(None, [report.release, *report.notes]):
        print(note)
    rows = [("back end", "against", "case", "worst error / tolerance", "")]
    for (backend, reference, case), found in report.grouped().items():
        cells = "  ".join(f"{x.metric} {x}" for x in found)
        rows.append((backend, reference, case, cells, "ok" if all(x.passed for x in found) else "FAILED"))
    print_table(rows)
    print(report.verdict())
