"""The device memory that a bundle needs, known before any is taken."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..bundle.files import Bundle
from ..bundle.manifest import Manifest
from .gpu import Gpu, NoRoomError

_PLANES = 3


class Footprint(NamedTuple):
    """In bytes. Only TensorRT's builder tells the scratch."""

    weights: int
    scratch: int | None
    state: int

    @property
    def total(self) -> int:
        return sum(filter(None, self))


def sequence_bytes(manifest: Manifest) -> int:
    """One slot of the state pool."""
    return sum(
        math.prod(spec.shape) * np.dtype(spec.dtype).itemsize * (_PLANES if spec.whole else 1)
        for spec in manifest.state
    )


def footprint(
    bundle: Bundle, state: int, weights: Mapping[str, int] | None = None, scratch: Mapping[str, list[int]] | None = None
) -> Footprint:
    """With room for one sequence at least. Without a builder's figures for each graph, the weights are the stored ones.

    Each graph has one scratch buffer, for the largest of its profiles.
    """
    stored = sum(file.size for name, file in (bundle.checked or {}).items() if ".onnx" in name)
    return Footprint(
        sum(weights.values()) if weights else stored,
        sum(map(max, scratch.values())) if scratch else None,
        max(state, sequence_bytes(bundle.manifest)),
    )


def require_room(gpu: Gpu, needed: Footprint) -> None:
    if needed.total > (free := gpu.free_bytes()):
        parts = ", ".join(f"{name} {_mib(size)}" for name, size in needed._asdict().items() if size)
        raise NoRoomError(
            f"this bundle needs {_mib(needed.total)} MiB ({parts}), and GPU {gpu.index} has {free >> 20} MiB free; "
            "free some, allow less state, or export with a lower --max-length, --max-batch or precision"
        )


def _mib(size: int) -> int:
    return math.ceil(size / 2**20)
