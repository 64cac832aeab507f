"""What the rest of the runtime knows of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import numpy as np

from ..bundle.manifest import Manifest, StateSpec
from ..state.memory import Memory

Arrays = Mapping[str, np.ndarray]


class Bound(NamedTuple):
    name: str
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(eq=False)
class Bindings:
    """Where the state of a run of slots lies. Valid until the back end is told to `forget`."""

    inputs: list[Bound] = field(default_factory=list)
    outputs: list[Bound] = field(default_factory=list)
    cache: Any = None
    """The back end's own."""


class Backend(ABC):
    """Runs a bundle's graphs on one device. One call at a time: callers hold a lock."""

    name: str
    manifest: Manifest
    memory: Memory
    ragged = False
    """Whether one call can take several rows that have more than one new token."""
    simulated = False
    """Whether fp16, bf16 or fp8 arithmetic is emulated in fp32."""
    reads_whole_window = True
    """Whether attention reads K/V past a row's length, where a masked NaN would still spoil the result."""
    quantises_activations = False
    reason = ""
    """Why it is the one in use."""
    identity: dict[str, str] | None = None
    """For GPU back ends: everything that a passed self-check depends on."""

    @abstractmethod
    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        """Returns new arrays with the outputs that are not state. The caller may refill `arrays` afterwards."""

    @abstractmethod
    def close(self) -> None: ...

    def state_dtype(self, spec: StateSpec) -> np.dtype:
        return np.dtype("float32" if self.simulated else spec.dtype)

    def bucket(self, size: int, least: int) -> int:
        """The batch or window size that this back end prefers for a decode step that needs `size`."""
        return size

    def forget(self) -> None:  # noqa: B027
        """The state has moved: drop whatever holds its old addresses."""
