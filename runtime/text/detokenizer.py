"""New token ids back to text, as they arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"


class TextStream:
    """Holds back half a character, and whatever could still become a stop string."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = tokenizer.decode, stop
        # Some decoders drop the first token's space, so new tokens are decoded behind known ones.
        self._known = [] if self._decode(context[-4:]).endswith(_BROKEN) else list(context[-4:])
        self._new: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._new.append(token)
        text = self._pending()
        if not text or (text.endswith(_BROKEN) and not self._find_stop(self._held + text.rstrip(_BROKEN))):
            return ""
        self._known, self._new = self._new, []
        return self._release(text, final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._pending(), final=True)

    def _pending(self) -> str:
        return str(self._decode(self._known + self._new)[len(self._decode(self._known)) :])

    def _find_stop(self, text: str) -> list[int]:
        return [at for stop in self._stop if (at := text.find(stop)) >= 0]

    def _release(self, text: str, final: bool) -> str:
        text, self._held = self._held + text, ""
        if found := self._find_stop(text):
            self.stopped = True
            return text[: min(found)]
        if self._stop and not final:
            for start in range(max(0, len(text) - max(map(len, self._stop))), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop):
                    text, self._held = text[:start], text[start:]
                    break
        return text
