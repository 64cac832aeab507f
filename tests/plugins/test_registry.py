"""The plugin in TensorRT's real plugin registry. It shows nothing about parsing, building or results.

The lean runtime has the registry and stands for libnvinfer. Empty functions stand for the builder and the parser.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mdha.plugins.causal_conv import NAME, NAMESPACE

PACKAGES = Path(sys.prefix, "tensorrt-registry")
ABSENT = [
    *("createInferBuilder_INTERNAL", "createNvOnnxParser_INTERNAL", "createNvOnnxParserRefitter_INTERNAL"),
    *("getBuilderPluginRegistry", "getNvOnnxParserVersion", "initLibNvInferPlugins"),
]
SCRIPT = """
import json
import tensorrt as trt
import tensorrt.plugin
from mdha.plugins.causal_conv import NAME, NAMESPACE, register

def find():
    return trt.get_plugin_registry().get_creator(NAME, "1", NAMESPACE)

before = find() is not None
register(trt, trt.plugin, "compute_80")
how = trt.TensorRTPhase.BUILD, trt.QuickPluginCreationRequest.STRICT_AOT
plugin = find().create_plugin(NAME, NAMESPACE, trt.PluginFieldCollection([]), *how)
types = {
    x.name: [y.name for y in plugin.get_output_data_types([x, x, trt.int32, x, x], [3, 3, 1, 2, 1])]
    for x in (trt.float32, trt.float16, trt.bfloat16)
}
aot = isinstance(plugin, trt.IPluginV3QuickAOTBuild)
print(json.dumps([before, plugin.plugin_namespace, plugin.plugin_name, aot, types]))
"""


@pytest.mark.slow
def test_the_real_registry_takes_the_plugin_and_creates_it_ahead_of_time(tmp_path):
    assert PACKAGES.is_dir(), "`make test-slow` installs TensorRT's bindings"
    (tmp_path / "tensorrt").symlink_to(PACKAGES / "tensorrt_bindings")
    (tmp_path / "libnvinfer.so.11").symlink_to(PACKAGES / "tensorrt_lean_libs/libnvinfer_lean.so.11")
    source = "".join(f"void* {name}(void) {{ return 0; }}\n" for name in ABSENT)
    for name in ("libnvonnxparser.so.11", "libnvinfer_plugin.so.11"):
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], input=source.encode(), check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{Path(__file__).parents[2]}"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | paths, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    types = {name: [name, name] for name in ("FLOAT", "HALF", "BF16")}
    assert json.loads(result.stdout.splitlines()[-1]) == [False, NAMESPACE, NAME, True, types]
