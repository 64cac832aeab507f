"""What passes an export for TensorRT builds, and gives PyTorch's results in the replay."""

import inspect
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

from mdha import InputError
from mdha.export import build, export
from mdha.export.tensorrt import operators
from mdha.export.tensorrt.buildable import obstacle
from mdha.runtime import load
from mdha.runtime.lowering.gpu.tensorrt import lower_for_tensorrt
from tests.support.fake_tensorrt import LOGGER


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Integers(nn.Module):
    def forward(self, u8, i8, i16, i32, i64, f64):
        bins = i64 & 3
        return {
            "moved": torch.cat([u8.transpose(1, 2), u8], 1)[:, 1:],
            "scaled": u8.permute(0, 2, 1).float() / 255,
            "overflow": u8 * 3 + u8.flip(1),
            "signed": i8 * i8 - 100,
            "short": i16 * 7 + i8,
            "compared": (u8 > 100) & (i8 < 0),
            "narrowed": i64.to(torch.uint8),
            "negative": i32.to(torch.int8).float(),
            "nibbles": (u8 >> 4) | (u8 << 4),
            "inverted": ~u8 ^ 21,
            "words": (i32 ^ i32.flip(1)) & ~i32.flip(2),
            "hashed": (i64 ^ (i64 >> 33)) | (i64 << 7),
            "shifted": (i32 >> 3) + (i8 >> 2) + (i8 << 3),
            "product": (i32 % 100) @ (i32 % 7),
            "any": (u8 > 250).any(1),
            "counted": torch.ones_like(f64, dtype=torch.float32).scatter_add(2, bins, u8.float()),
            "double": f64 * 2 + 1,
            "checked": i64 // (u8.long() + 1),
        }


def integers(rows, seed):
    random, types = np.random.default_rng(seed), ["uint8", "int8", "int16", "int32", "int64"]
    drawn = [random.integers(np.iinfo(x).min, np.iinfo(x).max, (rows, 4, 4), x, endpoint=True) for x in types]
    names = list(inspect.signature(Integers().forward).parameters)
    return dict(zip(names, map(torch.from_numpy, [*drawn, random.normal(size=(rows, 4, 4))]), strict=True))


def test_narrow_integers_bitwise_operators_and_float64_build_and_keep_their_types(prepare, tmp_path):
    model, given = Integers(), integers(9, 1)
    axes = {name: {0: "batch"} for name in given}
    export(model, tmp_path / "b", example_inputs=integers(3, 0), dynamic_axes=axes, target="tensorrt")
    with load(tmp_path / "b", prepare(tmp_path / "b", "tensorrt stand-in")) as loaded:
        found = loaded.run(**{name: x.numpy() for name, x in given.items()})
    for name, expected in model(**given).items():
        if expected.is_floating_point():
            np.testing.assert_allclose(found[name], expected.numpy(), atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], expected.numpy(), name, strict=True)


def one_node(dtype, call):
    text = f"""<ir_version: 11, opset_import: ["": 24]>
        g ({dtype}[1, 4, 4, 4] x) => ({dtype}[?, ?, ?, ?] y) <float[4] by = {{1, 1, 2, 2}}> {{ y = {call} }}"""
    model = ir.from_proto(onnx.parser.parse_model(text))
    model.graph[0].name = "node"
    lower_for_tensorrt(model, False)
    return model


@pytest.mark.parametrize(
    "dtype, call, function",
    [
        ("uint8", "Resize(x, , by)", lambda x: F.interpolate(x, scale_factor=2)),
        ("int8", "MaxPool<kernel_shape = [2, 2]>(x)", lambda x: F.max_pool2d(x, 2, 1)),
        ("bool", 'DepthToSpace<blocksize = 2, mode = "CRD">(x)', lambda x: F.pixel_shuffle(x, 2)),
    ],
)
def test_images_of_bytes_and_masks_are_resized_and_pooled(dtype, call, function):
    model, x = one_node(dtype, call), np.random.default_rng(0).integers(256, size=(1, 4, 4, 4))
    x, proto = x > 127 if dtype == "bool" else x.astype(dtype), ir.to_proto(model)
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    assert trt.OnnxParser(network, LOGGER).parse(proto.SerializeToString())
    assert not any(obstacle(node, None) for node in model.graph)
    (found,) = ReferenceEvaluator(proto).run(None, {"x": x})
    np.testing.assert_array_equal(found, function(torch.from_numpy(x)).numpy(), strict=True)


@pytest.mark.parametrize("dtype, call", [("uint8", 'Resize<mode = "linear">(x, , by)'), ("int32", "Resize(x, , by)")])
def test_a_resize_of_integers_that_fp32_could_change_is_refused(dtype, call):
    assert "needs Resize on integers" in [obstacle(node, None) for node in one_node(dtype, call).graph]


def pooled_with_gaps(x):
    return F.max_pool2d(x, 2, dilation=2)


def determinant(x):
    return torch.linalg.det(x)


def places_of_maxima(x):
    return F.max_pool2d(x, 2, return_indices=True)[1]


def sorted_whole(x):
    return x.flatten(1).repeat(1, 200).sort(1).values


@pytest.mark.parametrize(
    "function, cause",
    [
        (pooled_with_gaps, "MaxPool with dilations"),
        pytest.param(determinant, "operator Det", marks=pytest.mark.slow),
        pytest.param(places_of_maxima, "indices of MaxPool", marks=pytest.mark.slow),
        pytest.param(sorted_whole, "up to 6400 values", marks=pytest.mark.slow),
    ],
)
def test_what_tensorrt_cannot_build_is_refused_by_its_line(function, cause, tmp_path):
    options = {"example_inputs": {"x": torch.randn(2, 2, 4, 4)}, "dynamic_axes": {"x": {0: "batch"}}}
    line = inspect.getsource(function).splitlines()[1].strip()
    with pytest.raises(InputError, match=f"test_buildable.py:.*{re.escape(line)}.*{cause}"):
        export(Apply(function), tmp_path / "b", target="tensorrt", **options)
    assert not (tmp_path / "b").exists()


def shorter_when_long(x):
    return x[:, :4] if x.shape[1] > 9 else x + 1


def test_so_are_branches_that_give_different_shapes(tmp_path):
    options = {"example_inputs": {"x": torch.randn(2, 6)}, "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    with pytest.raises(InputError, match=r"another shape where.*length > 9.*test_buildable.py"):
        export(Apply(shorter_when_long), tmp_path, target="tensorrt", **options)


def attending_alone_or_together(x):
    y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return y[0].tanh()[None] if x.shape[0] == 1 else y + 1


@pytest.mark.slow
def test_attention_in_a_branch_and_a_branch_for_one_row_build(tmp_path):
    options = {"example_inputs": {"x": torch.randn(2, 2, 4, 8)}, "dynamic_axes": {"x": {0: "batch"}}}
    export(Apply(attending_alone_or_together).eval(), tmp_path, target="tensorrt", **options)
    assert build(tmp_path, archs=["sm89"]).paths[0].stat().st_size


def test_the_real_parser_has_every_operator_that_export_lets_through():
    network = trt.Builder(LOGGER).create_network(0)
    parser = trt.OnnxParser(network, LOGGER)
    allowed = operators.TYPES.keys() - operators.NOT_IN_EVERY_PARSER - operators.SIZED_BY_DATA
    assert [name for name in allowed if not parser.supports_operator(name)] == []
