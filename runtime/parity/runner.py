"""Running recorded cases on a back end, through the same pool as generation."""

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np

from ..backends.base import Backend
from ..inputs.preconditions import accepted
from ..state.pool import Pool
from ..state.slots import Feed, Slot
from .cases import Case, Results, Row
from .recorder import Recorder
from .routes import routes_of, takes_routes

_DRAFT, _DRAFT_EVERY = 2, 8
_LOGITS_AT_ONCE = 2**25  # A step with more takes its rows one by one.


def run_cases(backend: Backend, cases: list[Case]) -> Generator[Results, None, None]:
    if not backend.manifest.generates:
        yield from (_run_stateless(backend, case) for case in cases)
        return
    with closing(Pool(backend, slots=max(len(case.rows) for case in cases), max_draft=_DRAFT)) as pool:
        yield from (run_steps(pool, case) for case in cases)


@np.errstate(all="ignore")  # A broken model's NaN is a finding, not a warning.
def _run_stateless(backend: Backend, case: Case) -> Results:
    recorder, manifest = Recorder(case), backend.manifest
    declared = {spec.name for spec in manifest.graphs["model"].outputs}
    for name, values in accepted(manifest.graphs["model"], backend.run("model", case.inputs)).items():
        if name in declared:
            recorder.output(name, values, classes=manifest.classifies)
        else:
            recorder.whole(name, 0, values)
    return recorder.results()


def _last_logits(pool: Pool, row: Row) -> np.ndarray:
    """Of the first chunk, selected alone as generation selects them. The cases ask for every row of a chunk."""
    slot = pool.acquire(row.source)
    logits = pool.step([slot], [row.tokens[: row.chunks[0]]])[0]["logits"].copy()
    pool.release(slot)
    return logits


def _with_a_rejected_draft(pool: Pool, feed: Feed) -> None:
    """Runs the step with wrong tokens after its own. If the pool takes just those back, the step is done."""
    slot, length, size = feed.slot, feed.slot.length, len(feed.tokens)
    if length + size + _DRAFT > pool.max_length or size + _DRAFT > pool.max_chunk:
        return
    given = feed.given and {name: np.pad(x, [(0, _DRAFT), (0, 0)], "edge") for name, x in feed.given.items()}
    trial = Feed(slot, [*feed.tokens, *[feed.tokens[-1] // 2] * _DRAFT], feed.wanted + _DRAFT, _DRAFT, given=given)
    pool.run([trial])
    pool.commit(trial, _DRAFT)
    if slot.length > length:
        feed.outputs, feed.end = {name: x[:-_DRAFT] for name, x in trial.outputs.items()}, slot.mark


def _record_step(pool: Pool, feeds: dict[int, Feed], recorder: Recorder, last: np.ndarray | None) -> None:
    """`feeds` are by the case's rows. `last` takes the place of the first one's last logits."""
    for feed in feeds.values():
        pool.check_room(feed.slot, len(feed.tokens))
    waiting = [feed for feed in feeds.values() if feed.end is None]
    if waiting:
        pool.run(waiting)
    for feed in waiting:
        pool.commit(feed)
    for index, feed in feeds.items():
        logits, size = feed.outputs.pop("logits"), len(feed.tokens)
        if last is not None:
            logits, last = np.concatenate([logits[:-1], last]), None
        if logits.size:  # A part of a graph that ends before the head has none.
            recorder.logits(index, feed.slot.length - feed.wanted, logits)
        for name, values in feed.outputs.items():
            recorder.tokens(name, index, feed.slot.length - size, values[:size])
        for name, values in pool.read(feed.slot, ["replace", "recur"]).items():
            recorder.window(name, index, values)


@np.errstate(all="ignore")
def run_steps(pool: Pool, case: Case, before_step: Callable[[Slot], Slot] | None = None) -> Results:
    """`before_step` may do anything to a slot, and returns one that holds the same sequence."""
    recorder, routed = Recorder(case), takes_routes(pool.backend.manifest)
    last = _last_logits(pool, case.rows[0]) if case.name == "prefill" and not routed else None
    slots = [pool.acquire(row.source) for row in case.rows]
    for step in range(len(case.rows[0].chunks)):
        fed = [(i, row, slots[i].length, row.chunks[step]) for i, row in enumerate(case.rows) if row.chunks[step]]
        if before_step and fed:
            slots = [before_step(slot) for slot in slots]
        feeds = {}
        for index, row, start, size in fed:
            first = next((p for p in row.scored if start <= p < start + size), start + size - 1)
            feeds[index] = Feed(slots[index], row.tokens[start : start + size], start + size - first)
            feeds[index].given = routes_of(case, index, start, size) if routed else None
            if pool.backend.packed and case.name == "decode" and step % _DRAFT_EVERY == 1:  # Only those keep a part.
                _with_a_rejected_draft(pool, feeds[index])
        large = sum(feed.wanted for feed in feeds.values()) * pool.backend.manifest.vocab_size > _LOGITS_AT_ONCE
        for part in [{index: feed} for index, feed in feeds.items()] if large else [feeds] * bool(feeds):
            _record_step(pool, part, recorder, last)
            last = None
    # K/V are read last, which also shows whether a later step damaged them.
    for index, slot in enumerate(slots):
        for name, values in pool.read(slot, ["append"]).items():
            recorder.tokens(name, index, 0, values)
        for name, values in pool.read(slot, ["constant"]).items():
            recorder.whole(name, index, values)
    for slot in slots:
        pool.release(slot)
    return recorder.results()
