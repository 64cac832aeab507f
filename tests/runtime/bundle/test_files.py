import json

import pytest

from mdha import BundleError, InputError
from mdha.runtime import load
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
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2, "new": 1}))
    with pytest.raises(BundleError, match=r"version 2.*upgrade mdha"):
        load(tmp_path / "bundle")


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"threads": 0}, {"state_bytes": 10}])
def test_bad_options_are_refused(tiny, options):
    with pytest.raises(InputError):
        load(tiny.path, **options)
