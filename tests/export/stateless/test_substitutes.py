"""What torch cannot trace at every shape gives, once exported, what the module's own call gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence

from mdha import InputError
from mdha.export import export
from mdha.export.capture.substitutes import for_whole_sequences, frozen_fake_quantisation
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.stateless.user_modules import Fn, assert_alike, assert_right_at_every_shape, exported
from tests.support.models import close, randomised

slow = pytest.mark.slow
IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}


class Encoding(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), **options)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def padded(*lengths):
    return {"x": torch.randn(len(lengths), 6, 8), "padding": torch.arange(6) >= torch.tensor(lengths)[:, None]}


def test_torchs_encoder_gives_at_padding_what_it_gives_in_inference(tmp_path):
    module = randomised(Encoding())
    export(module, tmp_path / "b", example_inputs=padded(6, 3), dynamic_axes={x: {0: "batch"} for x in padded(1)})
    with load(tmp_path / "b", "cpu") as model:
        for given in (padded(2), padded(6, 1, 4)):
            assert_alike(model, module, **given)
            assert_alike(model, module, **given | {"padding": given["padding"].flip(1)})


@pytest.mark.parametrize("options", [{"mask_check": False}, {"enable_nested_tensor": False}])
@torch.no_grad()
def test_the_encoders_options_are_heeded(options):
    module, given = randomised(Encoding(**options)).eval(), padded(6, 2, 4)
    for padding in (given["padding"], given["padding"].flip(1)):
        with for_whole_sequences(module):
            found = module(given["x"], padding)
        close(found, module(given["x"], padding))


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("rank", "cells"), [(1, 5), (2, (3, None)), (2, 1), (2, 4), (3, (2, 1, 3))])
def test_adaptive_pooling_has_torchs_windows(kind, rank, cells):
    pool = getattr(nn, f"Adaptive{kind.title()}Pool{rank}d")(cells)
    for x in (torch.randn(2, 3, *[size, size + 2, 7][:rank]) for size in range(1, 14)):
        with for_whole_sequences(pool):
            found = pool(x)
        close(found, pool(x))


def test_pooling_to_a_grid_is_right_at_every_size(tmp_path):
    module = Fn(lambda self, x: F.adaptive_avg_pool1d(x.mT, 3) + F.adaptive_max_pool2d(x, (4, 3)))
    exported(module, tmp_path / "b")
    assert_right_at_every_shape(module, tmp_path / "b")


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 3, 3, 2, 1), nn.ConvTranspose2d(3, 2, 4, 4)

    def forward(self, x):
        return torch.cat([x, self.up(F.max_pool2d(self.down(x), 2))], 1)


def test_sizes_come_in_the_multiples_that_the_module_needs(tmp_path):
    module, example = Skipping(), {"x": torch.randn(1, 2, 8, 12)}
    export(module, tmp_path / "b", example_inputs=example, dynamic_axes=IMAGE, max_length=26, max_batch=1)
    with load(tmp_path / "b", "cpu") as model:
        for height, width in ((4, 4), (4, 20), (24, 8)):
            assert_alike(model, module, x=torch.randn(1, 2, height, width))
        with pytest.raises(InputError, match="the width must be a multiple of 4"):
            model.run(x=torch.randn(1, 2, 8, 10))


class Packing(nn.Module):
    def __init__(self, layers, in_order, whole):
        super().__init__()
        self.layers, self.in_order, self.whole = layers, in_order, whole

    def forward(self, x, lengths):
        steps, state = self.layers(pack(x, lengths.cpu(), batch_first=True, enforce_sorted=self.in_order))
        return pad_packed_sequence(steps, True, -1.0, x.shape[1] if self.whole else None)[0], state


def rows(length, *lengths):
    return {"x": torch.randn(len(lengths), length, 4), "lengths": torch.tensor(lengths)}


@pytest.mark.parametrize(
    ("layers", "in_order", "whole"),
    [
        (nn.LSTM(4, 3, 2, bidirectional=True), False, False),
        pytest.param(nn.GRU(4, 3, bidirectional=True, batch_first=True), True, True, marks=slow),
        pytest.param(nn.RNN(4, 3, 2, nonlinearity="relu", bias=False), False, True, marks=slow),
    ],
)
def test_packed_rows_stop_at_their_lengths(tmp_path, layers, in_order, whole):
    module = Packing(layers, in_order, whole)
    export(module, tmp_path / "b", example_inputs=rows(7, 7, 3), max_length=12, max_batch=3)
    assert open_bundle(tmp_path / "b").manifest.independent_rows == (whole and not in_order)
    with load(tmp_path / "b", "cpu") as model:
        for given in (rows(1, 1), rows(12, 9, 4, 1), *[rows(5, 2, 5, 3)] * (not in_order)):
            assert_alike(model, module, **given)
        for given in (rows(5, 5, 0), rows(5, 6), *[rows(5, 2, 5)] * in_order):
            with pytest.raises(InputError, match="length"):
                model.run(**given)


def trained_with_rounding(version):
    module = nn.Sequential(ao.QuantStub(), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3), ao.DeQuantStub())
    module.qconfig = ao.get_default_qat_qconfig("x86", version)
    module = ao.prepare_qat(module.train())
    module(torch.randn(64, 4))
    return module.eval()


@pytest.mark.parametrize("version", [0, 1])
@torch.no_grad()
def test_fake_quantisation_rounds_as_torch_does(version):
    module, x = trained_with_rounding(version).apply(ao.disable_observer), 2 * torch.randn(50, 4)
    for switch in (ao.enable_fake_quant, ao.disable_fake_quant):
        with frozen_fake_quantisation(module.apply(switch)):
            found = module(x)
        close(found, module(x))


def test_fake_quantisation_exports_once_it_is_frozen(tmp_path):
    module, example = trained_with_rounding(1), {"input": torch.randn(2, 4)}
    with pytest.raises(InputError, match="disable_observer"):
        export(module, tmp_path / "b", example_inputs=example)
    export(module.apply(ao.disable_observer), tmp_path / "b", example_inputs=example)
    with load(tmp_path / "b", "cpu") as model:
        assert_alike(model, module, input=torch.randn(5, 4))
