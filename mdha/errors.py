"""The errors that mdha raises on purpose. Each message names the cause and the remedy."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class MdhaError(Exception):
    """Base class of every error below."""


class InputError(MdhaError, ValueError):
    """An argument, config, checkpoint or prompt cannot be used."""


class BundleError(MdhaError):
    """A bundle is missing, damaged or too new."""


class BackendError(MdhaError, RuntimeError):
    """A back end or the engine builder is unavailable, or failed."""


class UnavailableError(BackendError):
    """This machine or bundle lacks something that a back end needs, so `auto` may pass it over."""


class ParityError(MdhaError, AssertionError):
    """Results depart from the source model. `report` holds the measurements."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def as_exception(error: BaseException) -> Exception:
    """For a handler that fails one request alone. A Rust library's panic is no Exception, and an interrupt goes on."""
    if isinstance(error, Exception):
        return error
    if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit) or type(error).__name__ == "CancelledError":
        try:
            raise error
        finally:
            del error  # A cycle through this frame would keep what the interrupted ones held.
    failure = BackendError(f"a native library failed on this request with {type(error).__name__}; try other input")
    return failure.with_traceback(error.__traceback__)


def brief(error: BaseException) -> str:
    """Another library's error as one short line."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."


def invalid_fields(error: ValidationError) -> str:
    """A validation error as one line that names each field."""
    problems = []
    for item in error.errors()[:5]:
        field = ".".join(str(part) for part in item["loc"])
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            message = "unknown field"
        elif field and item["type"] != "missing":
            message += f" (got {item['input']!r:.60})"
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)
