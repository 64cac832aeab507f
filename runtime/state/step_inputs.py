"""A step's small inputs: what each row of the batch is fed, and where it stands."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from ..backends.base import Arrays, Backend

Feed = tuple[int, Sequence[int], int]
"""A row of the batch, its new tokens, and for how many of the last it wants logits."""


class StepInputs:
    """While the shapes stay the same, the arrays are refilled in place, so a back end need not bind them again.

    Each step leaves the processor's caches cold, and every kind of numpy call then costs as much as a small operator.
    """

    def __init__(self, backend: Backend) -> None:
        graph = backend.manifest.graphs["model"]
        self._backend, self._names = backend, {spec.name for spec in graph.inputs}
        self._range = np.arange(graph.axes["window"][1], dtype=np.int64)
        self._sizes = (0, 0, 0)

    def fill(self, feeds: list[Feed], lengths: list[int], sources: list[int], chunk: int, tail: int) -> Arrays:
        """Valid until the next call. An idle row writes K/V just past its length, where the next write goes too."""
        batch = len(lengths)
        if self._sizes != (batch, chunk, tail):
            self._allocate(batch, chunk, tail)
        tokens, select, counts = [0] * (batch * chunk), [0] * (batch * tail), [0] * batch
        for row, ids, wanted in feeds:
            count = counts[row] = len(ids)
            tokens[row * chunk : row * chunk + count] = ids
            select[row * tail : row * tail + wanted] = range(count - wanted, count)
        self._format.pack_into(self._buffer, 0, *tokens, *select, *counts, *lengths, *sources)
        self._set_window("window", max(lengths) + chunk, len(self._range))
        if "source_window" in self._names:
            self._set_window("source_window", max(sources), self._backend.manifest.limits.max_length or 0)
        return self._arrays

    def _allocate(self, batch: int, chunk: int, tail: int) -> None:
        shapes: dict[str, tuple[int, ...]] = {"tokens": (batch, chunk), "select": (batch, tail)}
        shapes |= dict.fromkeys(("counts", "positions", "source_counts"), (batch,))
        self._format = struct.Struct(f"{sum(map(math.prod, shapes.values()))}q")
        self._buffer, self._arrays, offset = bytearray(self._format.size), dict[str, np.ndarray](), 0
        for name, shape in shapes.items():
            if name in self._names:
                self._arrays[name] = np.ndarray(shape, np.int64, self._buffer, offset)
            offset += 8 * math.prod(shape)
        self._sizes = batch, chunk, tail

    def _set_window(self, name: str, size: int, most: int) -> None:
        decoding = self._sizes[1] == 1
        self._arrays[name] = self._range[: min(self._backend.bucket(size, 128), most) if decoding else size]
