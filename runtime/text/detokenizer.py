"""New token ids back to text, as they arrive."""

import re
from collections.abc import Collection, Sequence
from os.path import commonprefix

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# A special token has no text. One that a stop string names is held as a surrogate, which no decoded text has.
_FIRST_MARK, _MARKS = 0xD800, 2048
_MARK = re.compile("[\ud800-\udfff]")
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BE_SPACED = re.compile(r" [ 'nvr]{0,8}\Z")


class TextStream:
    """What new tokens add to the text of `context`. It holds back whatever could still become a stop string.

    `clean_up` is transformers' `clean_up_tokenization_spaces`. The special tokens in `shown` are spelt out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        stop: Sequence[str],
        clean_up: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._stop, self._clean_up = tokenizer, list(stop), clean_up
        self._given, self._marks, self._unclean = tuple(stop), dict[int, str](), ""
        self._ids, self._context, self._decoded = list(context), len(context), len(context)
        self._stream = DecodeStream(self._ids, skip_special_tokens=True)
        self._held, self._shown = "", shown
        self.stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # Its "invalid prefix" has no class: a stray byte token spoilt characters that are out.
            text = self._rest(self._ids)
            self._stream = DecodeStream(self._ids[self._decoded :], skip_special_tokens=True)
        if text is None:
            return self._release(self._mark(token), final=False)
        if self._decoded == self._context:
            text = self._rest(self._ids)  # After a context that ends in U+FFFD, DecodeStream would repeat all of it.
        self._decoded = len(self._ids)
        return self._release(text + self._mark(token), final=False)

    def would_stop(self, tokens: Sequence[int]) -> bool:
        """Whether the text of `tokens`, pushed next, holds a stop string. It changes nothing."""
        text = self._rest([*self._ids, *tokens])
        for index in reversed(range(len(tokens))):
            if mark := self._mark(tokens[index]):
                at = len(self._rest([*self._ids, *tokens[:index]]))
                text = text[:at] + mark + text[at:]
        text = self._held + (_cleaned(self._unclean + text) if self._clean_up else text)
        return any(stop in text for stop in self._stop)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._rest(self._ids), final=True)

    def _mark(self, token: int) -> str:
        """What stands for a special token that is part of a stop string. Other tokens have none."""
        if token in self._shown:
            return str(self._tokenizer.id_to_token(token))
        if self._given and token not in self._marks and len(self._marks) < _MARKS:
            name = self._tokenizer.id_to_token(token)
            if name and any(name in stop for stop in self._given) and self._is_special(token):
                mark = self._marks[token] = chr(_FIRST_MARK + len(self._marks))
                marked = [stop.replace(name, mark) for stop in self._stop[-len(self._given) :]]
                self._stop = [*self._given, *marked]
        return self._marks.get(token, "")

    def _is_special(self, token: int) -> bool:
        return bool(self._tokenizer.decode([token]) != self._tokenizer.decode([token], skip_special_tokens=False))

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
        if self._clean_up:
            text = self._unclean + text
            cut = open_end.start() if not final and (open_end := _MAY_BE_SPACED.search(text)) else len(text)
            text, self._unclean = _cleaned(text[:cut]), text[cut:]
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            text = text[: min(found)]
        elif self._stop and not final:
            for start in range(max(0, len(text) - max(map(len, self._stop))), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop):
                    text, self._held = text[:start], text[start:]
                    break
        return _MARK.sub("", text) if self._marks else text


def _cleaned(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
