"""The schema of `manifest.json`. docs/bundle.md describes it."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from .image_settings import ImageSettings

FORMAT_VERSION = 3
REFUSED = "mdha.refused"
"""The output of a graph that has `checks`: int32 [checks], which is not zero where one failed."""

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4", "fp8"]
Target = Literal["cpu", "tensorrt"]
Kind = Literal["decoder", "encoder_decoder", "encoder", "vision", "module"]
Role = Literal["conv", "key", "value", "cross_key", "cross_value", "recurrent"]
Update = Literal["append", "replace", "constant", "recur"]
Stage = Literal["embedding", "projection", "convolution", "attention", "cross-attention", "recurrence", "feed-forward"]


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
    """Of one sequence: [rows, channels] for `replace` and `recur`, else [heads, capacity, head size]."""
    update: Update
    """`append` is written in place along the last axis but one, and `constant` comes from the encoder graph, once per
    sequence. The others are new after each step: `replace` holds the last few tokens' rows, and `recur` all tokens'
    effect, which cannot be taken out of it again."""
    role: Role
    layer: int | None
    module: str = ""
    """The path of the source model's module that it belongs to."""
    initial: float | list[list[float]] = 0.0
    """What a new sequence starts from, broadcast to `shape`. Only `whole` state may have another than zero."""

    @property
    def whole(self) -> bool:
        """Whether each step reads all of it, and writes all of it to another place."""
        return self.update in ("replace", "recur")


class StageSpec(Record):
    """A tensor inside the graph that the gate compares, to locate a fault."""

    name: str
    stage: Stage
    layer: int | None
    module: str = ""


class GraphSpec(Record):
    file: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    """Neither list holds the state."""
    axes: dict[str, tuple[int, int]]
    """The least and greatest size of each named axis."""
    checks: list[str] = []
    """What each value of its output `REFUSED` says of the input."""

    @property
    def results(self) -> list[TensorSpec]:
        """What a back end returns."""
        return self.outputs + [TensorSpec(name=REFUSED, dtype="int32", shape=[len(self.checks)])] * bool(self.checks)


class Limits(Record):
    max_length: int | None
    max_batch: int
    max_chunk: int | None = None


class TextSettings(Record):
    vocab_size: int
    """The width of the logits."""
    input_vocab_size: int | None = None
    """How many ids a generator takes, if that is another number, as with a start token that it never predicts."""
    source_vocab_size: int | None = None
    eos_ids: list[int] = []
    start_id: int | None = None
    """An encoder-decoder's first target token."""
    opening: list[list[int]] = []
    """The tokens that follow it before any result, each the likeliest of some ids, as a language's mark is."""
    pad_id: int = 0
    padded: bool = True
    """Whether padding changes none of an encoder's results. If it does, only texts of one length share a run."""
    truncation: Literal["left", "right"] | None = None
    """The side on which an encoder cuts a text that is too long. Without one, that is refused."""
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    """What comes before each text, unless a caller names or gives another."""


class HeadSettings(Record):
    """What an encoder or a vision model gives."""

    output: Literal["hidden", "embedding", "scores"]
    pooling: Literal["mean", "first"] = "mean"
    labels: list[str] = []
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"
    """What turns its scores into the chances of the labels, or into a relevance."""

    def chances(self, scores: np.ndarray) -> np.ndarray:
        """Along the last axis. A single score has no others to be set against."""
        if self.activation == "none":
            return scores
        alone = self.activation == "sigmoid" or scores.shape[-1] == 1
        return np.asarray(
            np.exp(scores - (np.logaddexp(0, scores) if alone else np.logaddexp.reduce(scores, -1, keepdims=True)))
        )


class Reference(Record):
    """What computed the results that the gate held the bundle to."""

    kind: Literal["module", "transformers", "reimplementation", "unrecorded"]
    name: str = ""
    assumed: list[str] = []
    """What a reimplementation took for granted, since the source's files do not say."""
    logits_only: bool = False
    """Whether state and stages came from the mapped model instead, which shows only that its graph is right."""

    def __str__(self) -> str:
        text = {
            "module": f"the module's own forward pass ({self.name})",
            "transformers": f"transformers ({self.name})",
            "reimplementation": f"mdha's reimplementation of {self.name} only, not the original code",
            "unrecorded": "recorded results (this bundle does not say what computed them)",
        }[self.kind]
        return f"{text}, assuming {', '.join(self.assumed)}" if self.assumed else text


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    kind: Kind
    source: str
    label: str | None = None
    """The user's name for this release of the model."""
    config: dict[str, Any]
    """The source model's settings, for people to read. The runtime reads the typed fields instead."""
    precision: Precision
    target: Target = "cpu"
    """What a reduced precision was shaped for. Every back end runs either."""
    limits: Limits
    graphs: dict[str, GraphSpec]
    preconditions: GraphSpec | None = None
    """A small graph, with its weights inside, that the host runs on each request's inputs."""
    state: list[StateSpec] = []
    stages: list[StageSpec] = []
    routes: list[TensorSpec] = []
    """The tensors inside the step that hold each token's discrete choices, as of its experts."""
    text: TextSettings | None = None
    head: HeadSettings | None = None
    image: ImageSettings | None = None
    independent_rows: bool = True
    """Whether the graph shows that no row of a batch affects another, so that requests may share a run."""
    reference: Reference = Reference(kind="unrecorded")
    notes: list[str] = []
    """What the export found and decided."""
    tolerances: dict[str, float] = {}
    """Those that the user overrode."""
    rounding: float | None = None
    """For the tensorrt target: how far half precision's rounding moves the recorded results."""
    tools: dict[str, str] = {}
    parity: dict[str, Any] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each other file."""

    @property
    def generates(self) -> bool:
        return self.kind in ("decoder", "encoder_decoder")

    @property
    def takes_features(self) -> bool:
        """Whether an encoder-decoder's source is tensors, and not ids. Format 1 has only ids, counted or not."""
        uncounted = self.text is not None and not self.text.source_vocab_size
        return "encoder" in self.graphs and uncounted and self.format_version > 1

    @property
    def raw_inputs(self) -> list[str]:
        """What a stateless model takes in place of its graph's inputs."""
        if self.kind == "encoder" and "tokenizer.json" in self.files:
            return ["text", "text_pair"]
        return ["image"] if self.image else []

    @property
    def classifies(self) -> bool:
        return self.head is not None and self.head.output == "scores"

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(math.prod(spec.shape) * (4 if spec.dtype == "float32" else 2) for spec in self.state)

    @property
    def vocab_size(self) -> int:
        return self.text.vocab_size if self.text else 0
