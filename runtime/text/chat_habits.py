"""What a chat template does with tools and reasoning, found by rendering a few chats."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from mdha.errors import InputError

from .chat_template import render_chat
from .conversation import Conversation, Message

_NAME, _KEY, _SAID, _THOUGHT, _RESULT = "probe_tool", "probe_key", "probe words", "probe thought", "probe result"
_ID = "a1b2c3d4e"  # Some templates require nine characters.
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "a",
        "parameters": {"type": "object", "properties": {_KEY: {"type": "string", "description": "a"}}, "required": []},
    },
}
_ASKING = {"role": "user", "content": "a"}
_CALLING = {"role": "assistant", "tool_calls": [{"id": _ID, "function": {"name": _NAME, "arguments": {_KEY: "b"}}}]}
_ANSWERING = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": _RESULT}
_WRITTEN_CALL = re.compile(
    rf'(?P<list>\[\s*)?\{{\s*"name":\s*"{_NAME}",\s*"(arguments|parameters)":\s*\{{\s*"{_KEY}":\s*"b"\s*\}}[^{{}}]*\}}(?(list)\s*\])'
)
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_OFFERS = {
    "auto": f'To call one of these tools, reply {_OPEN}{{"name": NAME, "arguments": OBJECT}}{_CLOSE}',
    "required": "Call one of these tools in JSON:",
    "named": "Give this tool's arguments in JSON:",
}


class ChatHabits:
    """Where the template leaves tools, calls or results out, they are written into the messages, so none is lost."""

    def __init__(self, chat: Mapping[str, Any] | None) -> None:
        self._chat = chat

    def shown(self, conversation: Conversation) -> Conversation:
        turns, after_result = list[Message](), False
        for given in conversation.messages:
            turn, result = self._shown_turn(given), given["role"] == "tool"
            # Roles may have to alternate.
            if (result or after_result) and turns and turn["role"] == turns[-1]["role"] == "user":
                turn = {**turn, "content": f"{turns.pop()['content']}\n{turn['content']}"}
            turns.append(turn)
            after_result = result
        if conversation.tools and conversation.choice != "none" and not self._shows_tools:
            tools = [x["function"] for x in conversation.tools if conversation.named in ("", x["function"]["name"])]
            offer = "\n".join([_OFFERS[conversation.choice], *(json.dumps(x, ensure_ascii=False) for x in tools)])
            turns[0] = {**turns[0], "content": f"{offer}\n\n{turns[0]['content']}"}
        return replace(conversation, messages=turns)

    def _shown_turn(self, turn: Message) -> Message:
        if "tool_calls" in turn and not self._shows_calls:
            calls = [_OPEN + json.dumps(x["function"], ensure_ascii=False) + _CLOSE for x in turn["tool_calls"]]
            return {"role": turn["role"], "content": "\n".join(filter(None, [turn["content"], *calls]))}
        if turn["role"] == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        return turn

    def response_template(self, conversation: Conversation) -> dict[str, Any] | None:
        """How to read the reply, in transformers' format. None if all of it is content."""
        template = (self._chat or {}).get("response_template") or self._inferred
        fields = dict(template["fields"])
        if conversation.choice != "auto" or not conversation.tools:
            fields.pop("tool_calls", None)
        elif not self._shows_tools:
            fields.setdefault("tool_calls", _call_field(_OPEN, _CLOSE))
        elif "tool_calls" not in fields:
            raise InputError(
                "this model's tool calls cannot be told from its text, as its tokenizer has no response_template; "
                "give tool_choice 'required' or a name, or export it with one"
            )
        return template | {"fields": fields} if fields and fields != {"content": {}} else None

    def _rendered(self, *messages: Message, tools: bool = True, opens: bool = False) -> str:
        try:
            return render_chat(self._chat, Conversation.of(messages, [_TOOL] * tools, add_generation_prompt=opens))
        except InputError:
            return ""

    @cached_property
    def _shows_tools(self) -> bool:
        return _NAME in self._rendered(_ASKING)

    @cached_property
    def _shows_calls(self) -> bool:
        return self._rendered(_ASKING, _CALLING).count(_NAME) > self._rendered(_ASKING).count(_NAME)

    @cached_property
    def _shows_results(self) -> bool:
        return _RESULT in self._rendered(_ASKING, self._shown_turn(Conversation.of([_CALLING]).messages[0]), _ANSWERING)

    def _reply(self, message: Message) -> str:
        """What the template writes for the assistant's message, without what it writes around any."""
        whole, plain = (
            self._rendered(_ASKING, message),
            self._rendered(_ASKING, {"role": "assistant", "content": _SAID}),
        )
        before, _, after = plain.rpartition(_SAID)
        return whole.removesuffix(after)[len(commonprefix([before, whole])) :]  # noqa: RUF071

    @cached_property
    def _inferred(self) -> dict[str, Any]:
        """For calls in JSON between two marks, and reasoning between two tags."""
        fields: dict[str, Any] = {"content": {}}
        if call := _WRITTEN_CALL.search(reply := self._reply(_CALLING)):
            start, end = reply[: call.start()].strip(), reply[call.end() :].strip()
            fields["tool_calls"] = _call_field(start, end)
        thinking = self._rendered(_ASKING, {"role": "assistant", "content": _SAID, "reasoning": _THOUGHT})
        if tags := re.search(rf"([<\[][^<\[\s]+[>\]])\s*{_THOUGHT}\s*([<\[]/[^>\]\s]+[>\]])", thinking):
            fields["reasoning"] = {"open": tags[1], "close": tags[2]}
        elif "think>" in (self._chat or {}).get("template", ""):
            fields["reasoning"] = {"open": "<think>", "close": "</think>"}
        opened, closed = (self._rendered(_ASKING, tools=False, opens=x) for x in (True, False))
        anchor = opened.removeprefix(closed).partition(fields.get("reasoning", {}).get("open", "\0"))[0]
        return {"start_anchor_pattern": re.escape(anchor) if anchor.strip() else r"\Z", "fields": fields}


def _call_field(start: str, end: str) -> dict[str, Any]:
    """Where no mark comes before a call, its first key stands for one."""
    opening = re.escape(start) if start else r'(?=\[?\{\s*("type": "function", )?"name"\s*:)'
    return {
        "open_pattern": rf"\s*{opening}",
        **({"close": end} if end else {"close_pattern": r"(?<=\}\]|\}\})(?=\s*\n\n)"}),
        "content": "json",
        "repeats": True,
    }
