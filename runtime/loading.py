"""Choosing a back end, opening it and running its self-check. Each one's library is imported only when it is chosen."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Literal

from mdha.errors import BackendError, InputError, ParityError, UnavailableError

from .backends.base import Backend
from .backends.gpu import NoRoomError
from .bundle.files import Bundle
from .bundle.manifest import Manifest
from .parity.self_check import ensure_checked, failures, kernels_folder

NAMES = ("tensorrt", "cuda", "cpu")
"""Fastest first."""
KVType = Literal["fp16", "fp32"]
_KV_TYPES = {"fp16": "float16", "fp32": "float32"}
_ALWAYS_THREADS = 8

_log = logging.getLogger("mdha")


def open_backend(
    bundle: Bundle,
    name: str,
    device: int = 0,
    threads: int | None = None,
    self_check: bool = True,
    kv_dtype: KVType | None = None,
    state_bytes: int = 0,
) -> Backend:
    """`state_bytes` is the memory that the caller has been told to take for state, which must fit too."""
    if name != "auto" and name not in NAMES:
        raise InputError(f"there is no back end {name!r}; choose auto, {', '.join(NAMES)}")
    if device and name == "cpu":
        raise InputError("device is the index of a GPU, and the cpu back end uses none; leave it out")
    if kv_dtype not in (None, *_KV_TYPES):
        raise InputError(f"kv_dtype must be 'fp16' or 'fp32', not {kv_dtype!r:.40}")
    if kv_dtype and not bundle.manifest.generates:
        raise InputError("this bundle holds a stateless model, which has no KV cache; leave kv_dtype out")
    if threads and threads > (most := max(os.cpu_count() or 1, _ALWAYS_THREADS)):
        _log.warning("using %d threads, not %d: more than the machine has only slow it down", most, threads)
        threads = most
    passed_over: dict[str, list[str]] = {}
    for candidate in NAMES if name == "auto" else [name]:
        try:
            backend = _open(bundle, candidate, device, threads, kv_dtype, self_check, state_bytes)
            _require_fit(bundle, backend, kv_dtype, self_check)
            break
        except (BackendError, ParityError) as error:
            absent = isinstance(error, UnavailableError)
            if absent and name != "auto":
                raise UnavailableError(f"the {name} back end is unavailable: {error}") from None
            if name != "auto" or candidate == NAMES[-1]:
                raise
            if not absent or isinstance(error, NoRoomError):
                _log.warning("auto passes over the %s back end: %s", candidate, error)
            passed_over.setdefault(str(error), []).append(candidate)
    reasons = [f"{' and '.join(names)}: {cause}" for cause, names in passed_over.items()]
    why = "it was asked for" if name != "auto" else "; ".join(reasons) or "an engine fits"
    backend.reason = why
    if name == "auto":
        _log.info("auto chose the %s back end (%s)", backend.name, why)
    if backend.simulated:
        _log.warning("%s", _simulation_note(bundle.manifest))
    return backend


def _simulation_note(manifest: Manifest) -> str:
    if manifest.precision in ("int8", "int4"):
        return (
            f"this {manifest.precision} bundle is shaped for TensorRT, and its fp16 rounding is simulated in fp32 on "
            "the CPU; for speed here, export it without --target tensorrt"
        )
    return (
        f"the CPU has no {manifest.precision} kernels, so their rounding is simulated in fp32; "
        "int8 is the fast choice here"
    )


def _require_fit(bundle: Bundle, backend: Backend, kv_dtype: KVType | None, self_check: bool) -> None:
    """Closes a back end that is not fit to serve."""
    try:
        if kv_dtype:
            _require_kv_type(backend, kv_dtype)
        if self_check and backend.identity is not None:
            ensure_checked(bundle, backend)
    except BaseException:
        backend.close()
        raise


def refuse_idle_options(
    manifests: Sequence[Manifest], for_state: Mapping[str, object], for_prefixes: Mapping[str, object]
) -> None:
    """Raises for an option that is set, though none of the models has a use for it."""
    for name, value in {**for_state, **for_prefixes}.items():
        if value and not any(manifest.generates for manifest in manifests):
            raise InputError(f"{name} does not apply to a stateless model; leave it out")
        if value and name in for_prefixes and not any(manifest.kind == "decoder" for manifest in manifests):
            raise InputError(f"{name} does not apply to an encoder-decoder, which has no prefix cache; leave it out")


def _require_kv_type(backend: Backend, kv_dtype: KVType) -> None:
    kept = {backend.state_dtype(spec).name for spec in backend.manifest.state if not spec.whole}
    if others := kept - {_KV_TYPES[kv_dtype]}:
        raise InputError(
            f"the {backend.name} back end keeps this {backend.manifest.precision} bundle's KV cache in {min(others)}, "
            f"not {kv_dtype}; leave kv_dtype out, or use the cpu back end on mdha's own kernels"
        )


def _open(
    bundle: Bundle,
    name: str,
    device: int,
    threads: int | None,
    kv_dtype: KVType | None,
    self_check: bool,
    state_bytes: int,
) -> Backend:
    if name == "tensorrt":
        from .backends.tensorrt.backend import TensorRTBackend

        return TensorRTBackend(bundle, device, kernels_folder(), failures(bundle) if self_check else (), state_bytes)
    if name == "cuda":
        from .backends.cuda import CudaBackend

        return CudaBackend(bundle, device, threads, state_bytes)
    from .backends.cpu import CpuBackend

    return CpuBackend(bundle, threads, kv_dtype=kv_dtype)
