"""Showing a parity report, whether it passed or not."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mdha._folders import check_overwritable, write_file
from mdha.errors import InputError, ParityError

from .terminal import print_table

if TYPE_CHECKING:
    from mdha.runtime.parity.report import Report


@contextmanager
def showing_parity(
    as_json: bool, page: Path | None, if_failed: Path | None = None
) -> Iterator[Callable[["Report"], None]]:
    """Prints the report that the block hands over or fails with, once the block's progress bar is gone.

    Without a `page` to write, one that it fails with is kept at `if_failed`.
    """
    if page is not None:
        check_overwritable(page, _is_report, "a report")
    reports: list[Report] = []
    try:
        with redirect_stdout(sys.stderr):  # Whatever the user's model prints is no result.
            yield reports.append
    except ParityError as error:
        reports += [error.report] if error.report else []
        if error.report and if_failed and page is None:
            with suppress(InputError):  # The failure is the news, and the table is printed anyway.
                check_overwritable(if_failed, _is_report, "a report")
                _write_page(if_failed, error.report)
                error.args = (f"{error}; the report is in {if_failed}",)
        raise
    finally:
        for report in reports:
            if as_json:
                print(json.dumps(report.to_dict(), indent=1))
            else:
                _print(report)
            if page is not None:
                _write_page(page, report)


def _write_page(page: Path, report: "Report") -> None:
    from mdha.export.verification.html_report import render_page

    write_file(page, render_page(report).encode())


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        return b"<title>mdha parity" in stream.read(512)


def _print(report: "Report") -> None:
    for note in filter(None, [report.release, *report.notes]):
        print(note)
    rows = [("back end", "against", "case", "worst error / tolerance", "")]
    for (backend, reference, case), found in report.grouped().items():
        cells = "  ".join(f"{x.metric} {x}" for x in found)
        rows.append((backend, reference, case, cells, "ok" if all(x.passed for x in found) else "FAILED"))
    print_table(rows)
    print(report.verdict())
