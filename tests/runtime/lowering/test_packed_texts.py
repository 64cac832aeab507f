"""Our own encoders over packed tokens. The oracle is the module on each text alone."""

import numpy as np
import pytest
import torch

from mdha.runtime import load
from tests.support import models
from tests.support.graphs import needs_kernels

pytestmark = needs_kernels
ENCODERS = {
    "centred taps and rotary": {"positions": "rotary", "kv_heads": 2, "kernel_size": 4},
    "causal taps and ALiBi": {"positions": "alibi", "encoder_taps": "causal"},
}
LENGTHS = [150, 1, 17, 16, 3, 0, 33]


@pytest.fixture(params=["centred taps and rotary", pytest.param("causal taps and ALiBi", marks=pytest.mark.slow)])
def made(exported, request):
    return exported(request.param, lambda: models.encoder(max_length=160, **ENCODERS[request.param]))


def batch():
    """Padding lies anywhere."""
    random = np.random.default_rng(0)
    padding = np.array([random.permutation(160) >= length for length in LENGTHS])
    return {"tokens": random.integers(models.VOCAB, size=padding.shape), "padding_mask": padding}


def test_each_text_has_its_lone_answer_to_the_bit_on_our_kernels(made):
    inputs = batch()
    with load(made.path, "cpu", threads=2) as model, torch.no_grad():
        rewrites, layers = model.engine.backend.rewrites, made.model.config.layers
        assert (rewrites["fused attentions"], rewrites["fused convolutions"]) == (layers, layers)
        together = model.run(**inputs)["hidden"]
        assert not together[inputs["padding_mask"]].any()
        for hidden, tokens, padding in zip(together, *inputs.values(), strict=True):
            if (ids := tokens[~padding][None]).size:
                models.close(hidden[~padding], made.model(torch.tensor(ids))[0])
                np.testing.assert_array_equal(hidden[~padding], model.run(tokens=ids)["hidden"][0])


@pytest.mark.parametrize("native, most", [(None, 4), ("0", 1.25)])
def test_a_long_text_does_not_make_the_short_ones_dear(made, monkeypatch, native, most):
    if native:
        monkeypatch.setenv("MDHA_NATIVE", native)
    with load(made.path, "cpu", threads=1) as model:
        calls, run = [], model.engine.backend.run
        monkeypatch.setattr(
            model.engine.backend, "run", lambda name, x: calls.append(x["padding_mask"]) or run(name, x)
        )
        model.run(**batch())
    assert sum(len(x) for x in calls) == len(LENGTHS)
    assert all(x.size <= most * (~x).sum() + 64 for x in calls)
