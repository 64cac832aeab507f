"""Writing the programs that the CPU kernels run. `cpu/program.h` and `cpu/operator.c` have the same structures.

A program is many nodes of a graph as one operator, so the threads wake once. Its tensors are matrices with a row
for each token. Steps that work a row at a time run together, each row through all of them.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from .arena import Arena
from .native import SETS

MAX_RANK, _LINE = 4, 64


class Kind(IntEnum):
    """`cpu/kernels` says what each one's operands are. Those from COPY on work a row at a time."""

    MATMUL, CONVOLUTION, ATTENTION, RECURRENCE, EXPERTS = range(5)
    COPY, CONCAT, GATHER, SELECT, LOOKUP, QUANTIZE, NORM, SUM = range(5, 13)
    ROTARY, WRITE_KEYS, WRITE_VALUES, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(13, 22)
    SQRT, EXP, SIGMOID, TANH, ERF, SILU, GELU, GELU_TANH, SQUARED_RELU = range(22, 31)
    ELU, SOFTPLUS, LOG, SIN, COS = range(31, 36)


class Role(IntEnum):
    """What a buffer is."""

    WEIGHTS = 0
    ROWS = auto()
    """An input that only counts rows: over all its axes but the last `number`."""
    SEGMENTS = auto()
    INPUT = auto()
    IDS = auto()
    """Indices below `number`, or of the rows that buffer -`number` counts."""
    CACHE = auto()
    SOURCE_CACHE = auto()
    HISTORY = auto()
    """Convolution state."""
    RECURRENT = auto()
    BIAS = auto()
    """Of attention scores, for `number` heads."""
    TEXT_BIAS = auto()
    """The same, [texts, heads, tokens, keys]."""
    OUTPUT = auto()
    SHARED = auto()
    TEXT_CACHE = auto()
    """Keys or values that last only until their attention."""
    LOCAL = auto()
    """A row for each thread, for the results that no later stage reads."""


class Rows(NamedTuple):
    """A tensor's first axes: all that the input `like` has, but its last `dropped`."""

    like: Any
    dropped: int = 0


@dataclass(eq=False)
class Buffer:
    role: Role
    rows: Rows | None = None
    shape: tuple[int, ...] = ()
    index: int = 0
    number: "int | Rows" = 0
    writer: "Step | None" = None
    readers: list["Step"] = field(default_factory=list)


class View(NamedTuple):
    """Neighbouring values in each row of a buffer, from `offset` bytes on."""

    buffer: Buffer
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> Rows:
        assert self.buffer.rows is not None
        return self.buffer.rows

    @property
    def whole(self) -> bool:
        return self.width == math.prod(self.buffer.shape)


@dataclass(eq=False)
class Step:
    kind: Kind
    rows: Rows
    operands: dict[str, View | None]
    numbers: Sequence[int]
    factors: Sequence[float]
    phase: int

    @property
    def stage(self) -> Hashable:
        return self.phase, self.rows if self.kind >= Kind.COPY else self


