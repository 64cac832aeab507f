"""The schema of `interface.json`."""

from typing import Any, Literal

from ..bundle.image_settings import ImageSettings
from ..bundle.interface import Interface
from ..bundle.manifest import HeadSettings, Kind, Limits, Precision, Record, TextSettings
from ..lowering.interface import Runtime

DESCRIPTION = "interface.json"


class Graph(Interface):
    file: str
    runtime: Runtime
    trtexec: str | None = None


class Array(Record):
    """Raw values, row-major and little-endian."""

    file: str
    dtype: str
    shape: list[int]


class Expected(Array):
    atol: float
    rtol: float
    """A value agrees if it is equal, or within `atol + rtol * abs(expected)`."""


class Sample(Record):
    """One call. State starts from its initial value, and passes from each call to the next."""

    graph: str
    profile: int
    inputs: dict[str, Array]
    outputs: dict[str, Expected]


class Description(Record):
    format: Literal["mdha lower"] = "mdha lower"
    format_version: int = 1
    runtime: Runtime
    kind: Kind
    source: str
    label: str | None
    fingerprint: str
    precision: Precision
    limits: Limits
    text: TextSettings | None
    head: HeadSettings | None
    image: ImageSettings | None
    independent_rows: bool
    generation: dict[str, Any]
    session_options: dict[str, str]
    """onnxruntime's configuration entries."""
    graphs: dict[str, Graph]
    samples: list[Sample]
    files: dict[str, str]
    """The SHA-256 of each other file."""
