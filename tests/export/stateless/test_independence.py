import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha.export.stateless.examples import Examples
from mdha.export.stateless.independence import mixing
from mdha.export.stateless.regions import Region
from mdha.models import MultiDConvHeadAttention
from mdha.runtime.bundle.files import open_bundle
from tests.export.stateless.user_modules import Fn, exported


def found(function, **parts):
    examples = Examples(Fn(function, **parts), {"x": torch.randn(2, 5, 4)}, {"x": {0: "batch", 1: "length"}})
    region = Region.around(examples, {"batch": 6, "length": 7})
    assert region.error is None
    return mixing(region)


def written_in_place(self, x):
    x[1:].add_(x[:1])
    return x


MIXING = {
    "softmax over the batch": lambda self, x: x.softmax(0),
    "cumsum after a transpose": lambda self, x: x.transpose(0, 2).cumsum(-1).transpose(0, 2),
    "roll": lambda self, x: x.roll(1, 0),
    "roll of all values": lambda self, x: x.roll(1),
    "shift by padding": lambda self, x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "batch size as a value": lambda self, x: x / x.shape[0],
    "row number as a value": lambda self, x: x + torch.arange(x.shape[0])[:, None, None],
    "view in place of a transpose": lambda self, x: x.reshape(x.shape[1], x.shape[0], 4).transpose(0, 1),
    "repeat in place of repeat_interleave": lambda self, x: x.repeat(2, 1, 1).view(x.shape[0], 2, -1, 4),
    "einsum over another batch": lambda self, x: torch.einsum("bti,cti->bti", x, x),
    "batch statistics": lambda self, x: F.batch_norm(x.mT, None, None, training=True),
    "attention across rows": lambda self, x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
    "rows picked by data": lambda self, x: x[x[:, 0, 0].long().clamp(0, 0)],
    "written in place": written_in_place,
    "unknown operator": lambda self, x: torch.fft.fft(x, dim=0).real,
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_may_meet_are_found(name):
    assert found(MIXING[name]) is not None


def with_a_class_token(self, x):
    x = torch.cat([self.linear.bias.expand(x.shape[0], 1, -1), x], 1)
    x += torch.arange(x.shape[1])[:, None]
    return F.normalize(x[torch.arange(x.shape[0]), x[..., 0].argmax(1)], dim=-1)


APART = {
    "class token and pooling": (with_a_class_token, None),
    "einsum": (lambda self, x: torch.einsum("bqd,bkd->bqk", x, x).softmax(-1) @ x, None),
    "convolution": (
        lambda self, x: self.part(x.mT).amax(-1),
        nn.Sequential(nn.Conv1d(4, 4, 3, 1, 1), nn.BatchNorm1d(4)),
    ),
    "torch's attention": (
        lambda self, x: self.part(x, x, x, x[..., 0] > 1),
        nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "torch's encoder": (lambda self, x: self.part(x), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "our attention": (lambda self, x: self.part(x, x[..., 0] > 1), MultiDConvHeadAttention(4, 2)),
}


@pytest.mark.parametrize("name", APART)
def test_ordinary_layers_keep_rows_apart(name):
    assert found(APART[name][0], part=APART[name][1]) is None


def test_a_reduction_that_only_some_values_show_stops_the_server_merging(tmp_path):
    report = exported(Fn(lambda self, x: x - x.min().clamp(max=-6)), tmp_path / "b")
    assert not open_bundle(tmp_path / "b").manifest.independent_rows
    assert "rows may affect each other through min" in " ".join(report.notes)
