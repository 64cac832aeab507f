"""Our own CPU operators, one at a time, against PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from mdha.plugins import native
from tests.support.models import close

pytestmark = pytest.mark.skipif(native.why_unavailable() is not None, reason=str(native.why_unavailable()))
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_data_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def run(kind, inputs, outputs, in_place=(), /, **attributes):
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    results = [f"out{i}" for i in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, names, results, domain=native.DOMAIN, **attributes)],
        kind,
        [
            onnx.helper.make_tensor_value_info(n, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for n, x in given.items()
        ],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results],
    )
    opsets = [onnx.helper.make_opsetid("", 24), onnx.helper.make_opsetid(native.DOMAIN, 1)]
    native.register(options := onnxruntime.SessionOptions())
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in given.items():
        binding.bind_cpu_input(name, x)
    for index, name in enumerate(results):
        place = (np.float32, inputs[index].shape, inputs[index].ctypes.data) if index in in_place else ()
        binding.bind_output(name, "cpu", 0, *place)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize("inputs, outputs, block", [(32, 1, 32), (96, 70, 32), (256, 8300, 64)])
def test_products(bits, inputs, outputs, block):
    levels = 2 ** min(bits, 8)
    codes = RANDOM.integers(-levels // 2, levels // 2, (inputs, outputs), np.int8)
    scales, bias = np.abs(normal(inputs // block, outputs)) / levels, normal(outputs)
    # Inputs that int8 holds exactly, so that only the sums' rounding is left.
    x = RANDOM.integers(-127, 128, (41, inputs)).astype(np.float32)
    x[:, ::block] = 127
    x *= np.abs(normal(41, inputs // block)).repeat(block, 1) / 127
    x[5] = 0

    def product(x, squared_relu=0):
        arena, sizes = native.Arena(), {"columns": outputs, "block": block, "bits": bits}
        weights = [codes * scales.repeat(block, 0)] if bits == 32 else [codes, scales]
        *_, offset = (arena.reserve(inputs, **sizes, read=lambda: weights) for _ in range(2))
        return run("Product", [x, arena.build(), bias], 1, offset=offset, **sizes, squared_relu=squared_relu)[0]

    whole = product(x)
    close(whole, x.astype(float) @ (codes * scales.repeat(block, 0)) + bias, 2e-5)
    assert np.array_equal(product(x, squared_relu=1), np.maximum(whole, 0) ** 2)
    for rows in range(1, 8):
        assert np.array_equal(product(x[-rows:]), whole[-rows:])
    x[1, 3], x[2, 0] = np.nan, np.inf
    assert not np.isfinite(product(x)[1:3]).any() and np.array_equal(product(x)[3:], whole[3:])
    assert np.isnan(product(x, squared_relu=1)[1]).all()


@pytest.mark.parametrize("bits", [None, 8, 32], ids=["alone", "after an int8 product", "after a float product"])
@pytest.mark.parametrize("taps, length, channels", [(2, 1, 1), (3, 1, 48), (5, 2, 37), (3, 40, 100), (4, 7, 200)])
def test_convolution(taps, length, channels, bits):
    state, weight, bias = normal(3, taps - 1, channels), normal(taps, channels), normal(channels)
    arena, sizes = native.Arena(), {"columns": channels, "block": 32, "bits": bits or 32}
    codes = RANDOM.integers(-128, 128, (32, channels), np.int8)
    weights = [codes, normal(1, channels) / 128] if bits == 8 else [normal(32, channels)]
    sizes |= {"offset": arena.reserve(32, **sizes, read=lambda: weights), "squared_relu": 0}
    offset = arena.reserve_floats(np.vstack([weight, bias]))
    operands = [normal(3, length, 32), arena.build(), normal(channels)]
    (x,) = run("Product", operands, 1, **sizes)
    if bits:
        y, new = run("ConvolvedProduct", [*operands, state], 2, **sizes, taps_offset=offset)
    else:
        y, new = run("Convolution", [x, operands[1], state], 2, taps_offset=offset)
    history = np.concatenate([state, x], 1)
    close(
        y,
        F.conv1d(torch.tensor(history).mT, torch.tensor(weight).T[:, None], torch.tensor(bias), groups=channels).mT,
        1e-5,
    )
    assert np.array_equal(new, history[:, length:])


@pytest.mark.parametrize("length", [1, 11, 12, 65, 150])
@pytest.mark.parametrize(
    "size, kv_heads, extra", [(16, 4, None), (64, 2, "rotary"), (128, 1, "alibi"), (80, 4, "sharp")]
)
def test_attention(length, size, kv_heads, extra):
    positions, qkv = np.array([0, 17, 190]), normal(3, length, (4 + 2 * kv_heads) * size)
    caches = [normal(3, kv_heads, 340, size) for _ in range(2)]
    for row, position in enumerate(positions):  # Nothing past a row's length may be read.
        caches[0][row, :, position:] = caches[1][row, :, position:] = np.nan
    past, angles, scale = (
        [torch.tensor(cache).double() for cache in caches],
        normal(340, size // 2),
        2.0 if extra == "sharp" else size**-0.5,
    )
    tables = [np.cos(angles), np.sin(angles)] if extra == "rotary" else [None, None]
    slopes = np.float32([0.5, 0.1, 0.01, 0]) if extra == "alibi" else None
    y, *_ = run("InPlaceAttention", [qkv, *caches, positions, *tables, slopes], 3, (1, 2), heads=4, scale=scale)
    for row, position in enumerate(positions):
        q, k, v = torch.tensor(qkv[row]).double().view(length, -1, size).transpose(0, 1).split([4, kv_heads, kv_heads])
        if extra == "rotary":
            turn = torch.polar(torch.tensor(1.0), torch.tensor(angles[position : position + length]))
            q, k = (torch.cat([z.real, z.imag], 2) for z in (torch.complex(*x.chunk(2, 2)) * turn for x in (q, k)))
        k, v = (torch.cat([old[row, :, :position], new], 1) for old, new in zip(past, (k, v), strict=True))
        distance = torch.arange(position, position + length)[:, None] - torch.arange(position + length)
        bias = -torch.tensor([0.0] if slopes is None else slopes).double()[:, None, None] * distance
        expected = F.scaled_dot_product_attention(
            q, k, v, bias.masked_fill(distance < 0, -torch.inf), scale=scale, enable_gqa=True
        )
        close(y[row], expected.transpose(0, 1).flatten(1), 1e-4 if extra == "sharp" else 1e-5)
        close(caches[0][row, :, : position + length], k, 1e-5)


@pytest.mark.parametrize("position, in_place", [(-1, (1, 2)), (8, (1, 2)), (0, ())])
def test_attention_never_writes_outside_a_cache_that_it_was_given(position, in_place):
    inputs = [normal(1, 1, 48), normal(1, 1, 8, 16), normal(1, 1, 8, 16), np.array([position])]
    with pytest.raises(RuntimeError, match="expected"):
        run("InPlaceAttention", inputs, 3, in_place, heads=1, scale=1.0)
