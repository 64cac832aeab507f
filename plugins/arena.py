"""Packing weights for the CPU kernels, in the layout that `cpu/tasks.h` describes."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

PANEL, _LANES, _LINE = 64, 16, 64
_CODES_AT_ONCE = 2**21


class Matrix(NamedTuple):
    """Where a packed matrix lies, and how."""

    offset: int
    columns: int
    inputs: int
    group: int = 0
    bits: int = 32
    half_scales: bool = False

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group)

    @property
    def padded_group(self) -> int:
        return -(-self.group // _LANES) * _LANES

    @property
    def numbers(self) -> tuple[int, ...]:
        """How a step describes it."""
        return self.inputs, self.group, self.bits, self.half_scales

    @property
    def quantized_width(self) -> int:
        """The 32-bit words in a row of inputs that is quantised for it."""
        return self.groups * (self.padded_group // 4 + 2)


class Arena:
    """All of a graph's packed weights in one buffer, on huge pages where the system gives them.

    Decoding reads every weight for every token, and with small pages address translation holds it back.
    """

    def __init__(self) -> None:
        self.size = 0
        self._fills: list[tuple[slice, Callable[[np.ndarray], None]]] = []

    def add(self, array: np.ndarray) -> int:
        """Returns the offset."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return self._reserve(data.size, lambda target: np.copyto(target, data))

    def add_floats(self, inputs: int, columns: int, read: Callable[[], np.ndarray], bits: int = 32) -> Matrix:
        """`read` gives [inputs, columns], when the arena is built."""

        def fill(target: np.ndarray) -> None:
            _pack(read(), target.view(f"float{bits}").reshape(-1, inputs, PANEL))

        return Matrix(self._reserve(-(-columns // PANEL) * PANEL * inputs * bits // 8, fill), columns, inputs, 0, bits)

    def add_integers(
        self, inputs: int, group: int, bits: int, read: Callable[[], np.ndarray], read_scales: Callable[[], np.ndarray]
    ) -> Matrix:
        """`read` gives signed codes [inputs, columns], and `read_scales` [groups, columns]."""
        scales = read_scales()
        with np.errstate(over="ignore"):
            halves = np.array_equal(scales.astype(np.float16), scales)
        matrix = Matrix(self.size, scales.shape[1], inputs, group, bits, halves)
        panels, scale_type = -(-matrix.columns // PANEL), np.dtype(np.float16 if halves else np.float32)
        middle, words = PANEL * scale_type.itemsize, matrix.padded_group * bits // 32

        def fill(target: np.ndarray) -> None:
            groups = target.reshape(panels, matrix.groups, -1)
            _pack(read_scales(), groups[..., :middle].view(scale_type))
            codes = groups[..., middle:].view(np.uint32).reshape(panels, matrix.groups, words, PANEL)
            whole, step = read(), max(1, _CODES_AT_ONCE // (inputs * PANEL))
            for first in range(0, panels, step):
                fours = _in_fours(whole[:, first * PANEL : (first + step) * PANEL], matrix)
                _pack(fours.reshape(matrix.groups, words, -1), codes[first : first + step])

        self._reserve(panels * matrix.groups * (middle + words * 4 * PANEL), fill)
        return matrix

    def _reserve(self, size: int, fill: Callable[[np.ndarray], None]) -> int:
        start = self.size
        self._fills.append((slice(start, start + size), fill))
        self.size += -(-size // _LINE) * _LINE
        return start

    def build(self) -> np.ndarray:
        memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel without transparent huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(memory, np.uint8)
        # The largest go first, so that their unpacked copies are gone before most of the arena is in use.
        self._fills.sort(key=lambda entry: entry[0].stop - entry[0].start)
        while self._fills:
            place, fill = self._fills.pop()
            fill(data[place])
        return data


def _pack(matrix: np.ndarray, panels: np.ndarray) -> None:
    """[..., columns] -> [panels, ..., 64]. The last panel's spare columns stay zero."""
    for index, panel in enumerate(panels):
        columns = matrix[..., index * PANEL : (index + 1) * PANEL]
        panel[..., : columns.shape[-1]] = columns


def _in_fours(codes: np.ndarray, matrix: Matrix) -> np.ndarray:
    """One 32-bit word for each column and each 4 inputs, or with 4 bits 8 inputs."""
    middle, columns = 1 << (matrix.bits - 1), codes.shape[1]
    unsigned: np.ndarray = (codes.view(np.uint8) ^ middle) & (2 * middle - 1)
    if matrix.groups * matrix.padded_group > matrix.inputs:
        padded, inputs = np.full((matrix.groups, matrix.padded_group, columns), middle, np.uint8), np.arange(len(codes))
        padded[inputs // matrix.group, inputs % matrix.group] = unsigned
        unsigned = padded
    fours = unsigned.reshape(-1, 8 // matrix.bits, 4, columns)
    fours = fours[:, 0] if matrix.bits == 8 else fours[:, 0] | (fours[:, 1] << 4)
    words = np.empty((len(fours), columns, 4), np.uint8)
    for index in range(4):  # Several times faster than one transposed copy.
        words[..., index] = fours[:, index]
    return words.view(np.uint32)[..., 0]