class Program:
    """`inputs` lists what the operator takes after the arena. Its first output is its own working memory."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.inputs = arena, list[Any]()
        self._weights = Buffer(Role.WEIGHTS)
        self._declared: dict[Hashable, Buffer] = {}
        self._counters: dict[Rows, Buffer] = {}
        self._steps: list[Step] = []
        self._outputs: list[Buffer] = []
        self._last_attention = -1

    def input(
        self, role: Role, source: Any, rows: Rows | None, shape: Sequence[int] = (1,), number: int | Rows = 0
    ) -> View:
        key = role, source, rows, tuple(shape), number
        if key not in self._declared:
            for counted in (rows, number):
                if isinstance(counted, Rows):
                    self._counter(counted)
            if source not in self.inputs:
                self.inputs.append(source)
            self._declared[key] = Buffer(role, rows, tuple(shape), self.inputs.index(source) + 1, number)
        return View(self._declared[key], tuple(shape))

    def weights(self, offset: int, width: int = 1) -> View:
        return View(self._weights, (width,), offset)

    def constant(self, array: Any) -> View:
        return self.weights(self.arena.add(np.asarray(array, np.float32)), np.size(array))

    def add(
        self,
        kind: Kind,
        rows: Rows,
        shape: Sequence[int],
        numbers: Sequence[int] = (),
        factors: Sequence[float] = (),
        **operands: View | None,
    ) -> View:
        """Returns the step's result. It runs in the first phase that its operands allow."""
        result = View(Buffer(Role.SHARED, rows, tuple(shape)), tuple(shape))
        step = result.buffer.writer = Step(kind, rows, {"y": result, **operands}, numbers, factors, 0)
        for name, view in operands.items():
            if view is not None and (before := view.buffer.writer) is not None:
                together = min(kind, before.kind) >= Kind.COPY and before.rows == rows and (kind, name) != _ACROSS_ROWS
                step.phase = max(step.phase, before.phase + (not together))
                view.buffer.readers.append(step)
        if kind == Kind.ATTENTION:  # They share the room for partial results.
            step.phase = self._last_attention = max(step.phase, self._last_attention + 1)
        self._counter(rows)
        self._steps.append(step)
        return result

    def text_cache(self, kind: Kind, x: View, room: Rows) -> View:
        """Of keys or values [heads, size]. `room` counts the tokens, with each text's filled up to whole tiles."""
        cache = self.add(kind, x.rows, x.shape, x=x)
        cache.buffer.role, cache.buffer.rows = Role.TEXT_CACHE, room
        self._counter(room)
        return cache

    def copy(self, x: View) -> View:
        return self.add(Kind.COPY, x.rows, x.shape, x=x)

    def output(self, view: View) -> None:
        buffer = view.buffer if view.buffer.role == Role.SHARED and view.whole else self.copy(view).buffer
        self._outputs.append(buffer)
        buffer.role, buffer.shape, buffer.index = Role.OUTPUT, view.shape, len(self._outputs)

    def finish(self, instruction_set: str, threads: int) -> int:
        """Writes the program into the arena, and returns its offset."""
        stages: dict[Hashable, list[Step]] = defaultdict(list)
        for step in sorted(self._steps, key=lambda step: step.phase):
            stages[step.stage].append(step)
        steps = [step for stage in stages.values() for step in stage]
        local = Buffer(Role.LOCAL)
        places, local_bytes = _allocate(steps, local)
        shared = dict.fromkeys(buffer for buffer, _ in places.values() if buffer is not local)
        buffers = [self._weights, *self._declared.values(), *self._outputs, *shared, local]
        numbered = {buffer: index for index, buffer in enumerate(buffers)}
        counters = {rows: numbered[buffer] for rows, buffer in self._counters.items()}

        sizes = len(steps), len(buffers), len(stages), local_bytes, list(SETS).index(instruction_set), threads
        parts = [struct.pack("6q16x", *sizes)]
        for step in steps:
            parts.append(struct.pack("6i2f", step.kind, *_padded(step.numbers, 5), *_padded(step.factors, 2)))
            for view in (step.operands.get(name) or View(self._weights, (0,)) for name in "yxabcde"):
                buffer, offset = places.get(view.buffer, (view.buffer, 0))
                parts.append(struct.pack("q2i", offset + view.offset, numbered[buffer], min(view.width, 2**31 - 1)))
        for buffer in buffers:
            number = -counters[buffer.number] if isinstance(buffer.number, Rows) else buffer.number
            fields = buffer.role, buffer.index, counters[buffer.rows] if buffer.rows else 0, len(buffer.shape), number
            parts.append(struct.pack("4i5q", *fields, *_padded(buffer.shape, MAX_RANK)))
        first = 0
        for stage in stages.values():
            parts.append(struct.pack("4i", first, len(stage), counters[stage[0].rows], stage[0].phase))
            first += len(stage)
        return self.arena.add(np.frombuffer(b"".join(parts), np.uint8))

    def _counter(self, rows: Rows) -> None:
        self._counters[rows] = self.input(Role.ROWS, rows.like, None, number=rows.dropped).buffer


_ACROSS_ROWS = Kind.SELECT, "a"


def _padded(numbers: Sequence[Any], size: int) -> list[Any]:
    return [*numbers, *[0] * (size - len(numbers))]


def _room(buffer: Buffer) -> Hashable:
    """Equal for buffers that can take each other's place."""
    return buffer.rows, buffer.shape if buffer.role == Role.TEXT_CACHE else math.prod(buffer.shape)


def _allocate(steps: list[Step], local: Buffer) -> tuple[dict[Buffer, tuple[Buffer, int]], int]:
    """Where each result that is no output lies, and the bytes of a thread's own. Later phases reuse the room."""
    places: dict[Buffer, tuple[Buffer, int]] = {}
    free: dict[Hashable, list[Buffer]] = defaultdict(list)
    busy_until: dict[Buffer, int] = {}
    most = 0
    for phase, members in groupby(steps, lambda step: step.phase):
        for buffer in [buffer for buffer, last in busy_until.items() if last < phase]:
            free[_room(buffer)].append(buffer)
            del busy_until[buffer]
        used = 0
        for step in members:
            result = step.operands["y"]
            assert result is not None
            buffer = result.buffer
            if buffer.role not in (Role.SHARED, Role.TEXT_CACHE):
                continue
            if step.kind >= Kind.COPY and all(reader.stage == step.stage for reader in buffer.readers):
                places[buffer] = local, used
                used += -(-result.width * 4 // _LINE) * _LINE
            else:
                spare = free[_room(buffer)]
                places[buffer] = spare.pop() if spare else buffer, 0
                busy_until[places[buffer][0]] = max((reader.phase for reader in buffer.readers), default=phase)
        most = max(most, used)
    return places, most
