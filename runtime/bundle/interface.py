"""What a program needs to know to call a lowered graph or an engine. docs/handoff.md describes it."""

from .manifest import Record, TensorSpec, Update


class Tensor(TensorSpec):
    meaning: str


class State(Record):
    name: str
    output: str | None
    dtype: str
    shape: list[int | str]
    update: Update
    aliased: bool
    """Whether the input and the output are bound to one buffer. Otherwise they must not overlap."""
    initial: float | list[list[float]]
    meaning: str


class ShapeRange(Record):
    min: list[int]
    opt: list[int]
    max: list[int]


class Interface(Record):
    inputs: list[Tensor]
    outputs: list[Tensor]
    """Neither list holds the state."""
    state: list[State] = []
    profiles: list[dict[str, ShapeRange]] = []
    """The shapes of a call's inputs and state all lie within one of these."""
    checks: list[str] = []
    """What each value of the output `mdha.refused` says of the input."""
