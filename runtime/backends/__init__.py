"""Choosing and opening a back end. Each one's library is imported only when it is chosen."""

import logging
from typing import Literal

from mdha.errors import InputError, UnavailableError

from ..bundle.files import Bundle
from .base import Backend

NAMES = ("tensorrt", "cuda", "cpu")
"""Fastest first."""
KVType = Literal["fp16", "fp32"]
_KV_TYPES = {"fp16": "float16", "fp32": "float32"}

_log = logging.getLogger("mdha")


def open_backend(
    bundle: Bundle,
    name: str,
    device: int = 0,
    threads: int | None = None,
    self_check: bool = True,
    kv_dtype: KVType | None = None,
) -> Backend:
    if name != "auto" and name not in NAMES:
        raise InputError(f"there is no back end {name!r}; choose auto, {', '.join(NAMES)}")
    if kv_dtype not in (None, *_KV_TYPES):
        raise InputError(f"kv_dtype must be 'fp16' or 'fp32', not {kv_dtype!r:.40}")
    if kv_dtype and not bundle.manifest.generates:
        raise InputError("this bundle holds a stateless model, which has no KV cache; leave kv_dtype out")
    passed_over: dict[str, list[str]] = {}
    for candidate in NAMES if name == "auto" else [name]:
        try:
            backend = _open(bundle, candidate, device, threads, kv_dtype)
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
    try:
        if kv_dtype:
            _require_kv_type(backend, kv_dtype)
        if self_check and backend.identity is not None:
            from ..parity.self_check import ensure_checked

            ensure_checked(bundle, backend)
    except BaseException:
        backend.close()
        raise
    return backend


def _require_kv_type(backend: Backend, kv_dtype: KVType) -> None:
    kept = {backend.state_dtype(spec).name for spec in backend.manifest.state if spec.update != "replace"}
    if others := kept - {_KV_TYPES[kv_dtype]}:
        raise InputError(
            f"the {backend.name} back end keeps this {backend.manifest.precision} bundle's KV cache in {min(others)}, "
            f"not {kv_dtype}; leave kv_dtype out, or use the cpu back end on mdha's own kernels"
        )


def _open(bundle: Bundle, name: str, device: int, threads: int | None, kv_dtype: KVType | None) -> Backend:
    if name == "tensorrt":
        from .tensorrt import TensorRTBackend

        return TensorRTBackend(bundle, device)
    if name == "cuda":
        from .cuda import CudaBackend

        return CudaBackend(bundle, device, threads)
    from .cpu import CpuBackend

    return CpuBackend(bundle, threads, kv_dtype=kv_dtype)
