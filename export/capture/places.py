"""Where in the user's code something happened, and what kind of statement stands there."""

import ast
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy
import torch
from torch import nn

PLACE = "mdha.place"
"""The key of a `Place` in an ONNX node's `meta`, which is never written to a file."""
_CAPTURE = os.path.dirname(__file__) + os.sep
_EXPORT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, numpy.__file__))
_RAISES = re.compile(r"_?assert\w*|_check\w*")
_REPORTS = re.compile(r"print|warn\w*|debug|info|error|log")


@dataclass(frozen=True)
class Place:
    file: str
    number: int
    module: str = field(default="", compare=False)
    """The path of the innermost module that was running."""
    scope: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The global names of the file."""

    @property
    def code(self) -> str:
        return f"{linecache.getline(self.file, self.number).strip():.120}"

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}"

    @property
    def short(self) -> str:
        """For a bundle, whose reader has no business with the user's folders."""
        return f"{os.path.basename(self.file)}:{self.number}: {self.code}"

    @property
    def only_checks(self) -> bool:
        """Whether it is the test of an `assert`, or of an `if` with one side that can only raise."""
        here = _statements_at(self.file, self.number)
        return bool(here) and all(map(_checks, here))

    @property
    def only_reports(self) -> bool:
        """Whether all that it leads to is a warning, a log line or the text of an error."""
        here = _statements_at(self.file, self.number)
        return bool(here) and all(map(_reports, here))


def is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, _CAPTURE, "<frozen", "<eval")) or f"{os.sep}einops{os.sep}" in file


def module_paths(root: nn.Module) -> dict[int, str]:
    return {id(part): path for path, part in root.named_modules()}


def scopes_of(module: nn.Module) -> list[dict[str, Any]]:
    """The global names of each file, but torch's own, with a part's `forward` or a function that a part holds."""
    held: list[Any] = [x for part in module.modules() for x in vars(part).values() if inspect.isfunction(x)]
    methods = map(inspect.unwrap, [*held, *(kind.forward for kind in {type(part) for part in module.modules()})])
    scopes = {id(scope): scope for method in methods if (scope := getattr(method, "__globals__", None))}
    return [scope for scope in scopes.values() if not scope.get("__name__", "").startswith("torch.")]


def frames() -> Iterator[FrameType]:
    """From the caller outwards, as far as the exporter's call of the model."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return takewhile(lambda frame: _within_model(frame.f_code.co_filename), stack)


def own_place(paths: Mapping[int, str] | None = None) -> Place | None:
    """The line of the model's own code that is running, if any is."""
    outwards = frames()
    frame = next((x for x in outwards if not is_library(x.f_code.co_filename)), None)
    if frame is None:
        return None
    owners = (id(x.f_locals.get("self")) for part in ([frame], outwards) for x in part)
    module = next((paths[x] for x in owners if x in paths), "") if paths else ""
    return Place(frame.f_code.co_filename, frame.f_lineno, module, frame.f_globals)


def innermost(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The last frame of the model's own code, if any is."""
    called = takewhile(lambda x: _within_model(x.filename), stack[::-1])
    return traceback.StackSummary.from_list([x for x in called if not is_library(x.filename)][:1])


def place_of(error: BaseException) -> Place | None:
    own = innermost(traceback.extract_tb(error.__traceback__))
    return Place(own[0].filename, own[0].lineno or 0) if own else None


def _within_model(file: str) -> bool:
    return (file.startswith(_CAPTURE) and not file.endswith("tracing.py")) or not file.startswith(_EXPORT)


@lru_cache(maxsize=256)
def _statements_at(file: str, number: int) -> list[ast.stmt]:
    """Of a compound statement only the test counts as standing on a line, and it then stands for its body."""
    try:
        statements = [x for x in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(x, ast.stmt)]
    except SyntaxError:
        return []
    tests = [x for x in statements if isinstance(x, ast.If | ast.While) and x.lineno <= number <= _end(x.test)]
    plain = [x for x in statements if not hasattr(x, "body") and x.lineno <= number <= _end(x)]
    return [*tests] or plain


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _checks(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return _raises(statement.body) or _raises(statement.orelse)
    return isinstance(statement, ast.Assert) or _calls(statement, _RAISES)


def _raises(body: list[ast.stmt]) -> bool:
    leaves = any(isinstance(x, ast.Return | ast.Break | ast.Continue) for part in body for x in ast.walk(part))
    return bool(body) and isinstance(body[-1], ast.Raise) and not leaves


def _reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_reports, statement.body + statement.orelse))
    return isinstance(statement, ast.Raise | ast.Pass) or _calls(statement, _REPORTS)


def _calls(statement: ast.stmt, names: re.Pattern[str]) -> bool:
    if not isinstance(statement, ast.Expr) or not isinstance(call := statement.value, ast.Call):
        return False
    return bool(names.fullmatch(getattr(call.func, "attr", None) or getattr(call.func, "id", "")))
