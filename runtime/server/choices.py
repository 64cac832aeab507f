"""Generated tokens in the shapes of OpenAI's completions and chat completions."""

import codecs
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from ..engine.request import Request, Update
from ..text.replies import ReplyReader, as_message, joined
from ..text.spelling import Spelling

_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_MOST_LISTED = 256  # More entries are made while they are written: as objects they take ten times their JSON.


class Choice:
    """One request's output. `render` takes all its updates, or when streaming each new one.

    A chat has a `reader`. Unless `parallel`, only its first tool call is given.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        spelling: Spelling,
        reader: ReplyReader | None,
        prompt: Any = None,
        parallel: bool = True,
    ) -> None:
        self._index, self.request, self._spelling, self._prompt = index, request, spelling, prompt
        self._reader, self._chat, self._parallel = reader, reader is not None, parallel
        self._offset, self._started = 0, False
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        # An encoder-decoder's answer starts a text, and so does one to a prompt of special tokens.
        self._opens_text = request.source is not None or self.echoes or spelling.opens_text(request.prompt)

    @property
    def echoes(self) -> bool:
        """Whether the next `render` starts with the prompt."""
        return self.request.settings.echo and not self._started

    def opening(self) -> dict[str, Any]:
        """A chat's first chunk, with no token. OpenAI's stream helper reads a later choice's first chunk twice."""
        self._started, delta = True, {"role": "assistant", "refusal": None, "content": ""}
        return {"index": self._index, "finish_reason": None, "logprobs": None, "token_ids": [], "delta": delta}

    def render(self, updates: list[Update], streaming: bool) -> dict[str, Any]:
        tokens, tokenizer = [update for update in updates if update.token is not None], self._spelling.tokenizer
        echoed = self._echoed() if self.echoes else []
        if tokenizer is None:
            text = "".join(f" {update.token}" for update in echoed + tokens)[not self._started :]
        else:
            text = "".join(update.text for update in echoed + updates)
        choice: dict[str, Any] = {
            "index": self._index,
            "finish_reason": updates[-1].finish_reason,
            "logprobs": None if self.request.settings.logprobs is None else self._logprobs(echoed, tokens),
            "token_ids": [update.token for update in tokens],
        }
        if self._reader is not None:
            choice["delta" if streaming else "message"] = self._reply(self._reader, text, updates[-1].last, streaming)
            if self._reader.calls and choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        else:
            choice["text"] = text
        self._started = True
        return choice

    def _reply(self, reader: ReplyReader, text: str, last: bool, streaming: bool) -> dict[str, Any]:
        """Clients know reasoning by one of two names."""
        deltas = reader.read(text, last)
        reply = joined(x for x in deltas if self._parallel or not any(c["index"] for c in x.get("tool_calls", ())))
        reply |= {"reasoning_content": reply["reasoning"]} if "reasoning" in reply else {}
        role = {} if self._started else {"role": "assistant", "refusal": None}
        return role | (reply if streaming else as_message(reply))

    def _echoed(self) -> list[Update]:
        """The prompt as if it had been generated. Its first token has no log-probability, and all of the text."""
        request, tokenizer = self.request, self._spelling.tokenizer
        updates = [Update(token) for token in request.prompt]
        scores = zip(updates[1:], request.prompt_logprobs.tolist(), request.prompt_alternatives, strict=False)
        for update, logprob, alternatives in scores:
            update.logprob, update.alternatives = logprob, alternatives
        if tokenizer is not None:
            typed = isinstance(self._prompt, str)
            updates[0].text = self._prompt if typed else tokenizer.decode(request.prompt, skip_special_tokens=False)
        return updates

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        data = self._spelling.of(token, self._opens_text)
        try:
            name = data.decode()
        except UnicodeDecodeError:  # A part of a character, named as OpenAI does.
            name = ("" if self._chat else "bytes:") + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": name, "logprob": logprob and max(logprob, _UNLIKELY), "bytes": list(data)}

    def _entries(self, updates: list[Update]) -> Iterator[dict[str, Any]]:
        for update in updates:
            assert update.token is not None
            # Chat lists only the likeliest tokens. Completions also list the sampled one.
            others = {**(update.alternatives or {}), **({} if self._chat else {update.token: update.logprob})}
            top = [self._entry(*item) for item in others.items()]
            entry = self._entry(update.token, update.logprob) | {"top_logprobs": top}
            self._opens_text = self._opens_text and not self._spelling.is_text(update.token)
            yield entry

    def _logprobs(self, echoed: list[Update], tokens: list[Update]) -> dict[str, Any]:
        if self._chat:
            entries = self._entries(tokens)
            return {"content": entries if len(tokens) > _MOST_LISTED else list(entries), "refusal": None}
        names, logprobs, tops, offsets, tokenizer = [], [], [], [], self._spelling.tokenizer
        for count, entry in enumerate(self._entries(echoed + tokens), 1):
            names.append(entry["token"])
            logprobs.append(entry["logprob"])
            # Two tokens can spell the same. The sampled one keeps the name, or else the likeliest.
            top = {x["token"]: x["logprob"] for x in (*reversed(entry["top_logprobs"]), entry)}
            tops.append(None if entry["logprob"] is None else top)
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(bytes(entry["bytes"])))
            if count == len(echoed) and tokenizer and isinstance(self._prompt, str):
                # The tokens need not spell what was typed: a tokenizer adds some, and may normalise.
                (encoding,), self._offset = tokenizer.encode_batch([self._prompt]), len(self._prompt)
                offsets = list(accumulate((start for start, _ in encoding.offsets), max))
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


def usage(requests: list[Request]) -> dict[str, Any]:
    prompt = sum(request.prompt_tokens for request in requests)
    generated = sum(len(request.generated) for request in requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {
            "cached_tokens": sum(request.cached_tokens for request in requests if not request.rank)
        },
    }
