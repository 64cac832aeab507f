"""The sequences in a file of text lines, JSON Lines, CSV or FASTA, read one at a time."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from mdha.errors import InputError

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas", ".fsa", ".ffn", ".pep"), "fasta"),
}
_COLUMNS = ("text", "sequence", "mutated_sequence", "prompt", "ids", "tokens", "input_ids")
_NAMES = ("id", "name", "mutant")
_SEPARATORS = ",;\t|"
_MOST_CHARACTERS, _MOST_TITLE_LINES = 2**24, 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    line: int
    name: Any
    """None if the file gives it none."""
    value: Any
    """Text, or whatever JSON held in its place."""
    format: str | None = None

    def __str__(self) -> str:
        return f"line {self.line}" + ("" if self.name is None else f" ({self.name!r:.80})")


def format_of(name: str) -> str | None:
    """By the suffix, which may have `.gz` after it."""
    return _FORMATS.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def read_records(
    file: io.BufferedReader, name: str, format: str | None = None, column: str | None = None
) -> Iterator[Record]:
    """Empty lines are no records. Without a `format`, the suffix of `name` gives it."""
    chosen, lines = format or format_of(name), _lines(file)
    if chosen == "jsonl":
        return _json_lines(lines, column)
    if chosen == "csv":
        return _rows(lines, column)
    if column is not None:
        raise InputError("--column goes with CSV and JSON Lines; say which with --format")
    return _fasta(lines) if chosen == "fasta" else _text(lines, certain=chosen is not None)


def _lines(file: io.BufferedReader) -> Iterator[str]:
    try:
        yield from _decoded(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"it cannot be unpacked ({error}); copy it again") from None


def _decoded(file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")  # as json.loads decodes
    try:
        for number, line in enumerate(iter(partial(text.readline, _MOST_CHARACTERS), ""), 1):
            if _NOT_TEXT.search(line):
                raise InputError(f"line {number} is not Unicode text; save the file as UTF-8")
            if len(line) == _MOST_CHARACTERS:
                raise InputError(f"line {number} has over {_MOST_CHARACTERS} characters; give each record a line")
            if line := line.removeprefix("\ufeff"):  # Joined files have a byte-order mark each.
                yield line
    except UnicodeDecodeError:
        raise InputError("it is not Unicode text; save the file as UTF-8") from None
    finally:
        if not file.closed:
            text.detach()


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if not line.isspace())


def _text(lines: Iterable[str], certain: bool) -> Iterator[Record]:
    for index, (number, line) in enumerate(_filled(lines)):
        if not (certain or index) and (guess := _looks_like(line)):
            raise InputError(f"line {number} looks like {guess.upper()}; give --format {guess}, or --format text")
        yield Record(number, None, line, "text")


def _looks_like(line: str) -> str | None:
    """The format that a first line suggests, other than text."""
    if line.startswith(">"):
        return "fasta"
    if re.match(r'\s*(\{\s*"|\[\s*[{"])', line):
        return "jsonl"
    cells = re.split(f"[{_SEPARATORS}]", line.replace('"', ""))
    return "csv" if any(_plain(cell) in _COLUMNS for cell in cells) else None


def _json_lines(lines: Iterable[str], column: str | None) -> Iterator[Record]:
    for number, line in _filled(lines):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"line {number} is not JSON ({getattr(error, 'msg', error)}); put each record on one line"
            ) from None
        if isinstance(value, list) and value and isinstance(value[0], str | list | dict):
            raise InputError(f"line {number} is a list of records; put each on one line, as jq -c '.[]' does")
        if not isinstance(value, dict):
            yield Record(number, None, value, "jsonl")
        elif places := _places(list(value), column, number):
            yield _record("jsonl", number, list(value.values()), *places)
        else:
            raise InputError(f"line {number} has {_no_column(column)}")


def _rows(lines: Iterator[str], column: str | None) -> Iterator[Record]:
    """The header is the first line that has the column. It also shows the separator."""
    for start, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        for separator in _SEPARATORS if len(line) < csv.field_size_limit() else "":
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            header = next(csv.reader([line], **dialect))
            if places := _places(header, column, start):
                yield from _cells(csv.reader(lines, strict=True, **dialect), start, header, *places)
                return
    raise InputError(f"its header has {_no_column(column)}")


def _cells(reader: Any, start: int, header: list[str], value: int, name: int | None) -> Iterator[Record]:
    number = start + 1
    try:
        for row in reader:
            if "".join(row).strip() and row != header:
                if len(row) <= max(value, name or 0) or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                yield _record("csv", number, row, value, name)
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number} is not a row of the table ({error}); check its quotes and separators"
        ) from None


def _places(header: list[str], column: str | None, number: int) -> tuple[int, int | None] | None:
    """Of the sequence, and of its name."""
    plain = [_plain(name) for name in header]
    found = [place for place, name in enumerate(plain) if name in (_COLUMNS if column is None else [_plain(column)])]
    if len(found) > 1:
        raise InputError(
            f"line {number} has both {header[found[0]]!r} and {header[found[1]]!r}; choose one with --column"
        )
    return (found[0], next((plain.index(name) for name in _NAMES if name in plain), None)) if found else None


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def _record(format: str, number: int, cells: list[Any], value: int, name: int | None) -> Record:
    return Record(number, None if name is None else cells[name], cells[value], format)


def _no_column(column: str | None) -> str:
    return f"no {column!r}" if column else f"none of {', '.join(_COLUMNS)}; name the sequences' field with --column"


def _fasta(lines: Iterable[str]) -> Iterator[Record]:
    record, parts = None, list[str]()
    for number, line in _filled(lines):
        if (line := line.strip()).startswith(">"):
            if record:
                yield record._replace(value="".join(parts))
            record, parts = Record(number, next(iter(line[1:].split()), ""), "", "fasta"), []
        elif not line.startswith(";"):
            if record is None:
                raise InputError(f"line {number} comes before any '>' line, so this is not FASTA")
            parts += line.split()
    if record:
        yield record._replace(value="".join(parts))
