"""Reading the files that users type, however their editor saved them."""

import io
import json
from pathlib import Path
from typing import Any

from mdha.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB; use a part of it")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, without its byte-order mark and with \\n line ends."""
    data = _read(path)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()  # as json.loads decodes
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text


def read_json(path: Path) -> dict[str, Any]:
    data = _read(path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value
