"""Running recorded cases on a back end, through the same pool as generation."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from ..backends.base import Backend
from ..state.pool import Pool
from ..state.slots import Slot
from .cases import Case, Results
from .recorder import Recorder


def run_cases(backend: Backend, cases: list[Case]) -> Iterator[Results]:
    if not backend.manifest.generates:
        yield from (_run_stateless(backend, case) for case in cases)
        return
    with closing(Pool(backend, slots=max(len(case.rows) for case in cases))) as pool:
        yield from (run_steps(pool, case) for case in cases)


@np.errstate(all="ignore")  # A broken model's NaN is a finding, not a warning.
def _run_stateless(backend: Backend, case: Case) -> Results:
    recorder, manifest = Recorder(case), backend.manifest
    declared = {spec.name for spec in manifest.graphs["model"].outputs}
    for name, values in backend.run("model", case.inputs).items():
        if name in declared:
            recorder.output(name, values, classes=manifest.classifies)
        else:
            recorder.whole(name, 0, values)
    return recorder.results()


@np.errstate(all="ignore")
def run_steps(pool: Pool, case: Case, before_step: Callable[[Slot], Slot] | None = None) -> Results:
    """`before_step` may do anything to a slot, and returns one that holds the same sequence."""
    recorder = Recorder(case)
    slots = [pool.acquire(row.source) for row in case.rows]
    for step in range(len(case.rows[0].chunks)):
        fed = [(i, row, slots[i].length, row.chunks[step]) for i, row in enumerate(case.rows) if row.chunks[step]]
        if before_step and fed:
            slots = [before_step(slot) for slot in slots]
        tokens = [row.tokens[start : start + size] for _, row, start, size in fed]
        tails = [
            start + size - next((p for p in row.scored if start <= p < start + size), start + size - 1)
            for _, row, start, size in fed
        ]
        results = pool.step([slots[i] for i, *_ in fed], tokens, tails)
        for (index, _, start, size), tail, outputs in zip(fed, tails, results, strict=True):
            recorder.logits(index, start + size - tail, outputs.pop("logits"))
            for name, values in outputs.items():
                recorder.tokens(name, index, start, values[:size])
            for name, values in pool.read(slots[index], ["replace"]).items():
                recorder.window(name, index, values)
    # K/V are read last, which also shows whether a later step damaged them.
    for index, slot in enumerate(slots):
        for name, values in pool.read(slot, ["append"]).items():
            recorder.tokens(name, index, 0, values)
        for name, values in pool.read(slot, ["constant"]).items():
            recorder.whole(name, index, values)
    for slot in slots:
        pool.release(slot)
    return recorder.results()
