import json
import os
import shutil
import tempfile

import pytest

from mdha import BundleError, InputError
from mdha.export import verify
from mdha.runtime import load
from mdha.runtime.bundle.checked import private_weights
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.loading import open_backend
from tests.support.bundles import copied
from tests.support.models import close, full_pass, ids

FILES = ["model.onnx", "model.onnx.data", "cases.npz", "cases.json", "manifest.json"]


def test_a_bundle_can_move_and_load_from_anywhere(tiny, tmp_path, monkeypatch):
    copied(tiny.path, tmp_path / "a fólder" / "moved")
    monkeypatch.chdir(tmp_path)
    model = load("a fólder/moved", "cpu")
    monkeypatch.chdir("/")
    close(model.logits(ids(5)), full_pass(tiny.model, ids(5)))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "truncated", "altered"])
def test_damage_is_named_in_one_line(tiny, tmp_path, name, damage):
    file = copied(tiny.path, tmp_path / "bundle") / name
    data = file.read_bytes()
    if damage == "missing":
        file.unlink()
    elif damage == "truncated":
        file.write_bytes(data[: len(data) // 2])
    else:
        file.write_bytes(data.replace(b"48", b"49", 1) if "json" in name else data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(BundleError, match=rf"^[^\n]*{name}[^\n]*$"):
        load(tmp_path / "bundle")


def test_a_newer_format_says_to_upgrade(tiny, tmp_path):
    manifest = copied(tiny.path, tmp_path / "bundle") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99, "new": 1}))
    with pytest.raises(BundleError, match=r"version 99.*upgrade mdha"):
        load(tmp_path / "bundle")


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"threads": 0}, {"state_bytes": 10}])
def test_bad_options_are_refused(tiny, options):
    with pytest.raises(InputError):
        load(tiny.path, **options)


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("scratch", ["writable", "absent"])
def test_a_loaded_model_outlives_its_files(tiny, tmp_path, monkeypatch, native, scratch):
    (tmp_path / "writable").mkdir()
    monkeypatch.setenv("MDHA_NATIVE", native)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / scratch))
    bundle = copied(tiny.path, tmp_path / "bundle")
    model, expected = load(bundle, "cpu"), full_pass(tiny.model, ids(5))
    for share in (1, 0):
        for file in bundle.iterdir():
            file.write_bytes(bytes(share * file.stat().st_size))
        close(model.logits(ids(5)), expected)
    shutil.rmtree(bundle)
    close(model.logits(ids(5)), expected)
    assert not os.listdir(tmp_path / "writable")


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
@pytest.mark.parametrize("change", [lambda file: file.write_bytes(file.read_bytes()[:-1]), os.remove])
def test_a_file_that_changes_during_the_load_is_never_used(tiny, tmp_path, name, change):
    bundle = open_bundle(copied(tiny.path, tmp_path / "bundle"))
    change(bundle.path / name)
    with pytest.raises(BundleError, match=f"{name} (changed after|can no longer)"):
        open_backend(bundle, "cpu")


def test_a_change_just_before_the_last_read_is_a_bundle_error_too(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    bundle = open_bundle(copied(tiny.path, tmp_path / "bundle"))
    model = bundle.read_graph("model")
    os.truncate(bundle.path / "model.onnx.data", 0)
    with pytest.raises(BundleError, match="changed after"), private_weights(model):
        pass


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_bundle_of_linked_files_verifies(tiny, tmp_path, link):
    shutil.copytree(copied(tiny.path, tmp_path / "store"), tmp_path / "bundle", copy_function=link)
    assert verify(tmp_path / "bundle", backend="cpu").passed
