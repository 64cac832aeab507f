"""A loaded bundle, as programs use it."""

import os
import threading
import weakref
from collections import abc, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import numpy as np

from mdha.errors import InputError

from .backends import open_backend
from .backends.base import Backend
from .bundle.files import Bundle, open_bundle
from .engine.request import FinishReason, Request, Update
from .engine.sampler import SamplingParams, stop_strings
from .engine.scheduler import Scheduler
from .inputs.arrays import checked
from .state.pool import Pool, Slot
from .text.detokenizer import TextStream
from .text.tokenizer import Vocabulary, open_tokenizer

Prompt = str | abc.Sequence[int] | np.ndarray
Stop = str | abc.Sequence[str] | None


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    threads: int | None = None,
    device: int = 0,
    state_bytes: int | None = None,
    prefix_cache_bytes: int = 0,
    speculate: bool = False,
) -> "Model":
    """Opens a bundle on "cpu", "cuda", "tensorrt" or, with "auto", the fastest of them that is ready.

    `state_bytes` bounds the memory of open sequences; by default it allows the bundle's `max_batch`
    of them. `prefix_cache_bytes` keeps the state of earlier prompts for reuse. `speculate` guesses
    tokens from the context and checks them in one step: the same output, sooner where it repeats the prompt.
    """
    sizes = {"threads": threads, "device": device, "state_bytes": state_bytes}
    for name, value in (sizes | {"prefix_cache_bytes": prefix_cache_bytes}).items():
        least = int(name == "threads")
        if value is not None and (not isinstance(value, int) or value < least):
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    bundle = open_bundle(path)
    opened = open_backend(bundle, backend, device, threads)
    return Model(bundle, opened, state_bytes, prefix_cache_bytes, speculate)


@dataclass(frozen=True)
class Completion:
    text: str | None
    """None if the bundle has no tokenizer."""
    token_ids: list[int]
    """The new ones only, with the end-of-text token if it came."""
    finish_reason: FinishReason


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

    def __init__(self, model: "Model", slot: Slot) -> None:
        self._model, self._slot = model, slot
        self._release = weakref.finalize(self, model._decoding().pool.release, slot)

    @property
    def length(self) -> int:
        """How many tokens it has been fed."""
        return self._slot.length

    def feed(self, ids: Prompt) -> np.ndarray:
        """Takes any number of new ids and returns the logits [vocab] after the last one."""
        return np.asarray(self._feed(ids, every=False)[-1][0])

    def close(self) -> None:
        pool = self._model._decoding().pool
        with pool.lock:
            self._release()
            pool.collect()

    def _feed(self, ids: Prompt, every: bool) -> list[np.ndarray]:
        pool = self._model._decoding().pool
        tokens = self._model._vocabulary.ids(ids, add_special_tokens=not self.length)
        chunks = [tokens[start : start + pool.max_chunk] for start in range(0, len(tokens), pool.max_chunk)]
        with pool.lock:
            if not self._release.alive:
                raise InputError("this sequence is closed; open another with model.sequence()")
            pool.check_room(self._slot, len(tokens))
            return [pool.step([self._slot], [c], [len(c) if every else 1])[0]["logits"] for c in chunks]


