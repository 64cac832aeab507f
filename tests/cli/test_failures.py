"""Exit code 1 is for parity alone, and no command loses a file."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer

from mdha import InputError, ParityError
from mdha._files import read_json, read_text
from mdha.runtime.bundle.files import is_bundle
from tests.cli.test_commands import cli  # noqa: F401
from tests.support.bundles import copied

# ruff: noqa: F811


@pytest.mark.parametrize(
    "error, code",
    [
        (ParityError("off"), 1),
        (KeyError("bug"), 2),
        (MemoryError(), 2),
        (EOFError(), 2),
        (typer.Abort(), 2),
        (SystemExit(0), 2),
        (SystemExit(1), 2),
        (SystemExit("text"), 2),
        (KeyboardInterrupt(), 130),
    ],
)
def test_exit_code_one_is_for_parity_alone(cli, monkeypatch, error, code):
    def fail(path):
        raise error

    monkeypatch.setattr("mdha.runtime.diagnostics.describe.describe_bundle", fail)
    cli("inspect", "bundle", code=code)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command, environment = [sys.executable, "-m", "mdha.cli", "doctor"], {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=os.environ | environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("name", ["engines/notes.txt", "engines/rtx-sm89.backup.engine", "engines", "cases.json/a"])
def test_a_folder_with_a_file_of_the_users_is_no_bundle_to_replace(tiny, tmp_path, name):
    bundle = copied(tiny.path, tmp_path / "bundle")
    (bundle / "cases.json").unlink()
    assert is_bundle(bundle)
    (bundle / name).parent.mkdir(exist_ok=True)
    (bundle / name).write_text("mine")
    assert not is_bundle(bundle)


@pytest.mark.parametrize("option, value, file", [("--report", "a", "a"), ("--polygraphy", ".", "inputs.json")])
def test_verify_replaces_only_its_own_output(cli, tiny, tmp_path, option, value, file):
    command = ("verify", tiny.path, "--backend", "cpu", option, value)
    (tmp_path / file).write_text("mine")
    assert "left alone" in cli(*command, code=2).err and (tmp_path / file).read_text() == "mine"
    (tmp_path / file).unlink()
    cli(*command)
    cli(*command)


def test_run_replaces_only_its_own_output(cli, exported, tmp_path):
    copied(exported("relu", torch.nn.ReLU, example_inputs={"input": torch.randn(2, 3)}).path, tmp_path / "bundle")
    np.savez("in.npz", input=np.ones((2, 3), np.float32))
    np.savez("mine.npz", labels=[1])
    os.link("in.npz", "link.npz")
    for name in ("mine.npz", "link.npz", "bundle/cases.npz", "bundle/model.onnx"):
        before = (tmp_path / name).read_bytes()
        cli("run", "bundle", "in.npz", "-o", name, code=2)
        assert (tmp_path / name).read_bytes() == before
    for _ in range(2):
        cli("run", "bundle", "in.npz", "-o", "out.npz")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_decoded_by_its_mark_and_never_guessed(tmp_path, encoding):
    (file := tmp_path / "a").write_bytes('\ufeff{"a":\r\n"é😀"}\r'.encode(encoding))
    assert read_text(file) == '{"a":\n"é😀"}\n' and read_json(file) == {"a": "é😀"}
    file.write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(file)
