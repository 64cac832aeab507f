"""JSON bodies, read in time and memory that their shape cannot inflate."""

import re
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from mdha.errors import InputError, invalid_fields

from .leases import current_lease
from .settings import ApiError

_MOST_PARTS, _MOST_VALUES, _MOST_FIELDS = 100_000, 1_000_000, 64
_MOST_DEPTH, _CHUNK_BYTES = 32, 2**17
_NUMBER_ARRAY = re.compile(rb'"data"(?<!\\"data")\s*+:\s*+(\[[^"{}:]*\])')
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[dict[str, list[Any]]] = {}
    """Unsupported options, with the values that ask for nothing and so are accepted."""
    ignored: ClassVar[set[str]] = set()
    """Options that cannot change the answer, whatever their value."""

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MOST_FIELDS:  # Each unknown one would be an error of its own.
            raise ValueError(f"an object takes at most {_MOST_FIELDS} fields")
        return {
            name[:80]: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    _check_size(body)
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if isinstance(fields, dict) and "model" in kind.model_fields:  # So that a refusal counts for its model.
        current_lease().asked = fields.get("model")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        code = "unsupported_parameter" if first["type"] == "extra_forbidden" else "invalid_request"
        message = invalid_fields(error).replace("unknown field", "this server does not support it")
        raise ApiError(400, message, code, str(first["loc"][0]) if first["loc"] else None) from None


def _check_size(body: bytes) -> None:
    """Counts before anything is built: as Python objects, 8 MiB of `[],` would take 200 MB."""
    if len(body) <= _MOST_PARTS:
        return
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MOST_PARTS + 2)
    outside = b"".join(pieces[::2])
    if len(pieces) // 2 + outside.count(b"[") + outside.count(b"{") > _MOST_PARTS:
        excess = f"{_MOST_PARTS} strings, lists and objects"
    elif outside.count(b",") > _MOST_VALUES:
        excess = f"{_MOST_VALUES} values"
    else:
        return
    raise ApiError(400, f"the body holds more than {excess}; send less in one request", "too_many_items")


def without_tensors(body: bytes, most: int) -> tuple[bytes, list[bytes]]:
    """Cuts out each `"data"` array of numbers for `numbers` to read, and leaves `[its index]` in its place."""
    arrays: list[bytes] = []

    def cut(found: re.Match[bytes]) -> bytes:
        arrays.append(found[1])
        return b'"data":[%d]' % (len(arrays) - 1)

    return _NUMBER_ARRAY.sub(cut, body, most), arrays


def numbers(array: bytes, dtype: np.dtype) -> np.ndarray:
    """A flat or evenly nested JSON array as a flat one. ValueError unless each value is one of `dtype`."""
    _check_nesting(array.translate(None, _NOT_PUNCTUATION))
    flat = array.translate(bytes.maketrans(b"[]", b"  "))
    if not flat.translate(None, b", \t\r\n"):
        return np.empty(0, dtype)
    result, filled, start = np.empty(flat.count(b",") + 1, dtype), 0, 0
    while start < len(flat):  # In chunks, so that few Python numbers exist at once and other threads get a turn.
        end = flat.find(b",", start + _CHUNK_BYTES) % (len(flat) + 1)
        values = from_json(b"[%b]" % flat[start:end])
        if not set(map(type, values)) <= _JSON_TYPES[dtype.kind]:
            raise ValueError("another type")
        try:
            with np.errstate(over="raise"):
                result[filled : filled + len(values)] = np.array(values, dtype)
        except ArithmeticError:
            raise ValueError("out of range") from None
        filled, start = filled + len(values), end + 1
    if filled != len(result):
        raise ValueError("a value is missing")
    return result


def _check_nesting(punctuation: bytes) -> None:
    """Builds the brackets and commas of an even array, from the inside out, as long as they match."""
    depth = len(punctuation) - len(punctuation.lstrip(b"["))
    if depth > _MOST_DEPTH:
        raise ValueError("too deep")
    item, rest = b"", punctuation
    for _ in range(depth):
        end = rest.find(b"]")
        first = rest[rest.rfind(b"[", 0, end) : end + 1]
        if len(item) * (len(first) - 1) > len(punctuation):
            break
        item, rest = b"[%b%b]" % ((item + b",") * (len(first) - 2), item), rest.replace(first, b"")
    if item != punctuation:
        raise ValueError("uneven nesting")