class Model(_Closing):
    """Made by `load`. Safe to share between threads. Returned arrays belong to the caller."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        state_bytes: int | None = None,
        prefix_cache_bytes: int = 0,
        speculate: bool = False,
    ) -> None:
        self._bundle, self._backend, self._manifest = bundle, backend, bundle.manifest
        self._scheduler: Scheduler | None = None
        self._lock = threading.RLock()
        text, length = self._manifest.text, self._manifest.limits.max_length or 0
        self._tokenizer = open_tokenizer(bundle.file("tokenizer.json"))
        self._vocabulary = Vocabulary(self._manifest.vocab_size, length, self._tokenizer)
        self._sources = Vocabulary((text and text.source_vocab_size) or self._vocabulary.size, length, self._tokenizer)
        if self._manifest.generates:
            try:
                self._scheduler = Scheduler(Pool(backend, state_bytes), prefix_cache_bytes, speculate)
            except InputError:
                backend.close()
                raise
            self._lock = self._scheduler.pool.lock
        self._close = weakref.finalize(self, _close, self._lock, self._scheduler, backend)
        self._close.atexit = False

    @property
    def backend(self) -> str:
        """The back end in use."""
        return self._backend.name

    @property
    def backend_reason(self) -> str:
        """Why it is in use: with "auto", what kept each faster one out."""
        return self._backend.reason

    def close(self) -> None:
        """Frees the model's memory now, on the GPU too."""
        self._close()

    def sequence(self, *, source: Prompt | None = None) -> Sequence:
        """An empty sequence. An encoder-decoder needs the `source` that it decodes from."""
        scheduler = self._decoding()
        if (source is None) == (self._manifest.kind == "encoder_decoder"):
            raise InputError("pass source= for an encoder-decoder, and only for one")
        ids = None if source is None else self._sources.ids(source)
        with self._lock:
            scheduler.collect()
            while scheduler.running and scheduler.pool.in_use == scheduler.pool.max_slots:
                scheduler.tick()  # Generations end by themselves, so their slots are worth waiting for.
            return Sequence(self, scheduler.pool.acquire(ids))

    def logits(self, ids: Prompt, *, source: Prompt | None = None) -> np.ndarray:
        """float32 [len(ids), vocab] for one list of token ids."""
        with self._lock, self.sequence(source=source) as sequence:
            return np.concatenate(sequence._feed(ids, every=True))

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Completion:
        """Continues `prompt`, or for an encoder-decoder decodes from it. Temperature 0 is greedy.

        It ends with "stop" at an end-of-text token or before a `stop` string, and with "length" after
        `max_tokens` or at the bundle's length limit.
        """
        options: Any = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "stop": stop,
        }
        return self.generate_batch([prompt], max_tokens, **options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Stop = None,
    ) -> list[Completion]:
        """What `generate` gives for each prompt, decoded together."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts; for one prompt use generate")
        settings = SamplingParams(max_tokens, temperature, top_k, top_p, seed, stop_strings(stop))
        requests = [self._request(prompt, settings) for prompt in prompts]
        updates: dict[Request, list[Update]] = {request: [] for request in requests}
        for request, update in self._follow(requests):
            updates[request].append(update)
        return [
            Completion(
                "".join(update.text for update in received) if self._tokenizer else None,
                request.generated,
                received[-1].finish_reason or "length",
            )
            for request, received in updates.items()
        ]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Iterator[Any]:
        """Yields `generate`'s text as it is decoded, in whole characters. Without a tokenizer it yields ids."""
        request = self._request(prompt, SamplingParams(max_tokens, temperature, top_k, top_p, seed, stop_strings(stop)))
        if self._tokenizer is None:
            return (update.token for _, update in self._follow([request]) if update.token is not None)
        return (update.text for _, update in self._follow([request]) if update.text)

    def run(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        """Runs a stateless model on named arrays."""
        if self._manifest.generates:
            raise InputError("this bundle decodes with state; use generate, logits or sequence instead of run")
        inputs = checked(self._manifest, arrays)
        with self._lock:
            if not self._close.alive:
                raise InputError("the model is closed; load it again")
            return self._backend.run("model", inputs)

    def _decoding(self) -> Scheduler:
        if self._scheduler is None:
            raise InputError(f"this bundle holds a stateless model ({self._manifest.kind}); use run instead")
        return self._scheduler

    def _request(self, prompt: Any, settings: SamplingParams, add_special_tokens: bool = True) -> Request:
        limit, tokens = self._decoding().pool.max_length, self._manifest.text
        assert tokens is not None
        source, context = None, []
        if self._manifest.kind == "encoder_decoder":
            source, ids = self._sources.ids(prompt, add_special_tokens), [tokens.start_id or 0]
        else:
            ids = context = self._vocabulary.ids(prompt, add_special_tokens)
        if len(ids) == limit and settings.max_tokens:
            raise InputError(f"the prompt fills this bundle's limit of {limit} tokens; shorten it to generate")
        if settings.stop and self._tokenizer is None:
            raise InputError("this bundle has no tokenizer, so stop strings cannot be matched")
        text = TextStream(self._tokenizer, context, settings.stop) if self._tokenizer else None
        room = min(settings.max_tokens, limit - len(ids))
        return Request(ids, source, settings, room, frozenset(tokens.eos_ids), text)

    def _follow(self, requests: list[Request]) -> Iterator[tuple[Request, Update]]:
        """Runs the scheduler until the requests end. Other threads' ticks move them on too."""
        scheduler, inbox = self._decoding(), deque[tuple[Request, Update]]()
        for request in requests:
            request.listener = lambda update, request=request: inbox.append((request, update))  # type: ignore[misc]
            scheduler.submit(request)
        unfinished = len(requests)
        try:
            while unfinished:
                with self._lock:
                    while not inbox:
                        scheduler.tick()
                request, update = inbox.popleft()
                if update.error is not None:
                    raise update.error
                unfinished -= update.last
                yield request, update
        finally:
            for request in requests:
                scheduler.cancel(request)


def _close(lock: "threading.RLock", scheduler: Scheduler | None, backend: Backend) -> None:
    with lock:
        if scheduler is not None:
            scheduler.close()
            scheduler.pool.close()
        backend.close()
