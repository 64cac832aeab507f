"""The optional library of CPU kernels, built from `cpu/` at install where there is a C compiler."""

import ctypes
import importlib.util
import os
import threading
from functools import cache
from typing import Any

from mdha.errors import InputError

DOMAIN = "mdha.cpu"
KEY_TILE, MAX_HEAD_SIZE, MAX_KEY_SIZE = 16, 256, 1024
SETS = {"avx2": "AVX2", "avx-vnni": "AVX-VNNI", "avx512": "AVX-512", "avx512-vnni": "AVX-512 VNNI"}
"""The instruction sets by their names in MDHA_NATIVE, in the library's order, which ends with the fastest."""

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


def supported_sets() -> list[str]:
    """Those that this processor runs."""
    path, library = _library()
    found = library.supported_sets() if path else 0
    return [name for bit, name in enumerate(SETS) if found >> bit & 1]


def chosen_set() -> str | None:
    """The instruction set to use, or None for onnxruntime's kernels."""
    typed = os.environ.get("MDHA_NATIVE", "")
    asked, supported = typed.strip().lower().replace("_", "-"), supported_sets()
    if asked == "0":
        return None
    if asked in ("", "1"):
        return supported[-1] if supported else None
    if asked not in SETS:
        raise InputError(f"MDHA_NATIVE is {typed!r}; unset it, or choose 0, {', '.join(SETS)}")
    if asked not in supported:
        cause = f"this processor has no {SETS[asked]}" if _library()[0] else _NOT_BUILT
        raise InputError(f"MDHA_NATIVE is {typed!r}, but {cause}; unset it, or choose {', '.join(['0', *supported])}")
    return asked


_NOT_BUILT = "mdha's kernels were not built at install, which takes a C compiler on x86-64 Linux"


def why_unavailable() -> str | None:
    if chosen_set():
        return None
    if os.environ.get("MDHA_NATIVE", "").strip() == "0":
        return "MDHA_NATIVE is 0"
    return "this processor has no AVX2" if _library()[0] else _NOT_BUILT


def register(session_options: Any) -> None:
    with _registering:
        session_options.register_custom_ops_library(_library()[0])
