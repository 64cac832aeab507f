"""A record, and what the named fields of a table's row or a JSON object mean."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mdha.errors import InputError

_IDS = ("ids", "tokens", "input_ids")
SEQUENCES = ("text", "sequence", "mutated_sequence", "prompt", *_IDS)
NAMES = ("id", "name", "mutant")
_OTHER_PARTS = (
    *("text_pair", "completion", "continuation", "response", "answer", "chosen", "rejected"),
    *("messages", "system", "context", "prefix", "suffix"),
)


class Record(NamedTuple):
    line: int
    name: Any
    """None if the file gives it none."""
    value: Any
    """Text, or whatever JSON held in its place."""
    format: str | None = None
    source: Any = None
    """For an encoder-decoder. To other models, a field of that name only says where the record came from."""

    def __str__(self) -> str:
        return f"line {self.line}" + ("" if self.name is None else f" ({self.name!r:.80})")


class AmbiguousFileError(InputError):
    """A change to the file would settle it, and so would an option, which not every command has."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(f"{message}, or {option}" if option else message)
        self.without_options = message


def plain(name: str) -> str:
    return "_".join(name.casefold().split())


def sequence_places(header: Sequence[str], column: str | None) -> list[int]:
    if column is not None and column in header:
        return [place for place, name in enumerate(header) if name == column]
    wanted = SEQUENCES if column is None else [plain(column)]
    return [place for place, name in enumerate(header) if plain(name) in wanted]


def no_sequence(where: str, column: str | None) -> InputError:
    if column is not None:
        return InputError(f"{where} has no {column!r}; check --column")
    message = f"{where} has none of {', '.join(SEQUENCES)}; give the sequences' field one of those names"
    return AmbiguousFileError(message, "name it with --column")


def spelled_ids(text: str) -> list[int] | None:
    """If there is nothing else in `text`, as in `1 2 3` or `[1, 2, 3]`."""
    if re.search(r"[^\s\d,\[\]-]", text):
        return None
    words = re.findall(r"[^\s,\[\]]+", text)
    return [int(word) for word in words] if words and all(re.fullmatch(r"-?\d{1,18}", x) for x in words) else None


class Fields:
    """Makes records of the cells under one header."""

    def __init__(self, header: Sequence[str], column: str | None, line: int, format: str) -> None:
        places = sequence_places(header, column)
        if not places:
            raise no_sequence(f"line {line}", column)
        if len(places) > 1:
            both = f"line {line} has both {header[places[0]]!r} and {header[places[1]]!r}"
            raise AmbiguousFileError(f"{both}; rename one", "choose one with --column")
        self._place, self._names, self._format = places[0], [plain(name) for name in header], format
        self._chosen = column is not None

    def record(self, line: int, cells: Sequence[Any]) -> Record:
        others = {
            name: cell
            for place, (name, cell) in enumerate(zip(self._names, cells, strict=False))
            if place != self._place and cell not in (None, "", [])
        }
        field, value = self._names[self._place], cells[self._place]
        if field in _IDS and isinstance(value, str):
            if (ids := spelled_ids(value)) is None and field != "tokens":
                raise InputError(f"line {line} has {value!r:.40} as its {field}; give whole numbers, such as 1 2 3")
            value = ids or value
        if isinstance(value, list):
            value = _unpadded(line, value, others)
        if not self._chosen and (part := _other_part(others)):
            raise AmbiguousFileError(
                f"line {line} has {part!r} beside {field!r}, and it would be left out; make one field of them",
                f"read {field!r} alone with --column {field}",
            )
        name = next((others[name] for name in NAMES if name in others), None)
        return Record(line, name, value, self._format, others.get("source"))


def _numbers(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else (isinstance(cell, str) and spelled_ids(cell)) or []


def _other_part(others: dict[str, Any]) -> str | None:
    """A field that adds to the sequence, or says that only some of it counts."""
    if any(_numbers(others.get("token_type_ids"))):
        return "token_type_ids"
    labels, mask = _numbers(others.get("labels")), _numbers(others.get("attention_mask"))
    if labels.count(-100) > mask.count(0):  # transformers' mark for a token without a loss
        return "labels"
    return next((name for name in _OTHER_PARTS if name in others), None)


def _unpadded(line: int, ids: list[Any], others: dict[str, Any]) -> list[Any]:
    for name, real in (("attention_mask", 1), ("padding_mask", 0)):
        if name in others:
            mask = _numbers(others[name])
            marks = "".join("x" if mark == real else "." if mark == 1 - real else "?" for mark in mask)
            if len(mask) != len(ids) or not re.fullmatch(r"\.*x*\.*", marks):
                raise InputError(f"line {line}: {name} must have a 0 or 1 for each id, with padding only at the ends")
            return [token for token, mark in zip(ids, mask, strict=True) if mark == real]
    return ids
