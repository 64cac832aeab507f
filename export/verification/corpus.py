"""Token ids for the gate and for calibration: real text where there is a tokenizer, else seeded ids."""

from pathlib import Path
from typing import Literal

import numpy as np
from tokenizers import Tokenizer

from mdha._files import read_text
from mdha.errors import InputError
from mdha.runtime.inputs.arrays import read_arrays
from mdha.runtime.inputs.texts import record_ids
from mdha.runtime.text.tokenizer import Vocabulary, parse_ids

MAX_USER_TOKENS = 16384


class Corpus:
    """An endless supply. The gate and calibration read different halves of Python's own manual."""

    def __init__(self, vocabulary: Vocabulary, use: Literal["gate", "calibration"]) -> None:
        self._ids = np.random.default_rng(int(use == "gate")).integers(vocabulary.size, size=2**15)
        if vocabulary.tokenizer is not None:
            ids = _encode(vocabulary.tokenizer, _manual(use))
            self._ids = ids[ids < vocabulary.size] if (ids < vocabulary.size).any() else self._ids
        self._at = 0

    def take(self, count: int) -> list[int]:
        self._at += count
        return list(self._ids.take(range(self._at - count, self._at), mode="wrap").tolist())


def _manual(use: str) -> str:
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
        arrays = read_arrays(path)
        array = next(iter(arrays.values())) if len(arrays) == 1 else arrays.get("tokens", arrays.get("ids"))
        if array is None or array.ndim not in (1, 2):
            raise InputError(f"{path} must hold token ids [rows, length], as its only array or as 'tokens'")
        rows = np.atleast_2d(array)[:MAX_USER_TOKENS, :MAX_USER_TOKENS].tolist()
    elif records := record_ids(path, vocabulary, MAX_USER_TOKENS):
        rows = records
    elif vocabulary.tokenizer is not None:
        rows = [_encode(vocabulary.tokenizer, read_text(path)[: MAX_USER_TOKENS * 16]).tolist()]
    else:
        rows = [parse_ids(read_text(path))]
    sequences, room = [], MAX_USER_TOKENS
    for piece in (row[start : start + length] for row in rows for start in range(0, len(row), length)):
        if room <= 0:
            break
        sequences.append(vocabulary.ids(piece))
        room -= len(piece)
    if not sequences:
        raise InputError(f"{path} holds no tokens")
    return sequences
