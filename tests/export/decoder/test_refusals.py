"""What is not causal is refused with its module and line, however small its effect."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha.errors import InputError, MdhaError
from tests.export.decoder.checks import IDS, generator
from tests.export.decoder.decoders import WIDTH, Apply, Attention, Stack, depthwise, distances, heads, merged

TINY = 1e-12


def unmasked(x):
    return merged(F.scaled_dot_product_attention(heads(x), heads(x), heads(x)))


def soft_mask(x):
    return (x @ x.mT - 60 * torch.ones(x.shape[1], x.shape[1]).triu(1)).softmax(-1) @ x


def mask_before_the_cap(x):
    scores = (x @ x.mT).masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1).bool(), -1e9)
    return (50 * torch.tanh(scores / 50)).softmax(-1) @ x


def leak_far_away(far):
    return (far >= 0) | (far == -33)


def attend(x, scores):
    return scores.masked_fill(distances(x.shape[1]) < 0, -torch.inf).softmax(-1) @ x


def less_each_keys_peak(x):
    return attend(x, x @ x.mT - (TINY * x @ x.mT).amax(-2, keepdim=True))


def capped_after_the_peak(x):
    return attend(x, torch.tanh(x @ x.mT - (TINY * x @ x.mT).amax(-1, keepdim=True)))


def mask_that_all_scores_share(x):
    return (x @ x.mT + torch.where(distances(x.shape[1]) < 0, -5010.0, -4950.0)).softmax(-1) @ x


def rolled_past_the_zeros(x):
    before = x.roll(2, 1)
    before[:, 0] = 0
    return TINY * before


def padding_mask_alone(x):
    return (x @ x.mT).masked_fill(x[:, None, :, 0] == 0, -1e9).softmax(-1) @ x


LEAKS = {
    "mean": (lambda x: TINY * x.mean(1, keepdim=True), "reduces over time"),
    "roll": (lambda x: TINY * x.roll(1, 1), "rolls the time axis"),
    "flip": (lambda x: TINY * x.flip(1), "flips the time axis"),
    "next token": (lambda x: TINY * F.pad(x[:, 1:], (0, 0, 0, 1)), "looks ahead"),
    "last token": (lambda x: TINY * x[:, -1:], "takes the last token"),
    "length": (lambda x: x + TINY * x.shape[1], "length as a number"),
    "share of the length": (lambda x: x + TINY * torch.arange(x.shape[1])[:, None] / x.shape[1], "length as a number"),
    "from the end": (lambda x: x + TINY * torch.arange(x.shape[1]).flip(0)[:, None], "flips the time axis"),
    "one length": (lambda x: x + TINY if x.shape[1] == 37 else x * 0, "length as a number"),
    "long sequences": (lambda x: x + TINY if x.shape[1] > 20 else x, "length as a number"),
    "every eleventh length": (lambda x: x + TINY if x.shape[1] % 11 == 0 else x, "length as a number"),
    "scan from the end": (lambda x: x.flip(1).cumsum(1).flip(1), "flips the time axis"),
    "norm over time": (lambda x: F.group_norm(x.mT, 4).mT, "normalises over time"),
    "scrambled view": (lambda x: x.reshape(len(x), WIDTH, -1).mT, "mixes the time axis"),
    "no mask": (unmasked, "no causal mask"),
    "soft mask": (soft_mask, "lets position"),
    "mask before the cap": (mask_before_the_cap, "lets position"),
    "linear attention": (lambda x: x @ (x.mT @ x), "reduces over time"),
    "mean at one length": (lambda x: x + TINY * x.mean(1) if x.shape[1] == 37 else x, "length as a number"),
    "blocks": (lambda x: torch.cat([part * (1 + TINY * i) for i, part in enumerate(x.split(16, 1))], 1), "length"),
    "each key's peak": (less_each_keys_peak, "reduces over time"),
    "capped after the peak": (capped_after_the_peak, "reduces over time"),
    "mask that all scores share": (mask_that_all_scores_share, "lets position"),
    "rolled past the zeros": (rolled_past_the_zeros, "rolls the time axis"),
    "padding mask alone": (padding_mask_alone, "no causal mask"),
    "sorted by value": (lambda x: TINY * x[:, x[0, :, 0].argsort()], "ranks over time"),
    "branch on a number": (lambda x: x if x[0, 0].mean().item() > -5 else -x, "depends on the tokens"),
    "branch on the tokens": (lambda x: x if x[0, 0, 0] > -1e9 else -x, "depends on the tokens"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_it_is_refused_with_the_module_and_the_line(name, tmp_path):
    function, cause = LEAKS[name]
    with pytest.raises(InputError, match=cause) as refusal:
        generator(Stack(nn.Identity(), Apply(function)), tmp_path / "b")
    assert not (tmp_path / "b").exists()
    assert "module layers.1 " in str(refusal.value) and "test_refusals.py:" in str(refusal.value)


def test_a_centred_convolution_is_blamed_where_it_stands(tmp_path):
    layer = Apply(lambda x, conv: conv(x.mT).mT, depthwise(3, padding=1))
    with pytest.raises(InputError, match=r"module layers\.0\.parts\.0 .*looks ahead"):
        generator(Stack(layer), tmp_path / "b")


def test_a_bidirectional_lstm_is_refused(tmp_path):
    layer = Apply(lambda x, lstm: lstm(x)[0], nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True))
    with pytest.raises(InputError, match="looks ahead to later tokens: it is bidirectional"):
        generator(Stack(layer), tmp_path / "b")


def test_a_mask_is_evaluated_at_every_pair_of_positions(tmp_path):
    with pytest.raises(InputError, match=r"lets position 0 attend to position 33"):
        generator(Stack(Attention(mask=leak_far_away)), tmp_path / "b")


def test_state_kept_between_calls_is_refused(tmp_path):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("carry", torch.zeros(WIDTH))

        def forward(self, x):
            y, self.carry = x + self.carry, x[0, -1].detach()
            return y

    with pytest.raises(InputError, match="carry"):
        generator(Stack(Counts()), tmp_path / "b")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"example_inputs": {"idx": IDS.float()}}, "must hold token ids"),
        ({"example_inputs": None}, "pass example_inputs"),
        ({"eos_ids": [99]}, "eos_ids"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        generator(Stack(), tmp_path / "b", **options)


def test_an_argument_that_a_rule_does_not_take_is_named(tmp_path):
    layer = Apply(lambda x: x.unfold(2, 1, x.shape[1])[..., :1, 0])
    with pytest.raises(InputError, match=r"module layers\.0 .*length as a number"):
        generator(Stack(layer), tmp_path / "b")


def test_a_rule_that_fails_is_reported_as_our_bug(tmp_path, monkeypatch):
    monkeypatch.setattr("mdha.export.decoder.rules.matmul.linear", None)
    with pytest.raises(MdhaError, match=r"a bug in mdha .* head: the rule for linear failed in matmul\.py") as failure:
        generator(Stack(), tmp_path / "b")
    assert not isinstance(failure.value, InputError)
