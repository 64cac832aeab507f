"""Token ids for the gate and for calibration: real text where there is a tokenizer, else seeded ids."""

from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from tokenizers import Tokenizer

from mdha._files import open_file
from mdha.errors import InputError
from mdha.runtime.inputs.arrays import read_arrays
from mdha.runtime.inputs.records import format_of, read_records
from mdha.runtime.inputs.texts import naming, read_prose, record_ids
from mdha.runtime.text.tokenizer import Vocabulary, parse_ids

MAX_USER_TOKENS = 16384


class Corpus:
    """An endless supply. The gate and calibration read different halves of Python's own manual."""

    def __init__(self, vocabulary: Vocabulary, use: Literal["gate", "calibration"]) -> None:
        self._ids = np.random.default_rng(int(use == "gate")).integers(vocabulary.size, size=2**15)
        if vocabulary.tokenizer is not None:
            ids = _encode(vocabulary.tokenizer, manual(use))
            self._ids = ids[ids < vocabulary.size] if (ids < vocabulary.size).any() else self._ids
        self._at = 0

    def take(self, count: int) -> list[int]:
        self._at += count
        return list(self._ids.take(range(self._at - count, self._at), mode="wrap").tolist())


@cache
def manual(use: str) -> str:
    from pydoc_data.topics import topics

    # Topics repeat each other, and prose is nearer to most models' input than grammar rules are.
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = [text for text in dict.fromkeys(paragraphs) if len(text) > 150 and text.endswith(".")]
    return "\n\n".join(prose[len(prose) // 2 :] if use == "gate" else prose[: len(prose) // 2 : 2])


def _encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    return np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)


def read_sequences(path: Path, vocabulary: Vocabulary, length: int) -> list[list[int]]:
    """The user's text, records, ids as text, or an `.npz` of id rows, cut to `length` and `MAX_USER_TOKENS` in all."""
    if path.suffix.lower() == ".npz":
        rows = _array_rows(path)
    elif format_of(path.name):
        with open_file(path) as file, naming(path, options=False):
            rows = record_ids(read_records(file, path.name), vocabulary, MAX_USER_TOKENS)
    elif isinstance(content := read_prose(path), list):
        rows = [content]
    elif vocabulary.tokenizer is not None:
        rows = [_encode(vocabulary.tokenizer, content[: MAX_USER_TOKENS * 16]).tolist()]
    else:
        with naming(path, options=False):
            rows = [parse_ids(content)]
    sequences, room = [], MAX_USER_TOKENS
    for piece in (row[start : start + length] for row in rows for start in range(0, len(row), length)):
        if room <= 0:
            break
        with naming(path, options=False):
            sequences.append(vocabulary.ids(piece))
        room -= len(piece)
    if not sequences:
        raise InputError(f"{path} holds no tokens")
    return sequences


def _array_rows(path: Path) -> list[list[int]]:
    """Without their padding."""
    arrays = read_arrays(path)
    names = list(arrays) if len(arrays) == 1 else [name for name in ("tokens", "ids", "input_ids") if name in arrays]
    if len(names) != 1 or (ids := arrays[names[0]]).ndim not in (1, 2):
        raise InputError(f"{path} must hold token ids [rows, length], as its only array or as 'tokens'")
    real = np.ones(ids.shape, bool)
    for name, mark in (("attention_mask", 1), ("padding_mask", 0)):
        if name in arrays:
            if arrays[name].shape != ids.shape:
                raise InputError(f"{path}: {name} must have the shape of {names[0]}, {list(ids.shape)}")
            real &= arrays[name] == mark
    pairs = zip(np.atleast_2d(ids)[:MAX_USER_TOKENS], np.atleast_2d(real), strict=False)
    return [row[kept][:MAX_USER_TOKENS].tolist() for row, kept in pairs]
