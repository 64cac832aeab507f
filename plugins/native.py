"""The optional library of CPU operators, built from `cpu/` at install where there is a C compiler."""

import ctypes
import importlib.util
import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

DOMAIN = "mdha.cpu"
MAX_HEAD_SIZE, _PANEL = 256, 64
_registering = threading.Lock()


@cache
def _library() -> tuple[str | None, Any]:
    spec = importlib.util.find_spec("mdha.plugins._cpu_operators")
    if spec is None or spec.origin is None:
        return None, None
    try:
        return spec.origin, ctypes.CDLL(spec.origin)  # This handle keeps it loaded between sessions.
    except OSError:  # built for another system
        return None, None


def why_unavailable() -> str | None:
    if os.environ.get("MDHA_NATIVE") == "0":
        return "MDHA_NATIVE is 0"
    path, library = _library()
    if path is None:
        return "they were not built at install, which takes a C compiler on x86-64 Linux"
    return None if library.processor_is_supported() else "this processor has no AVX-512 VNNI"


def register(session_options: Any) -> None:
    with _registering:
        session_options.register_custom_ops_library(_library()[0])


class Arena:
    """All of a graph's packed weights in one buffer, on huge pages where the system gives them.

    Decoding reads every weight for every token, and with small pages address translation holds it back.
    """

    def __init__(self) -> None:
        self.size = 0
        self._fills: list[Callable[[np.ndarray], None]] = []

    def reserve(self, inputs: int, columns: int, block: int, bits: int, read: Callable[[], list[np.ndarray]]) -> int:
        """Returns the offset. `read` gives the floats [inputs, columns], or signed codes and their scales."""
        count = -(-columns // _PANEL) * _PANEL * inputs
        start = self.size
        middle = start + count * bits // 8
        end = self.size = middle + (0 if bits == 32 else 4 * count // block)

        def fill(data: np.ndarray) -> None:
            weights, *scales = read()
            if bits == 32:
                _pack(weights, data[start:end].view(np.float32))
            else:
                _pack(_in_fours(weights, bits), data[start:middle].view(np.uint32))
                _pack(scales[0], data[middle:end].view(np.float32))

        self._fills.append(fill)
        return start

    def reserve_floats(self, matrix: np.ndarray) -> int:
        return self.reserve(matrix.shape[0], matrix.shape[1], 0, 32, lambda: [matrix])

    def build(self) -> np.ndarray:
        memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel without transparent huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(memory, np.uint8)
        while self._fills:
            self._fills.pop()(data)
        return data


def _pack(matrix: np.ndarray, target: np.ndarray) -> None:
    """[rows, columns] -> [panels, rows, 64]. The last panel's spare columns stay zero."""
    for index, panel in enumerate(target.reshape(-1, len(matrix), _PANEL)):
        columns = matrix[:, index * _PANEL : (index + 1) * _PANEL]
        panel[:, : columns.shape[1]] = columns


def _in_fours(codes: np.ndarray, bits: int) -> np.ndarray:
    """One 32-bit word for each column and each 4 inputs, or with 4 bits 8 inputs, as `kernels.h` describes."""
    middle = 1 << (bits - 1)
    unsigned = (codes.view(np.uint8) ^ middle) & (2 * middle - 1)
    fours = unsigned.reshape(-1, 8 // bits, 4, codes.shape[1])
    fours = fours[:, 0] if bits == 8 else fours[:, 0] | (fours[:, 1] << 4)
    words = np.empty((len(fours), codes.shape[1], 4), np.uint8)
    for index in range(4):  # Several times faster than one transposed copy.
        words[..., index] = fours[:, index]
    return words.view(np.uint32)[..., 0]
