"""The gate's part for text: the tokenizer, the chat template and the generation settings, as the runtime reads them."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mdha._files import read_json
from mdha.errors import InputError, ParityError, brief
from mdha.models.huggingface.repository import quiet
from mdha.models.huggingface.tokenizer import check_texts
from mdha.models.text import Text
from mdha.models.text_options import refuse_larger
from mdha.runtime.bundle.manifest import TextSettings
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.text.chat_prompt import ChatEncoder
from mdha.runtime.text.chat_template import render_chat
from mdha.runtime.text.conversation import Conversation
from mdha.runtime.text.tokenizer import Vocabulary, open_tokenizer

Messages = list[dict[str, Any]]

_SYSTEM, _QUESTION, _ANSWER, _NEXT = "Be brief", "Name a river in Perú", "The Amazon", "And  one more?\nThanks"
_TURNS = [
    {"role": role, "content": content}
    for role, content in (("system", _SYSTEM), ("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))
]
_CHATS = (_TURNS[1:2], _TURNS[:2], _TURNS[1:], _TURNS)
_WITH_PARTS = ((), ("system", "user", "assistant"), ("user",), ("user", "assistant"), ("system", "user"))


def check_text(text: Text, ids: TextSettings) -> list[str]:
    """Raises, or returns notes on what it found."""
    notes = _check_generation(text, ids.vocab_size)
    if text.tokenizer is None:
        return notes
    with tempfile.TemporaryDirectory() as folder:
        text.write(Path(folder))
        tokenizer = open_tokenizer(Path(folder, "tokenizer.json"))
        chat = read_json(Path(folder, "chat.json")) if text.chat else None
    assert tokenizer is not None
    taken = max(ids.input_vocab_size or ids.vocab_size, ids.source_vocab_size or 0)
    _check_fit(tokenizer, ids.vocab_size, taken)
    vocabulary = Vocabulary(sys.maxsize, sys.maxsize, tokenizer)
    chats = _check_chats(text, chat, vocabulary, taken) if chat else 0
    if chat and "response_template" in chat:
        _check_response_template(chat["response_template"])
    if chat and not text.ends_by_length and not text.generation.get("stop"):
        _check_chat_ends(chat, tokenizer, ids.eos_ids)
    if text.original is not None:
        texts = check_texts(text.original, vocabulary.ids)
        notes.append(f"{texts} texts{f' and {chats} chats' * bool(chats)} give transformers' ids")
    return notes


def _check_generation(text: Text, vocab_size: int) -> list[str]:
    try:
        for samples in (False, True):
            SamplingParams.over(text.generation, {}, samples=samples).check_ids(vocab_size)
        if "stop" in text.generation and text.tokenizer is None:
            raise InputError("stop_strings need a tokenizer")
    except (InputError, TypeError) as error:
        raise InputError(f"the model's generation settings are wrong: {error}; correct its generation config") from None
    shown = ", ".join(f"{name}={json.dumps(value):.40}" for name, value in sorted(text.generation.items()))
    return [f"generation defaults to the model's own {shown}"] if shown else []


def _check_response_template(template: Any) -> None:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, "")
    except (ValueError, TypeError) as error:
        raise InputError(f"the tokenizer's response_template is wrong: {brief(error)}; correct or remove it") from None


def _check_fit(tokenizer: Tokenizer, given: int, taken: int) -> None:
    """The runtime never gives an id that has no text, so such ids must be only those that pad the model's table."""
    refuse_larger(tokenizer, max(given, taken))
    _require_taken(tokenizer.encode("").ids, tokenizer, taken, "the tokenizer")
    known = sum(token < given for token in set(tokenizer.get_vocab().values()))
    rounded_to = min(given & -given, 256)
    if given - known > max(rounded_to - 1, given // 10, min(given // 2, 128)):
        raise InputError(
            f"the tokenizer has text for {known} of the model's {given} ids, so it is another model's; "
            "give the one it was trained with (--tokenizer), or add the missing tokens to it"
        )


def _require_taken(ids: list[int], tokenizer: Tokenizer, size: int, writer: str) -> None:
    if (last := max(ids, default=0)) >= size:
        raise InputError(
            f"{writer} writes {tokenizer.id_to_token(last)!r}, id {last}, but the model has {size} ids; "
            "resize its embeddings, or give the tokenizer that it was trained with"
        )


def _check_chats(text: Text, chat: dict[str, Any], vocabulary: Vocabulary, size: int) -> int:
    """Returns how many gave transformers' ids. A template may refuse some, such as those with a system message."""
    assert vocabulary.tokenizer is not None
    encoder, compared, failures = ChatEncoder(chat, vocabulary), 0, []
    for messages in _CHATS:
        ours: list[int] = []
        try:
            render_chat(chat, Conversation(messages))
        except InputError as error:
            failures.append(error)
        with suppress(Exception):  # tokenizers raises the base class if a small vocabulary has no unknown token
            ours = encoder.encode(Conversation(messages)).ids
        _require_taken(ours, vocabulary.tokenizer, size, "the chat template")
        if text.original is not None and (theirs := _in_transformers(text, messages)) is not None:
            if ours != theirs:
                raise ParityError(
                    f"a chat of {len(messages)} messages gives {len(ours)} ids that depart from transformers' "
                    f"{len(theirs)}; no bundle was written (give another template with --chat-template)"
                )
            compared += 1
    if len(failures) == len(_CHATS):
        raise InputError(f"{failures[0]}; it takes no plain chat, so give another with --chat-template")
    return compared


def _in_transformers(text: Text, messages: Messages) -> list[int] | None:
    """The ids, with the messages as text or as parts, whichever the template shows. None if it refuses them."""
    named = {name: token for name, token in text.special_tokens.items() if name not in text.original.special_tokens_map}
    options = {"chat_template": text.template, "add_generation_prompt": True, **named}
    found = []
    for roles in _WITH_PARTS:
        turns = [
            x | {"content": [{"type": "text", "text": x["content"]}]} if x["role"] in roles else x for x in messages
        ]
        with suppress(Exception), quiet():  # A template is a program, and can fail in any way.
            prompt = text.original.apply_chat_template(turns, tokenize=False, **options)
            shown = sum(x["content"][:4] in prompt and f"'text': '{x['content'][:4]}" not in prompt for x in messages)
            found.append((shown, text.original.apply_chat_template(turns, return_dict=True, **options)["input_ids"]))
    return max(found, key=lambda x: x[0])[1] if found else None


def _check_chat_ends(chat: dict[str, Any], tokenizer: Tokenizer, eos_ids: list[int]) -> None:
    """What the template writes after an answer is what the model has learnt to end one with."""
    closing: list[int] = []
    added = tokenizer.get_added_tokens_decoder()
    for messages in (_TURNS[1:], _TURNS[1:3]):
        with suppress(Exception):  # The template or a small vocabulary refuses them.
            after = render_chat(chat, Conversation(messages)).partition(_ANSWER)[2].partition(_NEXT[:4])[0]
            closing += [x for x in tokenizer.encode(after, add_special_tokens=False).ids if x in added or x in eos_ids]
    marks = [token for token in closing if token in eos_ids or added[token].content.strip()]
    if marks and not set(marks) & set(eos_ids):
        flags = " ".join(f"--eos-id {token}" for token in (*eos_ids, marks[0]))
        raise InputError(
            f"a chat could never end: the template closes an answer with {tokenizer.id_to_token(marks[0])!r}, "
            f"which is no end token; pass {flags}"
        )
    if not eos_ids:
        raise InputError("a chat could never end, as the model has no end token; name one with --eos-id")
