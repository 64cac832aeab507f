"""A long reference pass computes its masks and scores a few queries at a time, and gives the same."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from mdha.export.decoder.long_reference import in_pieces
from tests.export.decoder.decoders import Apply, Attention, Stack, distances, heads, merged
from tests.export.decoder.families import tiny
from tests.support.models import close, decoder, randomised

LENGTH = 700


def in_place(x):
    hidden = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu_(1)
    scores = heads(x) @ heads(x).mT
    scores += hidden
    return merged(scores.softmax(-1) @ heads(x))


def with_time_innermost(x):
    x = heads(x.mT.contiguous().mT)
    return merged(F.scaled_dot_product_attention(x, x, x, is_causal=True))


def changed_through_a_view(x):
    seen = distances(x.shape[1]) >= 0
    seen[None].logical_and_(distances(x.shape[1]) < 5)
    return merged(F.scaled_dot_product_attention(heads(x), heads(x), heads(x), seen))


MODELS = {
    "spelled out": lambda: Stack(Attention(scores=torch.tanh), Apply(in_place)),
    "fused": lambda: Stack(Attention(mask=lambda far: (far >= 0) & (far < 9)), Apply(with_time_innermost)),
    "alibi": lambda: decoder(positions="alibi", max_length=LENGTH),
    "mistral": lambda: tiny("mistral"),
    "relative bias": lambda: decoder(positions="relative", max_length=LENGTH),
    "needs the whole": lambda: Stack(Apply(changed_through_a_view)),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_logits_are_the_same_and_no_tensor_holds_every_pair(name, monkeypatch):
    monkeypatch.setattr("mdha.export.decoder.long_reference._LONGEST_WHOLE", 100)
    monkeypatch.setattr("mdha.export.decoder.long_reference._PIECE", 37 * LENGTH)
    module, tokens = MODELS[name](), torch.randint(37, (1, LENGTH))
    module = module.eval() if name == "mistral" else randomised(module)
    with profile(profile_memory=True) as record:
        logits = in_pieces(lambda: module(tokens)[0], LENGTH)
    close(logits, module(tokens)[0], 1e-5)
    assert (max(x.self_cpu_memory_usage for x in record.events()) < LENGTH**2) == (name != "needs the whole")
