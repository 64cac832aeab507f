"""The kernel's source on the CPU, its compilation for GPUs, and under `make test-cuda` its run on one."""

import ctypes
import enum
import functools
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.convolution import FORMATS
from benchmarks.convolution import launch as launch_on_gpu
from mdha import BackendError
from mdha.export import assert_parity, build
from mdha.plugins import causal_conv
from mdha.plugins.kernel import BLOCK_THREADS, SOURCE, Variant, check_compiler, compile_kernel
from mdha.runtime.backends.gpu import Gpu
from mdha.runtime.graph.editing import array_of, nodes_of
from mdha.runtime.lowering.gpu.tensorrt import lower_for_tensorrt
from tests.support.bundles import copied, graph_of

GUARD = 64
DataType = enum.Enum("DataType", "FLOAT HALF BF16")


@functools.cache
def host_library(variant):
    with tempfile.TemporaryDirectory() as folder:
        # A vector load from an unaligned address faults on a GPU, so it must trap here too.
        flags = [
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-O1",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
        ]
        host = Path(__file__).with_name("host.cpp")
        subprocess.run(
            ["g++", *flags, *variant.defines, f"-I{SOURCE.parent}", host, "-o", f"{folder}/k.so"], check=True
        )
        return ctypes.CDLL(f"{folder}/k.so")


def on_cpu(variant, inputs, scalars, outputs):
    given, made = ((ctypes.c_void_p * len(x))(*(t.data_ptr() for t in x)) for x in (inputs, outputs))
    host_library(variant).launch(variant.blocks(*scalars), BLOCK_THREADS, given, (ctypes.c_int * 3)(*scalars), made)


def on_gpu(variant, inputs, scalars, outputs):
    """Each tensor's whole storage goes there and back, with its guards."""
    with closing(Gpu(0)) as gpu:
        storages = [tensor.untyped_storage() for tensor in (*inputs, *outputs)]
        copies = [gpu.allocate(storage.nbytes()).address for storage in storages]
        for copy, storage in zip(copies, storages, strict=True):
            gpu.transfer(copy, storage.data_ptr(), storage.nbytes())
        addresses = [
            copy + x.storage_offset() * x.itemsize for copy, x in zip(copies, (*inputs, *outputs), strict=True)
        ]
        with gpu.current():
            launch_on_gpu(variant, addresses[: len(inputs)], scalars, addresses[len(inputs) :], gpu.stream)
        for copy, storage in zip(copies, storages, strict=True):
            gpu.transfer(storage.data_ptr(), copy, storage.nbytes())
        gpu.synchronise()


def run(launch, variant, x, state, counts, taps, bias, offset=0):
    """The outputs lie between guards, which must stay as they were."""
    blocks = [torch.full((t.numel() + 2 * GUARD,), 777, dtype=x.dtype) for t in (x, state)]
    outputs = [block[GUARD + offset :][: t.numel()].view(t.shape) for block, t in zip(blocks, (x, state), strict=True)]
    launch(variant, [x, state, counts, taps, bias], list(x.shape), outputs)
    results = [output.clone() for output in outputs]
    for block, output in zip(blocks, outputs, strict=True):
        output.fill_(777)
        assert (block == block.new_tensor(777)).all()
    return results


@pytest.mark.parametrize("launch", [on_cpu, pytest.param(on_gpu, marks=[pytest.mark.gpu, pytest.mark.cuda])])
@pytest.mark.parametrize("taps", [2, 3, 5])
@pytest.mark.parametrize("format", FORMATS)
def test_the_kernel_equals_conv1d(format, taps, launch):
    torch.manual_seed(0)
    dtype = FORMATS[format]
    for channels, offset in [(1, 0), (7, 0), (37, 0), (64, 0), (64, 1), (520, 0)]:
        for length in (0, 1, taps - 1, 11):
            counts = torch.tensor([length, 0, min(1, length), min(taps - 1, length)], dtype=torch.int32)
            shapes = (4, length, channels), (4, taps - 1, channels), (taps, channels), (channels,)
            x, state, weight, bias = (torch.randn(shape).to(dtype) for shape in shapes)
            y, new = run(launch, Variant(format, taps), x, state, counts, weight, bias, offset)
            history = torch.cat([state, x], 1)
            assert torch.equal(
                new, torch.stack([row[n : n + taps - 1] for row, n in zip(history, counts, strict=True)])
            )
            if length:
                exact = F.conv1d(history.double().mT, weight.double().T[:, None], bias.double(), groups=channels).mT
                # Half a unit in the last place: only the result is rounded, never the sum.
                torch.testing.assert_close(y.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)


