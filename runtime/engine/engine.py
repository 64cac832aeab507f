"""A loaded bundle at work. `Model`, the commands and the server are all thin clients of it."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mdha.errors import BackendError, InputError

from ..backends.base import Backend
from ..bundle.files import Bundle
from ..inputs.arrays import checked
from ..parity.cases import load_cases
from ..state.pool import Pool
from ..state.prefix_cache import PrefixCache
from ..state.slots import Feed, Slot
from ..text.detokenizer import TextStream
from ..text.tokenizer import ContextLengthError, Vocabulary, open_tokenizer
from .request import Request, Update
from .sampler import NonFiniteError, SamplingParams, ids_without_text
from .scheduler import Scheduler
from .speculation import MAX_DRAFT

_CLOSED = "the model is closed; load it again"


class Stats(NamedTuple):
    waiting: int
    running: int
    slots_in_use: int
    cache_bytes: int


class Engine:
    """Owns the back end, the state and the scheduler. Any thread may call any method."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        state_bytes: int | None = None,
        prefix_cache_bytes: int = 0,
        speculate: bool = False,
    ) -> None:
        self.bundle, self.backend, self.manifest = bundle, backend, bundle.manifest
        self._scheduler: Scheduler | None = None
        self._lock, self._forked = threading.RLock(), False
        text, length = self.manifest.text, self.manifest.limits.max_length or 0
        self.tokenizer = open_tokenizer(bundle.file("tokenizer.json"))
        self.vocabulary = Vocabulary(self.manifest.vocab_size, length, self.tokenizer)
        self._sources = Vocabulary((text and text.source_vocab_size) or self.vocabulary.size, length, self.tokenizer)
        if self.manifest.generates:
            self._banned = ids_without_text(self.tokenizer, self.vocabulary.size, text.eos_ids if text else ())
            # An encoder-decoder's state depends on its source, so its prefixes are never shared.
            cached = prefix_cache_bytes if self.manifest.kind == "decoder" else 0
            try:
                pool = Pool(backend, state_bytes, cache_bytes=cached, max_draft=MAX_DRAFT if speculate else 0)
            except BaseException:
                backend.close()
                raise
            self._scheduler = Scheduler(pool, PrefixCache(pool, cached) if cached else None, speculate)
        self._close = weakref.finalize(self, _close, self._scheduler, backend)
        self._close.atexit = False
        _engines.add(self)

    def close(self) -> None:
        """Ends every request, and frees the memory now."""
        with self._lock:
            self._close()

    @property
    def scheduler(self) -> Scheduler:
        self.require_generator()
        assert self._scheduler is not None
        return self._scheduler

    @property
    def pool(self) -> Pool:
        return self.scheduler.pool

    @property
    def max_slots(self) -> int:
        """How many sequences can be open at once."""
        return self.pool.max_slots

    @property
    def busy(self) -> bool:
        """Whether a `tick` has anything to do."""
        return bool(self.scheduler.waiting or self.scheduler.running)

    def stats(self) -> Stats:
        """Never waits for a step."""
        scheduler = self.scheduler
        cached = scheduler.cache.size if scheduler.cache else 0
        return Stats(len(scheduler.waiting), len(scheduler.running), scheduler.pool.in_use, cached)

    def require_generator(self) -> None:
        if self._scheduler is None:
            raise InputError(f"this bundle holds a stateless model ({self.manifest.kind}); use run instead")

    def warm_up(self) -> None:
        """Runs each graph on a small input, and leaves nothing in the prefix cache. It raises if the back end fails."""
        if self._scheduler is None:
            self.run(self._example)
            return
        prompt = [0] * max(1, min(8, self.pool.max_length - 1))
        list(self.follow([self.request(prompt, SamplingParams(4))]))
        with self._lock:
            if self._scheduler.cache is not None:
                self._scheduler.cache.clear()

    def probe(self) -> None:
        """Raises if the back end fails on an input that `warm_up` ran. No request and no cache entry changes."""
        if self._scheduler is None:
            results = list(self.run(self._example).values())
        else:
            results = [self.logits([0], [0] if self.manifest.kind == "encoder_decoder" else None)]
        if any(np.isnan(result).any() for result in results):
            raise NonFiniteError("the back end gives NaN for an input that it ran before; load the model again")

    @cached_property
    def _example(self) -> dict[str, np.ndarray]:
        return load_cases(self.bundle)[0].inputs

    # Generation

    def request(self, prompt: Any, params: SamplingParams, add_special_tokens: bool = True) -> Request:
        """Checks and tokenizes a prompt. It never waits for a step."""
        limit, tokens = self.pool.max_length, self.manifest.text
        assert tokens is not None
        source, context = None, []
        if self.manifest.kind == "encoder_decoder":
            source, ids = self._sources.ids(prompt, add_special_tokens), [tokens.start_id or 0]
        else:
            ids = context = self.vocabulary.ids(prompt, add_special_tokens)
        if len(ids) == limit and params.max_tokens:
            message = f"the prompt fills this bundle's limit of {limit} tokens; shorten it to generate"
            raise ContextLengthError(message, limit)
        if params.stop and self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so stop strings cannot be matched")
        text = partial(TextStream, self.tokenizer, context, params.stop) if self.tokenizer else None
        room = min(params.max_tokens, limit - len(ids))
        return Request(ids, source, params, room, frozenset(tokens.eos_ids), text, banned=self._banned)

    def submit(self, request: Request) -> None:
        """Queues it, without waiting for a step. Its listener hears of each token, and of its end."""
        self.scheduler.submit(request)

    def cancel(self, request: Request) -> None:
        """Never waits. The next tick frees the slot."""
        self.scheduler.cancel(request)

    def tick(self) -> None:
        """One step for all requests. Errors go to the listeners of the requests that they end."""
        scheduler = self.scheduler
        with self._lock:
            try:
                self._require_usable()
                scheduler.tick()
            except Exception as error:  # Whatever it was, nobody may be left waiting.
                scheduler.fail(error)

    def follow(self, requests: list[Request]) -> Iterator[tuple[Request, Update]]:
        """Submits the requests, and yields all of each one's updates in turn. Other threads' ticks move them on too."""
        try:
            for request in requests:
                self.submit(request)
            for request in requests:
                for seen in itertools.count():
                    while len(request.updates) == seen:
                        self.tick()
                    update = request.updates[seen]
                    if update.error is not None:
                        raise update.error
                    yield request, update
                    if update.last:
                        break
        finally:
            for request in requests:
                self.cancel(request)

    # Sequences that the caller feeds

    def open(self, source: Any = None) -> Slot:
        """An empty sequence. An encoder-decoder needs the `source` that it decodes from."""
        pool = self.pool
        if (source is None) == (self.manifest.kind == "encoder_decoder"):
            raise InputError("pass source= for an encoder-decoder, and only for one")
        ids = None if source is None else self._sources.ids(source)
        with self._lock:
            self._wait_for_a_slot()
            return pool.acquire(ids)

    def fork(self, slot: Slot) -> Slot:
        with self._lock:
            self._require_usable(slot)
            self._wait_for_a_slot()
            return self.pool.fork(slot)

    def feed(self, slot: Slot, ids: Any, every: bool = False) -> np.ndarray:
        """The logits [vocab] after the last of `ids`, or [len(ids), vocab] after `every` one. It takes all or none."""
        pool, tokens = self.pool, self.vocabulary.ids(ids, add_special_tokens=not slot.mark.length)
        feed = Feed(slot, tokens, len(tokens) if every else 1)
        with self._lock:
            self._require_usable(slot)
            pool.check_room(slot, len(tokens))
            pool.run([feed])
            logits = feed.outputs["logits"] if every else feed.outputs["logits"][0]
            logits = logits if logits.base is None else logits.copy()
            pool.commit(feed)
        return logits

    def release(self, slot: Slot) -> None:
        self.pool.release(slot)

    def logits(self, ids: Any, source: Any = None) -> np.ndarray:
        with self._lock:
            slot = self.open(source)
            try:
                return self.feed(slot, ids, every=True)
            finally:
                self.release(slot)

    def _wait_for_a_slot(self) -> None:
        """Generations end by themselves, so their slots are worth waiting for."""
        self._require_usable()
        scheduler = self.scheduler
        scheduler.collect()
        while scheduler.running and scheduler.pool.in_use == scheduler.pool.max_slots:
            self.tick()

    # Stateless models

    def run(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        if self.manifest.generates:
            raise InputError("this bundle decodes with state; use generate, logits or sequence instead of run")
        inputs = checked(self.manifest, arrays)
        with self._lock:
            self._require_usable()
            return self.backend.run("model", inputs)

    def _require_usable(self, slot: Slot | None = None) -> None:
        if self._forked:
            raise BackendError(
                "this process was forked while the model was running or on a GPU; "
                "load it after the fork, or start processes with spawn"
            )
        if slot is not None and slot.closed:
            raise InputError("this sequence is closed; open another with model.sequence()")
        if not self._close.alive:
            raise InputError(_CLOSED)

    def _after_fork(self) -> None:
        """In the child. The other threads are gone, perhaps from inside the back end, and a GPU stays the parent's."""
        idle = self._lock.acquire(blocking=False)
        if idle:
            self._lock.release()
        if not idle or self.backend.identity is not None:
            self._lock, self._forked = threading.RLock(), True
            self._close.detach()


def _close(scheduler: Scheduler | None, backend: Backend) -> None:
    if scheduler is not None:
        scheduler.fail(InputError(_CLOSED))
        if scheduler.cache is not None:
            scheduler.cache.clear()
        scheduler.pool.close()
    backend.close()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
