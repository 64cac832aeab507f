"""Writing a folder or a file whole or not at all."""

import ctypes
import glob
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mdha.errors import InputError

_AT_FDCWD, _EXCHANGE = -100, 2  # renameat2's RENAME_EXCHANGE and macOS's RENAME_SWAP are both 2


class KeptElsewhereError(InputError):
    """A finished folder could not take its place. The message says where it is."""


def check_replaceable(target: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    if target.exists() and not (target.is_dir() and (not any(target.iterdir()) or is_ours(target))):
        raise InputError(f"{target} exists and is not only {what}, so it is left alone; choose another path")
    place = target.resolve()
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"{target} is a mount point or the working directory, so it cannot be replaced; name a folder in it"
        )
    if place.exists() and not os.access(place, os.W_OK):
        raise InputError(f"{target} is read-only, so it is left alone; choose another path")
    parent = next(folder for folder in place.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {target}, as {parent} is no writable folder; choose another path")


@contextmanager
def replacing(target: Path, is_ours: Callable[[Path], bool], what: str) -> Iterator[Path]:
    """Yields an empty folder that takes the place and the permissions of `target` if the block succeeds."""
    target, mark = target.resolve(), uuid.uuid4().hex[:8]
    check_replaceable(target, is_ours, what)
    work = target.with_name(f".{target.name}.partial-{mark}")
    new, old, unplaced = work / "new", work / "old", work / "kept"
    try:
        work.mkdir(0o700, parents=True)  # Nobody else sees what is in it, whatever modes that has.
        new.mkdir()
        if target.exists():
            _copy_permissions(target, new)  # Its files then get the group and the ACL that they would get there.
        with FileLock(work / "lock"):
            _sweep(target)
            yield new
            _flush(new)
            try:
                if target.is_dir():
                    _copy_tree_permissions(target, new)
                check_replaceable(target, is_ours, what)
                _swap(new, target, old)
            except (InputError, OSError) as error:
                cause = f"cannot write {target}: {error.strerror}" if isinstance(error, OSError) else str(error)
                kept = new.rename(unplaced)
                with suppress(OSError):
                    kept = kept.rename(target.with_name(f"{target.name}.kept-{mark}"))
                raise KeptElsewhereError(f"{cause.partition(';')[0]}; the result is in {kept}") from None
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        if old.exists() and not target.exists():  # The swap got half way.
            with suppress(OSError):
                old.rename(target)
        if not unplaced.exists() and (target.exists() or not old.exists()):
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
            partial.touch(0o600 if place.exists() else 0o666, exist_ok=False)
            with partial.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            if place.exists():
                _copy_permissions(place, partial)
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None


def _copy_permissions(old: Path, new: Path) -> None:
    """The owner, the group, the mode and the ACL. A group that cannot be kept hands its rights to no other."""
    wanted, made = old.stat(), new.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, wanted.st_gid)
            os.chown(new, wanted.st_uid, -1)
    if sys.platform == "linux":
        for acl in ("system.posix_acl_access", "system.posix_acl_default"):  # inherited from the folder above
            with suppress(OSError):
                os.removexattr(new, acl)
    shutil.copystat(old, new)
    os.utime(new, ns=(made.st_atime_ns, made.st_mtime_ns))
    if new.stat().st_gid != wanted.st_gid:
        new.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)


def _copy_tree_permissions(old: Path, new: Path) -> None:
    """What has no namesake in `old` is as closed as the most closed of its kind there."""
    for is_kind in (Path.is_file, Path.is_dir):
        allowed = 0o7777
        for path in filter(is_kind, old.rglob("*")):
            allowed &= path.stat().st_mode | 0o7700
        for path in filter(is_kind, new.rglob("*")):
            if is_kind(namesake := old / path.relative_to(new)):
                _copy_permissions(namesake, path)
            elif (mode := stat.S_IMODE(path.stat().st_mode)) & ~allowed:
                path.chmod(mode & allowed)
    _copy_permissions(old, new)


def _sweep(target: Path) -> None:
    """Removes what killed writers left behind. A live writer holds its lock."""
    for work in target.parent.glob(f".{glob.escape(target.name)}.partial-*"):
        with suppress(Timeout, OSError):
            if any((work / "new").iterdir()) and not (work / "old").exists():
                with FileLock(work / "lock", timeout=0):
                    shutil.rmtree(work, ignore_errors=True)


def _flush(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def _swap(new: Path, target: Path, old: Path) -> None:
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        target.rename(old)
        new.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one system call, where the system and the file system have one."""
    if sys.platform == "win32":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, _EXCHANGE) == 0
