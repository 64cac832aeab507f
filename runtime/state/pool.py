"""The one owner of decoding state: a pool of slots, and the step that advances them."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mdha.errors import BackendError, InputError

from ..backends.base import Backend
from ..backends.memory import View, dense
from ..inputs.sources import Features, Source, encoder_inputs
from .buffers import StateBuffers, slots_within
from .dense_step import DenseStep
from .packed_step import PackedStep
from .shortlist import Row, log_sum_exp
from .slots import PARKED, Bookmark, Feed, Mark, Slot

Outputs = dict[str, np.ndarray]

_log = logging.getLogger("mdha")


class Snapshot(NamedTuple):
    """A copy of the K/V for tokens `start` to `stop` and the convolution and recurrent state at `stop`."""

    start: int
    stop: int
    offset: int
    """Into the pool's `cache_bytes`."""


class Pool:
    """`run` changes no sequence, and `commit` is one assignment. So an error or an interrupt spoils none.

    It has `slots` slots, or as many as `state_bytes` holds, or else the bundle's `max_batch`. `cache_bytes` are
    for snapshots, and `max_draft` bounds `Feed.draft`. One call at a time: callers hold a lock.
    """

    def __init__(
        self,
        backend: Backend,
        state_bytes: int | None = None,
        *,
        slots: int | None = None,
        cache_bytes: int = 0,
        max_draft: int = 0,
    ) -> None:
        limits = backend.manifest.limits
        assert limits.max_length and limits.max_chunk
        self.backend, self.max_length, self.max_chunk = backend, limits.max_length, limits.max_chunk
        if state_bytes is not None and backend.manifest.state:
            slots = slots_within(backend, state_bytes, max_draft)
            if not slots:
                least = StateBuffers(backend, 1, max_draft).size
                raise InputError(f"state_bytes is {state_bytes}, but one sequence needs {least}")
        self.max_slots = slots or limits.max_batch
        while True:
            self.buffers = StateBuffers(backend, self.max_slots, max_draft)
            try:
                self._buffer = self.buffers.reserve(cache_bytes)
                break
            except BackendError as error:
                if slots or self.max_slots == 1:
                    raise
                self.max_slots //= 2
                _log.warning("trying %d sequences at a time: %s", self.max_slots, error)
        self._slots: list[weakref.ref[Slot]] = []
        self._occupant = partial(_occupant, self._slots)
        self._step = (
            PackedStep(backend, self.buffers) if backend.packed else DenseStep(backend, self.buffers, self._occupant)
        )
        self._closed = False
        self._encoded = weakref.WeakKeyDictionary[Features, Outputs]()

    @property
    def in_use(self) -> int:
        return sum(self._occupant(index) is not None for index in range(len(self._slots)))

    def acquire(self, source: Source | None = None) -> Slot:
        """The lowest free slot, as a new sequence. An encoder-decoder's `source` is encoded here, once."""
        encoded = self._encode(source) if source else {}
        slot, memory = self._take(next((x.shape[2] for x in encoded.values()), 0)), self.backend.memory
        for state in self.buffers.sources:
            memory.upload(state.used(slot), state.stored(np.stack([encoded[x.name][0] for x in state.specs])))
        return self._register(slot)

    def _encode(self, source: Source) -> Outputs:
        """The last features are remembered while they live, as several sequences in a row often share them."""
        if isinstance(source, Features) and source in self._encoded:
            return self._encoded[source]
        found = self.backend.run("encoder", encoder_inputs(source))
        encoded = {x.name: found[x.name] for state in self.buffers.sources for x in state.specs}
        if isinstance(source, Features):
            self._encoded = weakref.WeakKeyDictionary({source: {name: x.copy() for name, x in encoded.items()}})
        return encoded

    def fork(self, parent: Slot, at: Bookmark | None = None) -> Slot:
        """Another slot, with a copy of the rows that `parent` uses, or that it used `at` a place that it has passed."""
        slot = self._take(parent.source_length)
        source = parent if at is None else replace(parent, mark=Mark(at.length, 0))
        self.copy(slot, source)
        for state in self.buffers.sources:
            self.backend.memory.copy(state.used(slot), state.used(parent))
        if at is not None:
            self.rewind(slot, at)
        return self._register(slot)

    def copy(self, slot: Slot, source: Slot, start: int = 0) -> None:
        """Makes `slot` the same sequence as `source`. Their first `start` tokens and their source are alike already."""
        slot.mark = Mark(source.length, 0)
        for state in self.buffers.all:
            if state not in self.buffers.sources:
                self.backend.memory.copy(state.used(slot, start), state.used(source, start))

    def bookmark(self, slot: Slot) -> Bookmark:
        download = self.backend.memory.download
        return Bookmark(slot, slot.length, [download(state.used(slot)) for state in self.buffers.whole])

    def rewind(self, slot: Slot, to: Bookmark) -> None:
        """Takes back what `slot` was fed since. It copies no K/V."""
        plane = 0 if slot.mark.plane else 1
        for state, saved in zip(self.buffers.whole, to.whole, strict=True):
            self.backend.memory.upload(state.rows(slot.index, plane), saved)
        slot.mark = Mark(to.length, plane)

    def release(self, slot: Slot) -> None:
        """Safe from any thread. It touches no memory, so the neighbours' next step is a usual one."""
        slot.closed = True

    def run(self, feeds: list[Feed]) -> None:
        """Fills in each feed's `outputs` and `end`. Only a feed that runs alone may be longer than `max_chunk`.

        A step that is not committed before the next one has been rewound.
        """
        self._require_open()
        if len(feeds[0].tokens) > self.max_chunk:
            self._run_in_chunks(*feeds)
            return
        self._step.run(feeds)
        for feed in feeds:
            if len(feed.targets) and not self.backend.shortlists:
                logits = feed.outputs["logits"]
                chosen = logits[np.arange(feed.wanted), list(feed.targets)]
                feed.logprobs = (chosen - log_sum_exp(logits)[:, 0]).astype(np.float32)

    def commit(self, feed: Feed, rejected: int = 0) -> None:
        """Makes a step the sequence's state, but for the last `rejected` tokens of its draft.

        Where some state cannot take tokens back, a rejection rewinds the whole step.
        """
        assert feed.end is not None and rejected <= feed.draft
        length, plane, start = feed.end
        if not rejected or self.buffers.takes_back:
            feed.slot.mark = Mark(length - rejected, plane, max(start - rejected, 0)) if rejected else feed.end

    def step(
        self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], counts: Sequence[int] | None = None
    ) -> list[Outputs]:
        """Runs and commits. Returns each slot's outputs, with "logits" for its last `counts` tokens, or one."""
        feeds = [Feed(*row) for row in zip(slots, tokens, counts or [1] * len(slots), strict=True)]
        for feed in feeds:
            self.check_room(feed.slot, len(feed.tokens))
        if feeds:
            self.run(feeds)
        for feed in feeds:
            self.commit(feed)
        return [feed.outputs | {"logits": feed.outputs["logits"].copy()} for feed in feeds]

    def check_room(self, slot: Slot, count: int) -> None:
        if slot.mark.length + count > self.max_length:
            raise InputError(
                f"the sequence would have {slot.length + count} tokens, but this bundle takes at most "
                f"{self.max_length}; shorten it, or export with a larger --max-length if the model allows"
            )

    def snapshot_bytes(self, slot: Slot, start: int) -> int:
        return sum(state.used(slot, start).size for state in self.buffers.all)

    def save(self, slot: Slot, start: int, offset: int) -> Snapshot:
        snapshot = Snapshot(start, slot.length, offset)
        for view, saved in self._beside(slot, snapshot):
            self.backend.memory.copy(saved, view)
        return snapshot

    def restore(self, slot: Slot, snapshot: Snapshot) -> None:
        """Puts `slot` where the snapshot ended. It must hold the tokens before the snapshot's start."""
        restored = Slot(slot.index, slot.source_length, Mark(snapshot.stop, 0 if slot.mark.plane else 1))
        for view, saved in self._beside(restored, snapshot):
            self.backend.memory.copy(view, saved)
        slot.mark = restored.mark

    def read(self, slot: Slot, updates: Sequence[str]) -> dict[str, np.ndarray]:
        """The slot's state of these kinds, as float32 [tokens, channels], for the parity gate."""
        found: dict[str, np.ndarray] = {}
        for state in (state for state in self.buffers.all if state.specs[0].update in updates):
            tensors = state.by_token(self.backend.memory.download(state.used(slot)))[:, : state.length(slot)]
            found |= {spec.name: rows for spec, rows in zip(state.specs, tensors, strict=True)}
        return found

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.backend.forget()
            self.backend.memory.free(self._buffer)

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("the model is closed; load it again")

    def _take(self, source_length: int) -> Slot:
        """The lowest free slot, at its initial state. It stays free until it is registered."""
        self._require_open()
        index = next((index for index in range(self.max_slots) if self._occupant(index) is None), None)
        if index is None:
            raise InputError(
                f"all {self.max_slots} sequence slots are in use; close one, or load with more state_bytes"
            )
        for state in self.buffers.all:
            state.clear(self.backend, index)
        return Slot(index, source_length, Mark(0, 0))

    def _register(self, slot: Slot) -> Slot:
        self._slots[slot.index : slot.index + 1] = [weakref.ref(slot)]
        return slot

    def _run_in_chunks(self, feed: Feed) -> None:
        """The sequence's own whole state is parked, while a stand-in for it goes ahead."""
        slot, unwanted = feed.slot, len(feed.tokens) - feed.wanted
        if slot.mark.plane != PARKED:
            self.buffers.move(slot, PARKED)
        ahead = Slot(slot.index, slot.source_length, slot.mark)
        logits = np.empty((feed.wanted * (feed.top is None), self.backend.manifest.vocab_size), np.float32)
        rows, logprobs = list[Row](), np.empty(len(feed.targets), np.float32)
        for start in range(0, len(feed.tokens), self.max_chunk):
            tokens = feed.tokens[start : start + self.max_chunk]
            reached = start + len(tokens) - unwanted
            chunk = Feed(ahead, tokens, max(1, min(len(tokens), reached)), top=0, banned=feed.banned)
            part = slice(reached - chunk.wanted, reached)
            if reached > 0:
                chunk.top, chunk.targets = feed.top, feed.targets[part]
            self.run([chunk])
            self.commit(chunk)
            if chunk.top is None:
                logits[part] = chunk.outputs["logits"]
            elif chunk.top:
                rows += [row.copy() for row in chunk.rows]
            if chunk.logprobs is not None:
                logprobs[part] = chunk.logprobs
        feed.outputs = {"logits": logits} if feed.top is None else {}
        feed.shortlists, feed.logprobs, feed.end = rows, logprobs if len(logprobs) else None, ahead.mark

    def _beside(self, slot: Slot, snapshot: Snapshot) -> Iterator[tuple[View, View]]:
        """Each of the slot's views, and its place in the snapshot."""
        offset = self.buffers.size + snapshot.offset
        for state in self.buffers.all:
            view = state.used(slot, snapshot.start)
            yield view, dense(self._buffer, view.shape, offset)
            offset += view.size


def _occupant(slots: list[weakref.ref[Slot]], index: int) -> Slot | None:
    slot = slots[index]() if index < len(slots) else None
    return None if slot is None or slot.closed else slot
