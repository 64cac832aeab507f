"""The bytes that a token adds to a text, which `tokenizers` has no call for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from tokenizers import Tokenizer

from mdha.errors import as_exception

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_LEADS = 256  # Among so many words is one that joins the next without a space, if any does.


class Spelling:
    """Without a tokenizer a token is spelt as its id."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        self._special = {token for token, described in added.items() if described.special}
        self._known: dict[tuple[int, bool], bytes] = {}
        # Decoders drop the space of a text's first token, so others are decoded behind some whole one.
        tokens = range(tokenizer.get_vocab_size() if tokenizer else 0)
        words = (x for x in tokens if self.is_text(x) and self._is_word(x))
        leads = [[x] for x in islice(words, _LEADS)]
        self._lead = next((x for x in leads if self._decode(x * 2) == self._decode(x) * 2), leads[0] if leads else [])

    def is_text(self, token: int) -> bool:
        return token not in self._special

    def opens_text(self, context: Sequence[int]) -> bool:
        """Whether the token after `context` is the first of a text."""
        return not any(map(self.is_text, context))

    def ends_word(self, token: int) -> bool:
        """Whether a space follows it that shows only once another token does, as with `</w>`."""
        if self.tokenizer is None or not self.is_text(token):
            return False
        lead, text = self._lead, self._decode([*self._lead, token])
        if (self.tokenizer.id_to_token(token) or "").endswith(text[-1:]):
            return False
        alone = self._decode(lead)
        return self._decode([*lead, token, *lead]) == f"{text} {alone}" and self._decode(lead * 2) == alone * 2

    def of(self, token: int, opens_text: bool) -> bytes:
        if (key := (token, opens_text)) not in self._known:
            self._known[key] = self.spell(token, opens_text)
        return self._known[key]

    def spell(self, token: int, opens_text: bool) -> bytes:
        """As `of`, but it keeps nothing."""
        if self.tokenizer is None:
            return b"%d" % token
        lead = [] if opens_text else self._lead
        text = self._decode([*lead, token])[len(self._decode(lead)) :]
        if "\ufffd" in text:
            piece = str(self.tokenizer.id_to_token(token))
            if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
                return bytes.fromhex(fallback[1])
            with suppress(KeyError):
                return bytes(_BYTES[character] for character in piece)
        return text.encode()

    def _is_word(self, token: int) -> bool:
        try:
            return self._decode([token]).isalnum()
        except BaseException as error:  # A decoder that panics on one token fails only the requests that meet it.
            as_exception(error)
            return False

    def _decode(self, tokens: list[int]) -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
