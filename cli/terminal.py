"""Messages on stderr, and tables on stdout."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mdha.runtime import Model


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
