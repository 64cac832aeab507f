"""Spellings from other people's decoders, each beside a near miss that must be refused."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.decoder.checks import IDS, follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import (
    BLOCK,
    HEADS,
    VOCAB,
    WIDTH,
    Apply,
    Attention,
    Stack,
    depthwise,
    distances,
    heads,
    merged,
    qkv,
)
from tests.support.models import close, ids

TINY, SLOPES = 1e-12, torch.tensor([0.5, 0.125])[:, None, None]


def check(module, path, **counts):
    generator(module, path)
    assert {name: operators(path)[name] for name in counts} == counts
    with load(path, "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)
        assert model.engine.backend.rewrites.get("fused attentions", 0) == counts.get("Attention", 0)


def places(x):
    return torch.arange(x.shape[1])


def rolled(x, taps):
    early = [places(x)[:, None] < steps for steps in range(3)]
    return x.roll(0, 1) * taps[0] + x.roll(1, 1) * taps[1] * ~early[1] + x.roll(2, 1).masked_fill(early[2], 0) * taps[2]


def shifted_by_at_most_the_length(x):
    steps = min(3, x.shape[1])
    return F.pad(x, (0, 0, steps, -steps))


def columns(x, taps):
    windows = F.unfold(F.pad(x.mT[..., None], (0, 0, 2, 0)), (3, 1)).unflatten(1, (WIDTH, 3))
    return torch.einsum("bckt,ck->btc", windows, taps)


def masked_kernel(x, conv):
    return F.conv1d(x.mT, conv.weight * torch.tensor([1, 1, 1, 0, 0]), conv.bias, padding=2, groups=WIDTH).mT


def test_shifts_by_roll_by_index_and_by_a_masked_kernel(tmp_path):
    layers = [Apply(shifted_by_at_most_the_length), Apply(columns, (WIDTH, 3)), Apply(masked_kernel, depthwise(5))]
    layers += [Apply(lambda x: x.roll(1, 1) * (places(x) > 0)[:, None] + x.roll(0, 1))]
    check(Stack(*layers), tmp_path / "b", CausalConv=4, MatMul=1)


def test_windows_that_start_from_the_first_token(tmp_path):
    conv = nn.Sequential(depthwise(4, padding=3, padding_mode="replicate"), nn.BatchNorm1d(WIDTH))
    layers = [Apply(lambda x, conv: conv(x.mT)[..., :-3].mT, conv), Apply(rolled, (3, WIDTH))]
    layers += [Apply(lambda x: x[:, (places(x) - 2).clamp(min=0)])]
    layers += [Apply(lambda x, conv: conv(torch.cat([x[:, :1].repeat(1, 2, 1), x], 1).mT).mT, depthwise(3))]
    check(Stack(*layers), tmp_path / "b")


def biased(make):
    return Attention(scores=lambda scores: scores + make(scores.shape[-1]))


def assigned(scores):
    scores = torch.nan_to_num(scores)
    scores[:, :, distances(scores.shape[-1]) > 4] = -torch.inf
    return scores


@pytest.mark.slow
def test_masks_and_biases_in_which_the_length_cancels_out(tmp_path):
    table = -SLOPES * distances(BLOCK).abs()
    layers = [biased(lambda n: SLOPES * torch.arange(1 - n, 1)), biased(lambda n: table[:, -n:, -n:])]
    layers += [Attention(mask=lambda far: (far >= 0) & (far < min(7, far.shape[0]))), Attention(scores=assigned)]
    check(Stack(*layers), tmp_path / "b", Attention=4)


def test_a_proof_at_every_length_says_how_far_it_can_go(tmp_path, monkeypatch):
    monkeypatch.setattr("mdha.export.decoder.length_tables._MOST_VALUES", HEADS * sum(range(36)))
    with pytest.raises(InputError, match="only up to --max-length 35"):
        generator(Stack(biased(lambda n: SLOPES * torch.arange(1 - n, 1))), tmp_path / "b")


def test_values_wider_or_narrower_than_the_keys_get_one_head_size(tmp_path):
    def attention(x, qkv, keys, values):
        q, k, v = map(heads, qkv(x).chunk(3, -1))
        result = F.scaled_dot_product_attention(q[..., :keys], k[..., :keys], v[..., :values], is_causal=True)
        return merged(F.pad(result, (0, 16 - values)))

    layers = [Apply(partial(attention, keys=a, values=b), qkv()) for a, b in ((16, 6), (6, 16))]
    check(Stack(*layers), tmp_path / "b", Attention=2)
    assert {spec.shape[2] for spec in open_bundle(tmp_path / "b").manifest.state} == {16}


def with_numpy(x, qkv, switch):
    assert not torch.isnan(x).any()
    length = int(x.shape[1])
    hidden = torch.from_numpy(np.triu(np.ones((length, length)), k=1).astype("uint8")) == 1
    q, k, v = map(heads, qkv(x).chunk(3, -1))
    scores = (q @ k.mT / np.sqrt(16)).masked_fill(hidden, -1e9)
    return merged(scores.softmax(-1) @ v) if switch.abs().sum() > 1e-3 else x


def test_a_mask_from_numpy_an_assertion_and_a_branch_on_a_weight(tmp_path):
    check(Stack(Apply(with_numpy, qkv(), (2,))), tmp_path / "b", Attention=1)


@pytest.mark.slow
def test_a_decoder_layer_with_zeros_for_its_memory(tmp_path):
    def decode(x, layer):
        hidden = distances(x.shape[1]) < 0
        return layer(layer(x, torch.zeros(len(x), 1, WIDTH), hidden), torch.zeros_like(x), hidden)

    check(
        Stack(Apply(decode, nn.TransformerDecoderLayer(WIDTH, HEADS, 16, batch_first=True))),
        tmp_path / "b",
        Attention=2,
    )


def by_mask(x, weights, chosen, experts):
    result = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        mask = chosen[:, 0] == number
        if mask.any():
            result[mask] += weights[mask, 0, None] * expert(x[mask])
    return result


def by_index_add(x, weights, chosen, experts):
    result, masks = torch.zeros_like(x), F.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for number, expert in enumerate(experts):
        slots, rows = torch.where(masks[number])
        if rows.numel():
            result.index_add_(0, rows, expert(x[None, rows].reshape(-1, WIDTH)) * weights[rows, slots, None])
    return result


def by_counts(x, weights, chosen, experts):
    result, counts = torch.zeros_like(x), torch.bincount(chosen.flatten(), minlength=len(experts)).tolist()
    for number, expert in enumerate(experts):
        if counts[number] == 0:
            continue
        rows, slots = torch.where(chosen == number)
        result[rows] += expert(x[rows]) * weights[rows, slots, None]
    return result


def routed(loop):
    def forward(x, router, experts):
        rows = x.reshape(-1, WIDTH)
        return loop(rows, *router(rows).softmax(-1).topk(2), experts).view_as(x)

    return Apply(forward, nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)))


@pytest.mark.parametrize("loop", [by_index_add, by_mask, by_counts])
@pytest.mark.slow
def test_experts_in_a_python_loop(loop, tmp_path):
    check(Stack(routed(loop)), tmp_path / "b", MatMul=5)


def on_picked_rows(function):
    def forward(x):
        result, mask = torch.zeros_like(x), x[..., 0] > 0
        result[mask] = function(x[mask])
        return result

    return forward


def more_where_any_is_picked(x):
    result, mask = torch.zeros_like(x), x[..., 0] > 0
    if mask.any():
        result[mask] = x[mask]
        result = result + TINY
    return result


def attend(x, bias):
    return (x @ x.mT + bias).masked_fill(distances(x.shape[1]) < 0, -torch.inf).softmax(-1) @ x


NEAR_MISSES = {
    "the picked row before": (
        on_picked_rows(lambda x: x + TINY * F.pad(x, (0, 0, 1, 0))[:-1]),
        "which others it picked",
    ),
    "the count of picked rows": (on_picked_rows(lambda x: x + TINY * x.shape[0]), "length as a number"),
    "whether any is picked": (more_where_any_is_picked, "where it picks none"),
    "drift outside a softmax": (lambda x: TINY * torch.arange(-x.shape[1], 0)[:, None] + x, "length as a number"),
    "a slope by the length": (lambda x: attend(x, TINY * places(x) / x.shape[1]), "length as a number"),
    "a roll half masked": (lambda x: TINY * x.roll(2, 1) * (places(x) > 0)[:, None], "rolls the time axis"),
    "the next index": (lambda x: TINY * F.pad(x, (0, 0, 0, 1))[:, places(x) + 1], "fixed distance behind"),
    "a tiny late tap": (lambda x: F.conv1d(x.mT, torch.tensor([1, 1, TINY]).expand(32, 32, 3), padding=1).mT, "ahead"),
    "a reflection": (lambda x: F.pad(x.mT, (3, 0), "reflect")[..., :-3].mT, "reflection"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_refused_with_the_module_and_the_line(name, tmp_path):
    function, cause = NEAR_MISSES[name]
    with pytest.raises(InputError, match=rf"module layers\.0 \(\S*test_idioms\.py:.*{cause}"):
        generator(Stack(Apply(function)), tmp_path / "b")


class TimeFirstWithNoise(nn.Module):
    """Its rounding depends on the other rows of the batch, and its logits come second."""

    def __init__(self):
        super().__init__()
        self.stack = Stack(Apply(shifted_by_at_most_the_length))

    def forward(self, idx, input_pos=None):
        logits = self.stack(idx.T)
        if not torch.compiler.is_exporting():
            logits = logits + 1e-6 * torch.arange(idx.shape[1])[:, None, None]
        return self.stack.embed(idx), logits.transpose(0, 1)


def test_the_time_axis_and_the_logits_are_found_despite_rounding_and_other_results(tmp_path):
    module, tokens = TimeFirstWithNoise(), ids(BLOCK, vocab=VOCAB)
    generator(module, tmp_path / "b", example_inputs={"idx": IDS.T, "input_pos": torch.arange(9)})
    with load(tmp_path / "b", "cpu", threads=1) as model:
        close(model.logits(tokens), module(torch.tensor(tokens)[:, None])[1][:, 0])
