"""Which input holds the ids, what the others are, and which result the logits: from dataflow, with doubt an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export.capture.signature import Signature
from mdha.runtime import load
from tests.export.decoder.checks import IDS, generator
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH, distances, heads, merged, qkv
from tests.support.models import close, ids, randomised

ROW = torch.tensor([ids(13, vocab=VOCAB)])
REAL = torch.arange(9) < torch.tensor([[6], [9]])
ALL_PADDED = torch.arange(9) < torch.tensor([[6], [4]])


class Net(nn.Module):
    """`run(self, **inputs)` is its forward."""

    def __init__(self, run):
        super().__init__()
        self.run, self.qkv = run, qkv()
        self.embed, self.places, self.kinds = (nn.Embedding(rows, WIDTH) for rows in (VOCAB, BLOCK, 5))
        self.early, self.head = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, VOCAB)
        randomised(self)

    def forward(self, **inputs):
        return self.run(self, **inputs)

    def hidden(self, ids, seen=True, extra=0):
        x = self.embed(ids) + extra
        mask = (distances(ids.shape[1]) >= 0) & seen
        return x + merged(F.scaled_dot_product_attention(*map(heads, self.qkv(x).chunk(3, -1)), mask))

    def logits(self, ids, seen=True, extra=0):
        return self.head(self.hidden(ids, seen, extra))


def within(lengths, ids):
    return torch.arange(ids.shape[1]) < lengths[:, None, None, None]


def by_lengths(net, a, b):
    return net.logits(a, within(b, a))


def by_mask(net, a, b):
    return net.logits(a, b[:, None, None].bool())


def by_inverse_mask(net, a, b):
    return net.logits(a, ~b[:, None, None])


def with_loss(net, b, a):
    logits = net.logits(a)
    return F.cross_entropy(logits.flatten(0, 1), b.flatten()), logits


# The names say nothing. Each has a forward, an example, and the other input for ROW.
CASES = {
    "labels first": (with_loss, {"b": IDS.flip(1), "a": IDS}, ROW),
    "flat labels": (with_loss, {"b": IDS.flatten(), "a": IDS}, ROW[0]),
    "lengths": (by_lengths, {"a": IDS, "b": torch.tensor([6, 9])}, torch.tensor([13])),
    "lengths of padded rows": (by_lengths, {"a": IDS, "b": torch.tensor([6, 4])}, torch.tensor([13])),
    "ones for real tokens": (by_mask, {"a": IDS, "b": REAL.long()}, torch.ones_like(ROW)),
    "true for padding": (by_inverse_mask, {"a": IDS, "b": ~REAL}, ROW < 0),
    "padding in every row": (by_inverse_mask, {"a": IDS * ALL_PADDED, "b": ~ALL_PADDED}, ROW < 0),
    "a causal mask with padding": (
        lambda net, a, b: net.logits(a, b),
        {"a": IDS, "b": (distances(9) >= 0) & REAL[:, None, None]},
        distances(13) >= 0,
    ),
    "positions from 2": (
        lambda net, b, a: net.logits(a, extra=net.places(b)),
        {"b": torch.arange(2, 11).expand(2, -1), "a": IDS},
        torch.arange(2, 15),
    ),
    "token types beside dummy ids": (
        lambda net, b, a: net.logits(a, extra=net.kinds(b)),
        {"b": torch.ones_like(IDS), "a": torch.ones_like(IDS)},
        torch.ones_like(ROW),
    ),
    "a language": (
        lambda net, a, b: net.logits(a, extra=net.kinds(b)[:, None]),
        {"a": IDS, "b": torch.tensor([3, 3])},
        torch.tensor([3]),
    ),
    "time first, with a mask": (
        lambda net, a, b: by_inverse_mask(net, a.T, b.T).transpose(0, 1),
        {"a": IDS.T, "b": ~REAL.T},
        (ROW < 0).T,
    ),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_each_other_input_is_made_as_the_caller_would(name):
    run, example, other = CASES[name]
    signature = Signature(net := Net(run), example)
    expected = net(a=ROW.T if "time first" in name else ROW, b=other)
    assert not signature.paired
    close(signature.run([ROW]).reshape(13, -1), (expected[1] if run is with_loss else expected).reshape(13, -1))


DOUBTS = {
    "one full row": (by_lengths, {"a": IDS[:1], "b": torch.tensor([9])}, "always 9 or the length"),
    "one padded row": (by_lengths, {"a": IDS[:1], "b": torch.tensor([6])}, "always 6 or the length.*a shorter one"),
    "a mask that shows no padding id": (by_mask, {"a": IDS, "b": ALL_PADDED}, "a row that has no padding"),
    "one token": (by_mask, {"a": IDS[:1, :1], "b": REAL[:1, :1]}, "one token does not show what b is"),
    "a window": (lambda net, a, b: net.logits(a, b), {"a": IDS, "b": distances(9).abs() < 3}, "b is no mask"),
    "features": (
        lambda net, a, b: net.logits(a, extra=b),
        {"a": IDS, "b": torch.linspace(0, 1, WIDTH)},
        "b is no mask",
    ),
    "two heads": (
        lambda net, a: (net.early(net.embed(a)), net.logits(a)),
        {"a": IDS},
        "output_0, output_1; say which, as in output=",
    ),
    "no head": (lambda net, a: net.hidden(a)[..., :8], {"a": IDS}, "may not be the logits"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_doubt_is_an_error_that_says_how_to_settle_it(name):
    run, example, message = DOUBTS[name]
    with pytest.raises(InputError, match=message):
        Signature(Net(run), example)


RESULTS = {
    "the exact name": (lambda net, a: {"aux_logits": net.early(net.embed(a)), "logits": net.logits(a)}, None),
    "the width": (lambda net, a: (net.hidden(a), net.logits(a), net.head.weight), None),
    "output=": (lambda net, a: (net.early(net.embed(a)), net.logits(a)), "output_1"),
    "the vocabulary second": (lambda net, a: net.logits(a).mT, None),
}


@pytest.mark.parametrize("name", RESULTS)
@torch.no_grad()
def test_the_logits_are_found_by(name):
    run, output = RESULTS[name]
    close(Signature(net := Net(run), {"a": IDS}, output).run([ROW]), net.logits(ROW))


@torch.no_grad()
def test_a_vocabulary_as_long_as_a_row_is_not_taken_for_time():
    module = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    close(Signature(module, {"input": IDS % 12}).run([ROW % 12]), module(ROW % 12))


def test_a_result_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="no result 'scores'; output= takes one of output"):
        Signature(Net(lambda net, a: net.logits(a)), {"a": IDS}, "scores")


@torch.no_grad()
def test_source_and_target_are_told_apart_whatever_their_names_order_and_length():
    def run(net, src, tgt):  # They are named the wrong way round.
        x = net.hidden(src)
        return net.head(x + F.scaled_dot_product_attention(x, *[net.embed(tgt)] * 2))

    signature, source = Signature(net := Net(run), {"src": IDS, "tgt": IDS.flip(1)}), ROW[:, :5]
    close(signature.run([ROW, source]), net(src=ROW, tgt=source))


def test_probabilities_are_scored_by_their_logarithms_in_half_precision_too(tmp_path):
    net = Net(lambda net, idx: {"hidden": net.hidden(idx), "chances": (24 * net.logits(idx)).softmax(-1)})
    generator(net, tmp_path / "b", precision="fp16", tolerances={"kl": 0.01})
    expected = (24 * net.logits(ROW))[0].log_softmax(-1)[range(12), ROW[0, 1:]]
    assert -69 < expected.min() < -20  # fp16 holds no such probability.
    with load(tmp_path / "b", "cpu", threads=1) as model:
        close(model.score(ROW)[0], expected, 2**-6)  # One step of fp16, from 16 to 32.
