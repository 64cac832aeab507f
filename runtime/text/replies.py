"""A chat's reply as content, reasoning and tool calls. A stream is read as a whole reply is, so the two agree."""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from .conversation import Conversation

Delta = dict[str, Any]
"""As in OpenAI's streams, with some of `content`, `reasoning` and `tool_calls`."""

_REASONING = {"reasoning_content", "reasoning", "thinking"}
_CALL_START = re.compile(r'\s*\{"name": ?("(?:[^"\\]|\\.)*"), ?"arguments": ?(?=\{)')


class ReplyReader:
    """All of this one's text is content."""

    def __init__(self) -> None:
        self.calls = 0

    def read(self, text: str, last: bool) -> list[Delta]:
        return [{"content": text}]

    def _call(self, name: str, arguments: str) -> Delta:
        self.calls += 1
        call = {"index": self.calls - 1, "id": uuid.uuid4().hex[:9], "type": "function"}  # Mistral's templates need 9.
        return {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}


class ForcedCallReader(ReplyReader):
    """Of text that follows `Conversation.call_schema`."""

    def __init__(self, named: str) -> None:
        super().__init__()
        self._named, self._held = named, ""

    def read(self, text: str, last: bool) -> list[Delta]:
        text, deltas = self._held + text, []
        if not self.calls and self._named:
            deltas.append(self._call(self._named, ""))
        elif not self.calls and (start := _CALL_START.match(text)):
            deltas.append(self._call(json.loads(start[1]), ""))
            text = text[start.end() :]
        if not self.calls:
            self._held = text
            return [{"content": text}] * last
        # The last brace may be the one that closes the whole call.
        self._held = "" if self._named else text[len(text.rstrip().removesuffix("}")) :]
        return [*deltas, {"tool_calls": [{"index": 0, "function": {"arguments": text.removesuffix(self._held)}}]}]


class TemplateReader(ReplyReader):
    """By a response template, with transformers' parser. What that cannot read stays content."""

    def __init__(self, template: Mapping[str, Any], prompt: str, conversation: Conversation) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__()
        self._parser: Any = None
        with suppress(ValueError):  # A message that is being continued holds a broken call.
            self._parser = ResponseParser(dict(template), prompt, tools=list(map(dict, conversation.tools)))
        # It holds back an end of the prompt that could begin a mark, and gives that out later.
        self._repeated = len(self._parser._buffer) - self._parser._pos if self._parser else 0
        self._tools = {tool["function"]["name"] for tool in conversation.tools}
        self._unsent = ""
        """The text since the last that was given out."""
        self._spaces = {"content": ""} if conversation.continues else {}
        """For each field that has begun, the white space after its last word. None surrounds a field."""

    def read(self, text: str, last: bool) -> list[Delta]:
        if self._parser is None:
            return super().read(text, last)
        deltas = list[Delta]()
        for at in range(len(text) + last):  # One by one, as the parser drops earlier events when it raises.
            self._unsent += text[at : at + 1]
            try:
                events = self._parser.feed(text[at]) if at < len(text) else self._parser.finalize()[1]
                deltas += [delta for event in events for delta in self._deltas(event)]
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                self._parser = None
                return [*deltas, {"content": self._spaces.get("content", "") + self._unsent + text[at + 1 :]}]
        return deltas

    def _deltas(self, event: dict[str, Any]) -> list[Delta]:
        field, value = event["field"], event.get("value", "")
        name = "reasoning" if field in _REASONING else "content"
        if field == "tool_calls" and event["type"] == "region_close":
            calls = [call.get("function", call) for call in (value if isinstance(value, list) else [value])]
            found = [(x["name"], _spelt(x.get("arguments", x.get("parameters")) or {})) for x in calls]
            if not all(name in self._tools and isinstance(json.loads(given), dict) for name, given in found):
                raise ValueError("it is no call of a tool that was offered")
            self._unsent = ""
            return [self._call(*call) for call in found]
        if field == "tool_calls" or event["type"] == "region_open":
            self._repeated *= name == field
            return []
        if event["type"] == "region_close":
            self._unsent = self._unsent if name == "content" else ""
            return [] if isinstance(value, str) else [{name: _spelt(value)}]
        if event["dirty"]:
            return []
        new, self._repeated = event["text"][self._repeated :], max(0, self._repeated - len(event["text"]))
        self._unsent = self._unsent.partition(new)[2] if new else self._unsent
        text = self._spaces[name] + new if name in self._spaces else new.lstrip()
        if words := text.rstrip():
            self._spaces[name] = text[len(words) :]
        elif name in self._spaces:
            self._spaces[name] = text
        return [{name: words}] * bool(words)


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def joined(deltas: Iterable[Delta]) -> Delta:
    """As one. It always has a `content`."""
    whole, calls = {"content": ""}, dict[int, Any]()
    for delta in deltas:
        whole |= {name: whole.get(name, "") + text for name, text in delta.items() if name != "tool_calls"}
        for call in delta.get("tool_calls", ()):
            known = calls.setdefault(call["index"], call | {"function": call["function"] | {"arguments": ""}})
            known["function"]["arguments"] += call["function"]["arguments"]
    return whole | ({"tool_calls": list(calls.values())} if calls else {})


def as_message(whole: Delta) -> dict[str, Any]:
    """A whole reply in OpenAI's form, which can go back into the history."""
    calls = [{name: x for name, x in call.items() if name != "index"} for call in whole.get("tool_calls", ())]
    return {
        "role": "assistant",
        **whole,
        **({"content": whole["content"] or None, "tool_calls": calls} if calls else {}),
    }
