import numpy as np
import pytest

from mdha.export.quantization.calibration import Trial
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import array_of
from mdha.runtime.lowering.matmuls import matmuls_of
from mdha.runtime.parity.cases import load_cases
from tests.support.models import full_pass


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_weights_that_give_no_number_cost_more_than_any_others(tiny, broken):
    bundle = open_bundle(tiny.path)
    (value,) = list(matmuls_of(bundle.read_graph("model")))[-1].weights
    key, weight = ("model", value.name), array_of(value)
    trial = Trial(bundle, load_cases(bundle)[:1], [key])
    losses = [trial.loss(x) for x in ({}, {key: lambda: -weight}, {key: lambda: np.full_like(weight, broken)})]
    assert losses[0] == (0, 0, 0) and losses[1].misses > 0.9 and (np.diff(losses, axis=0)[:, :2] > 0).all()


def test_a_shift_of_all_logits_costs_no_kl_but_counts_as_the_gate_counts_it(tiny):
    bundle = open_bundle(tiny.path)
    value = list(matmuls_of(bundle.read_graph("model")))[-1].bias
    key, bias, (case, *_) = ("model", value.name), array_of(value), load_cases(bundle)
    logits = full_pass(tiny.model, case.rows[0].tokens[:-1])
    loss = Trial(bundle, [case], [key]).loss({key: lambda: bias + 1})
    assert loss.mean == pytest.approx(0, abs=1e-6)
    assert loss.worst**-0.5 == pytest.approx((np.ptp(logits, 1) + np.abs(logits.mean(1))).min(), rel=1e-3)
