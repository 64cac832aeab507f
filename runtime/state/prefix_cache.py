"""Saved state for prompts that come again.

K/V can be cut at any token, but the convolution state exists only where it was saved. So the cache is
a tree of segments, each with the K/V of its own tokens and the convolution state at its end.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from .pool import Pool, Slot, Snapshot

BLOCK = 128
"""Prefill saves a segment at each multiple of this many tokens."""
_OVERHEAD_BYTES = 4096  # Counted per segment, so that tiny ones are bounded too.


@dataclass(eq=False)
class _Segment:
    tokens: list[int]
    parent: "_Segment | None" = None
    snapshot: Snapshot | None = None
    logits: np.ndarray | None = None
    """After the last token. They let a segment that ends a prompt serve that same prompt."""
    children: dict[int, list["_Segment"]] = field(default_factory=dict)
    """By their first token."""
    stop: int = 0
    size: int = 0


@dataclass
class Hit:
    logits: np.ndarray | None
    """Set if the whole prompt was restored."""
    fork: int
    """Where the prompt leaves the longest one seen before: worth saving, as others may fork there too."""


class PrefixCache:
    """Holds at most `budget` bytes on the device, and drops the least recently used segments first."""

    def __init__(self, pool: Pool, budget: int) -> None:
        self._pool, self._budget, self._root = pool, budget, _Segment([])
        self._recent: OrderedDict[_Segment, None] = OrderedDict()
        self.size = 0

    def restore(self, slot: Slot, prompt: list[int]) -> Hit:
        """Brings a fresh slot as far into `prompt` as the cache allows."""
        found, fork = self._deepest(prompt)
        for segment in reversed(self._touch(found)):
            assert segment.snapshot is not None
            self._pool.restore(slot, segment.snapshot)
        return Hit(found.logits if found.stop == len(prompt) else None, fork)

    def save(self, slot: Slot, tokens: list[int], logits: np.ndarray) -> None:
        """Remembers `slot`, which holds the first `slot.length` of `tokens`."""
        parent, _ = self._deepest(tokens[: slot.length])
        if parent.stop == slot.length:
            return
        snapshot = self._pool.save(slot, parent.stop)
        size = snapshot.buffer.size + logits.nbytes + _OVERHEAD_BYTES
        segment = _Segment(tokens[parent.stop : slot.length], parent, snapshot, logits.copy(), {}, slot.length, size)
        parent.children.setdefault(segment.tokens[0], []).append(segment)
        self.size += size
        self._touch(segment)
        while self.size > self._budget:
            self._evict()

    def clear(self) -> None:
        while self._recent:
            self._evict()

    def _deepest(self, tokens: list[int]) -> tuple[_Segment, int]:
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
        """Marks the path as used, parents last, so that the oldest segment is always a leaf."""
        path = []
        while segment.parent is not None:
            self._recent[segment] = None
            self._recent.move_to_end(segment)
            path.append(segment)
            segment = segment.parent
        return path

    def _evict(self) -> None:
        segment, _ = self._recent.popitem(last=False)
        assert segment.parent is not None and segment.snapshot is not None
        siblings = segment.parent.children[segment.tokens[0]]
        siblings.remove(segment)
        if not siblings:
            del segment.parent.children[segment.tokens[0]]
        self._pool.discard(segment.snapshot)
        self.size -= segment.size
