"""Causal attention that the fused operator does not compute keeps a KV cache, and is still shown to be causal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export import build
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.decoder import attentions
from tests.export.decoder.attentions import (
    BY_INDICES,
    COUNT,
    LEARNED,
    LEARNED_KEYS,
    MEMORY,
    PAD,
    PER_PAIR,
    Attend,
    ByIds,
    Crossing,
    Prompted,
    across_heads,
    later,
    mixing,
    scored,
    weighted,
    with_memory,
)
from tests.export.decoder.checks import IDS, follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH, Attention, Stack, distances
from tests.support.models import close, ids, randomised

LAYERS = PER_PAIR | LEARNED_KEYS
USUAL = ("split by head", "convolution", "gated by key")
PADDED = [PAD if place % 5 in (2, 3) else 1 + token for place, token in enumerate(ids(BLOCK, vocab=VOCAB - 1))]
slow = pytest.mark.slow


def stack(names, *more):
    return randomised(Stack(*(nn.Sequential(nn.LayerNorm(WIDTH), x) for x in (*(LAYERS[n]() for n in names), *more))))


def check(module, path):
    generator(module, path)
    with load(path, "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)


@pytest.fixture(scope="module")
def usual(exported):
    options = {"example_inputs": {"idx": IDS}, "task": "generate", "max_length": BLOCK, "max_batch": 4}
    return exported("plain attentions", lambda: stack(USUAL, Attention()), **options)


def test_it_follows_the_full_pass_on_every_back_end(usual, on_backend):
    follows_its_full_pass(on_backend(usual.path), usual.model, 0)


def test_it_caches_each_shared_head_once_and_leaves_its_neighbours_fused(usual):
    state = open_bundle(usual.path).manifest.state
    assert [(x.role, x.shape[0]) for x in state if x.layer == 0] == [("key", 2), ("value", 2)]
    assert operators(usual.path)["Attention"] == 1


@pytest.mark.parametrize(
    "names",
    [
        ("einsum", "head by head", "renormalised", "talking memory", "zero attn"),
        *(pytest.param((name,), marks=slow) for name in LAYERS),
    ],
    ids=", ".join,
)
def test_whatever_is_computed_for_each_pair_follows_the_full_pass(names, tmp_path):
    check(stack(names), tmp_path / "b")


@slow
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "fp8"])
def test_it_is_narrowed_and_built(precision, tmp_path):
    module = stack(USUAL)
    generator(module, tmp_path / "b", precision=precision, target="tensorrt")
    assert all(x.dtype != "float32" for x in open_bundle(tmp_path / "b").manifest.state)
    build(tmp_path / "b", archs=["sm89"])
    with load(tmp_path / "b", "cpu", threads=1) as model, torch.no_grad():
        expected = module(torch.tensor([PADDED]))[0]
        assert (torch.tensor(model.logits(PADDED)) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("cut_last", [False, pytest.param(True, marks=slow)])
def test_a_learned_prefix_is_computed_once_and_takes_its_rows_of_the_tables(cut_last, tmp_path):
    module = Prompted(cut_last, rows=BLOCK + LEARNED)
    generator(module, tmp_path / "b", max_length=None)
    with load(tmp_path / "b", "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)
    assert open_bundle(tmp_path / "b").manifest.limits.max_length == BLOCK


@pytest.mark.parametrize(
    "function",
    [
        attentions.padded_and_clamped,
        attentions.same_id,
        pytest.param(attentions.sees_itself, marks=slow),
        pytest.param(attentions.padded_time_first, marks=slow),
        pytest.param(attentions.padded_keys_first, marks=slow),
    ],
)
def test_what_a_mask_reads_of_a_keys_id_is_cached(function, tmp_path):
    module = ByIds(function)
    generator(module, tmp_path / "b")
    expected = module(torch.tensor([PADDED]))[0]
    with load(tmp_path / "b", "cpu", threads=1) as model, model.sequence() as sequence:
        for count in (1, 2, 1, 1, 9, 3, 1):
            close(sequence.feed(PADDED[sequence.length :][:count]), expected[sequence.length - 1], 2e-4)


def test_a_mask_that_is_filled_by_indices_is_a_plain_causal_one(tmp_path):
    check(Stack(*(layer() for layer in BY_INDICES.values())), tmp_path / "b")
    assert operators(tmp_path / "b")["Attention"] == 2


def test_cross_attention_takes_a_bias_a_soft_cap_padding_and_learned_keys(tmp_path):
    module, sources = Crossing(), [PADDED[:9], PADDED[:1], PADDED[4:]]
    generator(module, tmp_path / "b", example_inputs={"src": IDS.clamp(min=1), "tgt": IDS[:, :5]})
    with load(tmp_path / "b", "cpu", threads=1) as model:
        for source in sources:
            expected = module(torch.tensor([source]), torch.tensor([PADDED[:12]]))[0]
            close(model.logits(PADDED[:12], source=source), expected, 2e-4)


def masked_first(change, *parts):
    def attend(q, k, v, *parts):
        return change((q @ k.mT).masked_fill(later(q), -1e9), *parts).softmax(-1) @ v

    return Attend(attend, *parts)


def attending(seen, q, k, v):
    return (q @ k.mT).sin().masked_fill(~seen, -1e9).softmax(-1) @ v


def memory_that_shifts_the_mask(q, k, v, keys):
    seen = torch.ones(q.shape[2], q.shape[2] + LEARNED, dtype=torch.bool).tril(LEARNED + 1)
    return attending(seen, q, with_memory(k, keys), with_memory(v, keys))


def prefix_that_sees_the_tokens(q, k, v, rows):
    q, k, v = (with_memory(x, rows) for x in (q, k, v))
    return attending(~later(q) | (torch.arange(q.shape[2]) < 1)[:, None], q, k, v)[:, :, LEARNED:]


def queries_that_are_padding(q, k, v):
    real = v[:, :1, :, 0] > 0
    return attending(~later(q) & real[..., None] & real[:, :, None], q, k, v)


def open_where_the_score_is_huge(q, k, v):
    return attending(~later(q) | (q @ k.mT > 1e6), q, k, v)


def keys_twice_over(q, k, v):
    return F.scaled_dot_product_attention(q, torch.cat([k, q], 2), torch.cat([v, v], 2), is_causal=True)


def indices_one_too_far(q, k, v):
    scores = q @ k.mT
    scores[(..., *torch.triu_indices(q.shape[2], q.shape[2], 2))] = -1e9
    return scores.softmax(-1) @ v


LEAKS = {
    "indices one too far": (lambda: Attend(indices_one_too_far), "lets position"),
    "mask before a clamp": (lambda: masked_first(lambda x: x.clamp(-30, 30)), "lets position 0 attend to position 1"),
    "mask before a change of sign": (
        lambda: masked_first(lambda x: x * torch.tensor([1, 1, -1, 1])[:, None, None]),
        "lets",
    ),
    "mask before talking heads": (
        lambda: masked_first(lambda x, w: across_heads(x, w).abs(), mixing()),
        "lets position",
    ),
    "bias after the softmax": (lambda: weighted(across_heads, mixing(True)), "need not be zero"),
    "floor under the weights": (lambda: weighted(lambda x: x.clamp(min=1e-30)), "need not be zero"),
    "weights turned over": (lambda: weighted(lambda x: x.mT), "over the queries"),
    "softmax over the queries": (lambda: Attend(lambda q, k, v: (q @ k.mT).softmax(-2).tril() @ v), "over the queries"),
    "leak far away": (
        lambda: Attend(lambda q, k, v: attending(~later(q) | (distances(q.shape[2]) == -33), q, k, v)),
        "lets position 0 attend to position 33",
    ),
    "open where the score is huge": (lambda: Attend(open_where_the_score_is_huge), "lets position"),
    "peak inside a clamp": (
        lambda: scored(lambda x: (x - x.amax(-1, keepdim=True)).clamp(min=-3)),
        "reduces over time",
    ),
    "sum of all scores": (lambda: scored(lambda x: x * x.sum(-1, keepdim=True).tanh()), "reduces over time"),
    "queries that are padding": (lambda: Attend(queries_that_are_padding), "leave a query no key"),
    "scores that all may drop out": (lambda: scored(lambda x: x.masked_fill(x < 0, -1e9)), "leave a query no key"),
    "memory that shifts the mask": (lambda: Attend(memory_that_shifts_the_mask, MEMORY), "lets position"),
    "prefix that sees the tokens": (lambda: Attend(prefix_that_sees_the_tokens, MEMORY), "learned rows attend"),
    "keys twice over": (lambda: Attend(keys_twice_over), "mixes the time axis"),
    "wide kernel": (
        lambda: scored(lambda x, conv: conv(x), nn.Conv2d(COUNT, COUNT, 3, padding=1)),
        "across queries or keys",
    ),
    "next key's score": (lambda: scored(lambda x: F.pad(x[..., 1:], (0, 1))), "moves attention scores"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_near_miss_is_refused_with_its_cause(name, tmp_path):
    layer, cause = LEAKS[name]
    with pytest.raises(InputError, match=cause):
        generator(Stack(layer()), tmp_path / "b")
