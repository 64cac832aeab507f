"""What the rest of the runtime knows of a back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import numpy as np

from ..bundle.manifest import Manifest, StateSpec
from .memory import Memory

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


class Segment(NamedTuple):
    """One sequence's part of a packed step."""

    slot: int
    """Its index into each K and V."""
    position: int
    """How many tokens the slot holds already."""
    tokens: Sequence[int]
    logits: int
    """For how many of the last tokens."""
    read: int
    start: int
    """The convolution state is read from the place `read`, from this row on."""
    write: int
    keep: int
    """The place `write` gets this many more rows in front, so that as many of the last tokens can be taken back."""
    source_length: int = 0


class SharedCall(NamedTuple):
    """The most that a dense call of several prompts may have: rows, tokens in a row, and logits for a row."""

    rows: int
    length: int
    selected: int


def shared_call(manifest: Manifest) -> SharedCall | None:
    """At most four times a full chunk's tokens, and no more logits than it has, which bounds an engine's memory."""
    rows, length = min(manifest.limits.max_batch, 16), min(manifest.limits.max_chunk or 1, 64)
    return SharedCall(rows, length, min(length, 16)) if rows > 1 and length > 1 else None


class Backend(ABC):
    """Runs a bundle's graphs on one device. One call at a time: callers hold a lock."""

    name: str
    manifest: Manifest
    memory: Memory
    packs_texts = False
    """Whether an encoder's padding costs nothing."""
    packed = False
    """Whether its steps go through `run_packed`. Otherwise they are dense: `run` on a span of slots."""
    tiled: Collection[str] = ()
    """The state tensors that it stores as [heads, capacity / key_tile, head size, key_tile]."""
    key_tile = 16
    ragged = False
    """Whether one dense call can take several rows that have more than one new token."""
    shared: SharedCall | None = None
    """Or, if it can do so within limits, what they are."""
    shortlists = False
    """Whether its dense steps go through `run_shortlisted`, and leave the whole logits on the device."""
    window_multiple = 1
    """What a step's window is rounded up to."""
    most_idle_rows: float = math.inf
    """Between two rows of a dense call. Past that, a second call is cheaper."""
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
        """Returns the outputs that are not state. The caller may refill `arrays` afterwards.

        They are new arrays, but a step's "logits" are valid only until the next call.
        """

    def run_packed(
        self, segments: Sequence[Segment], state: Bindings, given: Arrays | None = None
    ) -> dict[str, np.ndarray]:
        """A step over all of the state. Each output, and what is `given`, has the segments' rows one after another."""
        raise NotImplementedError

    def run_shortlisted(
        self, arrays: Arrays, state: Bindings, whole: Sequence[tuple[int, int]]
    ) -> dict[str, np.ndarray]:
        """A dense step with the inputs and outputs of `graph.shortlist`. `whole_logits` will be asked for `whole`."""
        raise NotImplementedError

    def whole_logits(self, row: int, count: int) -> np.ndarray:
        """The first `count` rows of logits [count, vocab] that the last `run_shortlisted` made for a batch row."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None: ...

    def state_dtype(self, spec: StateSpec) -> np.dtype:
        return np.dtype("float32" if self.simulated else spec.dtype)

    def bucket(self, size: int, least: int) -> int:
        """The batch or window size that this back end prefers for a decode step that needs `size`."""
        return size

    def keep_kernels(self) -> None:  # noqa: B027
        """Saves what it has compiled so far, for the next start."""

    def forget(self) -> None:  # noqa: B027
        """The state is about to be freed: drop whatever holds its addresses."""
