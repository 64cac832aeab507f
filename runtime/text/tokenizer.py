"""Text to checked token ids."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import InputError

from ..bundle.checked import CheckedFile

_ALWAYS_ENCODED = 2**16  # Characters that are quick to encode whatever they turn out to be.


class ContextLengthError(InputError):
    """A prompt does not fit the bundle's length limit."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class Vocabulary:
    """The ids that one input of a model takes, with the tokenizer if there is one."""

    def __init__(self, size: int, max_length: int, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None and (tokenizer.padding or tokenizer.truncation):
            tokenizer = plain_tokenizer(tokenizer.to_str())
        self.size, self.max_length, self.tokenizer = size, max_length, tokenizer

    def ids(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        """Text or ids as a list that is known to be valid."""
        if isinstance(prompt, str):
            prompt = self.encode(prompt, add_special_tokens)
        elif hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"expected text or one list of token ids, not {type(prompt).__name__}")
        for token in prompt[: self.max_length]:
            if isinstance(token, bool) or not isinstance(token, int | np.integer):
                raise InputError(f"expected one flat list of whole-number token ids, but it holds {token!r:.40}")
        return [int(token) for token in self.within_limits(prompt)]

    def within_limits(self, ids: Sequence[int]) -> list[int]:
        if not ids:
            raise InputError("the prompt is empty; give at least one token")
        if len(ids) > self.max_length:
            raise self._too_long(f"{len(ids)} tokens")
        if min(ids) < 0 or max(ids) >= self.size:
            token = next(token for token in ids if not 0 <= token < self.size)
            raise InputError(f"token id {token} is outside the vocabulary; ids are 0 to {self.size - 1}")
        return list(ids)

    def typed(self, given: Any) -> Any:
        """What someone typed. For a model without a tokenizer, text spells ids."""
        return parse_ids(given) if self.tokenizer is None and isinstance(given, str) else given

    def unknown(self, text: str) -> str:
        """The characters that the tokenizer gives its unknown token for, or drops for want of one."""
        assert self.tokenizer is not None
        (encoding,) = self.tokenizer.encode_batch([text], add_special_tokens=False)
        spans = [span for token, span in zip(encoding.ids, encoding.offsets, strict=True) if token == self.unknown_id]
        # A span may include the white space before its word.
        found = "".join("".join(text[start:end].split()) or text[start:end] for start, end in spans)
        if self.unknown_id is None and self.tokenizer.normalizer is None:  # One may drop characters on purpose.
            dropped = {x for x in set(text) if not self.tokenizer.encode(x, add_special_tokens=False).ids}
            found = "".join(x for x in text if x in dropped and not x.isspace())
        return found

    @cached_property
    def unknown_id(self) -> int | None:
        assert self.tokenizer is not None
        model = json.loads(self.tokenizer.to_str())["model"]
        return self.tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """It refuses quickly a text that is far too long."""
        if self.tokenizer is None:
            raise InputError("this bundle has no tokenizer; pass token ids instead of text")
        if len(text) > _ALWAYS_ENCODED and len(text) > self.max_length * self._longest_token:
            raise self._too_long(f"{len(text)} characters")
        require_unicode(text)
        if not text:
            return []
        if len(text) > _ALWAYS_ENCODED:
            # Encoding takes hundreds of bytes a token, so pieces are counted first. A cut adds only a few tokens.
            starts = range(0, len(text), _ALWAYS_ENCODED)
            counts = accumulate(len(self.encode(text[at : at + _ALWAYS_ENCODED], False)) for at in starts)
            if any(count > self.max_length + self._longest_token * len(starts) for count in counts):
                raise self._too_long(f"{len(text)} characters")
        # The batch call releases the GIL, which the single one does not.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    @cached_property
    def _longest_token(self) -> int:
        assert self.tokenizer is not None
        return max(map(len, self.tokenizer.get_vocab()))

    def _too_long(self, size: str) -> InputError:
        return ContextLengthError(
            f"the prompt has {size}, but this bundle takes at most {self.max_length} tokens; "
            "shorten it, or export with a larger --max-length if the model allows",
            self.max_length,
        )


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode at character {error.start}") from None


def open_tokenizer(path: Path | CheckedFile | None) -> Tokenizer | None:
    return plain_tokenizer(path.read_text("utf-8")) if path else None


def plain_tokenizer(text: str) -> Tokenizer:
    """The tokenizer in a tokenizer.json, without the padding and truncation that its last use left in it."""
    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def parse_ids(text: str) -> list[int]:
    """Ids as people type them for a model without a tokenizer: `1 2 3`, `1,2,3` or `[1, 2, 3]`."""
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for word in words:
        if not word.removeprefix("-").isdecimal() or len(word) > 18:
            raise InputError(f"this model has no tokenizer, so it takes token ids such as '1 2 3', not {word!r:.40}")
    return [int(word) for word in words]