def plugin_launch(dtype, target, shape=(3, 11, 2304)):
    """Registers the plugin with a stand-in for `tensorrt.plugin`, and asks it what to launch."""
    found = {}

    def decorator(kind):
        return lambda plugin_id: lambda function: found.setdefault(kind, function)

    trtp = SimpleNamespace(
        register=decorator("register"),
        aot_impl=decorator("aot_impl"),
        TensorDesc=SimpleNamespace,
        KernelLaunchParams=SimpleNamespace,
        SymIntExprs=type("SymIntExprs", (list,), {"__init__": lambda self, size: self.extend([None] * size)}),
        SymInt32=np.int32,
    )
    causal_conv.register(SimpleNamespace(DataType=DataType), trtp, target)
    tensors = [name for name, kind in found["register"].__annotations__.items() if kind is trtp.TensorDesc]
    inputs = [
        SimpleNamespace(dtype=dtype, shape_expr=shape, shape=(3, shape[2]), like=lambda name=name: name)
        for name in tensors
    ]
    return tensors, found["register"](*inputs), found["aot_impl"](*inputs, (), 0)


@pytest.mark.parametrize("arch", [80, 90, 120])
@pytest.mark.parametrize("format, dtype", [("Fp32", "FLOAT"), ("Fp16", "HALF"), ("Bf16", "BF16")])
def test_it_compiles_with_the_arguments_that_the_plugin_passes(arch, format, dtype):
    inputs, outputs, (name, ptx, launch, scalars) = plugin_launch(DataType[dtype], f"compute_{arch}")
    text = ptx.decode()
    parameters = re.findall(r"\.param \.(\w+)", re.search(rf"\.entry {name}\((.*?)\)", text, re.S)[1])
    assert parameters == ["u64"] * len(inputs) + ["u32"] * len(scalars) + ["u64"] * len(outputs)
    assert (outputs, scalars, launch.block_x) == (("x", "state"), [3, 11, 2304], BLOCK_THREADS)
    assert launch.grid_x == Variant(format, 3).blocks(3, 11, 2304)
    assert f".target sm_{arch}" in text and re.search(r"ld\.global\S*\.(v4\.[fbu]32|v2\.[bu]64)", text)
    assert compile_kernel(Variant(format, 3), f"sm_{arch}").startswith(b"\x7fELF")


def test_ptx_that_the_driver_could_not_read_is_refused():
    check_compiler("99.0")
    with pytest.raises(BackendError, match=r"nvidia-cuda-nvrtc==12\.9"):
        check_compiler("12.9")


def test_the_rewrite_feeds_the_kernel_what_the_graph_computed(tiny):
    model = graph_of(tiny.path)
    assert lower_for_tensorrt(model, plugin=True) == {"plugin convolutions": 2}
    assert not {"Conv", "Concat"} & {node.op_type for node in model.graph}
    node = list(nodes_of(model, causal_conv.NAME, causal_conv.NAMESPACE))[1]
    assert [value.name for value in (*node.inputs[:2], *node.outputs)] == [
        f"layers.1.{name}" for name in ("projection", "conv", "convolution", "conv.next")
    ]
    x, conv = torch.randn(1, 5, 72), tiny.model.layers[1].attention.conv
    weights = (torch.tensor(array_of(value)) for value in node.inputs[3:])
    variant, counts = Variant("Fp32", 3), torch.tensor([5], dtype=torch.int32)
    y, _ = run(on_cpu, variant, x, torch.zeros(1, 2, 72), counts, *weights)
    torch.testing.assert_close(y, F.conv1d(F.pad(x.mT, (2, 0)), conv.weight, conv.bias, groups=72).mT)


@pytest.mark.gpu
def test_an_engine_with_the_plugin_passes_the_cases(tiny, tmp_path):
    path = copied(tiny.path, tmp_path / "bundle")
    build(path, plugin=True)
    assert_parity(path, backend="tensorrt")
