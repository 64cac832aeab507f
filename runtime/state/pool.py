"""The one owner of decoding state: a pool of slots, and the step that advances them."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mdha.errors import InputError

from ..backends.base import Arrays, Backend, Bindings
from .buffers import StateBuffer, empty_buffers
from .memory import Buffer, View, dense
from .step_inputs import StepInputs

Outputs = dict[str, np.ndarray]


@dataclass(eq=False)
class Slot:
    """One sequence's state. `index` changes when the pool closes a gap."""

    index: int
    length: int = 0
    source_length: int = 0


@dataclass(eq=False)
class Snapshot:
    """A copy, on the device, of the K/V for tokens `start` to `stop` and the convolution state at `stop`."""

    start: int
    stop: int
    buffer: Buffer


@dataclass(eq=False, slots=True)
class _Row:
    slot: Slot
    tokens: Sequence[int]
    tail: int
    outputs: Outputs


class Pool:
    """Slots in use stay contiguous, so a batch is a plain view of the state and no step copies the cache."""

    def __init__(self, backend: Backend, state_bytes: int | None = None) -> None:
        limits = backend.manifest.limits
        assert limits.max_length and limits.max_chunk
        self.backend, self.lock = backend, threading.RLock()
        self.max_length, self.max_chunk = limits.max_length, limits.max_chunk
        self._banks = empty_buffers(backend)
        self.slot_bytes = sum(bank.slot_bytes * len(bank.specs) for bank in self._banks)
        self.max_slots = limits.max_batch if state_bytes is None else state_bytes // self.slot_bytes
        if self.max_slots < 1:
            self._free_banks(self._banks)
            raise InputError(f"state_bytes is {state_bytes}, but one sequence needs {self.slot_bytes}")
        self._inputs = StepInputs(backend)
        self._slots: list[Slot] = []
        self._released: deque[Slot] = deque()
        self._capacity = 0
        self._staging: dict[StateBuffer, tuple[StateBuffer, StateBuffer]] = {}
        self._bindings: dict[tuple[int, int], Bindings] = {}
        self._swapped: dict[tuple[int, int], Bindings] = {}
        self._closed = False

    @property
    def in_use(self) -> int:
        return len(self._slots) - len(self._released)

    def acquire(self, source: Sequence[int] | None = None) -> Slot:
        """A fresh slot. An encoder-decoder's `source` is encoded here, once."""
        with self.lock:
            self._reap()
            if len(self._slots) == self.max_slots:
                raise InputError(
                    f"all {self.max_slots} sequence slots are in use; close one, or load with more state_bytes"
                )
            encoded = self._encode(source) if source else {}
            if len(self._slots) == self._capacity:
                self._grow(min(self.max_slots, max(1, 2 * self._capacity)))
            slot = Slot(len(self._slots), source_length=len(source or ()))
            for bank in self._banks:
                self._clear(bank, slot.index)
                if bank.update == "constant":
                    data = np.stack([encoded[spec.name][0] for spec in bank.specs]).astype(bank.dtype)
                    self.backend.memory.upload(self._used(bank, slot), data)
            self._slots.append(slot)
            return slot

    def release(self, slot: Slot) -> None:
        """Safe from any thread and from the garbage collector: the next call that holds the lock acts on it."""
        self._released.append(slot)

    def collect(self) -> None:
        """Gives back the memory of released slots now."""
        with self.lock:
            if not self._closed:
                self._reap()

    def step(
        self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]], counts: Sequence[int] | None = None
    ) -> list[Outputs]:
        """Feeds each slot 1 to `max_chunk` valid ids.

        Returns each slot's outputs, with "logits" for its last `counts` tokens (by default one).
        """
        rows = []
        with self.lock:
            self._reap()
            for index, slot in enumerate(slots):
                rows.append(row := _Row(slot, tokens[index], counts[index] if counts else 1, {}))
                assert 0 < row.tail <= len(row.tokens) <= self.max_chunk
                self.check_room(slot, len(row.tokens))
            for group in self._groups(rows) if len(rows) != 1 else [rows]:
                self._call(group)
        return [row.outputs for row in rows]

    def check_room(self, slot: Slot, count: int) -> None:
        if slot.length + count > self.max_length:
            raise InputError(
                f"the sequence would have {slot.length + count} tokens, but this bundle takes at most "
                f"{self.max_length}; shorten it, or export with a larger --max-length if the model allows"
            )

    def save(self, slot: Slot, start: int) -> Snapshot:
        """The caller frees it with `discard`."""
        with self.lock:
            views = self._views(slot, start, slot.length)
            buffer = self.backend.memory.allocate(sum(view.size for view in views))
            for view, saved in _packed(views, buffer):
                self.backend.memory.copy(saved, view)
            return Snapshot(start, slot.length, buffer)

    def restore(self, slot: Slot, snapshot: Snapshot) -> None:
        """Puts `slot` where the snapshot ended. It must hold the tokens before the snapshot's start."""
        with self.lock:
            for view, saved in _packed(self._views(slot, snapshot.start, snapshot.stop), snapshot.buffer):
                self.backend.memory.copy(view, saved)
            slot.length = snapshot.stop

    def discard(self, snapshot: Snapshot) -> None:
        with self.lock:
            self.backend.memory.free(snapshot.buffer)

    def read(self, slot: Slot, updates: Sequence[str]) -> dict[str, np.ndarray]:
        """The slot's state of these kinds, as float32 [tokens, channels], for the parity gate."""
        state = {}
        with self.lock:
            for bank in (bank for bank in self._banks if bank.update in updates):
                data = self.backend.memory.download(self._used(bank, slot)).view(bank.dtype)
                for spec, rows in zip(bank.specs, data.astype(np.float32), strict=True):
                    by_head = rows.reshape(len(rows), -1, bank.shape[-1]).swapaxes(0, 1)
                    state[spec.name] = by_head.reshape(len(by_head), -1)
        return state

    def close(self) -> None:
        with self.lock:
            if not self._closed:
                self._closed = True
                self._drop_bindings()
                self._free_banks(self._banks)

    def _encode(self, source: Sequence[int]) -> Outputs:
        return self.backend.run("encoder", {"source": np.array([source], np.int64)})

    def _views(self, slot: Slot, start: int, stop: int) -> list[View]:
        return [bank.tokens(slot.index, start, stop) for bank in self._banks if bank.update != "constant"]

    def _used(self, bank: StateBuffer, slot: Slot, index: int | None = None) -> View:
        length = slot.source_length if bank.update == "constant" else slot.length
        return bank.tokens(slot.index if index is None else index, 0, length)

    def _clear(self, bank: StateBuffer, index: int) -> None:
        if bank.update != "append" or self.backend.reads_whole_window:
            bank.zero(index)

    def _reap(self) -> None:
        if self._closed:
            raise InputError("the model is closed; load it again")
        while self._released:
            gone = {self._released[i] for i in range(len(self._released))}
            last = self._slots.pop()
            gap = last if last in gone else next(iter(gone))
            self._released.remove(gap)
            for bank in self._banks:
                if gap is not last:
                    self._clear(bank, gap.index)
                    self.backend.memory.copy(self._used(bank, last, gap.index), self._used(bank, last))
                if last.index:  # It gives the pages back. The first slot keeps its own for the next request.
                    bank.zero(last.index)
            if gap is not last:
                self._slots[gap.index], last.index = last, gap.index

    def _grow(self, capacity: int) -> None:
        rows = min(capacity, self.backend.manifest.limits.max_batch)
        made: list[StateBuffer] = []
        try:
            for bank in self._banks:
                made.append(bank.like(capacity))
            for bank in [bank for bank in made if bank.update == "replace"] * 2:
                made.append(bank.like(rows))
        except BaseException:
            self._free_banks(made)
            raise
        banks, spare = made[: len(self._banks)], made[len(self._banks) :]
        for new, old in zip(banks, self._banks, strict=True):
            for slot in self._slots:
                self.backend.memory.copy(self._used(new, slot), self._used(old, slot))
        self._drop_bindings()
        self._free_banks(self._banks)
        self._banks, self._capacity = banks, capacity
        replaced = [bank for bank in banks if bank.update == "replace"]
        self._staging = {bank: (spare[i], spare[len(replaced) + i]) for i, bank in enumerate(replaced)}

    def _drop_bindings(self) -> None:
        self.backend.forget()
        self._bindings.clear()
        self._swapped.clear()
        self._free_banks([bank for pair in self._staging.values() for bank in pair])

    @staticmethod
    def _free_banks(banks: list[StateBuffer]) -> None:
        for bank in banks:
            bank.free()

    def _groups(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Rows that can share a call. Slots between them idle in it."""
        group: list[_Row] = []
        for row in sorted(rows, key=lambda row: row.slot.index):
            if len(row.tokens) > 1 and not self.backend.ragged:
                yield [row]
                continue
            if group and row.slot.index - group[0].slot.index >= self.backend.manifest.limits.max_batch:
                yield group
                group = []
            group.append(row)
        if group:
            yield group

    def _call(self, rows: list[_Row]) -> None:
        first, chunk = rows[0].slot.index, max([len(row.tokens) for row in rows])
        batch = rows[-1].slot.index - first + 1
        if chunk == 1:
            batch = min(self.backend.bucket(batch, 1), self._capacity, self.backend.manifest.limits.max_batch)
            first = min(first, self._capacity - batch)

        memory = self.backend.memory
        for bank, (before, _) in self._staging.items():
            if first * bank.slot_bytes % memory.alignment:
                memory.copy(before.slots(0, batch), bank.slots(first, batch))
        outputs = self.backend.run("model", self._arrays(rows, first, batch, chunk), self._bound(first, batch))

        # Only rows that were fed take the new convolution state, so a failed call changes nothing.
        if len(rows) == self._capacity:  # That is all of it, so the two buffers can just change places.
            for bank, (_, after) in self._staging.items():
                bank.buffer, after.buffer = after.buffer, bank.buffer
            self._bindings, self._swapped = self._swapped, self._bindings
        else:
            together = rows[-1].slot.index - rows[0].slot.index + 1 == len(rows)
            runs = [(rows[0].slot.index, len(rows))] if together else [(row.slot.index, 1) for row in rows]
            for bank, (_, after) in self._staging.items():
                for index, count in runs:
                    memory.copy(bank.slots(index, count), after.slots(index - first, count))
        for row in rows:
            row.slot.length += len(row.tokens)
            for name, array in outputs.items():
                row.outputs[name] = array[row.slot.index - first, : row.tail if name == "logits" else None]

    def _arrays(self, rows: list[_Row], first: int, batch: int, chunk: int) -> Arrays:
        lengths, sources, feeds, tail = [0] * batch, [1] * batch, [], 1
        for slot in self._slots[first : first + batch]:
            lengths[slot.index - first], sources[slot.index - first] = slot.length, slot.source_length
        for row in rows:
            feeds.append((row.slot.index - first, row.tokens, row.tail))
            tail = max(tail, row.tail)
        return self._inputs.fill(feeds, lengths, sources, chunk, tail)

    def _bound(self, first: int, batch: int) -> Bindings:
        if (first, batch) not in self._bindings:
            bindings = self._bindings[first, batch] = Bindings()
            for bank in self._banks:
                source, target = (bank, first), (bank, first)
                if bank in self._staging:
                    before, after = self._staging[bank]
                    target = (after, 0)
                    if first * bank.slot_bytes % self.backend.memory.alignment:
                        source = (before, 0)
                bindings.inputs += source[0].bind(source[1], batch, outputs=False)
                bindings.outputs += target[0].bind(target[1], batch, outputs=True)
        return self._bindings[first, batch]


def _packed(views: list[View], buffer: Buffer) -> Iterator[tuple[View, View]]:
    """Each view that is not empty, beside its place in a snapshot's buffer."""
    offset = 0
    for view in views:
        if view.size:
            yield view, dense(buffer, view.shape, offset)
        offset += view.size
