"""The few things that the state pool asks of a device's memory, and the host's version of them."""

import math
import mmap
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mdha.errors import BackendError

_CACHE_LINE = 64
_MAP_NORESERVE = 0x4000  # Linux's. Without it, a mapping larger than the machine's memory is refused.


@dataclass(eq=False)
class Buffer:
    address: int
    size: int
    owner: Any = None


class View(NamedTuple):
    """Runs of bytes in a buffer, on two axes: `shape` is (outer, inner, bytes in a run)."""

    buffer: Buffer
    offset: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dense(buffer: Buffer, shape: tuple[int, int, int], offset: int = 0) -> View:
    return View(buffer, offset, shape, (shape[1] * shape[2], shape[2]))


def aligned(size: int, alignment: int = 256) -> int:
    return -(-size // alignment) * alignment


class Memory(Protocol):
    """Operations take effect in the order of the calls, and before any later run."""

    alignment: int
    """What the address of a bound tensor must be a multiple of."""

    def allocate(self, size: int) -> Buffer:
        """Zeroed."""

    def free(self, buffer: Buffer) -> None: ...
    def zero(self, buffer: Buffer, offset: int, size: int) -> None: ...
    def copy(self, target: View, source: View) -> None: ...
    def upload(self, target: View, data: np.ndarray) -> None: ...

    def download(self, source: View) -> np.ndarray:
        """New bytes in the view's shape."""


class HostMemory:
    """Large buffers are mapped, so a page costs memory only from its first write until it is zeroed."""

    alignment = 1
    _MAPPED_FROM = 2**20

    def allocate(self, size: int) -> Buffer:
        try:
            if size >= self._MAPPED_FROM and sys.platform == "linux":
                owner: Any = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                spare = np.zeros(size + _CACHE_LINE, np.uint8)
                owner = spare[-spare.ctypes.data % _CACHE_LINE :][:size]
        except (MemoryError, OSError, OverflowError, ValueError):
            raise BackendError(
                f"no room for {size >> 20} MiB of state; lower state_bytes or prefix_cache_bytes"
            ) from None
        return Buffer(np.frombuffer(owner, np.uint8).ctypes.data, size, owner)

    def free(self, buffer: Buffer) -> None:
        buffer.owner = None

    def zero(self, buffer: Buffer, offset: int, size: int) -> None:
        data, end = np.frombuffer(buffer.owner, np.uint8), offset + size
        first, last = aligned(offset, mmap.PAGESIZE), end - end % mmap.PAGESIZE
        if sys.platform == "linux" and isinstance(buffer.owner, mmap.mmap) and first < last:
            buffer.owner.madvise(mmap.MADV_DONTNEED, first, last - first)
            data[offset:first], data[last:end] = 0, 0
        else:
            data[offset:end] = 0

    def copy(self, target: View, source: View) -> None:
        to, data = _array(target), _array(source)
        if np.may_share_memory(to, data):  # They interleave, and numpy would go through a temporary copy.
            for index in range(len(data)):
                to[index] = data[index]
        else:
            to[...] = data

    def upload(self, target: View, data: np.ndarray) -> None:
        _array(target)[...] = data.view(np.uint8).reshape(target.shape)

    def download(self, source: View) -> np.ndarray:
        return _array(source).copy()


def _array(view: View) -> np.ndarray:
    return np.ndarray(view.shape, np.uint8, view.buffer.owner, view.offset, (*view.strides, 1))
