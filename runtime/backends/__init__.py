"""Choosing and opening a back end. Each one's library is imported only when it is chosen."""

import logging

from mdha.errors import InputError, UnavailableError

from ..bundle.files import Bundle
from .base import Backend

NAMES = ("tensorrt", "cuda", "cpu")
"""Fastest first."""

_log = logging.getLogger("mdha")


def open_backend(
    bundle: Bundle, name: str, device: int = 0, threads: int | None = None, self_check: bool = True
) -> Backend:
    if name != "auto" and name not in NAMES:
        raise InputError(f"there is no back end {name!r}; choose auto, {', '.join(NAMES)}")
    passed_over: dict[str, list[str]] = {}
    for candidate in NAMES if name == "auto" else [name]:
        try:
            backend = _open(bundle, candidate, device, threads)
            break
        except UnavailableError as error:
            if name != "auto":
                raise UnavailableError(f"the {name} back end is unavailable: {error}") from None
            passed_over.setdefault(str(error), []).append(candidate)
    reasons = [f"{' and '.join(names)}: {cause}" for cause, names in passed_over.items()]
    why = "it was asked for" if name != "auto" else "; ".join(reasons) or "an engine fits"
    backend.reason = why
    if name == "auto":
        _log.info("auto chose the %s back end (%s)", backend.name, why)
    if backend.simulated:
        _log.warning(
            "the CPU has no %s kernels, so their rounding is simulated in fp32; int8 is the fast choice here",
            bundle.manifest.precision,
        )
    if self_check and backend.identity is not None:
        from ..parity.self_check import ensure_checked

        try:
            ensure_checked(bundle, backend)
        except BaseException:
            backend.close()
            raise
    return backend


def _open(bundle: Bundle, name: str, device: int, threads: int | None) -> Backend:
    if name == "tensorrt":
        from .tensorrt import TensorRTBackend

        return TensorRTBackend(bundle, device)
    if name == "cuda":
        from .cuda import CudaBackend

        return CudaBackend(bundle, device, threads)
    from .onnx import CpuBackend

    return CpuBackend(bundle, threads)
