"""Faults to plant in the state manager, each with the layer and the stage that the gate must name."""

import numpy as np

from mdha.runtime.state.buffers import WholeState
from mdha.runtime.state.pool import Pool
from mdha.runtime.state.step_inputs import StepInputs
from tests.export.verification.faults import fault

STATE_FAULTS = {}


def with_inputs(monkeypatch, changed):
    fill = StepInputs.fill

    def faulty(*arguments):
        arrays = fill(*arguments)
        return arrays | changed(arrays)

    monkeypatch.setattr(StepInputs, "fill", faulty)


@fault(0, "convolution", STATE_FAULTS)
def convolution_state_never_kept(monkeypatch):
    commit = Pool.commit

    def faulty(self, feed, rejected=0):
        commit(self, feed, rejected)
        for state in self.buffers.whole:
            self.backend.memory.copy(state.used(feed.slot), state.initial())

    monkeypatch.setattr(Pool, "commit", faulty)


@fault(0, "convolution", STATE_FAULTS)
def slot_not_cleared(monkeypatch):
    """A new sequence starts from what was left in the first slot."""
    monkeypatch.setattr(WholeState, "initial", lambda self: self.rows(0, 0))


@fault(0, "convolution", STATE_FAULTS)
def padding_counted(monkeypatch):
    with_inputs(monkeypatch, lambda arrays: {"counts": np.full_like(arrays["counts"], arrays["tokens"].shape[1])})


@fault(None, "embedding", STATE_FAULTS)
def position_never_advances(monkeypatch):
    with_inputs(monkeypatch, lambda arrays: {"positions": 0 * arrays["positions"]})
