import json
import sys

import numpy as np
import pytest
from PIL import Image

from mdha.cli import main
from mdha.models.config import PRESETS
from mdha.runtime import load
from tests.support import models
from tests.support.bundles import mdha


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["mdha", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == code, printed.err
        return printed

    return run


def test_train_export_and_generate(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS, "primer-tiny", PRESETS["primer-tiny"].model_copy(update={"layers": 1}))
    (tmp_path / "my text.txt").write_text("one two three\n" * 100, "utf-16", newline="\r\n")
    assert "Held-out loss" in cli("train", "my text.txt", "-o", "model", "--steps", 60, "--length", 24).out
    table = cli("export", "model", "-o", "bundle", "--max-length", 32).out
    assert "ragged batch" in table and "/ 2.0e-04" in table
    assert table.splitlines()[-1].startswith("parity passed in fp32 on canonical, cpu, against the module's own")
    printed = cli("generate", "bundle", "--prompt", "one two", "--max-tokens", 10)
    assert printed.out == " three\none\n" and printed.err.startswith("auto chose the")


def test_the_runtime_commands_work_without_torch(tiny):
    with load(tiny.path, "cpu") as model:
        expected = " ".join(map(str, model.generate([1, 2], 5).token_ids))
    assert (
        mdha("generate", tiny.path, "--prompt", "1, 2", "--max-tokens", 5, without=["torch"]).stdout.strip() == expected
    )
    assert (
        json.loads(mdha("bench", tiny.path, "--json", without=["torch"]).stdout)["backends"]["cpu"][
            "decode_tokens_per_s"
        ]
        > 0
    )
    result = mdha("export", "demo", "-o", tiny.path.with_name("never"), without=["torch"])
    assert result.returncode == 2 and "needs torch" in result.stderr


def test_inspect_and_doctor(cli, tiny):
    facts = json.loads(cli("inspect", tiny.path, "--json").out)
    assert facts["graphs"][0]["operators"]["Conv"] == 2 and facts["limits"]["max_batch"] == 4
    assert [entry["backend"] for entry in facts["verified"]][:2] == ["canonical", "cpu"]
    assert "max_length 48" in cli("inspect", tiny.path).out and "CPUExecutionProvider" in cli("doctor").out


def test_run_classifies_images_as_people_save_them(cli, exported):
    made = exported("pictures", lambda: models.vision(layers=1))
    grey = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    Image.fromarray(grey).convert("RGBA").save("plain.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    turned = Image.Exif()
    turned[274] = 3
    Image.fromarray(grey[::-1, ::-1]).save("turned.png", exif=turned)
    np.savez("arrays.npz", pixels=np.broadcast_to(grey / 127.5 - 1, (1, 3, 16, 16)))
    printed = {cli("run", made.path, name).out for name in ("plain.png", "deep.png", "turned.png", "arrays.npz")}
    scores = made.model(models.torch.tensor(np.load("arrays.npz")["pixels"]).float())[0]
    assert len(printed) == 1 and printed.pop().split()[1::2] == ["abcdefg"[i] for i in scores.topk(5).indices]
    np.savez("pickled.npz", pixels=np.array([{}]))
    assert "named arrays" in cli("run", made.path, "pickled.npz", code=2).err


def test_export_finds_the_users_function_in_the_working_directory(cli, tmp_path):
    (tmp_path / "my_cli_model.py").write_text(
        "import torch\n"
        "def make():\n    print('hello')\n    return torch.nn.Linear(8, 8), {'input': torch.randn(1, 4, 8)}\n"
    )
    assert json.loads(cli("export", "my_cli_model:make", "-o", "b", "--max-length", 20, "--json").out)["passed"]
    np.savez("x.npz", input=np.ones((20, 7, 8)))
    cli("verify", "b", "--source", "my_cli_model:make", "--inputs", "x.npz", code=1)  # Its weights are new each time.
    np.savez("x.npz", input=np.ones((3, 7, 8)))
    assert cli("run", "b", "x.npz", "-o", "y.npz").out == "output float32 [3, 7, 8]\n" and "output" in np.load("y.npz")


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "BUNDLE", "--prompt", ""],
        ["generate", "BUNDLE", "--prompt", "61"],
        ["generate", "BUNDLE", "--prompt", "words"],
        ["generate", "BUNDLE", "--prompt", "1 " * 49],
        ["generate", "nowhere", "--prompt", "1"],
        ["run", "BUNDLE", "nothing.npz"],
        ["verify", "."],
        ["verify", "BUNDLE", "--tolerance", "kl"],
        ["export", "nothing.pt", "-o", "b"],
        ["export", "random:large", "-o", "b"],
        ["export", "no_such_module:make", "-o", "b"],
        ["export", "demo", "-o", "."],
        ["train", "nothing.txt", "-o", "m"],
        ["serve", "BUNDLE", "BUNDLE"],
    ],
    ids=" ".join,
)
def test_bad_input_exits_2_with_one_line(cli, tiny, arguments):
    printed = cli(*(tiny.path if word == "BUNDLE" else word for word in arguments), code=2)
    lines = printed.err.replace("Loading the model\n", "").splitlines()
    assert len(lines) == 1 and lines[0].startswith("error: ") and not printed.out


def test_help_imports_nothing_heavy():
    result = mdha("--help", without=["torch", "numpy", "onnx", "onnxruntime", "pydantic", "fastapi"])
    assert result.returncode == 0 and "export" in result.stdout
