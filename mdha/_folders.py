"""Writing a folder or a file whole or not at all."""

import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mdha.errors import InputError

_AT_FDCWD, _EXCHANGE = -100, 2  # renameat2's RENAME_EXCHANGE and macOS's RENAME_SWAP are both 2


def check_replaceable(target: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    if target.exists() and not (target.is_dir() and (not any(target.iterdir()) or is_ours(target))):
        raise InputError(f"{target} exists and is not only {what}, so it is left alone; choose another path")
    place = target.resolve()
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"{target} is a mount point or the working directory, so it cannot be replaced; name a folder in it"
        )
    parent = next(folder for folder in place.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {target}, as {parent} is no writable folder; choose another path")


@contextmanager
def replacing(target: Path, is_ours: Callable[[Path], bool], what: str) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `target` if the block succeeds."""
    target = target.resolve()
    check_replaceable(target, is_ours, what)
    work = target.with_name(f".{target.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        (work / "new").mkdir(parents=True)
        with FileLock(work / "lock"):
            _sweep(target)
            yield work / "new"
            check_replaceable(target, is_ours, what)
            _flush(work / "new")
            _swap(work / "new", target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def check_overwritable(target: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"cannot write {what} to {target}; name a file in an existing folder")
    if target.is_file() and target.stat().st_size and not is_ours(target):
        raise InputError(f"{target} exists and is not {what} of mdha's, so it is left alone; choose another path")


def write_file(target: Path, data: bytes) -> None:
    """If this fails, an earlier `target` is still whole."""
    try:
        if target.exists() and not target.is_file():  # a pipe or a device
            target.write_bytes(data)
            return
        place = target.resolve()
        partial = place.with_name(f".partial-{uuid.uuid4().hex}")
        try:
            partial.write_bytes(data)
            if place.exists():
                shutil.copymode(place, partial)
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None


def _sweep(target: Path) -> None:
    """Removes what killed writers left behind. A live writer holds its lock."""
    for work in target.parent.glob(f".{glob.escape(target.name)}.partial-*"):
        if (work / "new").is_dir() and any((work / "new").iterdir()) and not (work / "old").exists():
            with suppress(Timeout, OSError), FileLock(work / "lock", timeout=0):
                shutil.rmtree(work, ignore_errors=True)


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def _swap(new: Path, target: Path) -> None:
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        old = target.rename(new.with_name("old"))
        try:
            new.rename(target)
        except BaseException:
            old.rename(target)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one system call, where the system and the file system have one."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, _EXCHANGE) == 0
