"""Where each slot's state lies in a device's memory."""

import math
from collections import defaultdict

import numpy as np

from ..backends.base import Backend, Bound
from ..bundle.manifest import StateSpec
from .memory import Buffer, Memory, View, aligned


class StateBuffer:
    """State tensors of one shape and kind in one buffer, [tensor, slot, ...], so that one copy serves all."""

    def __init__(self, specs: list[StateSpec], dtype: np.dtype, memory: Memory, slots: int) -> None:
        self.specs, self.dtype, self.memory = specs, dtype, memory
        self.shape, self.update = tuple(specs[0].shape), specs[0].update
        self.slot_bytes = math.prod(self.shape) * dtype.itemsize
        self._pitch = aligned(slots * self.slot_bytes)
        self.buffer: Buffer = memory.allocate(len(specs) * self._pitch)

    def like(self, slots: int) -> "StateBuffer":
        return StateBuffer(self.specs, self.dtype, self.memory, slots)

    def slots(self, first: int, count: int) -> View:
        """Whole neighbouring slots."""
        shape = (len(self.specs), 1, count * self.slot_bytes)
        return View(self.buffer, first * self.slot_bytes, shape, (self._pitch, shape[2]))

    def tokens(self, slot: int, start: int, stop: int) -> View:
        """One slot's rows for a range of tokens, or all of it where the state has no token axis."""
        if self.update == "replace":
            return self.slots(slot, 1)
        heads, capacity, size = self.shape
        row = size * self.dtype.itemsize
        shape = (len(self.specs), heads, (stop - start) * row)
        return View(self.buffer, slot * self.slot_bytes + start * row, shape, (self._pitch, capacity * row))

    def zero(self, slot: int) -> None:
        for index in range(len(self.specs)):
            self.memory.zero(self.buffer, index * self._pitch + slot * self.slot_bytes, self.slot_bytes)

    def bind(self, first: int, count: int, outputs: bool) -> list[Bound]:
        start = self.buffer.address + first * self.slot_bytes
        names = [spec.output if outputs else spec.name for spec in self.specs]
        return [
            Bound(name, start + index * self._pitch, (count, *self.shape), self.dtype)
            for index, name in enumerate(names)
            if name is not None
        ]

    def free(self) -> None:
        self.memory.free(self.buffer)


def empty_buffers(backend: Backend) -> list[StateBuffer]:
    groups: dict[object, list[StateSpec]] = defaultdict(list)
    for spec in backend.manifest.state:
        groups[spec.update, spec.dtype, *spec.shape].append(spec)
    return [StateBuffer(specs, backend.state_dtype(specs[0]), backend.memory, 0) for specs in groups.values()]
