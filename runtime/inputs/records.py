"""The sequences in a file of text lines, JSON Lines, CSV or FASTA, read one at a time."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from mdha._files import read_lines
from mdha.errors import InputError

from .fields import AmbiguousFileError, Fields, Record, spelled_ids
from .tables import SEPARATORS, headers, read_table

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".fas", ".fsa", ".ffn", ".pep"), "fasta"),
}
_MOST_CHARACTERS, HEAD_LINES = 2**24, 20
_RESIDUE = r"(?:[^\W\d_]|[*.:-])"
_RESIDUES = re.compile(rf"(?:{_RESIDUE}{{10}}\s+)*+{_RESIDUE}++|(?:{_RESIDUE}\s+)++{_RESIDUE}")


def _suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def format_of(name: str) -> str | None:
    """By the suffix, which may have `.gz` after it."""
    return _FORMATS.get(_suffix(name))


def read_records(
    file: io.BufferedReader, name: str, format: str | None = None, column: str | None = None
) -> Iterator[Record]:
    """Empty lines are no records. Without a `format`, the suffix of `name` gives it."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS))
    chosen, (head, lines) = format or format_of(name), _peek(read_lines(file, _MOST_CHARACTERS))
    if not head:
        return
    if chosen == "jsonl":
        yield from _json_lines(lines, column)
    elif chosen in ("csv", "plain-tsv"):
        separators = "\t" * (_suffix(name) == ".tsv") + SEPARATORS if chosen == "csv" else "\t"
        yield from read_table(head, lines, separators, column, quoted=chosen == "csv")
    elif column is not None:
        raise InputError("--column goes with CSV and JSON Lines; say which with --format")
    elif chosen == "fasta":
        yield from _fasta(lines)
    else:
        if chosen is None:
            require_prose(head)
        yield from (Record(number, None, line, "text") for number, line in _filled(lines))


def _peek(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines, and all of them. A later line that cannot be read raises in its turn."""
    head = list[str]()

    def failing(error: InputError) -> Iterator[str]:
        yield from head
        raise error

    try:
        head.extend(itertools.islice(lines, HEAD_LINES))
    except InputError as error:
        if not head:
            raise
        return head, failing(error)
    return head, itertools.chain(head, lines)


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())


def require_prose(head: list[str]) -> None:
    """Refuses records in a file whose name does not say that it has any."""
    if found := _looks_like(head):
        number, format = found
        raise AmbiguousFileError(
            f"line {number} looks like {format.upper()}; end the file's name in .{format} if it is, "
            "and otherwise make it a string in a .jsonl file",
            f"give --format {format} or --format text",
        )


def _looks_like(head: list[str]) -> tuple[int, str] | None:
    lines = [(number, line) for number, line in _filled(head) if not line.startswith(("#", ";"))]
    if not lines:
        return None
    (first, line), following = lines[0], [line for _, line in lines[1:]]
    if line.startswith(">") and following and _RESIDUES.fullmatch(following[0].strip()):
        return first, "fasta"
    if re.match(r'\s*(\{\s*"|\[\s*[{"])', line):
        return first, "jsonl"
    return next(((number, "csv") for number in _table_starts(head, [number for number, _ in lines])), None)


def _table_starts(head: list[str], filled: list[int]) -> Iterator[int]:
    """Headers with a row under them, and whatever else has rows of one width down from a title of a few lines."""
    for header in headers(head, SEPARATORS, None):
        rows = csv.reader((head[number - 1] for number in filled if number > header.line), **header.dialect)
        spaced = header.dialect["skipinitialspace"]  # as a sentence is
        has_row = 1 < len(header.cells) == len(next(rows, []))
        if (has_row and header.is_certain) or (not spaced and (has_row or header.line == filled[0])):
            yield header.line
    numbers = filled[min(3, max(0, len(filled) - 3)) :]
    lines = [re.sub('"[^"]*"', "x", head[number - 1]) for number in numbers]
    for separator in map(re.escape, SEPARATORS) if len(lines) > 2 and not spelled_ids(lines[0][:999]) else ():
        widths = {len(re.findall(f"{separator}(?! )", line)) for line in lines}
        if len(widths) == 1 and any(re.search(rf"\S{separator}\S", line) for line in lines):
            yield numbers[0]


def _json_lines(lines: Iterable[str], column: str | None) -> Iterator[Record]:
    for number, line in _filled(lines):
        if re.match(r'\s*\[\s*($|[\[{"])', line):
            raise InputError(f"line {number} is a list of records; put each on one line, as jq -c '.[]' does")
        try:
            value = json.loads(line, object_pairs_hook=_unique)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"line {number} is not JSON ({getattr(error, 'msg', error)}, in {line!r:.40}); "
                "each line must hold one whole record and nothing else"
            ) from None
        if isinstance(value, dict):
            yield Fields(list(value), column, number, "jsonl").record(number, list(value.values()))
        else:
            yield Record(number, None, value, "jsonl")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return value


def _fasta(lines: Iterable[str]) -> Iterator[Record]:
    record, parts = None, list[str]()
    for number, line in _filled(lines):
        if (line := line.strip()).startswith(">"):
            if record:
                yield record._replace(value="".join(parts))
            record, parts = Record(number, next(iter(line[1:].split()), None), "", "fasta"), []
        elif not line.startswith((";", "#")):
            if record is None:
                raise InputError(f"line {number} comes before any '>' line; delete it, or begin it with #")
            if ">" in line:
                raise InputError(f"line {number} has a '>' inside a sequence; begin each entry on a new line")
            if not _RESIDUES.fullmatch(line):
                raise InputError(
                    f"line {number} is not residues ({line!r:.40}); begin a comment with #, "
                    "or use CSV for sequences with more than letters and * - . :"
                )
            parts += line.split()
    if record:
        yield record._replace(value="".join(parts))
