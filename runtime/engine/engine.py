"""A loaded bundle at work. `Model`, the commands and the server are all thin clients of it."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mdha.errors import BackendError, InputError, as_exception

from ..backends.base import Backend
from ..bundle.files import Bundle
from ..inputs.arrays import checked
from ..inputs.encoder_texts import EncoderTexts
from ..inputs.preconditions import accepted
from ..inputs.sources import Source
from ..parity.cases import load_cases
from ..state.pool import Pool
from ..state.prefix_cache import PrefixCache
from ..state.shortlist import is_finite
from ..state.slots import Feed, Slot
from ..text.tokenizer import open_tokenizer
from .encoding import run_in_groups
from .intake import Intake
from .request import Request, Update
from .sampler import NonFiniteError, not_finite
from .scheduler import Scheduler
from .settings import SamplingParams
from .sharing import share_prefixes
from .speculation import MAX_DRAFT

_CLOSED = "the model is closed; load it again"
_SCORED_AT_ONCE = 512
_OF_TEXTS = {"text", "text_pair", "prompt", "prompt_name"}


class Stats(NamedTuple):
    waiting: int
    running: int
    slots_in_use: int
    cache_bytes: int


class Engine(Intake):
    """Owns the back end, the state and the scheduler. Any thread may call any method."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        state_bytes: int | None = None,
        prefix_cache_bytes: int = 0,
        speculate: bool = False,
    ) -> None:
        super().__init__(bundle, open_tokenizer(bundle.file("tokenizer.json")))
        self.backend = backend
        self._scheduler: Scheduler | None = None
        self._lock, self._forked = threading.RLock(), False
        self._fed: weakref.WeakKeyDictionary[Slot, tuple[list[int], Source | None]] = weakref.WeakKeyDictionary()
        """Where sequences are checked: the tokens and the source of each that a caller feeds."""
        if self.manifest.generates:
            # An encoder-decoder's state depends on its source, so its prefixes are never shared.
            cached = prefix_cache_bytes if self.manifest.kind == "decoder" else 0
            try:
                beams, draft = self.defaults.get("num_beams", 1), MAX_DRAFT if speculate else 0
                slots = beams if beams > self.manifest.limits.max_batch else None
                pool = Pool(backend, state_bytes, slots=slots, cache_bytes=cached, max_draft=draft)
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

    def warm_up(self) -> None:
        """Runs each graph on a small input, and leaves nothing in the prefix cache. It raises if the back end fails."""
        if self._scheduler is None:
            self.run(self._example)
            return
        tokens, source = self._row
        with suppress(InputError):  # The model may choose an id that it does not take.
            list(self.follow([self.request(source or tokens, SamplingParams(4))]))
        with self._lock:
            if self._scheduler.cache is not None:
                self._scheduler.cache.clear()

    def probe(self) -> None:
        """Raises if the back end fails on an input that `warm_up` ran. No request and no cache entry changes."""
        results = [self.logits(*self._row)] if self._scheduler else self.run(self._example).values()
        if any(np.isnan(result).any() for result in results):
            raise NonFiniteError("the back end gives NaN for an input that it ran before; load the model again")

    @cached_property
    def _example(self) -> dict[str, np.ndarray]:
        return load_cases(self.bundle)[0].inputs

    @cached_property
    def _row(self) -> tuple[list[int], Source | None]:
        """A few tokens that the model takes, with their source."""
        count = max(1, min(8, self.pool.max_length - 1))
        if self._checked or self.manifest.takes_features:
            row = load_cases(self.bundle)[0].rows[0]
            return row.tokens[:count], row.source
        return [0] * count, [0] * count if self.manifest.kind == "encoder_decoder" else None

    # Generation

    def score(self, sequences: Iterable[Any], source: Any = None) -> Iterator[np.ndarray]:
        """The log-probabilities of each sequence's tokens after the first, in order. It reads a few hundred ahead,
        and what those share is computed once. An error comes after the results of the sequences before its own.
        """
        return self._score(iter(sequences), self._source(source))

    def _score(self, remaining: Iterator[Any], source: Source | None) -> Iterator[np.ndarray]:
        params, failure = SamplingParams(0, logprobs=0, echo=True), None
        while failure is None:
            requests = []
            try:
                for sequence in itertools.islice(remaining, _SCORED_AT_ONCE):
                    ids = self.vocabulary.ids(sequence)
                    if source is not None and isinstance(sequence, str):  # No tokenizer adds the decoder's start.
                        ids = self.vocabulary.ids([self._start_id, *ids])
                    self._admit([], source, self._scorable(ids))
                    requests.append(Request(ids, source, params, 0, frozenset(), None))
            except InputError as error:
                failure = error
            if not requests and failure is None:
                return
            share_prefixes(requests)
            yield from (request.prompt_logprobs for request, _ in self.follow(requests))
        raise failure

    def submit(self, *requests: Request) -> None:
        """Queues them as one client, without waiting for a step. Each one's listener hears of its updates."""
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
            except BaseException as error:  # Whatever it was, nobody may be left waiting.
                scheduler.fail(as_exception(error))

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
        ids = self._source(source)
        with self._lock:
            self._wait_for_a_slot()
            slot = self.pool.acquire(ids)
            self._fed[slot] = [], ids
            return slot

    def fork(self, slot: Slot) -> Slot:
        with self._lock:
            self._require_usable(slot)
            self._wait_for_a_slot()
            child = self.pool.fork(slot)
            self._fed[child] = self._fed[slot]
            return child

    def feed(self, slot: Slot, ids: Any, every: bool = False) -> np.ndarray:
        """The logits [vocab] after the last of `ids`, or [len(ids), vocab] after `every` one. It takes all or none."""
        pool, tokens = self.pool, self.vocabulary.ids(ids, add_special_tokens=not slot.mark.length)
        feed = Feed(slot, tokens, len(tokens) if every else 1)
        with self._lock:
            self._require_usable(slot)
            pool.check_room(slot, len(tokens))
            if self._checked:
                before, source = self._fed[slot]
                self._admit(before[: slot.length], source, tokens)
                self._fed[slot] = before[: slot.length] + tokens, source
            pool.run([feed])
            logits = feed.outputs["logits"] if every else feed.outputs["logits"][0]
            if not is_finite(logits):
                raise not_finite()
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

    def _likeliest(self, before: list[int], source: Source, ids: list[int]) -> int:
        return ids[int(self.logits(before, source)[-1, ids].argmax())]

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
        return self.run_checked(self.inputs(arrays))

    def run_checked(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """An encoder's and a vision model's may have any number of rows."""
        if self.manifest.kind == "encoder":
            return run_in_groups(self.backend, inputs, self._run)
        if self.manifest.kind != "vision":
            return self._run(inputs)
        size = self.manifest.limits.max_batch
        parts = [
            self._run({"pixels": inputs["pixels"][at : at + size]}) for at in range(0, len(inputs["pixels"]), size)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._preconditions.check(inputs)
        with self._lock:
            self._require_usable()
            return accepted(self.manifest.graphs["model"], self.backend.run("model", inputs))

    def inputs(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """Checked arrays. An encoder takes any number of texts in their place, and a vision model of images."""
        if self.manifest.kind == "encoder" and "text" in given and given.keys() <= _OF_TEXTS:
            return self.texts.arrays(list(self.texts.read(**given)))
        if self.manifest.kind != "vision" or given.keys() != {"image"}:
            return checked(self.manifest, given)
        if self.manifest.image is None:
            raise InputError("this model came with no image processor, so it takes only pixels that you have prepared")
        from ..inputs.images import read_image

        images = given["image"] if isinstance(given["image"], list | tuple) else [given["image"]]
        if not images:
            raise InputError("image is an empty list; give at least one")
        return {"pixels": np.concatenate([read_image(image, self.manifest.image) for image in images])}

    @cached_property
    def texts(self) -> EncoderTexts:
        assert self.manifest.text is not None
        return EncoderTexts(self.manifest.text, [x.name for x in self.manifest.graphs["model"].inputs], self.vocabulary)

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
