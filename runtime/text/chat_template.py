"""A bundle's chat template, rendered in a sandbox."""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mdha.errors import InputError, brief

from ..server.schemas import ChatMessage


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _template(source: str) -> jinja2.Template:
    """With the settings and helpers that Hugging Face templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment.from_string(source)


def render_chat(chat: dict[str, Any] | None, messages: list[ChatMessage]) -> str:
    if chat is None:
        raise InputError("this model has no chat template; use /v1/completions")
    turns = [
        message.model_dump(include={"name"}, exclude_none=True)
        | {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.content
            if isinstance(message.content, str)
            else "".join(p.text for p in message.content),
        }
        for message in messages
    ]
    tokens = {name: value for name, value in chat.items() if name.endswith("_token")}
    try:
        return _template(chat["template"]).render(messages=turns, add_generation_prompt=True, **tokens)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"the model's chat template refused these messages: {brief(error)}") from None
