"""A chat as token ids. Only the template writes markers: one that is typed in a message is read as text."""

import json
import re
import secrets
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, product
from operator import methodcaller
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from mdha.errors import InputError

from .chat_habits import ChatHabits
from .chat_template import render_chat
from .conversation import Conversation
from .tokenizer import Vocabulary

_KEYWORDS = {
    *("system", "user", "assistant", "tool", "role", "content", "name", "type", "function", "arguments"),
    *("tool_calls", "tool_call_id", "id", "description", "parameters", "reasoning_content", "reasoning", "thinking"),
}
_SHAPES = (
    ["user"],
    ["user", "assistant", "user"],
    ["system", "user"],
    ["user", "assistant", "system", "user"],
    ["user", "assistant", "tool"],
)
_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_SECRET = secrets.token_hex(8)


class ChatPrompt(NamedTuple):
    ids: list[int]
    message_ends: list[int]
    """How many of them come before the text of each message but the first."""
    answers: list[range]
    """From each of those ends at which the assistant's text begins, to the next."""


class ChatEncoder:
    """`chat` is a bundle's chat.json. A chat with no marker in its messages gives the ids of its plain rendering."""

    def __init__(self, chat: Mapping[str, Any] | None, vocabulary: Vocabulary) -> None:
        self._chat, self._vocabulary = chat, vocabulary
        self.habits = ChatHabits(chat)

    def encode(self, conversation: Conversation) -> ChatPrompt:
        conversation = self.habits.shown(conversation)
        write: Callable[[Conversation], str] = partial(render_chat, self._chat)
        text, tokenizer = write(conversation), self._vocabulary.tokenizer
        ids = self._vocabulary.ids(text, add_special_tokens=False)
        assert tokenizer is not None
        unused = _unused_characters(json.dumps([text, vars(conversation)], ensure_ascii=False))
        if self._markers and (safely := self._safe_writer(conversation, text, ids, unused)):
            write, text, tokenizer = safely, safely(conversation), self._aliased.tokenizer
            ids = self._vocabulary.ids(self._unaliased(self._aliased.ids(text, add_special_tokens=False)))
            assert tokenizer is not None
        return ChatPrompt(ids, *_message_ends(write, conversation, text, tokenizer, next(unused) + next(unused)))

    def _safe_writer(
        self, conversation: Conversation, text: str, ids: list[int], unused: Iterator[str]
    ) -> Callable[[Conversation], str] | None:
        """None if every marker in `ids` is the template's.

        With the first and last characters of all markers hidden, nothing that the template does to a message can make
        one. That rendering says which are the template's own.
        """
        typed = set[str]()
        _rewritten(conversation, typed.update)
        edges = {x: next(unused) for x in typed if self._is_edge(x)}
        if not edges:
            return None
        hide_all = methodcaller("translate", str.maketrans(edges))
        own = self._pattern.findall(render_chat(self._chat, _rewritten(conversation, hide_all)))
        # The unknown token also stands for any character that the tokenizer lacks.
        unknown = self._vocabulary.unknown_id
        found = [self._markers[x].content for x in ids if x in self._markers and x != unknown]
        if _is_within(found, own) and _is_within(self._pattern.findall(text), own):
            return None
        # Hiding only whole markers lets the template see the rest, such as a `</think>` that it splits at.
        hide_whole = partial(self._pattern.sub, lambda marker: hide_all(marker[0]))
        enough = _is_within(self._pattern.findall(render_chat(self._chat, _rewritten(conversation, hide_whole))), own)
        return partial(self._aliased_text, hide_whole if enough else hide_all, edges)

    def _aliased_text(self, hide: Callable[[str], str], edges: dict[str, str], conversation: Conversation) -> str:
        text = render_chat(self._chat, _rewritten(conversation, hide))
        text = self._pattern.sub(lambda marker: self._aliases[marker[0]], text)
        for character, hidden in edges.items():  # As it stands, or as `tojson` or `repr` escaped it.
            for spell in (str, lambda x: json.dumps(x)[1:-1], lambda x: repr(x)[1:-1]):
                text = text.replace(spell(hidden), spell(character))
        return text

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._vocabulary.tokenizer is not None
        return self._vocabulary.tokenizer

    @cached_property
    def _markers(self) -> dict[int, AddedToken]:
        """The special tokens, and the other added tags that the template puts around turns.

        Not those that only begin an answer, such as `<think>`, which clients send back as a part of one.
        """
        plain = ""
        for roles, fields in product(_SHAPES, ({}, {"name": "a"})):
            with suppress(InputError):
                plain += render_chat(
                    self._chat, Conversation([{"role": x, "content": "a", **fields} for x in roles], opens=False)
                )
        added = self._tokenizer.get_added_tokens_decoder().items()
        return {i: x for i, x in added if x.special or (x.content[0] in "<[" and x.content in plain)}

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        names = sorted((x.content for x in self._markers.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)))

    @cached_property
    def _edges(self) -> set[str]:
        names = [x.content.strip("▁ ") or x.content for x in self._markers.values()]
        return {edge for name in names for edge in (name[0] + name[-1]).lower()}

    def _is_edge(self, character: str) -> bool:
        normalizer = self._tokenizer.normalizer
        return not self._edges.isdisjoint(
            (character + (normalizer.normalize_str(character) if normalizer else "")).lower()
        )

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """Names for the markers that nobody can type."""
        return {x.content: f"<{_SECRET}:{i}>" for i, x in self._markers.items()}

    @cached_property
    def _aliased(self) -> Vocabulary:
        """The same, but it knows the markers by their aliases alone."""
        tokenizer, markers = Tokenizer.from_str(self._tokenizer.to_str()), self._markers.values()
        tokenizer.add_special_tokens([AddedToken(x.content, normalized=x.normalized, special=True) for x in markers])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [AddedToken(self._aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False) for x in markers]
        )
        return Vocabulary(2**32, self._vocabulary.max_length, tokenizer)

    @cached_property
    def _meanings(self) -> dict[int, list[int]]:
        """An alias means its marker. A marker that the tokenizer's model finds in text is spelt out."""
        aliased, unknown = self._aliased.tokenizer, self._vocabulary.unknown_id
        assert aliased is not None
        meanings: dict[Any, list[int]] = {}
        for token, marker in self._markers.items():
            meanings[aliased.token_to_id(self._aliases[marker.content])] = [token]
            if token != unknown and aliased.model.token_to_id(marker.content) == token:
                pieces = (aliased.model.token_to_id(character) for character in marker.content)
                spelt = (unknown if x is None or x in self._markers else x for x in pieces)
                meanings[token] = [x for x in spelt if x is not None]
        return meanings

    def _unaliased(self, ids: list[int]) -> list[int]:
        return [x for token in ids for x in self._meanings.get(token, (token,))]


