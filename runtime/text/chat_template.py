"""A bundle's chat template, rendered in a sandbox that offers what transformers' does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mdha.errors import InputError, brief


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. In a prompt it is just its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return environment.from_string(source)


def render_chat(chat: Mapping[str, Any] | None, messages: Sequence[Mapping[str, Any]]) -> str:
    """The prompt for the assistant's next turn. `chat` is a bundle's chat.json, and `messages` are as OpenAI's."""
    if chat is None:
        raise InputError("this model has no chat template; use /v1/completions")
    turns = [_turn(message) for message in messages]
    given = {"messages": turns, "tools": None, "documents": None, "add_generation_prompt": True}
    tokens = {name: value for name, value in chat.items() if name != "template"}
    try:
        return compile_template(chat["template"]).render(tokens | given)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"the model's chat template refused these messages: {brief(error)}") from None


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    turn = {name: value for name, value in message.items() if value is not None}
    if turn.get("role") == "developer":
        turn["role"] = "system"
    if isinstance(turn.get("content"), list):
        turn["content"] = "".join(part["text"] for part in turn["content"])
    return turn
