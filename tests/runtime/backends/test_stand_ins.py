"""The stand-ins have the names and arguments of the real libraries."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorrt_rtx
from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from mdha.export import assert_parity
from tests.support import fake_tensorrt
from tests.support.bundles import RELEASED, copied
from tests.support.fake_cuda import FakeCuda

MEMBERS = {
    f"{name}.{member}": value
    for name in ("Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig")
    for member, value in vars(getattr(fake_tensorrt, name)).items()
    if not member.startswith("_")
}
RTX_ONLY = {
    "IExecutionContext.is_stream_capturable",
    "IRuntimeConfig.create_runtime_cache",
    "IRuntimeConfig.set_runtime_cache",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
}
# What else the back end and the builder use of TensorRT.
ALSO_USED = [
    *("Logger.WARNING", "ILogger.Severity.ERROR", "ExecutionContextAllocationStrategy.USER_MANAGED"),
    *("Builder.create_network", "OnnxParser.parse", "OnnxParser.get_error", "ParserError.node_operator"),
    *("INetworkDefinition.get_input", "IProgressMonitor.step_complete", "BuilderFlag.TF32", "MemoryPoolType.WORKSPACE"),
    *("HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY", "HardwareCompatibilityLevel.AMPERE_PLUS"),
]
ENTRY_POINTS = [
    *(f"create{name}_INTERNAL" for name in ("InferBuilder", "InferRefitter", "InferRuntime", "NvOnnxParser")),
    *("createNvOnnxParserRefitter_INTERNAL", "getBuilderPluginRegistry", "getNvOnnxParserVersion"),
    *("getPluginRegistry", "initLibNvInferPlugins"),
]
READ_DOCS = """
import functools, json, sys, tensorrt_bindings as trt
found = {name: functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), trt) for name in sys.argv[1:]}
print(json.dumps([trt.__version__, {name: str(x.__doc__) for name, x in found.items() if x is not None}]))
"""


def assert_same_arguments(docs):
    for name, ours in MEMBERS.items():
        if name in docs and inspect.isfunction(ours):
            overloads = re.findall(rf"{ours.__name__}\((self.*)\) ->", docs[name])
            theirs = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
            assert list(inspect.signature(ours).parameters) in theirs, name


def test_the_cuda_stand_in_has_the_real_names_and_arguments():
    names = [name for name in vars(FakeCuda) if name.startswith("cu")]
    assert len(names) > 20
    for name in names:
        ours, theirs = getattr(FakeCuda(), name), getattr(cudart if name.startswith("cuda") else driver, name)
        if inspect.ismethod(ours):
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), name


def test_the_tensorrt_stand_in_has_the_names_and_arguments_of_rtx():
    parts = {name: name.split(".") for name in MEMBERS}
    assert_same_arguments({name: getattr(getattr(tensorrt_rtx, a), b).__doc__ for name, (a, b) in parts.items()})


@pytest.mark.slow
@pytest.mark.parametrize("folder, release", [("tensorrt-10", "10.16."), ("tensorrt-registry", "11.")])
def test_it_has_those_of_tensorrt_itself(folder, release, tmp_path):
    """The real bindings, which `make test-slow` installs, import over libraries of empty functions."""
    (tmp_path / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in ENTRY_POINTS))
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        file = f"lib{library}.so.{release[:2]}"
        subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", file], cwd=tmp_path, check=True)
    paths = {"PYTHONPATH": str(Path(sys.prefix) / folder), "LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", READ_DOCS, *MEMBERS, *ALSO_USED]
    version, docs = json.loads(subprocess.check_output(command, env=os.environ | paths))
    assert version.startswith(release) and {*MEMBERS, *ALSO_USED} - docs.keys() == RTX_ONLY
    assert_same_arguments(docs)


@pytest.mark.slow
def test_the_back_end_needs_nothing_that_only_rtx_has(prepare, fake_gpu, tmp_path, monkeypatch):
    for owner, member in (name.split(".") for name in RTX_ONLY):
        monkeypatch.delattr(getattr(fake_tensorrt, owner), member)
    monkeypatch.delattr(fake_tensorrt.FakeTensorRT, "DynamicShapesKernelSpecializationStrategy")
    path = copied(RELEASED / "rotary-fp32", tmp_path / "b")
    assert_parity(path, backend=prepare(path, "tensorrt stand-in"), threads=1)
    assert fake_gpu.cuda.launches
