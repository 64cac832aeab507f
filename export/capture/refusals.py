"""Refusing a node, by its place in the user's code."""

import re

from torch.fx import Node

from mdha.errors import InputError

from .places import Place

LENGTH = "uses the sequence's length as a number, so earlier results change as it grows"
AHEAD = "looks ahead to later tokens"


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


def line_of(node: Node | None) -> Place | None:
    found = re.findall(r'File "(.*?)", line (\d+)', (node and node.stack_trace) or "")
    return Place(found[-1][0], int(found[-1][1]), module_of(node)) if found else None


def refused(cause: str, node: Node | None) -> InputError:
    return refused_by(cause, line_of(node) or Place("", 0, module_of(node)))


def refused_by(cause: str, place: Place | None) -> InputError:
    """A `cause` may bring its own remedy, after a semicolon."""
    remedy = "" if "; " in cause else "; change that line, or export the model as a stateless module"
    return InputError(f"cannot derive a cache: {described(place)} {cause}{remedy}")


def described(place: Place | None) -> str:
    module = f"module {place.module}" if place and place.module else "the model's forward"
    return f"{module} ({place})" if place and place.file else module
