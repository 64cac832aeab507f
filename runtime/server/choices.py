"""Generated tokens in the shapes of OpenAI's completions and chat completions."""

import codecs
from typing import Any

from ..engine.request import Request, Update
from ..text.spelling import Spelling

_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice:
    """One request's output. `render` takes all its updates, or when streaming each new one."""

    def __init__(self, index: int, request: Request, spelling: Spelling, chat: bool) -> None:
        self._index, self._request, self._spelling, self._chat = index, request, spelling, chat
        self._offset, self._started = 0, False
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        # An encoder-decoder's answer starts a text, and so does one to a prompt of special tokens.
        self._opens_text = request.source is not None or not any(map(spelling.is_text, request.prompt))

    def render(self, updates: list[Update], streaming: bool) -> dict[str, Any]:
        tokens = [update for update in updates if update.token is not None]
        pieces = [update.text if self._spelling.tokenizer else f" {update.token}" for update in tokens]
        choice: dict[str, Any] = {
            "index": self._index,
            "finish_reason": updates[-1].finish_reason,
            "logprobs": None if self._request.settings.logprobs is None else self._logprobs(tokens),
            "token_ids": [update.token for update in tokens],
        }
        text = "".join(pieces) if self._spelling.tokenizer or self._started else "".join(pieces).lstrip()
        if self._chat:
            role = {} if self._started else {"role": "assistant", "refusal": None}
            choice["delta" if streaming else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        self._started = True
        return choice

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._spelling.of(token, self._opens_text)
        try:
            name = data.decode()
        except UnicodeDecodeError:  # A part of a character, named as OpenAI does.
            name = ("" if self._chat else "bytes:") + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": name, "logprob": max(logprob, _UNLIKELY), "bytes": list(data)}

    def _logprobs(self, tokens: list[Update]) -> dict[str, Any]:
        entries, offsets = [], []
        for update in tokens:
            assert update.token is not None and update.logprob is not None and update.alternatives is not None
            # Chat lists only the likeliest tokens. Completions also list the sampled one.
            others = update.alternatives | ({} if self._chat else {update.token: update.logprob})
            top = [self._entry(*item) for item in others.items()]
            entries.append(self._entry(update.token, update.logprob) | {"top_logprobs": top})
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(self._spelling.of(update.token, self._opens_text)))
            self._opens_text = self._opens_text and not self._spelling.is_text(update.token)
        if self._chat:
            return {"content": entries, "refusal": None}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Two tokens can spell the same. The sampled one keeps the name, or else the likeliest.
            "top_logprobs": [
                {x["token"]: x["logprob"] for x in (*reversed(entry["top_logprobs"]), entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


def usage(requests: list[Request]) -> dict[str, Any]:
    prompt = sum(len(request.source or request.prompt) for request in requests)
    generated = sum(len(request.generated) for request in requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in requests)},
    }
