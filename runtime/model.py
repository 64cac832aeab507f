"""A loaded bundle, as programs use it. The work is the engine's."""

import os
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, Self, Unpack

import numpy as np

from mdha.errors import InputError

from .backends.base import Backend
from .bundle.files import Bundle, open_bundle
from .engine.chat import next_turn
from .engine.engine import Engine
from .engine.request import FinishReason, Request, Update
from .engine.settings import Options
from .loading import KVType, open_backend, refuse_idle_options
from .state.slots import Slot
from .text.conversation import Conversation
from .text.replies import as_message, joined

Prompt = str | abc.Sequence[int] | np.ndarray | Mapping[str, Any]
"""Text, ids, or the named arrays of a source that is no text."""


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    threads: int | None = None,
    device: int = 0,
    state_bytes: int | None = None,
    prefix_cache_bytes: int = 0,
    speculate: bool = False,
    kv_dtype: KVType | None = None,
) -> "Model":
    """Opens a bundle on "cpu", "cuda", "tensorrt" or, with "auto", the fastest of them that is ready.

    `state_bytes` bounds the memory of open sequences; by default it allows the bundle's `max_batch`
    of them. `prefix_cache_bytes` keeps the state of earlier prompts for reuse. `speculate` guesses
    tokens from the context and checks them in one step: the same output, sooner where it repeats the prompt.
    `kv_dtype` is "fp16" or "fp32", the type of the KV cache.
    """
    sizes = {"threads": threads, "device": device, "state_bytes": state_bytes}
    for name, value in (sizes | {"prefix_cache_bytes": prefix_cache_bytes}).items():
        least = int(name == "threads")
        if value is not None and (not isinstance(value, int) or value < least):
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    bundle = open_bundle(path)
    for_state = {"state_bytes": state_bytes, "speculate": speculate}
    refuse_idle_options([bundle.manifest], for_state, {"prefix_cache_bytes": prefix_cache_bytes})
    reserved = (state_bytes or 0) + prefix_cache_bytes
    opened = open_backend(bundle, backend, device, threads, kv_dtype=kv_dtype, state_bytes=reserved)
    return Model(bundle, opened, state_bytes, prefix_cache_bytes, speculate)


@dataclass(frozen=True)
class Completion:
    text: str | None
    """None if the bundle has no tokenizer."""
    token_ids: list[int]
    """The new ones only, with the end-of-text token if it came."""
    finish_reason: FinishReason | Literal["tool_calls"]


@dataclass(frozen=True)
class ChatCompletion(Completion):
    """Its `text` is the content alone."""

    reasoning: str | None
    tool_calls: list[dict[str, Any]]
    """In OpenAI's form, with the arguments as JSON in a string."""
    message: dict[str, Any]
    """The whole reply, to add to the history."""


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


class Sequence(_Closing):
    """One sequence's state. It holds a slot until it is closed or garbage-collected."""

    def __init__(self, engine: Engine, slot: Slot) -> None:
        self._engine, self._slot = engine, slot

    @property
    def length(self) -> int:
        """How many tokens it has been fed."""
        return self._slot.length

    def feed(self, ids: Prompt) -> np.ndarray:
        """Takes any number of new ids, all or none, and returns the logits [vocab] after the last one."""
        return self._engine.feed(self._slot, ids)

    def fork(self) -> "Sequence":
        """Another sequence, which starts from this one's state. Either may go on, or be closed."""
        return Sequence(self._engine, self._engine.fork(self._slot))

    def close(self) -> None:
        self._engine.release(self._slot)


