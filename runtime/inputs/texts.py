"""Text, and the records of a file, as a model's input."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdha.errors import InputError

from ..text.tokenizer import Vocabulary
from .records import Record, format_of, read_records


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
        if unknown := vocabulary.unknown(value):
            self._once("unknown", f"{record} has characters that the tokenizer lacks, {unknown[:10]!r}")
        bare = value.strip() if record.format in ("text", "csv") else value
        if bare != value and (not bare or vocabulary.ids(bare) != ids):
            self._once("space", f"{record} begins or ends with white space, which counts as text")
        return value, len(unknown)

    def _once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            self._warn(f"{message}; later records may too")


def record_ids(path: Path, vocabulary: Vocabulary, most: int) -> list[list[int]]:
    """Of the first records of FASTA, JSON Lines or CSV, up to about `most` in all. Other files have none."""
    if format_of(path.name) is None:
        return []
    unlimited, rows, where = Vocabulary(vocabulary.size, sys.maxsize, vocabulary.tokenizer), list[list[int]](), ""
    reader = RecordReader(unlimited, lambda _: None)
    with path.open("rb") as file:
        try:
            for record in read_records(file, path.name):
                where = f"{record}: "
                cut = (
                    record.value[: 16 * most] if isinstance(record.value, str) and unlimited.tokenizer else record.value
                )
                rows.append(unlimited.ids(reader.read(record._replace(value=cut))[0]))
                where, most = "", most - len(rows[-1])
                if most <= 0:
                    break
        except InputError as error:
            if rows:
                raise InputError(f"{path}: {where}{error}") from None
    return rows


def text_inputs(vocabulary: Vocabulary, given: Any, max_batch: int) -> dict[str, np.ndarray]:
    """One string, or a list of them."""
    texts = given.tolist() if isinstance(given, np.ndarray) else given
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise InputError("text must be a string or a list of strings")
    if not 1 <= len(texts) <= max_batch:
        raise InputError(f"text has {len(texts)} strings, but this bundle takes 1 to {max_batch} at once")
    rows: list[list[int]] = []
    try:
        rows.extend(map(vocabulary.ids, texts))
    except InputError as error:
        error.args = (f"text {len(rows)}: {error}",)
        raise
    return padded(rows)


def padded(rows: Sequence[list[int]]) -> dict[str, np.ndarray]:
    """Shorter rows are padded at their end."""
    lengths = np.array([len(ids) for ids in rows])
    padding = np.arange(lengths.max()) >= lengths[:, None]
    tokens = np.zeros(padding.shape, np.int64)
    tokens[~padding] = np.concatenate(rows)
    return {"tokens": tokens, "padding_mask": padding}
