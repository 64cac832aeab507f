"""Progress on stderr: the stage that is running, and the time that it still needs."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from mdha._progress import Progress

LINE_SECONDS = 10


class _Stage:
    """The latest report. Each change is one assignment, as another thread reads it."""

    def __init__(self) -> None:
        self.latest = "", 0, 0, time.monotonic(), time.monotonic()

    def update(self, description: str, done: int, total: int) -> bool:
        """Returns whether a new stage has begun. One that goes on may change its text, as to show a loss."""
        (before, was_done, was_total, began, advanced), now = self.latest, time.monotonic()
        new = done < was_done or total != was_total or (description != before and done == was_done)
        self.latest = description, done, total, now if new else began, now if new or done > was_done else advanced
        return new

    def timing(self) -> str:
        """The time left runs down during a long piece of work, at the pace of those before it."""
        _, done, total, began, advanced = self.latest
        spent = time.monotonic() - began
        if not (done and total):
            return f"{_clock(spent)} so far"
        left = (advanced - began) * total / done - spent
        return f"{done / total:.0%}, " + (f"about {_clock(left)} left" if left >= 0 else f"{_clock(spent)} so far")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A live bar on a terminal. In a log, a line for each stage, and another every few seconds while it lasts."""
    with (_bar if sys.stderr.isatty() else _lines)(sys.stderr, _Stage()) as progress:
        yield progress


@contextmanager
def _lines(stream: TextIO, stage: _Stage) -> Iterator[Progress]:
    ended = threading.Event()

    def write(line: str) -> None:
        stream.write(f"{line}\n")
        stream.flush()

    def beat() -> None:
        with suppress(OSError):  # The reader has gone.
            while not ended.wait(LINE_SECONDS):
                if stage.latest[0]:
                    write(f"{stage.latest[0]}: {stage.timing()}")

    def report(description: str, done: int, total: int) -> None:
        begun = stage.update(description, done, total)
        with suppress(OSError):  # The work is worth more than its progress.
            if done == total > 0:
                write(f"{description}: {done}/{total}")
            elif begun:
                write(description)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        ended.set()
        thread.join()


@contextmanager
def _bar(stream: TextIO, stage: _Stage) -> Iterator[Progress]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def row() -> Table:
        table, (description, done, total, *_) = Table.grid(padding=1), stage.latest
        table.add_row(Text(description or "Starting"), ProgressBar(total or None, done, 30), stage.timing())
        return table

    def report(description: str, done: int, total: int) -> None:
        stage.update(description, done, total)

    with Live(console=Console(file=stream), transient=True, get_renderable=row):
        yield report
