"""Texts, and pairs of them, as an encoder's input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import InputError

from ..bundle.manifest import TextSettings
from ..text.tokenizer import Vocabulary, require_unicode

_AT_ONCE, _CHARACTERS_A_TOKEN = 64, 8


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    types: list[int] | int = 0
    prompt: int = 0
    """How many of the first ids are the prompt's."""

    def __len__(self) -> int:
        return len(self.ids)


class EncoderTexts:
    """`inputs` are the names of the graph's."""

    def __init__(self, settings: TextSettings, inputs: Sequence[str], vocabulary: Vocabulary) -> None:
        self._settings, self._inputs, self._vocabulary = settings, inputs, vocabulary

    def read(self, text: Any, text_pair: Any = None, prompt: Any = None, prompt_name: Any = None) -> Iterator[Encoded]:
        """Each of `text` and `text_pair` is a string or a list of them. One string pairs with each of a list."""
        texts, pairs = _strings("text", text), None if text_pair is None else _strings("text_pair", text_pair)
        if pairs is not None and len(texts) != len(pairs):
            if not isinstance(text, str) and not isinstance(text_pair, str):
                raise InputError(f"text has {len(texts)} strings and text_pair has {len(pairs)}; give as many of each")
            texts, pairs = (texts * len(pairs), pairs) if isinstance(text, str) else (texts, pairs * len(texts))
        prompt = self._prompt(prompt, prompt_name)
        skipped = self._prompt_length(prompt) if prompt and "prompt_mask" in self._inputs else 0
        for start in range(0, len(texts), _AT_ONCE):
            parts = [
                [prompt + x, *(pairs[i : i + 1] if pairs else ())]
                for i, x in enumerate(texts[start : start + _AT_ONCE], start)
            ]
            at = start
            try:
                for index, sides in enumerate(parts):
                    at, parts[index] = start + index, list(map(self._bounded, sides))
                found = self._tokenizer.encode_batch_fast([tuple(x) if pairs else x[0] for x in parts])
                for index, encoding in enumerate(found):
                    at = start + index
                    yield Encoded(self._vocabulary.within_limits(encoding.ids), encoding.type_ids, skipped)
            except InputError as error:
                error.args = (str(error) if isinstance(text, str) and len(texts) == 1 else f"text {at}: {error}",)
                raise

    def of_ids(self, ids: Any) -> Encoded:
        return Encoded(self._vocabulary.ids(ids))

    def arrays(self, rows: Sequence[Encoded]) -> dict[str, np.ndarray]:
        """Shorter rows are padded at their end."""
        places = np.arange(max(map(len, rows)))
        tokens = np.full((len(rows), len(places)), self._settings.pad_id, np.int64)
        types = np.zeros_like(tokens)
        for index, row in enumerate(rows):
            tokens[index, : len(row)], types[index, : len(row)] = row.ids, row.types
        made = {
            "tokens": tokens,
            "padding_mask": places >= np.array([[len(row)] for row in rows]),
            "token_types": types,
            "prompt_mask": places < np.array([[row.prompt] for row in rows]),
        }
        return {name: made[name] for name in self._inputs}

    def _prompt(self, given: Any, name: Any) -> str:
        known = self._settings.prompts
        if given is not None and (name is not None or not isinstance(given, str)):
            raise InputError("prompt must be a string, and cannot go with prompt_name")
        if name is not None and not (isinstance(name, str) and name in known):
            raise InputError(f"this model has no prompt named {name!r:.40}; it has {', '.join(known) or 'none'}")
        return given if given is not None else self._settings.default_prompt if name is None else known[name]

    def _prompt_length(self, prompt: str) -> int:
        """Without a special token that ends every text."""
        ids = self._tokenizer.encode(self._bounded(prompt)).ids
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if (plain := self._vocabulary.tokenizer) is None:
            raise InputError("this bundle has no tokenizer; pass token ids instead of text")
        if self._settings.truncation is None:
            return plain
        tokenizer = Tokenizer.from_str(plain.to_str())
        tokenizer.enable_truncation(self._vocabulary.max_length, direction=self._settings.truncation)
        return tokenizer

    def _bounded(self, text: str) -> str:
        """No more of a text than can matter, so that a huge one costs little."""
        require_unicode(text)
        vocabulary, side = self._vocabulary, self._settings.truncation
        size = _CHARACTERS_A_TOKEN * max(vocabulary.max_length, 64)
        if side is None and len(text) > size:
            vocabulary.ids(text)
        while side and vocabulary.tokenizer and len(text) > size:
            part = text[:size] if side == "right" else text[-size:]
            (encoding,) = vocabulary.tokenizer.encode_batch_fast([part], add_special_tokens=False)
            if len(encoding) > vocabulary.max_length + 64:  # A word that was cut has other tokens.
                return part
            size *= 2
        return text


def _strings(name: str, given: Any) -> list[str]:
    texts = given.tolist() if isinstance(given, np.ndarray) else given
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be a string or a list of strings")
    return list(texts)
