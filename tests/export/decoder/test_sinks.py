"""However attention sinks are spelled, they stay on the fused operator. A near miss does not, and is still right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha.runtime import load
from tests.export.decoder.attentions import COUNT, SIZE, Attend, later
from tests.export.decoder.checks import follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import Stack, distances


def masked(q, k):
    return (q @ k.mT / 3).masked_fill(later(q), -torch.inf)


def column_with_a_shift(q, k, v, sink):
    scores = torch.cat([sink[:, None, None].expand(len(q), -1, q.shape[2], 1), masked(q, k)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., 1:] @ v


def factor(q, k, v, sink):
    """With a window, and a bias that moves each query's scores as a whole, which only a sink notices."""
    far = distances(q.shape[2])
    scores = masked(q, k).masked_fill(far > 5, -1e9) + 0.1 * torch.arange(q.shape[2])
    return scores.softmax(-1) @ v * (scores.logsumexp(-1) - sink[:, None]).sigmoid()[..., None]


def plus_one(q, k, v, epsilon=0.0):
    peak = (scores := masked(q, k)).amax(-1, keepdim=True)
    powers = (scores - peak).exp()
    return powers @ v / (powers.sum(-1, keepdim=True) + (-peak).exp() + epsilon)


def from_the_token(q, k, v, project):
    return torch.cat([masked(q, k), project(q)], -1).log_softmax(-1).exp()[..., :-1] @ v


def zero_key(q, k, v, sink):
    mask = torch.zeros(COUNT, q.shape[2], q.shape[2]).masked_fill(later(q), -torch.inf)
    mask = torch.cat([mask, sink[:, None, None].expand(-1, q.shape[2], 1)], -1)
    return F.scaled_dot_product_attention(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)), mask)


def test_each_spelling_is_fused(tmp_path):
    layers = [Attend(x, COUNT, kv_heads=2) for x in (column_with_a_shift, factor, zero_key)]
    module = Stack(*layers, Attend(plus_one), Attend(from_the_token, nn.Linear(SIZE, 1), kv_heads=1))
    generator(module, tmp_path / "b")
    assert operators(tmp_path / "b")["SinkAttention"] == 5
    with load(tmp_path / "b", "cpu", threads=1) as model:
        assert model.engine.backend.packed
        follows_its_full_pass(model, module, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: plus_one(q, k, v, 1e-3),
        pytest.param(
            lambda q, k, v: masked(q, k).softmax(-1) @ v * (2 * masked(q, k).logsumexp(-1, True)).sigmoid(),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_is_nearly_a_sink_stays_in_standard_operators(function, tmp_path):
    generator(module := Stack(Attend(function)), tmp_path / "b")
    assert not operators(tmp_path / "b")["SinkAttention"]
    with load(tmp_path / "b", "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)
