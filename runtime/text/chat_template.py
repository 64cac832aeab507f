"""A bundle's chat template, rendered in a sandbox that offers what transformers' does."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import combinations
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mdha.errors import InputError, brief

from .conversation import Conversation

_NO_VARIABLES = ("template", "tool_template", "response_template")
_CONTINUED = "MDHA_GOES_ON_FROM_HERE "  # Its space shows whether the template trims a message.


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


def render_chat(chat: Mapping[str, Any] | None, conversation: Conversation) -> str:
    """`chat` is a bundle's chat.json."""
    if chat is None:
        raise InputError("this model has no chat template; use /v1/completions or generate")
    source = (conversation.tools and chat.get("tool_template")) or chat["template"]
    tokens = {name: value for name, value in chat.items() if name not in _NO_VARIABLES}
    given = {"tools": conversation.tools or None, "add_generation_prompt": conversation.opens}
    if taken := conversation.variables.keys() & {"messages", *given, *tokens}:
        raise InputError(f"chat_template_kwargs cannot set {min(taken)}, which the request or the model does")
    *turns, last = conversation.messages
    turns.append({**last, "content": last["content"] + _CONTINUED} if conversation.continues else last)
    try:
        given["messages"] = _with_parts(turns, _roles_with_parts(json.dumps(tokens | {"template": source})))
        text = compile_template(source).render({"documents": None, **conversation.variables} | tokens | given)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"the model's chat template refused these messages: {brief(error)}") from None
    if not conversation.continues:
        return text
    before, found, after = text.rpartition(_CONTINUED.strip())
    if not found:
        raise InputError("the model's chat template does not write the last message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _with_parts(turns: Sequence[Mapping[str, Any]], roles: Sequence[str]) -> list[Mapping[str, Any]]:
    return [{**x, "content": [{"type": "text", "text": x["content"]}]} if x["role"] in roles else x for x in turns]


@cache
def _roles_with_parts(chat: str) -> tuple[str, ...]:
    """The roles whose text a template shows only if it comes as a list of parts. `chat` is the text of chat.json."""
    given = json.loads(chat) | {"tools": None, "documents": None, "add_generation_prompt": True}
    template, roles = compile_template(given["template"]), ("system", "user", "assistant")
    shown: dict[tuple[str, ...], int] = {}
    for chosen in (x for count in range(len(roles) + 1) for x in combinations(roles, count)):
        for first in (0, 1):  # Some take no system message.
            turns = [{"role": role, "content": f"said{index}"} for index, role in enumerate([*roles, "user"])][first:]
            with suppress(Exception):  # A template is a program, and can fail in any way.
                text = template.render(given | {"messages": _with_parts(turns, chosen)})
                found = sum(x["content"] in text and f"'text': '{x['content']}'" not in text for x in turns)
                shown[chosen] = max(found, shown.get(chosen, 0))
    return max(shown, key=shown.__getitem__, default=())
