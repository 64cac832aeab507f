"""What the `cuda` back end uploads and launches on the real provider over mocks, and what its graph computes."""

import shutil

import numpy as np
import onnx_ir as ir
import pytest

from mdha.runtime import load
from mdha.runtime.backends.onnx import open_session, session_options
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.editing import Builder, add_weight, nodes_of
from mdha.runtime.lowering.gpu.cuda import lower_for_cuda
from tests.export.quantization.test_tensorrt_target import MODELS
from tests.support import models
from tests.support.bundles import RELEASED, graph_of
from tests.support.mock_provider import PROVIDER, observe

KERNELS = {
    "fp16": "cublasGemmEx",
    "int8": "MatMulFloat8bKernel",
    "fp8": "MatMulBlockScaledFp8",
    "int4": "MatMulFloat4BitsKernel",
    "tied fp16": "cublasGemmEx",
    "tied int8": "MatMulFloat8bKernel",
    "tied int4": "MatMulFloat4BitsKernel",
}
OLD = ["alibi-bf16", "encoder-decoder-int4", "encoder-fp8", "vision-int8"]


def tied(exported, precision):
    """For the cpu target, with grouped K/V heads and a table that is most of the weights."""
    sizes = {"width": 64, "heads": 4, "kv_heads": 2, "layers": 1, "vocab_size": 1024, "tie_head": True}
    return exported(f"tied {precision}", lambda: models.decoder(**sizes), precision=precision, max_batch=2)


@pytest.fixture(scope="module")
def paths(exported):
    def path(name):
        if name.startswith("tied"):
            return tied(exported, name.split()[1]).path
        return exported(f"primer {name}", MODELS["primer"][0], precision=name, target="tensorrt", max_batch=4).path

    return {name: path(name) for name in KERNELS} | {name: RELEASED / name for name in OLD}


@pytest.fixture(scope="module")
def seen(paths, tmp_path_factory):
    if not PROVIDER.exists() or not shutil.which("cc"):
        pytest.skip("it takes onnxruntime-gpu for Linux, and a C compiler")
    jobs = [*((name, 89) for name in paths), ("tied fp16", 75)]
    found = observe(tmp_path_factory.mktemp("mocks"), [(paths[name], arch) for name, arch in jobs])
    return dict(zip(jobs, found, strict=True))


def launches(run, part):
    return [(name, size) for name, size in run["calls"] if part in name]


@pytest.mark.parametrize("name", KERNELS)
def test_weights_stay_reduced_and_products_are_in_half_precision(paths, seen, name):
    run, stored = seen[name, 89], sum(x.const_value.nbytes for x in graph_of(paths[name]).graph.initializers.values())
    assert 0.85 * stored < run["uploaded"] <= 1.15 * stored
    assert len(launches(run, KERNELS[name])) >= 4 and not launches(run, "cublasSgemm")
    assert all("6__half" in kernel for kernel, _ in launches(run, "MatMulFloat") + launches(run, "BitsKernel"))


def test_only_the_arithmetic_of_shapes_is_left_to_the_cpu(seen):
    on_cpu = {op_type for run in seen.values() for op_type in run["on_cpu"]}
    assert on_cpu <= {"Add", "Concat", "Gather", "Slice", "Squeeze", "Sub", "Unsqueeze"}


def test_without_flash_attention_only_the_window_of_a_grouped_cache_is_expanded(paths, seen):
    assert launches(seen["tied fp16", 89], "flash_fwd") and not launches(seen["tied fp16", 89], "Ungroup")
    _, capacity, size = next(x.shape for x in open_bundle(paths["tied fp16"]).manifest.state if x.role == "key")
    window, heads = 16, 4
    threads = [threads for _, threads in launches(seen["tied fp16", 75], "Ungroup")]
    assert capacity >= 8 * window and threads == [window * heads * size // 4] * 2  # A thread copies four values.


@pytest.mark.parametrize("name", ["fp16", "int8", "fp8", "int4", "tied int4"])
def test_the_lowered_graph_passes_the_self_check_on_the_cpu_provider(paths, prepare, name):
    with load(paths[name], prepare(paths[name], "cuda stand-in"), threads=1) as model:
        assert model.engine.backend.quantises_activations == name.startswith("tied")


@pytest.mark.parametrize("step, half", [(1e-2, True), (1e-9, False), (50, False)])
def test_a_product_that_no_export_measured_cannot_leave_the_range_of_fp16(tmp_path, step, half):
    random, op = np.random.default_rng(0), Builder()
    codes, scales = random.integers(-127, 128, (64, 8)).astype(np.int8), np.float32(step * random.uniform(0.5, 1, 8))
    graph = ir.Graph([x := ir.val("x", ir.DataType.FLOAT, [4, 64])], [], nodes=[], opset_imports={"": 24}, name="g")
    stored = add_weight(graph, "codes", codes), add_weight(graph, "scales", scales)
    y = op("MatMul", x, op("DequantizeLinear", *stored, axis=1))
    op.name_nodes("product")
    y.type = x.type
    graph.extend(op.nodes)
    graph.outputs.append(y)
    model = ir.Model(graph, ir_version=11)
    assert lower_for_cuda(model, 89) == half
    (product,) = nodes_of(model, "MatMulNBits", "com.microsoft")
    assert (product.inputs[2].dtype == ir.DataType.FLOAT16) == half
    rows = np.float32(random.normal(size=(4, 64)) * [[0], [1e-8], [1], [1e9]])
    (found,) = open_session(model, session_options(model, tmp_path, 1), ["CPUExecutionProvider"]).run(None, {"x": rows})
    expected = rows.astype(float) @ (codes * scales)
    assert (np.abs(found - expected) <= 3e-3 * np.abs(expected).max(1, keepdims=True)).all()
