"""Which form to build next, and the self-check that decides whether to keep it."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import get_args

from mdha._progress import Progress
from mdha.errors import BackendError, UnavailableError
from mdha.runtime.backends.gpu import Gpu, describe_gpu
from mdha.runtime.backends.tensorrt.backend import TensorRTBackend
from mdha.runtime.backends.tensorrt.records import EngineRecord, gpu_mismatch, lowering_hash
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.lowering.gpu.tensorrt import Form
from mdha.runtime.parity.self_check import kernels_folder, self_check

_FORMS: tuple[Form, ...] = get_args(Form)


def gpu_for(bundle: Bundle, record: EngineRecord, device: int) -> dict[str, str] | None:
    """This machine's GPU, if it has one that runs the engine."""
    try:
        gpu = describe_gpu(device)
    except UnavailableError:
        return None
    return None if gpu_mismatch(record, bundle.manifest, gpu["gpu"], gpu["arch"]) else gpu


def rungs(bundle: Bundle, planned: EngineRecord, after: EngineRecord | None = None) -> Iterator[EngineRecord]:
    """A record for each form in turn, or each past that of `after`. One that changes nothing is left out."""
    version = [int(part) for part in re.findall(r"\d+", planned.version)]
    half = bundle.manifest.precision not in ("fp32", "bf16")
    first = 0 if planned.flavour == "tensorrt" and version >= [11, 3] and half else 1  # No other has that kernel.
    seen = {after.lowering if after else None}
    for form in _FORMS[_FORMS.index(after.form) + 1 if after else first :]:
        lowering = planned.lowering if form == "fused" else lowering_hash(bundle, planned.options.plugin, form)
        if lowering not in seen or form == "separate products":
            seen.add(lowering)
            yield planned.model_copy(update={"form": form, "lowering": lowering}, deep=True)


def fault_of(bundle: Bundle, record: EngineRecord, folder: Path, device: int, progress: Progress) -> str | None:
    """Why the plans in `folder` fail the self-check, or None. Raises `UnavailableError` if they cannot be tried."""
    try:
        Gpu(device).close()
    except BackendError as error:  # It is full or taken, or an earlier form's kernel has crashed our context.
        raise UnavailableError(f"this process cannot use GPU {device} ({error})") from None
    try:
        with closing(TensorRTBackend(bundle, device, kernels_folder(), candidate=(record, folder))) as backend:
            report = self_check(bundle, backend, progress)
    except UnavailableError:
        raise
    except BackendError as error:
        return str(error)
    return None if report.passed else report.verdict()
