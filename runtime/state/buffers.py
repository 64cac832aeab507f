"""Where each slot's state lies in a device's memory. All of it is one allocation, and nothing in it ever moves."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from ..backends.base import Backend, Bound
from ..backends.memory import Buffer, View, aligned
from ..bundle.manifest import StateSpec
from .slots import PARKED, Mark, Slot

STAGED_IN, STAGED_OUT = PARKED + 1, PARKED + 2
"""Two more planes, where a device cannot bind a span of slots at its own address."""
_MOST_SLOTS = 2**24


class StateBuffer(ABC):
    """State tensors of one shape and kind, [tensor, plane, slot, ...], so that one copy serves all."""

    takes_back = False
    """Whether a step's last tokens can be taken out of it again. If not, a rejected draft rewinds the whole step."""
    planes, tile, _spare_rows, _spare_slots = 1, 1, 0, 0

    def __init__(self, specs: list[StateSpec], backend: Backend, slots: int, max_draft: int, offset: int) -> None:
        self.specs, self.dtype, self.shape = specs, backend.state_dtype(specs[0]), tuple(specs[0].shape)
        self.buffer, self._offset, self._row_bytes = Buffer(0, 0), offset, self.shape[-1] * self.dtype.itemsize
        self._choose_layout(backend, max_draft)
        self._plane_bytes = aligned(slots * self.slot_bytes, backend.memory.alignment)
        self._pitch = aligned(self.planes * self._plane_bytes + self.slot_bytes * self._spare_slots)
        self.end = offset + len(specs) * self._pitch

    @abstractmethod
    def _choose_layout(self, backend: Backend, max_draft: int) -> None: ...

    @abstractmethod
    def used(self, slot: Slot, start: int = 0) -> View:
        """What is state in `slot`, leaving out the K/V of the tokens before `start`."""

    @abstractmethod
    def clear(self, backend: Backend, index: int) -> None:
        """Readies a slot for a new sequence."""

    @property
    def slot_bytes(self) -> int:
        return math.prod(self._bound_shape) * self.dtype.itemsize

    @property
    def _bound_shape(self) -> tuple[int, ...]:
        return self.shape[0] + self._spare_rows, *self.shape[1:]

    def length(self, slot: Slot) -> int | None:
        """How many of the rows of `used` are the sequence's, if not all."""
        return None

    def by_token(self, data: np.ndarray) -> np.ndarray:
        """The bytes of a view as float32 [tensor, rows, channels], with the heads side by side."""
        (tensors, heads, size), channels = data.shape, self.shape[-1]
        rows = size // self._row_bytes
        tiles = data.view(self.dtype).reshape(tensors, heads, rows // self.tile, channels, self.tile)
        return tiles.transpose(0, 2, 4, 1, 3).reshape(tensors, rows, heads * channels).astype(np.float32)

    def bind(self, first: int, count: int, plane: int = 0, outputs: bool = False) -> list[Bound]:
        start = self.buffer.address + self._at(first, plane)
        names = [spec.output if outputs else spec.name for spec in self.specs]
        return [
            Bound(name, start + index * self._pitch, (count, *self._bound_shape), self.dtype)
            for index, name in enumerate(names)
            if name is not None
        ]

    def _at(self, index: int, plane: int = 0) -> int:
        return self._offset + plane * self._plane_bytes + index * self.slot_bytes


class KVCache(StateBuffer):
    """Written in place. What lies past a sequence's length is no state, so any of its last tokens can go."""

    takes_back = True

    def _choose_layout(self, backend: Backend, max_draft: int) -> None:
        self.tile = backend.key_tile if self.specs[0].name in backend.tiled else 1

    def length(self, slot: Slot) -> int:
        return slot.length

    def used(self, slot: Slot, start: int = 0) -> View:
        """Widened to whole tiles."""
        heads, capacity, _ = self.shape
        start, stop = start - start % self.tile, aligned(self.length(slot), self.tile)
        shape = (len(self.specs), heads, (stop - start) * self._row_bytes)
        strides = (self._pitch, capacity * self._row_bytes)
        return View(self.buffer, self._at(slot.index) + start * self._row_bytes, shape, strides)

    def clear(self, backend: Backend, index: int) -> None:
        if backend.reads_whole_window:
            self._zero(backend, index)

    def _zero(self, backend: Backend, index: int) -> None:
        for offset in range(self._at(index), self.end, self._pitch):
            backend.memory.zero(self.buffer, offset, self.slot_bytes)


class SourceCache(KVCache):
    """An encoder's K/V, written once for each sequence."""

    def length(self, slot: Slot) -> int:
        return slot.source_length

    def clear(self, backend: Backend, index: int) -> None:
        if backend.reads_whole_window or not backend.packed:
            self._zero(backend, index)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """K/V [tensor, heads, tokens, size] in the order and type that `used` holds them."""
        values = np.pad(values.astype(self.dtype), [(0, 0), (0, 0), (0, -values.shape[2] % self.tile), (0, 0)])
        return np.ascontiguousarray(values.reshape(*values.shape[:2], -1, self.tile, self.shape[-1]).swapaxes(3, 4))


class WholeState(StateBuffer):
    """A step reads it from one plane and writes it to another. One more slot after them holds its initial value.

    As it stands this is a recurrent layer's, which holds no trace of any single token.
    """

    _spare_slots = 1

    def _choose_layout(self, backend: Backend, max_draft: int) -> None:
        self.staged = self.slot_bytes % backend.memory.alignment > 0
        self.planes = 1 + (STAGED_OUT if self.staged else PARKED)

    def used(self, slot: Slot, start: int = 0) -> View:
        return self.rows(slot.index, slot.mark.plane)

    def clear(self, backend: Backend, index: int) -> None:
        """An idle row of a dense step reads either plane, and must not find an old NaN there."""
        for plane in range(1 if backend.packed else PARKED):
            backend.memory.copy(self.rows(index, plane), self.initial())

    def slots(self, first: int, count: int, plane: int = 0) -> View:
        """Whole neighbouring slots."""
        return self._run(self._at(first, plane), count * self.slot_bytes)

    def rows(self, index: int, plane: int, start: int = 0) -> View:
        return self._run(self._at(index, plane) + start * self._row_bytes, self.shape[0] * self._row_bytes)

    def initial(self) -> View:
        return self.rows(0, self.planes)

    def _run(self, offset: int, size: int) -> View:
        return View(self.buffer, offset, (len(self.specs), 1, size), (self._pitch, size))


class ConvolutionState(WholeState):
    """The last few tokens' rows. A packed step keeps those before a draft too, in spare rows in front."""

    def _choose_layout(self, backend: Backend, max_draft: int) -> None:
        self.takes_back, self._spare_rows = backend.packed, max_draft * backend.packed
        super()._choose_layout(backend, max_draft)

    def used(self, slot: Slot, start: int = 0) -> View:
        return self.rows(slot.index, slot.mark.plane, slot.mark.start)


_KINDS: dict[str, type[StateBuffer]] = {
    "append": KVCache,
    "constant": SourceCache,
    "replace": ConvolutionState,
    "recur": WholeState,
}


class StateBuffers:
    """The layout of `slots` slots. `reserve` takes the memory."""

    def __init__(self, backend: Backend, slots: int, max_draft: int) -> None:
        groups: dict[object, list[StateSpec]] = defaultdict(list)
        for spec in backend.manifest.state:
            groups[spec.update, backend.state_dtype(spec), spec.name in backend.tiled, *spec.shape].append(spec)
        self.slots, self.memory, self.size = slots, backend.memory, 0
        self.all: list[StateBuffer] = []
        for specs in groups.values():
            self.all.append(_KINDS[specs[0].update](specs, backend, slots, max_draft, self.size))
            self.size = self.all[-1].end
        self.whole = [state for state in self.all if isinstance(state, WholeState)]
        self.sources = [state for state in self.all if isinstance(state, SourceCache)]
        self.takes_back = all(state.takes_back for state in self.all)

    def reserve(self, extra_bytes: int) -> Buffer:
        """The `extra_bytes` come after `size`."""
        buffer = self.memory.allocate(self.size + extra_bytes)
        for state in self.all:
            state.buffer = buffer
        for state in self.whole:
            initial = [np.broadcast_to(spec.initial, state.shape) for spec in state.specs]
            self.memory.upload(state.initial(), np.ascontiguousarray(np.stack(initial), state.dtype))
        return buffer

    def move(self, slot: Slot, plane: int) -> None:
        """Copies the whole state to another of the slot's planes. The sequence stays what it is."""
        for state in self.whole:
            self.memory.copy(state.rows(slot.index, plane), state.used(slot))
        slot.mark = Mark(slot.length, plane)


def slots_within(backend: Backend, budget: int, max_draft: int) -> int:
    return bisect_right(range(1, _MOST_SLOTS), budget, key=lambda n: StateBuffers(backend, n, max_draft).size)
