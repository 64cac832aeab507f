"""Values that the gate is unlikely to draw, on which a plain conversion to ONNX gives other results than torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.runtime import load
from tests.export.capture.test_audit import Marked
from tests.export.decoder.checks import follows_its_full_pass, generator
from tests.export.decoder.decoders import WIDTH, merged, qkv


class Corners(nn.Module):
    def forward(self, x, n):
        filled = torch.empty_like(n)
        filled[:, 0], filled[:, 1:] = 52, n[:, 1:]
        return {
            "mean": (x * (n > 0)).sum(1) / ((n > 0).sum(1) + 1e-9),
            "log": (x.abs() + 1e-10).log(),
            "nearly": (x * 0.999995 - x) * 1e5,
            "tail": x.sigmoid().log(),
            "far tail": F.logsigmoid(20 * x),
            "rest": x % 13,
            "peak": x.amax(1),
            "at": x.argmax(1),
            "spread": x.std(1),
            "top": n.amax(1),
            "least": n.amin(),
            "clamped": n.clamp(min=0),
            "smaller": torch.minimum(n, n.flip(1)),
            "sign": n.sign(),
            "either": torch.where(n > 0, x > 0, n < -1),
            "filled": filled,
            "attended": F.scaled_dot_product_attention(*[x[..., None].tanh().nan_to_num()] * 3),
        }


def test_a_stateless_module_is_right_at_the_corners(tmp_path):
    torch.manual_seed(0)
    example, axes = {"x": torch.randn(3, 5), "n": torch.randint(-9, 9, (3, 5))}, {1: "length"}
    options = {"dynamic_axes": {"x": axes, "n": axes}, "max_length": 16}
    export(Corners(), tmp_path / "b", example_inputs=example, **options)
    x = torch.tensor([[0, -18.5, -13.3, 1] * 3, [5e7 + 8, -5e7, 40, 2] * 3, [1, torch.nan, 3, 2] * 3]).clamp(min=-60)
    n = torch.tensor(
        [[0, -(2**31) - 5, -1, -(2**62)] * 3, [3829803926, 2**31, 2**62 + 1, 2**62] * 3, [7, 2**32, -1, 3] * 3]
    )
    with load(tmp_path / "b", "cpu", threads=1) as model:
        found = model.run(x=x.numpy(), n=n.numpy())
    for name, expected in Corners()(x, n).items():
        if expected.is_floating_point():
            np.testing.assert_allclose(found[name], expected, 1e-5, 1e-6, err_msg=name)
        else:
            assert found[name].tolist() == expected.tolist(), name


def test_an_operator_without_an_onnx_form_is_named_with_its_line(tmp_path):
    class Odd(nn.Module):
        def forward(self, x):
            return torch.special.i0e(x)

    with pytest.raises(InputError, match=r"test_exact\.py:\d+: return torch.special.*i0e.*no ONNX form"):
        export(Odd(), tmp_path / "b", example_inputs={"x": torch.ones(2, 3)})


def test_a_generator_hashes_its_ids_exactly_beside_a_check_and_sliced_projections(tmp_path):
    def change(x, ids, parts):
        assert (ids < 100).all()
        mixed = torch.zeros_like(ids)
        mixed[:, 0], mixed[:, 1:] = 52, (ids[:, 1:] * 6364136223846793005) ^ (ids[:, :-1] * 2654435761)
        mixed = (mixed ^ (mixed >> 29)).clamp(min=-(2**62)) % 61
        x = x + parts.hashes(mixed) + ((ids * 1e6 + 8) % 13)[..., None] / 13
        q, k, v = parts.conv(parts.qkv(x).mT)[..., :-2].mT.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + merged(F.scaled_dot_product_attention(q, k, v, is_causal=True))

    module = Marked(change)
    module.parts.update(
        {"hashes": nn.Embedding(61, WIDTH), "qkv": qkv(), "conv": nn.Conv1d(96, 96, 3, 1, 2, groups=96)}
    )
    generator(module, tmp_path / "b")
    with load(tmp_path / "b", "cpu", threads=1) as model:
        follows_its_full_pass(model, module, 0)
