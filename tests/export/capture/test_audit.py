"""Python that a trace does not see is found by eager runs, and the caller's module stays as it was."""

import copy
import warnings

import pytest
import torch
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.export.capture.module_copy import prepared
from mdha.export.tasks.select import Options, task_for
from mdha.runtime import load
from tests.export.decoder.checks import IDS, follows_its_full_pass, generator
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH, Apply, Stack, depthwise
from tests.support.models import close, randomised


class Marked(nn.Module):
    """`change(x, ids, parts)` stands between the embedding and the head."""

    def __init__(self, change, size=VOCAB):
        super().__init__()
        self.change, self.embed, self.head = change, nn.Embedding(size, WIDTH), nn.Linear(WIDTH, size)
        self.parts = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("image", "audio", "24")})

    def forward(self, idx):
        return self.head(self.change(self.embed(idx), idx, self.parts))


def task_of(module, max_length=BLOCK):
    return task_for(randomised(module), Options({"idx": IDS.clamp(max=29)}, task="generate"), max_length, 4)


def one_kind_or_the_other(x, ids, parts):
    if (ids == 30).any():
        x[ids == 30] = parts.image(x[ids == 30])
    elif (ids == 31).any():
        x[ids == 31] = parts.audio(x[ids == 31])
    return x


def one_kind_without_the_other(x, ids, parts):
    x[ids == 32] = parts.audio(x[ids == 32])
    images, sounds = bool((ids == 30).any()), bool((ids == 31).any())
    if images and not sounds:
        x = parts.image(x)
    return x


def by_name(x, ids, parts):
    return parts[f"{x.shape[1]}"](x) if f"{x.shape[1]}" in parts else x


def by_last_digit(x, ids, parts):
    if str(x.shape[1]).endswith("7"):
        return x * 1.5
    return x


def behind_the_tracers_back(x, ids, parts):
    if not torch.compiler.is_exporting() and 33 in ids:
        return x.flip(1)
    return x


def through_data(x, ids, parts):
    x.data = x.data.clamp(max=3)
    return x


def at_powers_of_two(x, ids, parts):
    return x * 1.01 if x.shape[1] > 8 and x.shape[1] & (x.shape[1] - 1) == 0 else x


HIDDEN = {
    one_kind_or_the_other: r"elif \(ids == 31\).*decides by a value",
    one_kind_without_the_other: r"parts.image\(x\).*for the ids \[.*30",
    by_name: "at a length of 24",
    by_last_digit: r"x \* 1.5.*at a length of 7",
    behind_the_tracers_back: "33 in ids.*decides by a value",
    through_data: r"replaces a tensor's `\.data`",
    at_powers_of_two: "something else on the other side",
}


@pytest.mark.parametrize("change", HIDDEN, ids=lambda change: change.__name__)
def test_it_is_refused_at_its_line(change):
    with pytest.raises(InputError, match=rf"test_audit\.py:\d+: .*{HIDDEN[change]}"):
        task_of(Marked(change))


@pytest.mark.filterwarnings("ignore:padding")
def test_a_warning_and_a_cache_by_text_hide_nothing():
    def change(x, ids, parts, tables={}):  # noqa: B006
        if (ids == 0).any():
            warnings.warn("padding", stacklevel=1)
        return x + tables.setdefault(f"{x.shape[1]}", torch.arange(x.shape[1])[:, None])

    assert task_of(Marked(change), 12).limits.max_length == 12


def test_a_branch_on_the_positions_ends_the_bundle_where_it_turns():
    def change(x, ids, parts):
        return x * 2 if torch.arange(x.shape[1]).max() + 1 > 20 else x

    task = task_of(Marked(change), None)
    assert task.limits.max_length == 20 and "takes another branch" in task.notes[0]
    with pytest.raises(InputError, match="--max-length is 40, but the model takes at most 20"):
        task_of(Marked(change))


def test_a_branch_on_the_length_names_the_limit_that_avoids_it():
    with pytest.raises(InputError, match="pass --max-length 20 or less"):
        task_of(Marked(lambda x, ids, parts: x * 2 if x.shape[1] > 20 else x))


class Merging(nn.Linear):
    """It adds its update to its weight in `eval`, and doubles its bias on its first call."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.update, self.merged, self.called = nn.Parameter(torch.ones(WIDTH, WIDTH)), False, False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.update.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        if not self.called:
            self.bias.data, self.called = 2 * self.bias.data, True
        return super().forward(x)


def masked_on_each_call(x, conv):
    conv.weight.data *= torch.tensor([1.0, 1, 1, 0, 0])
    return conv(x.mT).mT


def test_a_module_that_writes_to_its_weights_is_exported_and_left_bit_for_bit(tmp_path):
    module = randomised(Stack(Merging(), Apply(masked_on_each_call, depthwise(5, padding=2)))).train()
    module.embed.max_norm = 1.0
    kept, example = copy.deepcopy(module), IDS.clone()
    export(module, tmp_path / "b", example_inputs={"idx": example}, task="generate", max_length=BLOCK)
    assert all(torch.equal(x, kept.state_dict()[name]) for name, x in module.state_dict().items())
    assert module.training and not module.layers[0].merged and not module.layers[0].called
    assert torch.equal(example, IDS) and module.embed.max_norm == 1.0
    with load(tmp_path / "b", "cpu", threads=1) as model:
        follows_its_full_pass(model, kept.eval(), 0)


def test_a_copy_shares_no_memory_with_the_callers_module():
    module = Stack(nn.BatchNorm1d(WIDTH))
    theirs, ours = ({x.data_ptr() for x in part.state_dict().values()} for part in (module, prepared(module)))
    assert theirs.isdisjoint(ours)


def test_torchs_layer_obeys_its_mask_over_its_causal_hint_as_in_inference(tmp_path):
    def attend(x, layer):
        far = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        return layer(x, (far < 0) | (far >= 12), is_causal=True)

    module = Stack(Apply(attend, nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)))
    generator(module, tmp_path / "b")
    tokens = torch.arange(VOCAB)
    with load(tmp_path / "b", "cpu", threads=1) as model, torch.no_grad():
        close(model.logits(tokens), module(tokens[None])[0], 2e-4)
