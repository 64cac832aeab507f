"""The optional library of CPU operators, built from `cpu/` at install where there is a C compiler."""

import ctypes
import importlib.util
import os
import threading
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


def pack_weights(codes: np.ndarray, scales: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Signed codes [inputs, outputs] and scales [blocks, outputs], as `kernels.h` lays them out."""
    if short := -codes.shape[1] % _PANEL:
        codes, scales = (np.pad(array, ((0, 0), (0, short))) for array in (codes, scales))
    middle, panels = 1 << (bits - 1), codes.shape[1] // _PANEL
    unsigned = (codes.view(np.uint8) ^ middle) & (2 * middle - 1)
    fours = unsigned.reshape(-1, 8 // bits, 4, panels, _PANEL)
    fours = fours[:, 0] if bits == 8 else fours[:, 0] | (fours[:, 1] << 4)
    packed = np.empty((panels, len(fours), _PANEL, 4), np.uint8)
    for index in range(4):  # Several times faster than one transposed copy.
        packed[..., index] = fours[:, index].swapaxes(0, 1)
    return packed, np.ascontiguousarray(scales.reshape(-1, panels, _PANEL).swapaxes(0, 1))
