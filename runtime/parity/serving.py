"""The recorded cases again, put through what serving does to a sequence on a GPU."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.base import Backend
from ..state.pool import Pool, Snapshot
from ..state.shortlist import Shortlist, log_sum_exp
from ..state.slots import Feed, Slot
from .bans import set_apart
from .cases import Case, Results, Row
from .compare import Comparison
from .report import Measurement, Report
from .runner import run_steps

_STEADY = 16
"""After this many decode steps a CUDA graph has been captured, and launched."""
_SHORTLIST_TOLERANCE = 1e-4  # Both sides start from the same fp32 logits, whatever the precision.


def check_serving(backend: Backend, cases: list[Case], comparison: Comparison, report: Report) -> None:
    """It needs only two cases that every generator's bundle has. A user's own inputs are not among them."""
    named = {case.name: case for case in cases}
    if not {"chunks", "decode"} <= named.keys():
        return
    chunks, decode, manifest = named["chunks"], named["decode"], backend.manifest
    sizes = chunks.rows[0].chunks
    saved = sum(
        4 * math.prod(spec.shape) * (len(sizes) if spec.whole else sum(sizes) / spec.shape[1])
        for spec in manifest.state
    )
    slots = 3 if manifest.limits.max_batch < 3 else None
    with closing(Pool(backend, slots=slots, cache_bytes=math.ceil(saved))) as pool:
        comparison.add_repeats_to(report, list(_repeats(pool, chunks, decode)))
        if backend.shortlists:
            error = _shortlist_error(pool, decode.rows[0])
            report.measurements.append(
                Measurement(backend.name, "the host", "shortlists", "logits", error, _SHORTLIST_TOLERANCE)
            )


def _repeats(pool: Pool, chunks: Case, decode: Case) -> Iterator[tuple[Case, Results]]:
    batch = _staggered(decode, "full batch", pool.max_slots)
    for _ in range(math.ceil(_STEADY / np.count_nonzero(decode.rows[0].chunks))):
        results = run_steps(pool, batch)
    yield batch, results
    prompts = _staggered(chunks, "shared prompts", pool.max_slots)
    yield prompts, run_steps(pool, prompts)

    source = chunks.rows[0].source
    neighbours = [pool.acquire(source)] if pool.max_slots > 2 else []  # So that the rest is not in the first slot.
    changes = {"reused slot": partial(_reuse, pool, chunks.rows[0]), "rewind": partial(_rewind, pool)}
    if source is None:  # An encoder-decoder has no prefix cache.
        changes["restore"] = partial(_restore, pool, [])
    if pool.max_slots > 1:
        changes["fork"] = partial(_fork, pool)
    for name, change in changes.items():
        yield replace(chunks, name=name), run_steps(pool, chunks, change)
    for slot in neighbours:
        pool.release(slot)


def _staggered(case: Case, name: str, count: int) -> Case:
    """Its one row `count` times. Neighbours start at different steps, so that a mix-up of rows shows."""
    (row,) = case.rows
    spread = min(count, max(2, min(7, int(np.count_nonzero(row.chunks)) // 3)))
    delays = [index % spread for index in range(count)]
    rows = [replace(row, chunks=[0] * delay + row.chunks + [0] * (spread - 1 - delay)) for delay in delays]

    def repeated(found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {key: np.concatenate([array] * count) for key, array in found.items()}

    expected = {origin: Results(repeated(x.arrays), repeated(x.traces)) for origin, x in case.expected.items()}
    return replace(case, name=name, rows=rows, expected=expected)


def _reuse(pool: Pool, row: Row, slot: Slot) -> Slot:
    if slot.length:
        return slot
    pool.step([slot], [row.tokens[:0:-1]])
    pool.release(slot)
    return pool.acquire(row.source)


def _rewind(pool: Pool, slot: Slot) -> Slot:
    """As when a draft is rejected."""
    pool.run([Feed(slot, [0, 0][: pool.max_length - slot.length], top=0)])
    return slot


def _restore(pool: Pool, saved: list[tuple[Snapshot, int]], slot: Slot) -> Slot:
    """As the prefix cache does: a segment for each chunk, and all of them into a fresh slot. `saved` has their ends."""
    if not slot.length:
        return slot
    start, offset = (saved[-1][0].stop, saved[-1][1]) if saved else (0, 0)
    saved.append((pool.save(slot, start, offset), offset + pool.snapshot_bytes(slot, start)))
    pool.release(slot)
    slot = pool.acquire()
    for snapshot, _ in saved:
        pool.restore(slot, snapshot)
    return slot


def _fork(pool: Pool, parent: Slot) -> Slot:
    """The case goes on in the child, after the parent has gone another way."""
    child = pool.fork(parent)
    pool.step([parent], [[0]])
    pool.release(parent)
    return child


@np.errstate(all="ignore")
def _shortlist_error(pool: Pool, row: Row) -> float:
    """What the device picked from a full batch's logits, against the same from the whole logits on the host."""
    slots, errors = [pool.acquire(row.source) for _ in range(pool.max_slots)], list[float]()
    # Steps that are not committed keep one shape, and so come to run as a graph.
    for size, batch in [(2, slots[:1]), (2, slots), *[(1, slots)] * 4]:
        ids = [np.resize(np.roll(np.array(row.tokens), slot.index + len(errors)), size + 1).tolist() for slot in batch]
        targets = (np.array(ids)[:, 1:] % pool.backend.manifest.vocab_size).tolist()  # A start token may have no logit.
        feeds = [Feed(slot, x[:-1], size, targets=y) for slot, x, y in zip(batch, ids, targets, strict=True)]
        pool.run(feeds)
        for feed in feeds:
            assert feed.logprobs is not None
            for whole, short, target, logprob in zip(
                feed.rows, feed.shortlists, feed.targets, feed.logprobs, strict=True
            ):
                assert isinstance(whole, np.ndarray) and isinstance(short, Shortlist)
                total, distinct = log_sum_exp(whole)[0], np.unique(short.ids)
                if len(distinct) < len(short.ids) or distinct[0] < 0 or distinct[-1] >= len(whole):
                    return math.inf
                ours = np.r_[short.logits, np.sort(short.logits), short.total, logprob]
                theirs = np.r_[whole[short.ids], np.sort(whole)[-len(distinct) :], total, whole[target] - total]
                scales = np.where(set_apart(theirs), np.abs(theirs), max(1.0, abs(total)))
                errors.append(np.where(ours == theirs, 0, np.abs(ours - theirs) / scales).max())
    return float(np.max(errors))
