"""New token ids back to text, as they arrive."""

from collections.abc import Sequence
from os.path import commonprefix

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """What new tokens add to the text of `context`. It holds back whatever could still become a stop string."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._ids, self._context, self._decoded = list(context), len(context), len(context)
        self._stream = DecodeStream(self._ids, skip_special_tokens=True)
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # Its "invalid prefix" has no class: a stray byte token spoilt characters that are out.
            text = self._rest(self._ids)
            self._stream = DecodeStream(self._ids[self._decoded :], skip_special_tokens=True)
        if text is None:
            return ""
        if self._decoded == self._context:
            text = self._rest(self._ids)  # After a context that ends in U+FFFD, DecodeStream would repeat all of it.
        self._decoded = len(self._ids)
        return self._release(text, final=False)

    def would_stop(self, tokens: Sequence[int]) -> bool:
        """Whether the text of `tokens`, pushed next, holds a stop string. It changes nothing."""
        text = self._held + self._rest([*self._ids, *tokens])
        return any(stop in text for stop in self._stop)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._rest(self._ids), final=True)

    def _rest(self, ids: list[int]) -> str:
        """The text of the tokens that are not out yet. DecodeStream cannot be flushed."""
        if self._decoded == len(ids):
            return ""
        decode = self._tokenizer.decode
        before, whole = decode(ids[: self._decoded]), decode(ids)
        if whole.startswith(before):
            return str(whole[len(before) :])
        if not before.endswith("\ufffd"):
            return str(decode(ids[self._decoded :]))
        # The context ended in a part of a character, of up to three bytes.
        starts = (decode(ids[: max(0, self._decoded - cut)]) for cut in range(4))
        return str(whole[max(len(commonprefix([whole, start])) for start in starts) :])  # noqa: RUF071

    def _release(self, text: str, final: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if self._stop and not final:
            for start in range(max(0, len(text) - max(map(len, self._stop))), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop):
                    text, self._held = text[:start], text[start:]
                    break
        return text
