"""A step on a back end that takes packed tokens: prompts, decode rows and drafts share one call."""

import numpy as np

from ..backends.base import Backend, Bindings, Segment
from .buffers import StateBuffers
from .slots import Feed, Mark


class PackedStep:
    """All the state is bound once, and each sequence tells the kernels where its own lies."""

    def __init__(self, backend: Backend, buffers: StateBuffers) -> None:
        self._backend, self._slots = backend, buffers.slots
        self._bindings = Bindings([x for state in buffers.all for x in state.bind(0, state.planes * buffers.slots)])

    def run(self, feeds: list[Feed]) -> None:
        segments = []
        for feed in feeds:
            slot, tokens = feed.slot, feed.tokens
            length, plane, start = slot.mark
            feed.end = end = Mark(length + len(tokens), 0 if plane else 1, feed.draft)
            read, write = plane * self._slots + slot.index, end.plane * self._slots + slot.index
            segments.append(
                Segment(slot.index, length, tokens, feed.wanted, read, start, write, feed.draft, slot.source_length)
            )
        given = {name: np.concatenate([(x.given or {})[name] for x in feeds])[None] for name in feeds[0].given or ()}
        for name, array in self._backend.run_packed(segments, self._bindings, given).items():
            row = 0
            for feed in feeds:
                count = feed.wanted if name == "logits" else len(feed.tokens)
                feed.outputs[name] = array[row : row + count]
                row += count
