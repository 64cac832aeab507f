"""Python loops over the tokens, torch's recurrent layers and running sums keep what they carry as state."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from mdha import InputError
from mdha.runtime import load
from tests.export.decoder.checks import follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH, Apply, Attention, Stack
from tests.export.decoder.recurrent import LOOPS, SUMS


def stack(layers):
    return Stack(*(nn.Sequential(nn.LayerNorm(WIDTH), make()) for make in layers))


def check(module, path, **options):
    generator(module, path, **options)
    with load(path, "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)
        return model.engine.backend.rewrites


@pytest.mark.parametrize(
    "names",
    [
        ("fast weights", "from the second", "zipped", "grown", "GRU"),
        *(pytest.param((x,), marks=pytest.mark.slow) for x in LOOPS),
    ],
    ids=", ".join,
)
def test_a_loop_follows_the_full_pass(names, tmp_path):
    check(stack(LOOPS[name] for name in names), tmp_path / "b")
    assert operators(tmp_path / "b")["Scan"] >= len(names)


def test_a_long_row_whose_loop_is_followed_by_a_product_that_torch_splits(tmp_path):
    """On a transposed input, torch adds the bias apart. The reference then runs the loop a second time."""

    def layer(x, first, conv, out):
        x, state, states = first(x), torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            states.append(state := torch.tanh(0.5 * state + x[:, t]))
        return out(conv(nn.functional.pad(torch.stack(states, 1).mT, (2, 0))).mT)

    def parts():
        return nn.Linear(WIDTH, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH), nn.Linear(WIDTH, WIDTH)

    check(stack([lambda: Apply(layer, *parts())] * 2), tmp_path / "b", max_length=96)


def test_running_sums_are_recurrences_on_the_tuned_kernels(tmp_path):
    assert check(stack(SUMS.values()), tmp_path / "b")["fused recurrences"] == 4


class SkippingPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(BLOCK + 2, WIDTH)
        self.attention, self.head = Attention(), nn.Linear(WIDTH, VOCAB)

    def forward(self, idx):
        real = (idx % 3 != 1).long()
        return self.head(self.attention(self.embed(idx) + self.places(real.cumsum(1) * real + 1)))


@pytest.mark.slow
def test_positions_that_skip_padding(tmp_path):
    check(SkippingPadding(), tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_a_loop_stays_in_fp32_amid_reduced_layers(precision, tmp_path):
    assert generator(stack([LOOPS["LSTM"], LOOPS["fast weights"]]), tmp_path / "b", precision=precision).passed


def loop(step, after=lambda rows, h: torch.stack(rows, 1)):
    def forward(x):
        h, rows = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            rows.append(h := step(x, t, h))
        return after(rows, h)

    return forward


def test_both_sides_of_a_branch_on_the_length_may_hold_a_loop_if_it_is_the_same(tmp_path):
    def branching(short):
        def forward(x):
            rate = 0.5 if x.shape[1] > 20 else short
            return loop(lambda x, t, h: rate * h + x[:, t])(x)

        return Stack(Apply(forward))

    check(branching(0.5), tmp_path / "b")
    with pytest.raises(InputError, match="something else on the other side"):
        generator(branching(0.500001), tmp_path / "b")


def with_a_python_number(x):
    rate, rows = 1.0, []
    for t in range(x.shape[1]):
        rows.append(x[:, t] * (rate := rate * 0.999))
    return torch.stack(rows, 1)


def with_a_counter(x):
    h, rows = 0, []
    for row in x.unbind(1):
        if len(rows) == 5:
            h = h * 1.00001
        rows.append(h := h + row)
    return torch.stack(rows, 1)


def backwards(x):
    return torch.stack([x[:, t] for t in range(x.shape[1] - 1, -1, -1)], 1)


REFUSED = {
    "packed": (lambda x: pack_padded_sequence(x, torch.full([len(x)], x.shape[1]), True).data.view_as(x), "packs"),
    "integers": (lambda x: x * x.long().cummax(1).values, "take it of floats"),
    "a counter": (with_a_counter, "in a later round of its loop"),
    "a period": (loop(lambda x, t, h: x[:, t] if t % 8 == 0 else h), "branches on the token's place"),
    "backwards": (backwards, "from the last token to the first"),
    "turned round": (loop(lambda x, t, h: h + x[:, t], lambda rows, h: torch.stack(rows[::-1], 1)), "looks ahead"),
    "a later token": (loop(lambda x, t, h: h + torch.cat([x, x], 1)[:, t + 1]), "looks ahead"),
    "a branch": (loop(lambda x, t, h: h + x[:, t] if t < 30 else h), "branches on the token's place"),
    "all so far": (loop(lambda x, t, h: x[:, : t + 1].mean(1)), "several tokens in each round"),
    "the last state": (
        loop(lambda x, t, h: h + x[:, t], lambda rows, h: torch.stack(rows, 1) + h[:, None]),
        "looks ahead",
    ),
    "the last token": (loop(lambda x, t, h: h + x[:, t] * x[:, -1]), "looks ahead"),
    "a Python number": (with_a_python_number, "something else for each token"),
}


@pytest.mark.parametrize(("forward", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_loop_that_is_no_recurrence_is_refused_by_its_line(forward, cause, tmp_path):
    with pytest.raises(InputError, match=rf"test_loops\.py:\d+.*{cause}"):
        generator(Stack(Apply(forward)), tmp_path / "b")


def test_a_while_loop_is_refused_with_its_remedy(tmp_path):
    def forward(x):
        rows = [x[:, 0]]
        while len(rows) < x.shape[1]:
            rows.append(0.5 * rows[-1] + x[:, len(rows)])
        return torch.stack(rows, 1)

    with pytest.raises(InputError, match=r"while len\(rows\).*write `for t in range"):
        generator(Stack(Apply(forward)), tmp_path / "b")
