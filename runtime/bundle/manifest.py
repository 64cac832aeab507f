"""The schema of `manifest.json`. docs/bundle.md describes it."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4", "fp8"]
Kind = Literal["decoder", "encoder_decoder", "encoder", "vision", "module"]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TensorSpec(Record):
    name: str
    dtype: str
    shape: list[int | str]
    below: int | None = None
    """For ids: the size of the table that they index."""


class StateSpec(Record):
    name: str
    output: str | None
    dtype: str
    shape: list[int]
    """Of one sequence. The graph has the batch in front."""
    update: Literal["append", "replace", "constant"]
    """`append` is written in place along the last axis but one, `replace` is new after each step, and
    `constant` comes from the encoder graph, once per sequence."""


class GraphSpec(Record):
    file: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    """Neither list holds the state."""
    axes: dict[str, tuple[int, int]]
    """The least and greatest size of each named axis."""


class Limits(Record):
    max_length: int | None
    max_batch: int
    max_chunk: int | None = None


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    kind: Kind
    source: str
    config: dict[str, Any]
    precision: Precision
    limits: Limits
    graphs: dict[str, GraphSpec]
    state: list[StateSpec] = []
    notes: list[str] = []
    """What the export found and decided."""
    tolerances: dict[str, float] = {}
    """Those that the user overrode."""
    tools: dict[str, str] = {}
    parity: dict[str, Any] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each other file."""

    @property
    def generates(self) -> bool:
        return self.kind in ("decoder", "encoder_decoder")

    @property
    def classifies(self) -> bool:
        return self.kind == "vision" or self.config.get("output") == "scores"

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(math.prod(spec.shape) * (4 if spec.dtype == "float32" else 2) for spec in self.state)

    @property
    def vocab_size(self) -> int:
        return int(self.config["vocab_size"])
