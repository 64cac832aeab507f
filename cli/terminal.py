"""Progress on stderr, and tables on stdout."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mdha._progress import Progress

if TYPE_CHECKING:
    from mdha.runtime import Model


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A live bar on a terminal. In a log, one line per job and per tenth of a long job."""
    if not sys.stderr.isatty():
        last = ""

        def log(description: str, done: int, total: int) -> None:
            nonlocal last
            if total >= 10 and done and done % (total // 10) == 0:
                say(f"{description} ({done}/{total})")
            elif total < 10 and description != last:
                say(description)
            last = description

        yield log
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda text, done, total: bar.update(task, description=text, completed=done, total=total or 1)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Plain aligned columns, so that no terminal width cuts a number and no user text becomes markup."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def strict_json(value: Any, **layout: Any) -> str:
    """With null for infinities and NaN, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **layout)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say_backend(model: "Model", asked: str) -> None:
    """After the input was accepted, so that a refusal is one line."""
    if asked == "auto":
        say(f"auto chose the {model.backend} back end ({model.backend_reason})")
