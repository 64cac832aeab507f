"""Refusing, at the start, an export that cannot fit in memory or on disk. docs/performance.md gives the rule."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil
from torch import nn

from mdha.errors import InputError
from mdha.runtime.bundle.manifest import Precision, Target

from .tasks.task import Task

_STORED_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1.03, "int4": 0.57}
_LEAST_WEIGHTS = 2**24  # A smaller model needs less than the libraries, which are loaded already.
_COPIES = 3  # Of the fp32 weights that onnxruntime holds, while it folds and packs them.
_CGROUPS = Path("/sys/fs/cgroup")


class Room:
    """`folder` is on the disk that gets the bundle at `path`. What it asks for is the least that the export needs."""

    def __init__(self, folder: Path, path: Path, precision: Precision, target: Target) -> None:
        self._folder, self._path, self._precision = folder, path, precision
        self._simulated = target == "tensorrt" or precision in ("fp16", "bf16", "fp8")
        self._weights = self._largest = 0

    def admit(self, module: nn.Module) -> None:
        """Its parameters need no values."""
        sizes = [x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x)]
        if self._weights or sum(sizes) < _LEAST_WEIGHTS:
            return
        self._weights, self._largest = sum(sizes), max(sizes)
        stored = self._weights * _STORED_BYTES[self._precision]
        self._require_memory(max(4 * _COPIES * self._largest, 0 if self._simulated else stored))
        if (needed := 4 * self._weights + stored) > (free := shutil.disk_usage(self._folder).free):
            raise InputError(
                f"exporting {self._what} needs {_gb(needed)} of disk beside {self._path}, for the bundle and a "
                f"temporary fp32 copy of the weights, and {_gb(free)} is free; free some, or write to another disk"
            )

    def admit_task(self, task: Task) -> None:
        """Only a decoder is checked a few layers at a time."""
        if task.kind != "decoder":
            self._require_memory(4 * 2 * self._weights)

    @property
    def _what(self) -> str:
        return f"{self._weights / 1e9:.3g} billion weights in {self._precision}"

    def _require_memory(self, needed: float) -> None:
        if needed > (free := free_memory()):
            raise InputError(
                f"exporting {self._what} needs {_gb(needed)} of memory, and {_gb(free)} is free; "
                "free some, or use a larger machine"
            )


def free_memory() -> int:
    """What this process can still take, within its container's limit too."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    held = psutil.Process().memory_info()
    files = [_CGROUPS / "memory.max", _CGROUPS / "memory/memory.limit_in_bytes"]
    with suppress(OSError):  # A job's own group, as under Slurm or systemd, and those above it.
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files += [_CGROUPS / group / "memory.max" for group in (own, *own.parents)]
    for file in files:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            free = min(free, int(file.read_text()) - (held.rss - held.shared))
    return int(free)


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
