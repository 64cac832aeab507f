"""Showing a parity report, whether it passed or not."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from mdha.errors import InputError, ParityError

from .terminal import print_table

if TYPE_CHECKING:
    from mdha.runtime.parity.report import Report


@contextmanager
def showing_parity(as_json: bool, page: Path | None) -> Iterator[Callable[["Report"], None]]:
    """Prints the report that the block hands over or fails with, once the block's progress bar is gone."""
    if page is not None and (page.is_dir() or not page.parent.is_dir()):
        raise InputError(f"cannot write the report to {page}; name a file in an existing folder")
    reports: list[Report] = []
    try:
        with redirect_stdout(sys.stderr):  # Whatever the user's model prints is no result.
            yield reports.append
    except ParityError as error:
        reports.append(error.report)
        raise
    finally:
        for report in reports:
            if as_json:
                print(json.dumps(report.to_dict(), indent=1))
            else:
                _print(report)
            if page is not None:
                from mdha.export.verification.html_report import render_page

                page.write_text(render_page(report), "utf-8")


def _print(report: "Report") -> None:
    for note in report.notes:
        print(note)
    rows = [("back end", "against", "case", "worst error / tolerance", "")]
    for (backend, reference, case), found in report.grouped().items():
        cells = "  ".join(f"{x.metric} {x}" for x in found)
        rows.append((backend, reference, case, cells, "ok" if all(x.passed for x in found) else "FAILED"))
    print_table(rows)
    print(report.verdict())
