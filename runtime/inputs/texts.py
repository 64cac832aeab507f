"""Text, and the records of a file, as a model's input."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mdha._files import read_text
from mdha.errors import InputError

from ..text.tokenizer import Vocabulary
from .fields import AmbiguousFileError, Record, spelled_ids
from .records import HEAD_LINES, require_prose


class RecordReader:
    """Gives records as a model takes them. `warn` hears, once for each cause, of one that may not be what was meant."""

    def __init__(self, vocabulary: Vocabulary, warn: Callable[[str], None]) -> None:
        self._vocabulary, self._warn, self._warned = vocabulary, warn, set[str]()

    def read(self, record: Record) -> tuple[Any, int]:
        """Text or ids that are known to be valid, and how many of the text's characters the tokenizer lacks."""
        vocabulary = self._vocabulary
        if record.format == "fasta" and vocabulary.tokenizer and vocabulary.unknown(record.value[-(2**16) :]):
            record = record._replace(value=record.value.upper().removesuffix("*"))  # as BLAST reads it
        ids = vocabulary.ids(value := vocabulary.typed(record.value))
        if not isinstance(value, str):
            return ids, 0
        bare = value.strip() if record.format == "csv" else value
        if bare != value and (not bare or vocabulary.ids(bare) != ids):
            if bare and vocabulary.unknown(bare) != vocabulary.unknown(value):  # To this model it cannot be text.
                value = bare
            else:
                self._once("space", f"{record} begins or ends with white space, which CSV counts as text")
        if unknown := vocabulary.unknown(value):
            assert vocabulary.tokenizer is not None
            if not vocabulary.tokenizer.encode(unknown, add_special_tokens=False).ids:
                raise InputError(f"the tokenizer has no token for {unknown[:10]!r}, and would drop it; remove it")
            self._once("unknown", f"{record} has characters that the tokenizer lacks, {unknown[:10]!r}")
        return value, len(unknown)

    def _once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            self._warn(f"{message}; later records may too")


def record_ids(records: Iterable[Record], vocabulary: Vocabulary, most: int) -> list[list[int]]:
    """Of the first records, however long each is, up to about `most` in all."""
    unlimited, rows = Vocabulary(vocabulary.size, sys.maxsize, vocabulary.tokenizer), list[list[int]]()
    reader = RecordReader(unlimited, lambda _: None)
    for record in records:
        cut = record.value[: 16 * most] if isinstance(record.value, str) and unlimited.tokenizer else record.value
        try:
            rows.append(unlimited.ids(reader.read(record._replace(value=cut))[0]))
        except InputError as error:
            raise InputError(f"{record}: {error}") from None
        if (most := most - len(rows[-1])) <= 0:
            break
    return rows


def read_prose(path: Path, certain: bool = False, options: bool = False) -> str | list[int]:
    """A file as running text, or as ids if it holds nothing but whole numbers. If `certain`, it is text."""
    text = read_text(path)
    if certain:
        return text
    if ids := spelled_ids(text):
        return ids
    with naming(path, options):
        require_prose(text[: 2**20].split("\n", HEAD_LINES)[:HEAD_LINES])
    return text


@contextmanager
def naming(path: Path, options: bool) -> Iterator[None]:
    """Puts the file's name in errors. `options` says whether the command has --format and --column."""
    try:
        yield
    except InputError as error:
        message = error.without_options if isinstance(error, AmbiguousFileError) and not options else error
        raise InputError(f"{path}: {message}") from None
