"""Saved state for prompts that come again.

K/V can be cut at any token, but the convolution state exists only where it was saved. So the cache is
a tree of segments, each with the K/V of its own tokens and the convolution state at its end.
"""

from bisect import bisect
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .memory import aligned
from .pool import Pool, Snapshot
from .shortlist import Row, holds
from .slots import Slot

BLOCK = 128
"""Prefill saves a segment at each multiple of this many tokens."""
_OVERHEAD_BYTES = 4096  # Counted per segment, so that tiny ones are bounded too.


@dataclass(eq=False)
class _Segment:
    tokens: list[int]
    snapshot: Snapshot
    parent: "_Segment | None" = None
    logits: Row | None = None
    """After the last token. They let a segment that ends a prompt serve that same prompt."""
    size: int = 0
    children: dict[int, list["_Segment"]] = field(default_factory=dict)
    """By their first token."""

    @property
    def stop(self) -> int:
        return self.snapshot.stop


class Hit(NamedTuple):
    logits: Row | None
    """Set if the whole prompt was restored."""
    fork: int
    """Where the prompt leaves the longest one seen before: worth saving, as others may fork there too."""


class PrefixCache:
    """Shares out the `budget` bytes that the pool has reserved, and drops the least recently used segments first."""

    def __init__(self, pool: Pool, budget: int) -> None:
        self._pool, self._budget = pool, budget
        self.clear()

    def clear(self) -> None:
        self._changing = True  # An interrupt leaves it set, and the next call starts afresh.
        self._root, self.size = _Segment([], Snapshot(0, 0, 0)), 0
        self._recent: OrderedDict[_Segment, None] = OrderedDict()
        self._gaps = [(0, self._budget)]
        self._changing = False

    def restore(self, slot: Slot, prompt: list[int], top: int | None = None, banned: np.ndarray | None = None) -> Hit:
        """Brings a fresh slot as far into `prompt` as the cache allows. `top` and `banned` are as in `Feed`."""
        found, fork = self._deepest(prompt)
        if found.stop == len(prompt) and found.logits is not None and not holds(found.logits, top, banned):
            found, fork = self._deepest(prompt[:-1])[0], 0
        for segment in reversed(self._touch(found)):
            self._pool.restore(slot, segment.snapshot)
        return Hit(found.logits if found.stop == len(prompt) else None, fork)

    def save(self, slot: Slot, tokens: list[int], logits: Row) -> None:
        """Remembers `slot`, which holds the first `slot.length` of `tokens`, if there is room."""
        parent, _ = self._deepest(tokens[: slot.length])
        size = aligned(self._pool.snapshot_bytes(slot, parent.stop) + logits.nbytes + _OVERHEAD_BYTES)
        path = self._touch(parent)
        if parent.stop == slot.length or size + sum(segment.size for segment in path) > self._budget:
            return
        self._changing = True
        while (offset := self._claim(size)) is None and len(self._recent) > len(path):
            self._evict()
        if offset is not None:
            snapshot = self._pool.save(slot, parent.stop, offset)
            segment = _Segment(tokens[parent.stop : slot.length], snapshot, parent, logits.copy(), size)
            parent.children.setdefault(segment.tokens[0], []).append(segment)
            self.size += size
            self._touch(segment)
        self._changing = False

    def _deepest(self, tokens: list[int]) -> tuple[_Segment, int]:
        if self._changing:
            self.clear()
        best, fork, open_ends = self._root, 0, [self._root]
        while open_ends:
            segment = open_ends.pop()
            best = max(best, segment, key=lambda segment: segment.stop)
            for child in segment.children.get(tokens[segment.stop], ()) if segment.stop < len(tokens) else ():
                ours = tokens[segment.stop : child.stop]
                if ours == child.tokens:
                    open_ends.append(child)
                else:
                    differs = (i for i, token in enumerate(ours) if token != child.tokens[i])
                    fork = max(fork, segment.stop + next(differs, len(ours)))
        return best, fork

    def _touch(self, segment: _Segment) -> list[_Segment]:
        """Marks the path as used, parents last, so that the oldest segment is a leaf."""
        path = []
        while segment.parent is not None:
            self._recent[segment] = None
            self._recent.move_to_end(segment)
            path.append(segment)
            segment = segment.parent
        return path

    def _claim(self, size: int) -> int | None:
        """The start of the lowest gap that is large enough."""
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        return None

    def _evict(self) -> None:
        segment, _ = self._recent.popitem(last=False)
        assert segment.parent is not None
        siblings = segment.parent.children[segment.tokens[0]]
        siblings.remove(segment)
        if not siblings:
            del segment.parent.children[segment.tokens[0]]
        self.size -= segment.size
        gaps, start, stop = self._gaps, segment.snapshot.offset, segment.snapshot.offset + segment.size
        index = bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, stop))
