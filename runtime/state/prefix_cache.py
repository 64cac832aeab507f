"""Saved state for prompts that come again.

K/V can be cut at any token, but convolution and recurrent state exist only where they were saved. So the cache is
a tree of segments, each with the K/V of its own tokens and that other state at its end.

A hit tells a client that someone sent the same tokens before. So where a prompt is saved depends on that prompt alone,
and a guess at another's must get a whole message, a whole interval or the whole prompt right. Nor may a guess that was
sent beforehand show later that it was used. So a chat's `stops` keep it from resuming inside a user's message. A
completion resumes from a prompt that it extends, but leaves the cache as it would have without that hit.
"""

import hashlib
import json
import math
from array import array
from bisect import bisect
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..backends.memory import aligned
from ..bundle.manifest import Manifest
from .pool import Pool, Snapshot
from .shortlist import Row, holds
from .slots import Slot

BLOCK = 128
"""The least interval at which a prompt is saved, in tokens."""
_MOST_BLOCKS, _BYTES_PER_BLOCK = 8, 2**22
SCOPE_OPTIONS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")
_OVERHEAD_BYTES = 4096  # Counted per segment, so that tiny ones are bounded too.


def cache_scope(options: Mapping[str, object]) -> bytes:
    """The same for two requests only if they agree in all of `SCOPE_OPTIONS`."""
    values = [options.get(name) for name in SCOPE_OPTIONS]
    return b"" if all(x is None for x in values) else hashlib.sha256(json.dumps(values).encode()).digest()


def interval_of(manifest: Manifest) -> int:
    """Each snapshot holds all the recurrent state, so where that is large they lie further apart."""
    size = sum(4 * math.prod(spec.shape) for spec in manifest.state if spec.update == "recur")
    return BLOCK * min(1 + size // _BYTES_PER_BLOCK, _MOST_BLOCKS)


def save_points(length: int, message_ends: Sequence[int], step: int = BLOCK) -> list[int]:
    """Where a prompt is saved. Each place ends a step, so short messages in the middle of a chat are saved together."""
    anchors = [0]
    for end in message_ends:
        if anchors[-1] < end < length and (end - anchors[-1] >= step or end in (message_ends[0], message_ends[-1])):
            anchors.append(end)
    return [x for start, stop in pairwise([*anchors, length]) for x in (*range(start + step, stop, step), stop)]


def resume_points(whole: Sequence[int], answers: Sequence[range] | None) -> set[int]:
    """A request's own places: after a `whole` message or interval, or where an earlier turn of its chat ended."""
    return set(whole).union(*answers or ())


@dataclass(eq=False)
class _Segment:
    key: bytes
    """The scope, and the segment's own tokens."""
    snapshot: Snapshot
    parent: "_Segment | None" = None
    logits: Row | None = None
    """After the last token. They let a segment that ends a prompt serve that same prompt."""
    size: int = 0
    children: dict[int, dict[bytes, "_Segment"]] = field(default_factory=dict)
    """By where they stop, and their key. A hash takes no longer for a near miss than for a far one."""

    @property
    def stop(self) -> int:
        return self.snapshot.stop


def _path(segment: _Segment) -> list[_Segment]:
    """From it to the first, without the root."""
    path = []
    while segment.parent is not None:
        path.append(segment)
        segment = segment.parent
    return path


class PrefixCache:
    """Shares out the `budget` bytes that the pool has reserved, and drops the least recently used segments first."""

    def __init__(self, pool: Pool, budget: int) -> None:
        self._pool, self._budget, self.interval = pool, budget, interval_of(pool.backend.manifest)
        self.clear()

    def clear(self) -> None:
        self._changing = True  # An interrupt leaves it set, and the next call starts afresh.
        self._root, self.size = _Segment(b"", Snapshot(0, 0, 0)), 0
        self._recent: OrderedDict[_Segment, None] = OrderedDict()
        self._gaps = [(0, self._budget)]
        self._changing = False

    def restore(
        self,
        slot: Slot,
        prompt: list[int],
        scope: bytes,
        top: int | None,
        banned: np.ndarray | None,
        stops: Container[int],
        extends: bool,
    ) -> Row | None:
        """Brings a fresh slot as far into `prompt` as the cache allows. `top` and `banned` are as in `Feed`.

        It resumes at one of `stops`, or if it `extends` others, after any prompt.
        Returns the logits after the prompt, if it restored all of it.
        """
        whole = self._deepest(prompt, scope, stops)
        if whole.stop == len(prompt) and whole.logits is not None and not holds(whole.logits, top, banned):
            whole = self._deepest(prompt[:-1], scope, stops)
        self._touch(whole)
        found = whole
        if extends and whole.stop < len(prompt):  # Not past the next place that it would save.
            before = min(whole.stop - whole.stop % self.interval + self.interval, len(prompt))
            found = self._deepest(prompt[: before - 1], scope, range(before))
        for segment in reversed(_path(found)):
            self._pool.restore(slot, segment.snapshot)
        return found.logits if found.stop == len(prompt) else None

    def save(self, slot: Slot, tokens: list[int], scope: bytes, logits: Row, stops: Container[int]) -> None:
        """Remembers `slot`, which holds the first `slot.length` of `tokens`, if there is room."""
        parent = self._deepest(tokens[: slot.length], scope, stops)
        size = aligned(self._pool.snapshot_bytes(slot, parent.stop) + logits.nbytes + _OVERHEAD_BYTES)
        path = self._touch(parent)
        if parent.stop == slot.length or size + sum(segment.size for segment in path) > self._budget:
            return
        self._changing = True
        while (offset := self._claim(size)) is None and len(self._recent) > len(path):
            self._evict()
        if offset is not None:
            snapshot = self._pool.save(slot, parent.stop, offset)
            key = scope + array("i", tokens[parent.stop : slot.length]).tobytes()
            segment = _Segment(key, snapshot, parent, logits.copy(), size)
            parent.children.setdefault(segment.stop, {})[key] = segment
            self.size += size
            self._touch(segment)
        self._changing = False

    def _deepest(self, tokens: list[int], scope: bytes, stops: Container[int]) -> _Segment:
        """Of those that hold all of `tokens`, or a part that ends at one of `stops`."""
        if self._changing:
            self.clear()
        best, open_ends, packed = self._root, [self._root], array("i", tokens)
        while open_ends:
            segment = open_ends.pop()
            if segment.stop == len(tokens) or segment.stop in stops:
                best = max(best, segment, key=lambda segment: segment.stop)
            for stop, children in segment.children.items():
                if stop <= len(tokens) and (child := children.get(scope + packed[segment.stop : stop].tobytes())):
                    open_ends.append(child)
        return best

    def _touch(self, segment: _Segment) -> list[_Segment]:
        """Marks the path as used, parents last, so that the oldest segment is a leaf."""
        for part in (path := _path(segment)):
            self._recent[part] = None
            self._recent.move_to_end(part)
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
        siblings = segment.parent.children[segment.stop]
        del siblings[segment.key]
        if not siblings:
            del segment.parent.children[segment.stop]
        self.size -= segment.size
        gaps, start, stop = self._gaps, segment.snapshot.offset, segment.snapshot.offset + segment.size
        index = bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, stop))
