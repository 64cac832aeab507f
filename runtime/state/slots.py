"""A sequence's place in the pool, and its part in a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .shortlist import Row

PARKED = 2
"""A slot has three planes for its convolution and recurrent state. A step reads one and writes 0 or 1, so this one
is never overwritten."""


class Mark(NamedTuple):
    """Where a sequence stands. K/V past `length`, and the other planes, are not state."""

    length: int
    plane: int
    start: int = 0
    """The first row of the convolution state in its plane, which has spare rows where drafts can be taken back."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Slot:
    """One sequence's state. It is free again once it is closed, or nothing refers to it."""

    index: int
    source_length: int
    mark: Mark
    """Only ever replaced whole, so an interrupt finds the sequence before a step or after it."""
    closed: bool = False

    @property
    def length(self) -> int:
        return self.mark.length


class Bookmark(NamedTuple):
    """A place that a sequence has passed. It has no K/V, so it lasts while `slot` keeps its first `length` tokens."""

    slot: Slot
    length: int
    whole: list[np.ndarray]


@dataclass(eq=False, slots=True)
class Feed:
    """One sequence's part of a step."""

    slot: Slot
    tokens: Sequence[int]
    wanted: int = 1
    """For how many of the last tokens it wants logits."""
    draft: int = 0
    """How many of the last tokens may be taken back."""
    top: int | None = None
    """How many of each row's likeliest ids the caller reads, not counting the `banned`. None is all of them."""
    banned: np.ndarray | None = None
    targets: Sequence[int] = ()
    """Empty, or for each wanted row the id whose log-probability goes into `logprobs`."""
    given: Mapping[str, np.ndarray] | None = None
    """More inputs of the graph, with a row for each token. The gate gives the source model's routes so."""
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    """With a `top`, a GPU may leave the "logits" out. `rows` has them either way."""
    shortlists: Sequence[Row] = ()
    logprobs: np.ndarray | None = None
    end: Mark | None = None
    """Where the step has brought it. Like `outputs`, it is valid until the next step."""

    @property
    def rows(self) -> Sequence[Row] | np.ndarray:
        return self.outputs.get("logits", self.shortlists)
