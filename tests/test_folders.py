"""A folder or a file that is replaced keeps its permissions, and nothing finished is lost."""

import os
import stat
from pathlib import Path

import pytest

from mdha import InputError, _folders
from mdha._folders import replacing, write_file


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write(target, *names, meanwhile=lambda new: None):
    with replacing(target, lambda folder: not (folder / "theirs").exists(), "ours") as new:
        for name in names:
            (new / name).write_text(name)
        meanwhile(new)


@pytest.mark.parametrize("wanted", [0o700, 0o750, 0o775])
def test_a_folder_and_its_files_keep_their_modes(tmp_path, wanted):
    write(target := tmp_path / "a", "open", "secret")
    assert mode(target) == 0o755 and mode(target / "open") == 0o644
    target.chmod(wanted)
    (target / "secret").chmod(0o600)
    around = []
    write(target, "open", "secret", "added", meanwhile=lambda new: around.append(mode(new.parent)))
    assert around == [0o700] and mode(target) == wanted and list(tmp_path.iterdir()) == [target]
    assert {file.name: mode(file) for file in target.iterdir()} == {"open": 0o644, "secret": 0o600, "added": 0o600}


def test_a_file_is_never_more_open_than_it_was(tmp_path, monkeypatch):
    write_file(target := tmp_path / "a", b"old")
    assert mode(target) == 0o644
    target.chmod(0o640)
    during = []
    monkeypatch.setattr(os, "fsync", lambda file: during.append(stat.S_IMODE(os.fstat(file).st_mode)))
    write_file(target, b"new")
    assert (during, mode(target), target.read_bytes()) == ([0o600], 0o640, b"new")


def test_a_result_whose_place_was_taken_is_kept_as_private(tmp_path):
    (target := tmp_path / "a").mkdir(0o700)
    with pytest.raises(InputError, match="left alone; the result is in") as raised:
        write(target, "result", meanwhile=lambda _: (target / "theirs").touch())
    kept = Path(str(raised.value).rpartition(" is in ")[2])
    assert (kept / "result").read_text() == "result" and mode(kept) == 0o700 and (target / "theirs").exists()


def test_an_interrupt_between_two_renames_puts_the_old_folder_back(tmp_path, monkeypatch):
    write(target := tmp_path / "a", "first")
    rename = Path.rename

    def interrupted(path, to):
        moved = rename(path, to)
        if path == target:
            raise KeyboardInterrupt
        return moved

    monkeypatch.setattr(_folders, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(target, "second")
    assert list(tmp_path.rglob("*")) == [target, target / "first"]
