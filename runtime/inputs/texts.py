"""Text as an encoder's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdha.errors import InputError

from ..text.tokenizer import Vocabulary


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
