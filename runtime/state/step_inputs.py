"""A dense step's small inputs: what each row of the batch is fed, and where it stands."""

import math
import struct
from typing import NamedTuple

import numpy as np

from ..backends.base import Arrays, Backend
from ..backends.memory import aligned
from .slots import Feed


class _Filled(NamedTuple):
    sizes: tuple[int, int, int]
    format: struct.Struct
    buffer: bytearray
    arrays: dict[str, np.ndarray]


class StepInputs:
    """While the shapes stay the same, the arrays are refilled in place, so a back end need not bind them again.

    Each step leaves the processor's caches cold, and every kind of numpy call then costs as much as a small operator.
    """

    def __init__(self, backend: Backend) -> None:
        graph = backend.manifest.graphs["model"]
        self._backend, self._names = backend, {spec.name for spec in graph.inputs}
        self._names |= {"targets"} if backend.shortlists else set()
        self._most = {axis: most for axis, (_, most) in graph.axes.items()}
        self._range = np.arange(max(self._most.values()), dtype=np.int64)
        self._filled = self._allocate(1, 1, 1)

    def fill(self, feeds: list[Feed], first: int, lengths: list[int], sources: list[int]) -> Arrays:
        """Valid until the next call. An idle row writes K/V just past its length, where the next write goes too."""
        batch, chunk, tail = len(lengths), 1, 1
        for feed in feeds:
            chunk, tail = max(chunk, len(feed.tokens)), max(tail, feed.wanted)
        if self._filled.sizes != (batch, chunk, tail):
            self._filled = self._allocate(batch, chunk, tail)
        _, packing, buffer, arrays = self._filled
        tokens, select, counts = [0] * (batch * chunk), [0] * (batch * tail), [0] * batch
        targets = select.copy()
        for feed in feeds:
            row = feed.slot.index - first
            count = counts[row] = len(feed.tokens)
            tokens[row * chunk : row * chunk + count] = feed.tokens
            select[row * tail : row * tail + feed.wanted] = range(count - feed.wanted, count)
            targets[row * tail : row * tail + len(feed.targets)] = feed.targets
        packing.pack_into(buffer, 0, *tokens, *select, *targets, *counts, *lengths, *sources)
        if "window" in self._names:
            arrays["window"] = self._window("window", max(lengths) + chunk, chunk)
        if "source_window" in self._names:
            arrays["source_window"] = self._window("source_length", max(sources), chunk)
        return arrays

    def _allocate(self, batch: int, chunk: int, tail: int) -> _Filled:
        shapes: dict[str, tuple[int, ...]] = {
            "tokens": (batch, chunk),
            "select": (batch, tail),
            "targets": (batch, tail),
        }
        shapes |= dict.fromkeys(("counts", "positions", "source_counts"), (batch,))
        packing = struct.Struct(f"{sum(map(math.prod, shapes.values()))}q")
        buffer, arrays, offset = bytearray(packing.size), dict[str, np.ndarray](), 0
        for name, shape in shapes.items():
            if name in self._names:
                arrays[name] = np.ndarray(shape, np.int64, buffer, offset)
            offset += 8 * math.prod(shape)
        return _Filled((batch, chunk, tail), packing, buffer, arrays)

    def _window(self, axis: str, size: int, chunk: int) -> np.ndarray:
        size = aligned(self._backend.bucket(size, 128) if chunk == 1 else size, self._backend.window_multiple)
        return self._range[: min(size, self._most[axis])]
