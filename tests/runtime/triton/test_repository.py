import shutil
from dataclasses import fields

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from mdha import BundleError, InputError
from mdha.export import build
from mdha.runtime import load
from mdha.runtime.engine.settings import SamplingParams
from tests.support import models
from tests.support.bundles import copied, mdha

from .server import write


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_generator_is_decoupled_and_takes_every_option(tiny, tmp_path):
    result = mdha("triton", tiny.path, "-o", tmp_path / "my models", "--threads", 1, without=["torch"])
    assert result.returncode == 0 and "path with a space" in result.stderr, result.stderr
    folder = (tmp_path / "my models").rename(tmp_path / "moved") / "tiny"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    assert config.model_transaction_policy.decoupled and config.parameters["threads"].string_value == "1"
    missing = {field.name for field in fields(SamplingParams)} - {x.name for x in config.input if x.optional}
    assert missing == {"n", "echo", "max_length"}
    tokens = models.ids(5)
    models.close(load(folder / "1/bundle", "cpu").logits(tokens), models.full_pass(tiny.model, tokens))


def test_writing_again_keeps_other_models_and_the_engines_that_fit(tiny, demo, tmp_path):
    source = copied(tiny.path, tmp_path / "a")
    (plan,) = build(source, archs=["L4"]).paths
    first, other = write(tmp_path / "models", source, f"b={source}")
    before = contents(other)
    plan.write_bytes(b"cut")
    with pytest.raises(InputError, match="truncated"):
        write(tmp_path / "models", source)
    shutil.rmtree(source / "engines")
    write(tmp_path / "models", source, speculate=True)
    assert build(first / "1/bundle", archs=["L4"]).reused and contents(other) == before
    write(tmp_path / "models", f"a={demo}")
    assert not (first / "1/bundle/engines").exists()


@pytest.mark.parametrize("name", ["config.pbtxt", "1/model.py", "labels.txt", "1/bundle/notes.txt", "2"])
def test_a_model_that_was_edited_is_left_alone_before_any_is_written(tiny, tmp_path, name):
    (folder,) = write(tmp_path, tiny.path)
    with (folder / name).open("a") as file:
        file.write("# mine\n")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="left alone"):
        write(tmp_path, f"new={tiny.path}", tiny.path)
    assert contents(tmp_path) == before


def test_bad_arguments_write_nothing(tiny, tmp_path):
    source = copied(tiny.path, tmp_path / "a")
    before = contents(tmp_path)
    for repository, bundles, message in [
        (tmp_path, [source], "left alone"),
        (tmp_path / "models", [source, source], "two bundles"),
        (tmp_path / "models", [f"my model={source}"], "no model name"),
        (tmp_path / "models", [f"x/../../y={source}"], "no model name"),
        (tmp_path / "models", [source, tmp_path / "absent"], "does not exist"),
        (source / "manifest.json", [tiny.path], "no writable folder"),
        (source / "models", [source], "inside the bundle"),
    ]:
        with pytest.raises((InputError, BundleError), match=message):
            write(repository, *bundles)
    assert contents(tmp_path) == before
