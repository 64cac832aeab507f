"""What a caller gives a chat model, checked and in the form that chat templates read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from mdha.errors import InputError, brief

Message = Mapping[str, Any]
MAX_TOOLS = 128
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_OF_A_SIGNATURE = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema", "$id"}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""
    opens: bool = True
    """Whether the prompt begins the assistant's next turn."""
    continues: bool = False
    """Whether it ends within the last message instead."""
    choice: str = "auto"
    """"auto", "none", "required" or "named"."""
    named: str = ""
    """The tool that must be called."""

    @classmethod
    def of(
        cls,
        messages: Any,
        tools: Any = None,
        tool_choice: Any = None,
        chat_template_kwargs: Any = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
    ) -> Self:
        """From the fields of OpenAI's and vLLM's requests."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        if not isinstance(variables := chat_template_kwargs or {}, Mapping):
            raise InputError("chat_template_kwargs must map the template's variables to their values")
        turns, tools = [_turn(index, x) for index, x in enumerate(messages)], _tools(tools or ())
        try:
            json.dumps([turns, tools, dict(variables)])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"messages, tools and chat_template_kwargs must be JSON values: {brief(error)}") from None
        choice, named = _choice(tool_choice, [tool["function"]["name"] for tool in tools])
        if continue_final_message and (add_generation_prompt or choice in ("required", "named")):
            raise InputError("continue_final_message goes with neither add_generation_prompt nor a forced tool_choice")
        opens = not continue_final_message and add_generation_prompt is not False
        return cls(turns, tools, dict(variables), opens, bool(continue_final_message), choice, named)

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")

    @property
    def call_schema(self) -> dict[str, Any]:
        """Of a forced reply: the named tool's arguments, or any tool's name and arguments."""
        functions = (tool["function"] for tool in self.tools)
        schemas = {x["name"]: _arguments_schema(x) for x in functions if self.named in ("", x["name"])}
        if self.named:
            return schemas[self.named]
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{index}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for index, name in enumerate(schemas)
        ]
        return {"anyOf": calls, "$defs": {str(i): _moved(x, f"#/$defs/{i}") for i, x in enumerate(schemas.values())}}


def _arguments_schema(function: Message) -> dict[str, Any]:
    """A plain list of parameters is closed. JSON Schema allows others beside them, but the function would not."""
    schema: dict[str, Any] = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] not in ("object", ["object"]):
        raise InputError(f"the parameters of {function['name']!r:.80} must have the type object; make them properties")
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _OF_A_SIGNATURE and isinstance(listed, Mapping) and isinstance(required, list | tuple)
    closed = plain and all(str(name) in schema["properties"] for name in required)
    return schema | {"additionalProperties": False} if closed else schema


def _moved(schema: Any, root: str) -> Any:
    """With its references to itself following it to `root`."""
    if isinstance(schema, Mapping):
        if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
            schema = {**schema, "$ref": root + target[1:]}
        return {name: _moved(item, root) for name, item in schema.items() if name != "$id" or not isinstance(item, str)}
    return [_moved(item, root) for item in schema] if isinstance(schema, list | tuple) else schema


def _turn(index: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or str(message.get("role")) not in _ROLES:
        raise InputError(f"messages[{index}] must be an object with a role of {', '.join(_ROLES)}")
    turn = {name: value for name, value in message.items() if value is not None} | {"role": _ROLES[message["role"]]}
    if calls := turn.pop("tool_calls", None):
        turn = {"content": ""} | turn | {"tool_calls": _calls(index, calls)}
    if (reasoning := next((turn[name] for name in _REASONING if name in turn), None)) is not None:
        turn = {"content": ""} | turn | dict.fromkeys(_REASONING, reasoning)  # Templates differ in its name.
    if isinstance(parts := turn.get("content"), list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
        turn["content"] = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(turn.get("content"), str):
        raise InputError(f"messages[{index}] must have a content, which is text or a list of text parts")
    return turn


def _calls(index: int, calls: Any) -> list[Message]:
    """OpenAI spells arguments as JSON in a string, and templates read an object."""
    try:
        found = list[Message]()
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            found.append({**call, "type": "function", "function": {"name": str(name), "arguments": {**arguments}}})
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
        raise InputError(
            f"each of messages[{index}].tool_calls must have a function, with a name and a JSON object of arguments"
        ) from None
    return found


def _tools(tools: Any) -> list[Message]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InputError(f"tools must be a list of up to {MAX_TOOLS}")
    names = set()
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not (
            isinstance(function, Mapping)
            and isinstance(name := function.get("name"), str)
            and name
            and isinstance(function.get("parameters") or {}, Mapping)
        ):
            raise InputError(
                f'tools[{index}] must be {{"type": "function", "function": {{"name": NAME, "parameters": SCHEMA}}}}'
            )
        if name in names:
            raise InputError(f"two tools are named {name!r:.80}; rename one")
        names.add(name)
    return list(tools)


def _choice(given: Any, names: list[str]) -> tuple[str, str]:
    if given in (None, "auto", "none"):
        return (given or "auto") if names else "none", ""
    function = given.get("function") if isinstance(given, Mapping) else None
    if given != "required" and not isinstance(function, Mapping):
        raise InputError('tool_choice must be auto, none, required or {"type": "function", "function": {"name": NAME}}')
    if not names or (function is not None and function.get("name") not in names):
        raise InputError("tool_choice asks for a tool that is not among the tools")
    if function is not None or len(names) == 1:
        return "named", function["name"] if function else names[0]
    return "required", ""