class Model(_Closing):
    """Made by `load`. Safe to share between threads. Returned arrays belong to the caller."""

    def __init__(self, bundle: Bundle, backend: Backend, *sizes: Any, **options: Any) -> None:
        self.engine = Engine(bundle, backend, *sizes, **options)
        """For the server, the commands and the benchmarks. It may change between releases."""

    @property
    def backend(self) -> str:
        """The back end in use."""
        return self.engine.backend.name

    @property
    def backend_reason(self) -> str:
        """Why it is in use: with "auto", what kept each faster one out."""
        return self.engine.backend.reason

    def close(self) -> None:
        """Frees the model's memory now, on the GPU too."""
        self.engine.close()

    def sequence(self, *, source: Prompt | None = None) -> Sequence:
        """An empty sequence. An encoder-decoder needs the `source` that it decodes from."""
        return Sequence(self.engine, self.engine.open(source))

    def logits(self, ids: Prompt, *, source: Prompt | None = None) -> np.ndarray:
        """float32 [len(ids), vocab] for one list of token ids."""
        return self.engine.logits(ids, source)

    def score(self, sequences: Iterable[Prompt], *, source: Prompt | None = None) -> list[np.ndarray]:
        """float32 [len - 1] for each: the log-probability of every token after the first.

        What sequences have in common at their start is computed once.
        """
        if isinstance(sequences, str):
            raise InputError("score takes a list of sequences; for one, pass [text]")
        scores = self.engine.score(sequences, source)
        results: list[np.ndarray] = []
        try:
            results.extend(scores)
        except InputError as error:
            error.args = (f"sequence {len(results)}: {error}",)
            raise
        return results

    def generate(self, prompt: Prompt, max_tokens: int | None = None, **options: Unpack[Options]) -> Completion:
        """Continues `prompt`, or for an encoder-decoder decodes from it.

        It ends with "stop" at an end-of-text token or before a `stop` string, and with "length" after
        `max_tokens` or at the bundle's length limit. An option that is left out has the model's own setting, if it
        has one, and `max_tokens` is otherwise 64, or no limit for structured output.
        It samples only if it is given a temperature.
        """
        return self._complete([self.engine.request(prompt, self.engine.settings(max_tokens, options))])[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], max_tokens: int | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """What `generate` gives for each prompt, decoded together. With `n`, each prompt has that many in a row."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate_batch takes a list of prompts; for one prompt use generate")
        params = self.engine.settings(max_tokens, options)
        return self._complete(self.engine.requests(map(self.engine.prompt, prompts), params))

    def chat(
        self,
        messages: abc.Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **options: Unpack[Options],
    ) -> ChatCompletion:
        """The assistant's reply to OpenAI-style `messages`. The other options are those of `generate`."""
        if options.get("n", 1) != 1:
            raise InputError("chat gives one reply; leave n out")
        conversation = Conversation.of(messages, tools, tool_choice, chat_template_kwargs, continue_final_message)
        turn = next_turn(self.engine, conversation, lambda more: self.engine.settings(max_tokens, {**options, **more}))
        (raw,) = self._complete(turn.requests(self.engine))
        message = as_message(joined(turn.reader().read(raw.text or "", last=True)))
        calls = message.get("tool_calls", [])
        reason = "tool_calls" if calls and raw.finish_reason == "stop" else raw.finish_reason
        return ChatCompletion(message["content"] or "", raw.token_ids, reason, message.get("reasoning"), calls, message)

    def _complete(self, requests: list[Request]) -> list[Completion]:
        updates: dict[Request, list[Update]] = {request: [] for request in requests}
        for request, update in self.engine.follow(requests):
            updates[request].append(update)
        return [
            Completion(
                "".join(update.text for update in received) if self.engine.tokenizer else None,
                request.generated,
                received[-1].finish_reason or "length",
            )
            for request, received in updates.items()
        ]

    def stream(self, prompt: Prompt, max_tokens: int | None = None, **options: Unpack[Options]) -> Iterator[Any]:
        """Yields `generate`'s text as it is decoded, in whole characters. Without a tokenizer it yields ids."""
        updates = self.engine.follow([self.engine.request(prompt, self.engine.settings(max_tokens, options))])
        if self.engine.tokenizer is None:
            return (update.token for _, update in updates if update.token is not None)
        return (update.text for _, update in updates if update.text)

    def run(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        """Runs a stateless model on named arrays.

        An encoder takes `text` instead, a string or a list of them, with any `text_pair`, and a `prompt` or one of its
        own by `prompt_name`. A vision model takes `image`: a path, a file's bytes, a Pillow image, or a list of them.
        """
        return self.engine.run(arrays)
