"""Generated tokens in the shapes of OpenAI's completions and chat completions."""

from typing import Any

from tokenizers import Tokenizer

from ..engine.request import Request, Update


class Choice:
    """One request's output. `render` takes all its updates, or when streaming each new one."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, chat: bool) -> None:
        self._index, self._request, self._tokenizer, self._chat = index, request, tokenizer, chat
        self._offset, self._started = 0, False

    def render(self, updates: list[Update], streaming: bool) -> dict[str, Any]:
        tokens = [update for update in updates if update.token is not None]
        pieces = [update.text if self._tokenizer else f" {update.token}" for update in tokens]
        choice: dict[str, Any] = {
            "index": self._index,
            "finish_reason": updates[-1].finish_reason,
            "logprobs": None if self._request.settings.logprobs is None else self._logprobs(tokens),
            "token_ids": [update.token for update in tokens],
        }
        text = "".join(pieces) if self._tokenizer or self._started else "".join(pieces).lstrip()
        if self._chat:
            role = {} if self._started else {"role": "assistant"}
            choice["delta" if streaming else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        self._started = True
        return choice

    def _name(self, token: int | None) -> str:
        assert token is not None
        return self._tokenizer.decode([token], skip_special_tokens=False) if self._tokenizer else str(token)

    def _entry(self, token: int | None, logprob: float | None) -> dict[str, Any]:
        name = self._name(token)
        return {"token": name, "logprob": logprob, "bytes": None if "\ufffd" in name else list(name.encode())}

    def _logprobs(self, tokens: list[Update]) -> dict[str, Any]:
        others = [[self._entry(*item) for item in (update.alternatives or {}).items()] for update in tokens]
        entries = [self._entry(update.token, update.logprob) for update in tokens]
        if self._chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in zip(entries, others, strict=True)]}
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Parts of characters can share a name. The likeliest one keeps it.
            "top_logprobs": [{x["token"]: x["logprob"] for x in reversed(top)} for top in others],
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