def _rewritten(conversation: Conversation, change: Callable[[str], Any]) -> Conversation:
    """With each string that a client wrote put through `change`, the keys of its schemas and arguments too."""
    messages, tools = _changed([conversation.messages, conversation.tools], change)
    variables = {name: _changed(value, change) for name, value in conversation.variables.items()}
    return replace(conversation, messages=messages, tools=tools, variables=variables)


def _changed(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return value if value in _KEYWORDS else change(value)
    if isinstance(value, Mapping):
        return {_changed(name, change): _changed(item, change) for name, item in value.items()}
    return [_changed(item, change) for item in value] if isinstance(value, list | tuple) else value


def _is_within(some: list[str], all_: list[str]) -> bool:
    rest = iter(all_)
    return all(x in rest for x in some)


def _unused_characters(text: str) -> Iterator[str]:
    used = set(text)
    yield from (x for x in map(chr, _PRIVATE_USE) if x not in used)
    raise InputError("the messages hold too many different private-use characters; take them out")


def _message_ends(
    write: Callable[[Conversation], str], conversation: Conversation, text: str, tokenizer: Tokenizer, flags: str
) -> tuple[list[int], list[range]]:
    """Found by one of two `flags` before each later message's text, for as far as the template takes no notice of it.

    The second is the assistant's, and gives the `answers`.
    """
    if len(messages := conversation.messages) < 2:
        return [], []
    flagged = [{**x, "content": _flagged(x["content"], flags[x["role"] == "assistant"])} for x in messages[1:]]
    try:
        parts = re.split(f"([{flags}])", write(replace(conversation, messages=[messages[0], *flagged])))
    except InputError:
        return [], []
    pieces = parts[:-1:2]
    same = len(commonprefix(["".join(pieces), text]))  # noqa: RUF071
    starts = accumulate(map(len, pieces))
    # Without the white space before a text, which may be the text's own or join its first token.
    places = [at - len(x) + len(x.rstrip()) for x, at in zip(pieces, starts, strict=True) if at <= same]
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)
    token_ends = list(accumulate((end for _, end in encoding.offsets), max))
    ends = [bisect(token_ends, place) for place in places]
    return ends, [range(*span) for flag, span in zip(parts[1::2], pairwise(ends), strict=False) if flag == flags[1]]


def _flagged(text: str, flag: str) -> str:
    words = text.lstrip()
    return text[: len(text) - len(words)] + flag + words if words else text
