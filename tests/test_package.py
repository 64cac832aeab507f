import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = ("mdha", "plugins", "models", "runtime", "export", "cli")
PUBLIC = {
    "mdha": "BackendError BundleError InputError MdhaError ParityError",
    "mdha.export": "assert_parity build export verify",
    "mdha.runtime": "Completion Model Sequence load",
    "mdha.models": "ConvolutionalAttention Decoder DecoderConfig Encoder EncoderConfig EncoderDecoder "
    "EncoderDecoderConfig GridMask MultiDConvHeadAttention State VisionConfig VisionTransformer load_model map_decoder",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_the_promised_ones(module):
    assert importlib.import_module(module).__all__ == PUBLIC[module].split()


def test_the_runtime_group_is_the_dependencies_without_the_tracing_ones():
    every, runtime = PROJECT["project"]["dependencies"], PROJECT["dependency-groups"]["runtime"]
    assert set(runtime) < set(every)
    assert {Requirement(x).name for x in set(every) - set(runtime)} == {
        "torch",
        "onnxscript",
        "sympy",
        "safetensors",
        "sentence-transformers",
        "psutil",
        "sentencepiece",
        "peft",
    }


@pytest.mark.parametrize(
    "system, machine", [("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("darwin", "arm64")]
)
def test_a_platform_gets_one_onnxruntime_with_any_extras(system, machine):
    lists = [PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"].values()]
    wheels = [Requirement(text) for found in lists for text in found if text.startswith("onnxruntime")]
    assert sum(wheel.marker.evaluate({"sys_platform": system, "platform_machine": machine}) for wheel in wheels) == 1


@pytest.mark.parametrize(
    "compiler", [pytest.param("cc", marks=pytest.mark.slow), "false"], ids=["with a compiler", "without one"]
)
def test_the_wheel_has_every_file_and_works_outside_the_checkout(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    source, skipped = tmp_path / "source", shutil.ignore_patterns("__pycache__", "*.so")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=skipped)
    expected = {
        f"mdha/{x.relative_to(source)}".replace("mdha/mdha/", "mdha/") for x in source.rglob("*") if x.is_file()
    }
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source],
        check=True,
        cwd=tmp_path,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if name.startswith("mdha/")}
        built = {name for name in names if name.endswith(".so")}
        assert names - built == {name for name in expected if "plugins/cpu/" not in name}
        assert len(built) == (compiler == "cc" and sysconfig.get_platform() == "linux-x86_64")
        assert sum(x.file_size for x in wheel.infolist() if "/demo/" in x.filename) <= 2_000_000
        wheel.extractall(tmp_path / "site")
    # -S leaves out the editable install, so only the wheel's files can be found.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    for arguments in (["export", "demo", "-o", "b"], ["generate", "b", "--prompt", "The "]):
        command = [sys.executable, "-S", "-m", "mdha.cli", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 and len(result.stdout) > 60, result.stderr
