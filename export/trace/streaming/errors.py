"""Refusing a node, by its place in the user's code."""

import ast
import linecache
import os
import re
from contextlib import suppress

import numpy
import torch
from torch.fx import Node

from mdha.errors import InputError

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, numpy.__file__))

LENGTH = "uses the sequence's length as a number, so earlier results change as it grows"
AHEAD = "looks ahead to later tokens"
SCAN = "is a scan ({}) along time over values that depend on the tokens, which is no finite window"


class Refusal(Exception):
    """Raised by a rule. The node at fault is the one being read, unless another is given."""

    def __init__(self, cause: str, node: Node | None = None) -> None:
        super().__init__(cause)
        self.node = node


class TooLong(Exception):
    """A table of the model's ends at this many positions."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


def module_of(node: Node | None) -> str:
    """The path of the innermost module that ran the node, without the wrapper that was traced."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()] if node else []
    return paths[-1].partition(".")[2] if paths else ""


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or f"{os.sep}einops{os.sep}" in file


def _frames(node: Node | None) -> list[tuple[str, str, str]]:
    return re.findall(r'File "(.*?)", line (\d+)[^\n]*\n?((?!\s*File ").*)', (node and node.stack_trace) or "")


def only_checks(node: Node) -> bool:
    """Whether the node is in the test of an `assert`, or of an `if` that can only raise."""
    for file, number, _ in _frames(node)[-1:]:
        with suppress(SyntaxError):
            statements = [x for x in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(x, ast.stmt)]
            here = [x for x in statements if x.lineno <= int(number) <= (getattr(x, "test", x).end_lineno or 0)]
            here = [x for x in here if hasattr(x, "test") or not (hasattr(x, "body") or isinstance(x, ast.Raise))]
            return bool(here) and all(
                isinstance(x, ast.Assert) or (isinstance(x, ast.If) and isinstance(x.body[0], ast.Raise)) for x in here
            )
    return False


def refused(cause: str, node: Node | None) -> InputError:
    frames = _frames(node)
    line = f"{frames[-1][0]}:{frames[-1][1]}: {frames[-1][2].strip():.120}" if frames else ""
    return refused_at(cause, module_of(node), line)


def refused_at(cause: str, module: str, line: str) -> InputError:
    place = (f"module {module}" if module else "the model's forward") + (f" ({line})" if line else "")
    return InputError(
        f"cannot derive a cache: {place} {cause}; change that line, or export the model as a stateless module"
    )
