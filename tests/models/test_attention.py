import itertools

import pytest
import torch

from mdha import InputError
from mdha.models import MultiDConvHeadAttention
from tests.support.models import close, randomised
from tests.support.oracle import Oracle

torch.manual_seed(0)
X = torch.randn(3, 9, 16)


def layer(**options):
    return randomised(MultiDConvHeadAttention(16, 2, **options))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"kernel_size": 4, "taps": "shared_heads"}, {"taps": "single", "bias": False, "conv_bias": False}],
)
def test_follows_the_formula(options, causal):
    module = layer(causal=causal, **options)
    close(module(X)[1], Oracle(module, causal=causal, causal_taps=causal).attention(X[1].double().numpy(), ""))


def test_without_convolution_it_is_torchs_attention():
    ours, theirs = layer(conv="none", causal=False), torch.nn.MultiheadAttention(16, 2, batch_first=True)
    names = {"qkv.": "in_proj_", "output.": "out_proj."}
    theirs.load_state_dict(
        {names[key[: key.index(".") + 1]] + key.split(".")[1]: x for key, x in ours.state_dict().items()}
    )
    padding = torch.arange(9) >= torch.tensor([[9], [4], [1]])
    close(ours(X, padding)[~padding], theirs(X, X, X, padding)[0][~padding])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("rows", [["........x", ".......xx", "xxxxxxxxx"], [".....xxx."], ["x..x.xx..", "........."]])
def test_padding_anywhere_changes_nothing(rows, causal):
    module, x = layer(causal=causal), X[: len(rows)]
    padding = torch.tensor([[mark == "." for mark in row] for row in rows])
    padded = module(x.masked_fill(padding[..., None], torch.nan), padding)
    assert (padded[padding] == 0).all()
    for row, real in enumerate(~padding):
        if real.any():
            close(padded[row, real], module(x[row, real][None])[0])


def test_padding_on_a_continued_pass_stays_out_of_the_window():
    module = layer()
    _, state = module.step(X[:2, :4])
    _, state = module.step(X[:2, 4:], state, torch.tensor([[True, True, False, True, True], [False] * 5]))
    last, state = module.step(X[:2, :1], state)
    for row, order in enumerate(([0, 1, 2, 3, 6, 0], [*range(9), 0])):
        alone, expected = module.step(X[row, order][None])
        close(last[row], alone[0, -1:])
        close(state.tensors["conv"][row], expected.tensors["conv"][0])


def test_every_chunking_gives_the_same_result_and_state():
    module = layer()
    whole, final = module.step(X[:, :7])
    for cuts in itertools.product([False, True], repeat=6):
        edges, state, parts = [0, *itertools.compress(range(1, 7), cuts), 7], None, []
        for start, stop in itertools.pairwise(edges):
            part, state = module.step(X[:, start:stop], state)
            parts.append(part)
        close(torch.cat(parts, 1), whole)
        for name, tensor in final.tensors.items():
            close(state.tensors[name], tensor)


def test_gradients_reach_the_taps_through_padding():
    module = layer().train()
    module(X, torch.arange(9) < torch.tensor([[0], [3], [9]])).square().sum().backward()
    assert module.conv.weight.grad.isfinite().all() and module.conv.weight.grad.abs().min() > 0


def test_a_hugging_face_mask_is_refused_not_inverted():
    with pytest.raises(InputError, match="attention_mask == 0"):
        layer()(X, torch.ones(3, 9, dtype=torch.long))
