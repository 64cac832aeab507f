"""The inputs that an export makes up: like the example, holding none of it, and reaching what the module looks up."""

import numpy as np
import pytest
import torch
from torch import nn

from mdha.export import export
from mdha.export.stateless.examples import Examples
from mdha.export.tasks.encode import EncodeTask
from mdha.export.tasks.module import ModuleTask
from mdha.models import Encoder, EncoderConfig
from mdha.runtime.parity.cases import load_cases
from tests.export.stateless.user_modules import Fn

SCALES = torch.tensor([0.01, 1.0, 300.0, 50_000.0])


@pytest.mark.parametrize("rows", [1, 3])
def test_no_file_of_the_bundle_holds_a_value_of_the_example(tmp_path, rows):
    record = (torch.rand(rows, 4) + 1) * SCALES
    report = export(Fn(lambda self, x: self.linear(x)), tmp_path / "b", example_inputs={"x": record}, max_batch=3)
    assert "example" in {found.case for found in report.measurements}
    stored = [file.read_bytes() for file in (tmp_path / "b").iterdir()]
    stored += [case.inputs["x"].tobytes() for case in load_cases(tmp_path / "b")]
    assert not any(value.tobytes() in data for value in record.numpy().flat for data in stored)


@pytest.mark.parametrize(("shape", "axis"), [((1, 4), 1), ((8, 4), 1), ((2, 9, 4), 2), ((2, 4, 6, 6), 1)])
def test_each_column_or_channel_keeps_its_scale(shape, axis):
    example = ((torch.rand(shape) + 1).movedim(axis, -1) * SCALES).movedim(-1, axis)
    examples = Examples(Fn(lambda self, x: x + 1), {"x": example}, None)
    drawn = examples.resized(examples.sizes | {"batch": 64}, 0)["x"].movedim(axis, 0).flatten(1)
    assert ((drawn.mean(1) / SCALES - 1.5).abs() < 1).all() and drawn.std(1).gt(SCALES / 20).all()


def test_inputs_are_found_that_pass_the_modules_own_checks():
    def of_shares(self, x):
        assert x.min() >= 0 and torch.allclose(x.sum(-1), torch.tensor(1.0))
        return x

    examples = Examples(module := Fn(of_shares), {"x": torch.randn(2, 4).softmax(1)}, None)
    assert module(**examples.taken({"batch": 50}, 3)).shape == (50, 4)


def tried(module, example, axes=None):
    task = ModuleTask(module, {"x": example}, axes, 40, 8)
    return [[row for case in cases for row in case.inputs["x"]] for cases in (task.cases(), task.calibration())]


@pytest.mark.parametrize("axes", [None, {"x": {0: "batch"}}])
def test_every_id_of_each_columns_small_table_is_tried(axes):
    tables = nn.ModuleList([nn.Embedding(3, 4), nn.Embedding(200, 4)])
    module = Fn(lambda self, x: self.tables[0](x[:, 0]) + self.tables[1](x[:, 1]), tables=tables)
    for rows in tried(module, torch.tensor([[0, 7], [1, 9], [1, 8]]), axes):
        assert {row[0] for row in rows} == set(range(3)) and {row[1] for row in rows} == set(range(200))


def test_the_constants_and_the_ends_of_a_large_table_are_tried_but_no_id_that_the_module_refuses():
    def looked_up(self, x):
        assert (x != 5).all()
        return self.table(x) * (x == 31_337)[..., None]

    for rows in tried(Fn(looked_up, table=nn.Embedding(50_000, 2)), torch.tensor([[7, 8, 9]])):
        ids = set(np.concatenate(rows))
        assert {0, 4, 6, 31_336, 31_337, 31_338, 49_999} <= ids and 5 not in ids


def test_padding_stays_on_the_examples_side():
    mask = torch.arange(6) >= torch.tensor([[0], [4]])

    class Masking(nn.Module):
        def forward(self, x, real):
            return x * real[..., None]

    drawn = Examples(Masking(), {"x": torch.randn(2, 6, 3), "real": mask}, None).resized({"batch": 30, "length": 9}, 0)
    real = drawn["real"]
    assert (real[:, 1:] >= real[:, :-1]).all() and real[:, -1].all() and len(real.sum(1).unique()) > 5


def test_our_encoder_is_gated_and_calibrated_on_every_id():
    task = EncodeTask(Encoder(EncoderConfig(vocab_size=700, width=8, heads=2, layers=1, max_length=16)), None, 4)
    for cases in (task.cases(), task.calibration()):
        assert {x for case in cases for x in case.inputs["tokens"][~case.inputs["padding_mask"]]} == set(range(700))
