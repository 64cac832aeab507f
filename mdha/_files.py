"""Reading the files that users type, however their editor saved them."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdha.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(file: "io.BufferedReader[Any]", longest: int) -> Iterator[str]:
    """Of UTF-8, UTF-16 or UTF-32, which may be gzipped, without byte-order marks and with \\n line ends."""
    data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    try:
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")  # as json.loads does
        try:
            for number in itertools.count(1):
                if not (line := text.readline(longest)):
                    return
                if _NOT_TEXT.search(line):
                    cause = "holds NUL bytes, so it is not plain text" if "\0" in line else "is not Unicode text"
                    raise InputError(f"line {number} {cause}; save it as UTF-8")
                if len(line) == longest:
                    raise InputError(f"line {number} has over {longest} characters; split it")
                yield line.removeprefix("\ufeff")  # Joined files have a mark each.
        finally:
            if not file.closed:
                text.detach()
    except UnicodeDecodeError:
        raise InputError("it is not Unicode text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"it cannot be unpacked ({error}); copy it again") from None


def read_text(path: Path) -> str:
    file, text = io.BufferedReader(io.BytesIO(_read(path))), io.StringIO()
    try:
        for line in read_lines(file, MAX_TEXT_BYTES + 1):
            text.write(line)
            if text.tell() > MAX_TEXT_BYTES:
                raise InputError(f"it unpacks to more than {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return text.getvalue()


def read_json(path: Path) -> dict[str, Any]:
    data = _read(path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value
