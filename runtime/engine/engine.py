"""A loaded bundle at work. `Model`, the commands and the server are all thin clients of it."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mdha.errors import BackendError, InputError

from ..backends.base import Backend
from ..bundle.files import Bundle
from ..inputs.arrays import checked
from ..inputs.texts import text_inputs
from ..parity.cases import load_cases
from ..state.pool import Pool
from ..state.prefix_cache import PrefixCache
from ..state.slots import Feed, Slot
from ..text.detokenizer import TextStream
from ..text.grammar import Grammars
from ..text.spelling import Spelling
from ..text.tokenizer import ContextLengthError, Vocabulary, open_tokenizer
from .request import Request, Update
from .sampler import NonFiniteError, SamplingParams, ids_without_text
from .scheduler import Scheduler
from .sharing import share_prefixes
from .speculation import MAX_DRAFT

_CLOSED = "the model is closed; load it again"
_SCORED_AT_ONCE = 512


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
            self._eos_ids, self._start_id = (text.eos_ids, text.start_id or 0) if text else ([], 0)
            self._banned = ids_without_text(self.tokenizer, self.vocabulary.size, self._eos_ids)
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

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.tokenizer)

    @cached_property
    def _grammars(self) -> Grammars:
        if self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so its output cannot follow a json_schema or regex")
        return Grammars(self.spelling, self.vocabulary.size, self._eos_ids)

    def prompt_ids(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        """An encoder-decoder's prompt is its source."""
        vocabulary = self._sources if self.manifest.kind == "encoder_decoder" else self.vocabulary
        return vocabulary.ids(prompt, add_special_tokens)

    def request(self, prompt: Any, params: SamplingParams, add_special_tokens: bool = True) -> Request:
        self.require_generator()
        if params.n > 1:
            raise InputError("this call gives one result; for n of them use generate_batch([prompt], n=...)")
        return self.requests([self.prompt_ids(prompt, add_special_tokens)], params)[0]

    def requests(self, prompts: Iterable[list[int]], params: SamplingParams) -> list[Request]:
        """`n` for each prompt, which `prompt_ids` has checked. Submit them together. It never waits for a step."""
        self._check(params)
        limit, requests = self.pool.max_length, list[Request]()
        eos_ids = frozenset(() if params.ignore_eos and not params.constrained else self._eos_ids)
        grammar = cache(lambda opens: self._grammars.compile(params.json_schema, params.regex, opens))
        for prompt in prompts:
            source, ids, context = None, prompt, prompt
            if self.manifest.kind == "encoder_decoder":
                source, ids, context = prompt, [self._start_id], []
            if len(ids) == limit and params.max_tokens:
                message = f"the prompt fills this bundle's limit of {limit} tokens; shorten it to generate"
                raise ContextLengthError(message, limit)
            room = min(params.max_tokens, limit - len(ids))
            stream = partial(TextStream, self.tokenizer, context, params.stop) if self.tokenizer and room else None
            first, *others = group = [
                Request(ids, source, params, room, eos_ids, stream, banned=self._banned, rank=rank)
                for rank in range(params.n)
            ]
            for request in group if params.constrained else ():
                request.grammar = grammar(self.spelling.opens_text(context)).copy()
            if params.num_beams > 1:
                first.runners_up = others
                for other in others:
                    other.leader = first
            elif others and not first.scores:
                share_prefixes(group)
            requests += group
        if requests and requests[0].scores and params.num_beams == 1:
            share_prefixes(requests)
        return requests

    def _check(self, params: SamplingParams) -> None:
        self.require_generator()
        size = self.vocabulary.size
        if params.stop and self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so stop strings cannot be matched")
        if outside := [token for token in params.logit_bias or () if not 0 <= token < size]:
            raise InputError(f"logit_bias has the id {outside[0]}, outside the vocabulary; ids are 0 to {size - 1}")
        if params.num_beams > self.max_slots:
            raise InputError(
                f"num_beams is {params.num_beams}, but there is room for {self.max_slots} sequences; "
                "use fewer, or load with more state_bytes"
            )
        if params.echo and (self.manifest.kind == "encoder_decoder" or params.num_beams > 1):
            raise InputError("echo goes with neither an encoder-decoder nor beam search")

    def score(self, sequences: Iterable[Any], source: Any = None) -> Iterator[np.ndarray]:
        """The log-probabilities of each sequence's tokens after the first, in order. It reads a few hundred ahead,
        and what those share is computed once. An error comes after the results of the sequences before its own.
        """
        return self._score(iter(sequences), self._source_ids(source))

    def _score(self, remaining: Iterator[Any], source: list[int] | None) -> Iterator[np.ndarray]:
        params, failure = SamplingParams(0, logprobs=0, echo=True), None
        while failure is None:
            requests = []
            try:
                for sequence in itertools.islice(remaining, _SCORED_AT_ONCE):
                    ids = self.vocabulary.ids(sequence)
                    if source is not None and isinstance(sequence, str):  # No tokenizer adds the decoder's start.
                        ids = self.vocabulary.ids([self._start_id, *ids])
                    requests.append(Request(ids, source, params, 0, frozenset(), None))
            except InputError as error:
                failure = error
            if not requests and failure is None:
                return
            share_prefixes(requests)
            yield from (request.prompt_logprobs for request, _ in self.follow(requests))
        raise failure

    def submit(self, *requests: Request) -> None:
        """Queues them, without waiting for a step. A request's listener hears of each token, and of its end."""
        self.scheduler.submit(*requests)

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
            self.submit(*requests)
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
        ids = self._source_ids(source)
        with self._lock:
            self._wait_for_a_slot()
            return self.pool.acquire(ids)

    def _source_ids(self, source: Any) -> list[int] | None:
        self.require_generator()
        if (source is None) == (self.manifest.kind == "encoder_decoder"):
            raise InputError("pass source= for an encoder-decoder, and only for one")
        return None if source is None else self._sources.ids(source)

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
        inputs = self.inputs(arrays)
        with self._lock:
            self._require_usable()
            return self.backend.run("model", inputs)

    def inputs(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """Checked arrays. An encoder takes `text` in their place."""
        if self.manifest.kind == "encoder" and given.keys() == {"text"}:
            return text_inputs(self.vocabulary, given["text"], self.manifest.limits.max_batch)
        return checked(self.manifest, given)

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
