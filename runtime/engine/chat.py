"""From a conversation to requests, and to what reads their replies."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from mdha.errors import InputError

from ..text.chat_prompt import ChatPrompt
from ..text.conversation import Conversation
from ..text.replies import ForcedCallReader, ReplyReader, TemplateReader
from .intake import Intake
from .request import Request
from .settings import SamplingParams


@dataclass(frozen=True)
class Turn:
    """The assistant's next one."""

    prompt: ChatPrompt
    settings: SamplingParams
    reader: Callable[[], ReplyReader]
    shown: frozenset[int] = frozenset()
    """The special tokens that its reader must see."""

    def requests(self, engine: Intake) -> list[Request]:
        requests = engine.requests([self.prompt.ids], self.settings, self.shown)
        for request in requests:
            request.message_ends, request.answers = self.prompt.message_ends, self.prompt.answers
        return requests


def next_turn(
    engine: Intake, conversation: Conversation, settings: Callable[[Mapping[str, Any]], SamplingParams]
) -> Turn:
    """`settings` gives the caller's options, with some more of them."""
    engine.require_generator()
    prompt, params = engine.chat.encode(conversation), settings({})
    if conversation.forced:
        if params.constrained:
            raise InputError(
                "a forced tool_choice decides the reply's form; leave out response_format, json_schema and regex"
            )
        return Turn(
            prompt,
            settings({"json_schema": conversation.call_schema, "stop": None, "stop_token_ids": None}),
            partial(ForcedCallReader, conversation.named),
        )
    if params.constrained or (template := engine.chat.habits.response_template(conversation)) is None:
        return Turn(prompt, params, ReplyReader)
    assert engine.tokenizer is not None
    marks = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
    added = engine.tokenizer.get_added_tokens_decoder().items()
    shown = frozenset(token for token, x in added if x.special and x.content in marks)
    text = engine.tokenizer.decode(prompt.ids, skip_special_tokens=False)
    return Turn(prompt, params, partial(TemplateReader, template, text, conversation), shown)
