"""A call's small tensors pass through one pinned buffer and its twin on the device, one copy each way."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..lowering.gpu.shortlist import OUTPUTS
from .gpu import Gpu
from .memory import Buffer, aligned

Tensors = Mapping[str, tuple[tuple[int, ...], np.dtype]]
"""Each one's shape and type."""


class Layout(NamedTuple):
    """Valid until the buffers grow."""

    offsets: dict[str, int]
    host: dict[str, np.ndarray]
    returned: list[str]
    """The outputs that come back at each call. Beside a shortlist, the logits do not."""
    input_bytes: int
    returned_bytes: int


class Staging:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._host = self._device = Buffer(0, 0)
        self._busy = False
        self._last: Layout | None = None
        self._fetched: set[tuple[int, int]] = set()

    def settle(self) -> None:
        """Before anything is set up for a call: an interrupted one may still be on the stream."""
        if self._busy:
            self._gpu.synchronise()
            self._busy = False

    def lay_out(self, inputs: Tensors, outputs: Tensors, before_growing: Callable[[], None] = lambda: None) -> Layout:
        kept = {"logits": outputs["logits"]} if {"logits", *OUTPUTS} <= outputs.keys() else {}
        returned = {name: tensor for name, tensor in outputs.items() if name not in kept}
        self._reserve(_size(inputs) + _size(outputs), before_growing)
        layout, offset = Layout({}, {}, list(returned), _size(inputs), _size(returned)), 0
        for name, (shape, dtype) in {**inputs, **returned, **kept}.items():
            layout.offsets[name], layout.host[name] = offset, np.ndarray(shape, dtype, self._host.owner, offset)
            offset += _size({name: (shape, dtype)})
        return layout

    def addresses(self, layout: Layout) -> dict[str, int]:
        return {name: self._device.address + offset for name, offset in layout.offsets.items()}

    def send(self, layout: Layout) -> None:
        self._gpu.transfer(self._device.address, self._host.address, layout.input_bytes)

    def receive(self, layout: Layout) -> None:
        self._download(layout.input_bytes, layout.returned_bytes)

    def call(
        self, layout: Layout, enqueue: Callable[[], object], whole: Sequence[tuple[int, int]] = ()
    ) -> dict[str, np.ndarray]:
        """Enqueues the work, then the copies of the `whole` logits, and waits once for all of it."""
        self._busy, self._last, self._fetched = True, layout, set(whole)
        enqueue()
        for row, count in whole:
            self._download_logits(layout, row, count)
        self.settle()
        return {name: layout.host[name].copy() for name in layout.returned}

    def whole_logits(self, row: int, count: int) -> np.ndarray:
        assert self._last is not None
        if (row, count) not in self._fetched:
            self._busy = True
            self._download_logits(self._last, row, count)
            self.settle()
        return self._last.host["logits"][row, :count].copy()

    def _download_logits(self, layout: Layout, row: int, count: int) -> None:
        by_row, by_token, _ = layout.host["logits"].strides
        self._download(layout.offsets["logits"] + row * by_row, count * by_token)

    def _download(self, offset: int, size: int) -> None:
        self._gpu.transfer(self._host.address + offset, self._device.address + offset, size)

    def _reserve(self, size: int, before_growing: Callable[[], None]) -> None:
        if size > self._device.size:
            before_growing()
            old, self._device, self._last = (self._host, self._device), Buffer(0, 0), None
            for buffer in old:
                self._gpu.free(buffer)
            size = max(1 << (size - 1).bit_length(), 2**20)
            self._host = self._gpu.allocate_pinned(size)
            self._device = self._gpu.allocate(size)


def _size(tensors: Tensors) -> int:
    return sum(aligned(max(1, math.prod(shape) * dtype.itemsize)) for shape, dtype in tensors.values())
