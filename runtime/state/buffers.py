"""Where each slot's state lies in a device's memory. All of it is one allocation, and nothing in it ever moves."""

import math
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


class StateBuffer:
    """State tensors of one shape and kind, [tensor, plane, slot, ...], so that one copy serves all.

    Only convolution state has several planes. One more slot after them holds its initial value.
    """

    def __init__(self, specs: list[StateSpec], backend: Backend, slots: int, spare_rows: int, offset: int) -> None:
        self.specs, self.update, self.dtype = specs, specs[0].update, backend.state_dtype(specs[0])
        self.buffer, self._offset = Buffer(0, 0), offset
        self.shape, self._row_bytes = tuple(specs[0].shape), specs[0].shape[-1] * self.dtype.itemsize
        self.tile = backend.key_tile if specs[0].name in backend.tiled else 1
        replaced = self.update == "replace"
        self._bound_shape = (self.shape[0] + spare_rows, *self.shape[1:]) if replaced else self.shape
        self.slot_bytes = math.prod(self._bound_shape) * self.dtype.itemsize
        self.staged = replaced and self.slot_bytes % backend.memory.alignment > 0
        self.planes = 1 + (STAGED_OUT if self.staged else PARKED) * replaced
        self._plane_bytes = aligned(slots * self.slot_bytes, backend.memory.alignment)
        self._pitch = aligned(self.planes * self._plane_bytes + self.slot_bytes * replaced)
        self.end = offset + len(specs) * self._pitch

    def slots(self, first: int, count: int, plane: int = 0) -> View:
        """Whole neighbouring slots."""
        return self._run(self._at(first, plane), count * self.slot_bytes)

    def rows(self, index: int, plane: int, start: int = 0) -> View:
        """One slot's convolution state."""
        return self._run(self._at(index, plane) + start * self._row_bytes, self.shape[0] * self._row_bytes)

    def initial(self) -> View:
        return self.rows(0, self.planes)

    def tokens(self, index: int, start: int, stop: int) -> View:
        """One slot's K/V for a range of tokens, widened to whole tiles."""
        heads, capacity, _ = self.shape
        start, stop = start - start % self.tile, aligned(stop, self.tile)
        shape = (len(self.specs), heads, (stop - start) * self._row_bytes)
        strides = (self._pitch, capacity * self._row_bytes)
        return View(self.buffer, self._at(index) + start * self._row_bytes, shape, strides)

    def used(self, slot: Slot, start: int = 0) -> View:
        """What is state in `slot`, leaving out the K/V of the tokens before `start`."""
        if self.update == "replace":
            return self.rows(slot.index, slot.mark.plane, slot.mark.start)
        return self.tokens(slot.index, start, slot.source_length if self.update == "constant" else slot.length)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """K/V [tensor, heads, tokens, size] in the order and type that `tokens` holds them."""
        values = np.pad(values.astype(self.dtype), [(0, 0), (0, 0), (0, -values.shape[2] % self.tile), (0, 0)])
        return np.ascontiguousarray(values.reshape(*values.shape[:2], -1, self.tile, self.shape[-1]).swapaxes(3, 4))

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

    def offsets(self, index: int) -> range:
        """Of one slot, in each tensor."""
        return range(self._at(index), self.end, self._pitch)

    def _at(self, index: int, plane: int = 0) -> int:
        return self._offset + plane * self._plane_bytes + index * self.slot_bytes

    def _run(self, offset: int, size: int) -> View:
        return View(self.buffer, offset, (len(self.specs), 1, size), (self._pitch, size))


class StateBuffers:
    """The layout of `slots` slots. `reserve` takes the memory."""

    def __init__(self, backend: Backend, slots: int, spare_rows: int) -> None:
        groups: dict[object, list[StateSpec]] = defaultdict(list)
        for spec in backend.manifest.state:
            groups[spec.update, backend.state_dtype(spec), spec.name in backend.tiled, *spec.shape].append(spec)
        self.slots, self.memory, self.size = slots, backend.memory, 0
        self.all: list[StateBuffer] = []
        for specs in groups.values():
            self.all.append(StateBuffer(specs, backend, slots, spare_rows, self.size))
            self.size = self.all[-1].end
        self.convolutions = [state for state in self.all if state.update == "replace"]

    def reserve(self, extra_bytes: int) -> Buffer:
        """The `extra_bytes` come after `size`."""
        buffer = self.memory.allocate(self.size + extra_bytes)
        for state in self.all:
            state.buffer = buffer
        for state in self.convolutions:
            initial = [np.broadcast_to(spec.initial, state.shape) for spec in state.specs]
            self.memory.upload(state.initial(), np.ascontiguousarray(np.stack(initial), state.dtype))
        return buffer

    def move(self, slot: Slot, plane: int) -> None:
        """Copies the convolution state to another of the slot's planes. The sequence stays what it is."""
        for state in self.convolutions:
            self.memory.copy(state.rows(slot.index, plane), state.used(slot))
        slot.mark = Mark(slot.length, plane)


def slots_within(backend: Backend, budget: int, spare_rows: int) -> int:
    return bisect_right(range(1, _MOST_SLOTS), budget, key=lambda n: StateBuffers(backend, n, spare_rows).size)
