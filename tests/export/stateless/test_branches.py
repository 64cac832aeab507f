import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.runtime import load
from tests.export.stateless.user_modules import Fn, assert_right_at_every_shape, exported
from tests.support.models import close

slow = pytest.mark.slow


def has_if(report):
    return any("If node" in note for note in report.notes)


@pytest.mark.parametrize(
    ("taken", "named"),
    [
        (lambda batch, length: length == 37, "length == 37 (test_branches.py:"),
        (lambda batch, length: batch == 1, "batch < 2"),
        pytest.param(lambda batch, length: length == 7, "length == 7", marks=slow),
        pytest.param(lambda batch, length: length % 11 == 0, "Mod(length, 11) == 0", marks=slow),
        pytest.param(lambda batch, length: 2 < batch < 5, "batch", marks=slow),
        pytest.param(lambda batch, length: length == 1, "length < 2", marks=slow),
        pytest.param(lambda batch, length: batch * length == 36, "batch*length == 36", marks=slow),
        pytest.param(lambda batch, length: math.ceil(length / 8) == 4, "length", marks=slow),
    ],
)
def test_a_branch_on_a_shape_is_right_at_every_shape(tmp_path, taken, named):
    module = Fn(lambda self, x: self.linear(x) * 2 if taken(*x.shape[:2]) else self.linear(x))
    assert named in " ".join(exported(module, tmp_path / "b").notes)
    assert_right_at_every_shape(module, tmp_path / "b")


@slow
def test_a_branch_that_ordinary_data_does_not_show_is_kept(tmp_path):
    module = Fn(lambda self, x: x.clamp(max=50) + 1 if x.shape[1] == 37 else x + 1)
    exported(module, tmp_path / "b")
    with load(tmp_path / "b", "cpu") as model:
        assert [model.run(x=torch.full((1, n, 4), 99.0))["output"].max() for n in (36, 37)] == [100, 51]


@slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_branches_export_below_fp32(tmp_path, precision):
    module = Fn(lambda self, x: self.linear(x).tanh() * (2 if x.shape[1] > 20 else 1) + x)
    assert exported(module, tmp_path / "b", precision=precision).passed


def padded_under_an_if(self, x):
    batch, length, _ = x.shape
    if length % 4:
        x = F.pad(x, (0, 0, 0, 4 - length % 4))
    return self.linear(x).view(batch, -1, 4, 4).softmax(2).flatten(1, 2)[:, :length]


def causal_unless_one_token(self, x):
    assert x.shape[1] <= 40
    scores = x @ x.mT / 9
    if x.shape[1] > 1:
        scores = scores + torch.full(scores.shape[1:], -math.inf).triu(1)
    return scores.softmax(-1) @ x


def mask_cached_per_length(self, x):
    if (length := x.shape[1]) not in self.masks:
        self.masks[length] = torch.ones(length, length).tril()
    return self.masks[length] @ x


@pytest.mark.parametrize(
    "function",
    [causal_unless_one_token, *(pytest.param(x, marks=slow) for x in (padded_under_an_if, mask_cached_per_length))],
)
def test_harmless_guards_leave_one_graph(tmp_path, function):
    module = Fn(function, masks={length: torch.ones(length, length).tril() for length in range(4, 30)})
    assert not has_if(exported(module, tmp_path / "b"))
    assert_right_at_every_shape(module, tmp_path / "b")


class Tied(nn.Module):
    def forward(self, x, y):
        return x + y if x.shape[1] == y.shape[1] else x - y.mean(1, keepdim=True)


@slow
def test_a_branch_that_ties_two_axes(tmp_path):
    example = {"x": torch.randn(2, 5, 4), "y": torch.randn(2, 7, 4)}
    export(Tied(), tmp_path / "b", example_inputs=example, max_length=12)
    with load(tmp_path / "b", "cpu") as model:
        for x, y in ((torch.randn(1, m, 4), torch.randn(1, n, 4)) for m in range(1, 13) for n in range(1, 13)):
            close(model.run(x=x, y=y)["output"], Tied()(x, y))


def test_a_branch_that_cannot_be_traced_is_refused_by_name(tmp_path):
    module = Fn(lambda self, x: x * float(x.sum() > 0 or 2) if x.shape[1] == 37 else x + 1)
    with pytest.raises(InputError, match=r"length == 37 \(test_branches.py:\d+ in <lambda>\).*cannot trace"):
        exported(module, tmp_path / "b")


@slow
def test_too_many_paths_are_refused_by_name(tmp_path):
    module = Fn(lambda self, x: torch.cat([part.relu().cumsum(1) for part in x.split(4, 1)], 1))
    with pytest.raises(InputError, match=r"too many different paths.*length"):
        exported(module, tmp_path / "b")


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        x = F.max_pool1d(self.recurrent(x)[0].mT, 3, 1, 1)
        return x.reshape(len(x), -1)


@slow
def test_what_pins_a_size_for_no_need_exports(tmp_path):
    module = Pooled()
    assert not has_if(exported(module, tmp_path / "b"))
    assert_right_at_every_shape(module, tmp_path / "b")


@slow
def test_a_length_that_is_only_looked_at_exports_unless_one_size_differs(tmp_path):
    module = Fn(lambda self, x: self.linear(x) * (2 if range(x.shape[1]).stop == self.special else 1), special=99)
    exported(module, tmp_path / "b")
    assert_right_at_every_shape(module, tmp_path / "b")
    module.special = 37
    with pytest.raises(InputError, match=r"bakes in the length of x \(test_branches.py:"):
        exported(module, tmp_path / "c")


@functools.cache
def triangle(length):
    return torch.ones(length, length).tril()


class SharedCaches(nn.Module):
    ramps = {}

    def forward(self, x):
        if (length := x.shape[1]) not in self.ramps:
            self.ramps[length] = torch.arange(length)[:, None] / 9
        return triangle(length) @ x + self.ramps[length]


@slow
def test_caches_in_a_class_or_a_file_export_and_stay_usable(tmp_path):
    assert not has_if(exported(SharedCaches(), tmp_path / "b"))
    assert_right_at_every_shape(SharedCaches(), tmp_path / "b")


@slow
def test_a_cache_entry_that_differs_from_what_would_be_computed_is_kept(tmp_path):
    module = Fn(mask_cached_per_length, masks={37: torch.eye(37)})
    assert has_if(exported(module, tmp_path / "b"))
    assert_right_at_every_shape(module, tmp_path / "b")
