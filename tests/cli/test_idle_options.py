"""An option that would do nothing is refused, and so is a bundle that the command has no use for."""

import pytest

from mdha import InputError
from mdha.cli import _run
from mdha.runtime import load
from tests.support.bundles import RELEASED

KINDS = RELEASED.with_name("format-2-kinds")
ENCODER, PAIRED = str(KINDS / "encoder-fp32"), str(KINDS / "encoder-decoder-int4")
HALF = str(KINDS / "alibi-fp16-tensorrt")
SPEECH = str(RELEASED.with_name("format-3-kinds") / "features-fp32")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["serve", ENCODER, "--port", "0", "--speculate"], "--speculate does not apply"),
        (["triton", ENCODER, "-o", "out", "--state-mib", "4"], "--state-mib does not apply"),
        (["triton", ENCODER, PAIRED, "-o", "out", "--prefix-cache-mib", "4"], "has no prefix cache"),
        (["serve", SPEECH, "--port", "0"], "decodes from a tensor"),
        (["triton", ENCODER, SPEECH, "-o", "out"], "decodes from a tensor"),
        (["score", ENCODER, __file__], "error: this bundle holds a stateless model"),
        (["bench", ENCODER, "--tokens", "4"], "--tokens does not apply"),
        (["run", ENCODER, "--text", "1 2", "--column", "x"], "--column are for"),
        (["generate", PAIRED, "--prompt", "1 2", "--top-k", "4"], "give a --temperature"),
        (["generate", PAIRED, "--prompt", "1 2", "--backend", "cpu", "--device", "1"], "uses none"),
        (["build", ENCODER, "--arch", "sm89", "--device", "1"], "leave --device out"),
        (["train", "a.txt", "-o", "out", "--heads", "2"], "--heads is for"),
        (["verify", HALF, "--polygraphy", "out"], "only simulated"),
    ],
)
def test_a_command_refuses_it_before_any_work(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["mdha", *arguments])
    assert _run() == 2
    out, err = capsys.readouterr()
    assert cause in err and not out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bundle, name", [(ENCODER, "speculate"), (ENCODER, "state_bytes"), (PAIRED, "prefix_cache_bytes")], ids=range(3)
)
def test_load_refuses_it(bundle, name):
    with pytest.raises(InputError, match=f"{name} does not apply"):
        load(bundle, **{name: 1})


def test_an_option_may_be_for_one_of_several_bundles(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["mdha", "triton", ENCODER, PAIRED, "-o", str(tmp_path), "--speculate"])
    assert _run() == 0
    assert '"speculate" value { string_value: "True" }' in (tmp_path / "encoder-decoder-int4/config.pbtxt").read_text()
