"""A step on a back end that takes a batch of rows: each call runs a span of slots, and some of them may idle."""

from collections.abc import Callable

import numpy as np

from ..backends.base import Arrays, Backend, Bindings
from ..lowering.gpu.shortlist import MOST_TOP, OUTPUTS
from .buffers import STAGED_IN, STAGED_OUT, StateBuffers, WholeState
from .shortlist import Shortlist, holds
from .slots import PARKED, Feed, Mark, Slot
from .step_inputs import StepInputs

Span = tuple[list[Feed], int, int]
"""Who is fed, the first slot, and the number of slots."""


class DenseStep:
    """A call reads convolution and recurrent state from one plane and writes it to the other, for its whole span.

    Rows that decode together change planes together, so a steady step copies nothing.
    """

    def __init__(self, backend: Backend, buffers: StateBuffers, occupant: Callable[[int], Slot | None]) -> None:
        self._backend, self._buffers, self._occupant = backend, buffers, occupant
        self._inputs, self._most_rows = StepInputs(backend), min(backend.manifest.limits.max_batch, buffers.slots)
        self._staged = [state for state in buffers.whole if state.staged]
        self._most_top = min(MOST_TOP, backend.manifest.vocab_size - 1)
        self._bindings: dict[tuple[int, int, int], Bindings] = {}

    def run(self, feeds: list[Feed]) -> None:
        if len(feeds) == 1:
            self._call(feeds, feeds[0].slot.index, 1)
            return
        *earlier, last = self._spans(feeds)
        for span in earlier:
            self._call(*span)
            for feed in () if self._backend.shortlists else span[0]:  # The next call reuses the back end's buffer.
                feed.outputs["logits"] = feed.outputs["logits"].copy()
        self._call(*last)

    def bindings(self, first: int, batch: int, plane: int) -> Bindings:
        found = self._bindings.get((first, batch, plane))
        if found is None:
            found = Bindings()
            for state in self._buffers.all:
                if not isinstance(state, WholeState):
                    start, source, target = first, 0, 0
                elif state.staged and first * state.slot_bytes % self._backend.memory.alignment:
                    start, source, target = 0, STAGED_IN, STAGED_OUT
                else:
                    start, source, target = first, plane, 1 - plane
                found.inputs += state.bind(start, batch, source)
                found.outputs += state.bind(start, batch, target, outputs=True)
            self._bindings[first, batch, plane] = found
        return found

    def _spans(self, feeds: list[Feed]) -> list[Span]:
        """Idling spoils a row's uncommitted step, so no span covers a row that an earlier one has fed."""
        backend, slots = self._backend, self._buffers.slots
        feeds = sorted(feeds, key=lambda feed: feed.slot.index)
        shared = self._shared_spans(feeds)
        taken = {feed for span in shared for feed in span[0]}
        rest = [feed for feed in feeds if feed not in taken]
        together = [feed for feed in rest if len(feed.tokens) == 1 or backend.ragged]
        spans, floor = [], 0
        for group in self._neighbours(together, self._most_rows):
            first, stop = group[0].slot.index, group[-1].slot.index + 1
            batch = min(backend.bucket(stop - first, 1), self._most_rows)
            first = max(floor, min(first, slots - batch))
            spans.append((group, first, min(batch, slots - first)))
            floor = stop
        alone = [([feed], feed.slot.index, 1) for feed in rest if len(feed.tokens) > 1 and not backend.ragged]
        return spans + shared + alone

    def _shared_spans(self, feeds: list[Feed]) -> list[Span]:
        """Short prompts that lie near each other, with the decoding rows between them."""
        if (most := self._backend.shared) is None:
            return []
        fitting = [feed for feed in feeds if len(feed.tokens) <= most.length and feed.wanted <= most.selected]
        spans = []
        for group in self._neighbours([feed for feed in fitting if len(feed.tokens) > 1], most.rows):
            if len(group) > 1:
                first, last = group[0].slot.index, group[-1].slot.index
                spans.append(([x for x in fitting if first <= x.slot.index <= last], first, last + 1 - first))
        return spans

    def _neighbours(self, feeds: list[Feed], most_rows: int) -> list[list[Feed]]:
        groups: list[list[Feed]] = []
        for feed in feeds:
            index = feed.slot.index
            if (
                groups
                and index - groups[-1][0].slot.index < most_rows
                and index - groups[-1][-1].slot.index - 1 <= self._backend.most_idle_rows
            ):
                groups[-1].append(feed)
            else:
                groups.append([feed])
        return groups

    def _call(self, feeds: list[Feed], first: int, batch: int) -> None:
        planes = [feed.slot.mark.plane for feed in feeds]
        plane, lengths, sources = int(planes.count(1) > planes.count(0)), [0] * batch, [1] * batch
        for feed in feeds:
            slot = feed.slot
            if slot.mark.plane != plane:
                self._buffers.move(slot, plane)
            lengths[slot.index - first], sources[slot.index - first] = slot.mark.length, slot.source_length
        if len(feeds) < batch:
            for index in range(first, first + batch):
                if idle := self._occupant(index):
                    lengths[index - first], sources[index - first] = idle.mark.length, idle.source_length
                    if idle.mark.plane == 1 - plane:
                        self._buffers.move(idle, PARKED)

        memory = self._backend.memory
        staged = self._staged and [state for state in self._staged if first * state.slot_bytes % memory.alignment]
        for state in staged:
            memory.copy(state.slots(0, batch, STAGED_IN), state.slots(first, batch, plane))
        arrays = self._inputs.fill(feeds, first, lengths, sources)
        if feeds[0].given:
            arrays = {**arrays, **_padded(feeds, first, arrays["tokens"].shape)}
        if self._backend.shortlists:
            outputs = self._shortlist(feeds, first, arrays, self.bindings(first, batch, plane))
        else:
            outputs = self._backend.run("model", arrays, self.bindings(first, batch, plane))
        for state in staged:
            memory.copy(state.slots(first, batch, 1 - plane), state.slots(0, batch, STAGED_OUT))

        for feed in feeds:
            row = feed.slot.index - first
            feed.end = Mark(lengths[row] + len(feed.tokens), 1 - plane)
            for name, array in outputs.items():
                feed.outputs[name] = array[row, : feed.wanted if name == "logits" else None]

    def _shortlist(self, feeds: list[Feed], first: int, arrays: Arrays, state: Bindings) -> Arrays:
        """Gives each feed its shortlists, and its whole logits where those do not do. No output is left over."""
        whole = [(x.slot.index - first, x.wanted) for x in feeds if x.top is None or x.top > self._most_top]
        found = self._backend.run_shortlisted(arrays, state, whole)
        for feed in feeds:
            row = feed.slot.index - first
            ids, logits, totals, chosen = (found[name][row, : feed.wanted] for name in OUTPUTS)
            feed.outputs, feed.shortlists = {}, list(map(Shortlist, ids, logits, totals.tolist()))
            feed.logprobs = chosen - totals if len(feed.targets) else None
            if not all(holds(x, feed.top, feed.banned) for x in feed.shortlists):
                feed.outputs["logits"] = self._backend.whole_logits(row, feed.wanted)
        return {}


def _padded(feeds: list[Feed], first: int, shape: tuple[int, ...]) -> Arrays:
    """What the feeds give, as [batch, length, values]."""
    arrays = {name: np.zeros((*shape, x.shape[1]), x.dtype) for name, x in (feeds[0].given or {}).items()}
    for feed in feeds:
        for name, rows in (feed.given or {}).items():
            arrays[name][feed.slot.index - first, : len(rows)] = rows
    return arrays
