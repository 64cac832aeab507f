"""CSV and TSV. Every row under the header gives one record, or the table is refused."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mdha.errors import InputError

from .fields import NAMES, AmbiguousFileError, Fields, Record, no_sequence, plain, sequence_places

SEPARATORS = ",;\t|"
_PLAIN_TSV = "give --format plain-tsv if quotes in this file are text"


class Header(NamedTuple):
    """A line that names the sequences' column."""

    line: int
    cells: list[str]
    dialect: dict[str, Any]

    @property
    def is_certain(self) -> bool:
        """A title or a row may hold the word `text` by chance, but hardly `id` as well."""
        return any(plain(cell) in NAMES for cell in self.cells)


def headers(head: Sequence[str], separators: str, column: str | None, **dialect: Any) -> Iterator[Header]:
    for number, line in enumerate(head, 1):
        for separator in separators if len(line) < csv.field_size_limit() else "":
            found: dict[str, Any] = dialect | {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
            if sequence_places(cells := next(csv.reader([line], **found)), column):
                yield Header(number, cells, found)
                break


def read_table(
    head: list[str], lines: Iterator[str], separators: str, column: str | None, quoted: bool = True
) -> Iterator[Record]:
    """`head` has the first of `lines`. A table of one column does not show its separator, and gets the first."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    header = _choose(head, list(headers(head, separators, column, quoting=quoting)), column)
    fields = Fields(header.cells, column, header.line, "csv")
    aligned = any(name.endswith(" ") for name in header.cells)
    for number, cells in _rows(itertools.islice(lines, header.line, None), header):
        yield fields.record(number, [cell.rstrip(" ") for cell in cells] if aligned else cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_comment(line: str) -> bool:
    return line.lstrip('"').startswith(("# ", "##", "sep="))


def _choose(head: list[str], found: list[Header], column: str | None) -> Header:
    """The first line that names the column, unless it is a title. Where another line may be the header, none."""
    if not found:
        raise no_sequence("its header", column)
    header = found[0]
    for later in found[1:]:
        comment = _is_comment(head[header.line - 1])
        if later.cells == header.cells or any(cell.strip().isdecimal() for cell in later.cells):
            continue  # a row
        between = "".join(x for x in head[header.line : later.line - 1] if not _is_comment(x))
        adjacent = not between.strip(f'{SEPARATORS}" \n')
        narrower = _filled(header.cells) != _filled(later.cells) and later.is_certain and not header.is_certain
        if adjacent and (narrower or (comment and (later.is_certain or not header.is_certain))):
            header = later
        elif not header.is_certain and (column is None or header.line > 1 or later.is_certain):
            raise _unclear(header.line, later.line)
    if column is None and not header.is_certain:
        for number in range(header.line - 1, 0, -1):
            width = _filled(next(csv.reader([head[number - 1]], **header.dialect)))
            if not width:
                break
            if width >= _filled(header.cells) and not _is_comment(head[number - 1]):
                raise _unclear(number, header.line)
    return header


def _unclear(first: int, second: int) -> InputError:
    message = f"line {first} or line {second} may be the header; delete what is above the header, or add an id column"
    return AmbiguousFileError(message, "name the sequences' column with --column")


def _rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    number, raw, separator = header.line + 1, list[str](), header.dialect["delimiter"]
    width = max(place for place, name in enumerate(header.cells, 1) if name.strip())

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), strict=True, **header.dialect):
            if _filled(cells) or (len(header.cells) == 1 and '"' in raw[0]):  # pandas writes a missing value as ""
                if not width <= len(cells) <= len(header.cells) or _filled(cells[width:]):
                    raise InputError(
                        f"line {number} is not a row of the table: it has {len(cells)} cells, and the header names "
                        f"{width}; give it one for each column, with quotes around any that holds {separator!r}"
                    )
                if width > 1 and cells == header.cells:
                    raise InputError(f"line {number} repeats the header; delete it")
                # Commas and semicolons always come with CSV's quoting. Tabs and bars often come without.
                if separator in "\t|" and sum(line.count(separator) >= width - 1 for line in raw) > 1:
                    raise csv.Error(f"a quote joins it to the rows down to line {number + len(raw) - 1}")
                yield number, cells
            number += len(raw)
            raw.clear()
    except csv.Error as error:
        raise AmbiguousFileError(
            f"line {number} is not a row of the table ({str(error).expandtabs(1)}); "
            "put quotes around a cell that holds any, and double those inside it",
            _PLAIN_TSV if separator == "\t" else "",
        ) from None
