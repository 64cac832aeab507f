"""Large arrays in mapped temporary files, whose pages the system drops and reads again as it needs the room.

The files have no names, so they go with their last array, or with the process however it ends.
"""

import ctypes
import mmap
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from mdha.errors import InputError

LEAST_BYTES = 2**20
_FILE_BYTES = 2**28  # Each mapping holds a descriptor, so arrays share files.


class _File:
    def __init__(self, folder: Path | None, size: int) -> None:
        self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.stream.truncate(size)
        self.size, self.used = size, 0

    def mapped(self, access: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self.stream.fileno(), self.size, access=access), np.uint8)


@dataclass
class _Scratch:
    folder: Path | None = None
    last: Callable[[], np.ndarray | None] = field(default=lambda: None)
    """The mapping that new arrays go to, for as long as any array is in it."""


_scratch = ContextVar[_Scratch | None]("scratch", default=None)
_files: dict[int, _File] = {}
"""By the address of their shared mapping."""


@contextmanager
def scratch_in(folder: Path | None) -> Iterator[None]:
    """Within the block, `spilled` writes there, or else to the system's temporary folder."""
    token = _scratch.set(_Scratch(folder))
    try:
        yield
    finally:
        _scratch.reset(token)


def spilled(array: np.ndarray) -> np.ndarray:
    """The same values in a file. The array itself if it is small or there already, or outside `scratch_in`."""
    scratch = _scratch.get()
    if scratch is None or array.nbytes < LEAST_BYTES or _place(array):
        return array
    try:
        data = scratch.last()
        if data is None or (file := _files[data.ctypes.data]).used + array.nbytes > file.size:
            file = _File(scratch.folder, max(_FILE_BYTES, array.nbytes))
            data = file.mapped(mmap.ACCESS_WRITE)
            _files[data.ctypes.data], scratch.last = file, weakref.ref(data)
            weakref.finalize(data, _close, data.ctypes.data)
        # On a full disk, a write through the mapping would end the process.
        start = file.stream.seek(file.used)
        file.stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.stream.flush()
    except OSError as error:
        folder = scratch.folder or tempfile.gettempdir()
        raise InputError(f"cannot keep the weights in {folder}: {error.strerror}; free some room there") from None
    file.used += -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    return _within(data, start, array)


def lazy_copier() -> Callable[[np.ndarray], np.ndarray | None]:
    """Gives copies of spilled arrays, and None for any other. A copy takes memory only where it is written to."""
    private = cache(lambda file: file.mapped(mmap.ACCESS_COPY))

    def copy(array: np.ndarray) -> np.ndarray | None:
        place = _place(array) if array.flags.c_contiguous else None
        return place and _within(private(place[0]), place[1], array)

    return copy


def release_memory() -> None:
    """glibc keeps what large arrays have freed, though the next ones, of other sizes, may not fit there."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _place(array: np.ndarray) -> tuple[_File, int] | None:
    offsets = ((file, array.ctypes.data - start) for start, file in list(_files.items()))
    return next(((file, offset) for file, offset in offsets if 0 <= offset < file.size), None)


def _within(data: np.ndarray, start: int, like: np.ndarray) -> np.ndarray:
    return data[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def _close(address: int) -> None:
    _files.pop(address).stream.close()
