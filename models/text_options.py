"""The user's `tokenizer`, `eos_ids` and `chat_template`, laid over a model's own."""

import operator
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer

from mdha._files import read_text
from mdha.errors import InputError, brief

from .huggingface.repository import Repository, in_hub_format
from .huggingface.tokenizer import SETTINGS, read_text_settings, text_settings
from .text import Text, plain, read_tokenizer


def with_options(
    own: Text,
    vocab_size: int,
    *,
    tokenizer: Any = None,
    eos_ids: Iterable[int] | int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Text:
    """A tokenizer brings its chat template and its end token, if it has them. `eos_ids` replaces all others."""
    text = own
    if tokenizer is not None:
        given = _given(tokenizer, trust_remote_code)
        assert given.tokenizer is not None
        refuse_larger(given.tokenizer, vocab_size)
        text = Text(
            given.tokenizer,
            given.template or own.template,
            own.special_tokens | given.special_tokens,
            tuple(token for token in dict.fromkeys(own.eos_ids + given.eos_ids) if token < vocab_size),
            given.notes,
            {name: x for name, x in own.generation.items() if name != "clean_up_tokenization_spaces"}
            | given.generation,
            given.original,
            own.ends_by_length and not given.eos_ids,
            own.chat_extras | given.chat_extras if given.template in (None, own.template) else given.chat_extras,
        )
    if eos_ids is not None:
        ends = _end_ids(eos_ids, vocab_size)
        text = replace(text, eos_ids=ends, ends_by_length=text.ends_by_length and not ends)
    if chat_template is not None:
        if text.tokenizer is None:
            raise InputError("a chat template needs a tokenizer, and this model has none; give one with --tokenizer")
        extras = {name: value for name, value in text.chat_extras.items() if name != "tool_template"}
        text = _with_named_tokens(replace(text, template=_template(chat_template), chat_extras=extras))
    return text


def _with_named_tokens(text: Text) -> Text:
    """A bare tokenizer.json does not say which tokens a template means. The first and the last can be told."""
    assert text.tokenizer is not None and text.template is not None
    tokenizer, named = text.tokenizer, dict(text.special_tokens)
    if text.eos_ids and (end := tokenizer.id_to_token(text.eos_ids[0])):
        named.setdefault("eos_token", end)
    if text.original is None:
        probe = tokenizer.encode([min(tokenizer.get_vocab(with_added_tokens=False), default="")], is_pretokenized=True)
        if probe.special_tokens_mask[:1] == [1]:
            named.setdefault("bos_token", probe.tokens[0])
        spare = {x.content for x in tokenizer.get_added_tokens_decoder().values() if x.special}
        spare = {token for token in spare if token not in named.values() and token not in text.template}
        unnamed = sorted({*re.findall(r"\b(?:bos|pad|unk)_token\b", text.template)} - named.keys())
        if spare and unnamed:
            raise InputError(
                f"the chat template reads {unnamed[0]}, and the tokenizer does not say which token that is; "
                "write the token itself in the template, or give the tokenizer's transformers folder"
            )
    return replace(text, special_tokens=named)


def refuse_larger(tokenizer: Tokenizer, vocab_size: int) -> None:
    """Added tokens may lie beyond the model's ids, as a padding or mask token often does."""
    ordinary = set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys()
    if (last := max(ordinary, default=0)) >= vocab_size:
        raise InputError(
            f"the tokenizer has ids up to {last}, but the model has {vocab_size}; give the one it was trained with"
        )


def _given(tokenizer: Any, trust_remote_code: bool) -> Text:
    if isinstance(tokenizer, Tokenizer):
        return Text(plain(tokenizer))
    if hasattr(tokenizer, "special_tokens_map"):
        return text_settings(tokenizer)
    if hasattr(tokenizer, "to_str"):  # tokenizers' ready-made ones, such as ByteLevelBPETokenizer
        return Text(plain(tokenizer))
    if not isinstance(tokenizer, str | os.PathLike):
        raise InputError(
            "tokenizer must be a tokenizers.Tokenizer, a fast transformers tokenizer or a path, "
            f"not {type(tokenizer).__name__}"
        )
    path = Path(tokenizer)
    if not str(tokenizer).startswith("hf:"):
        if path.suffix in (".model", ".txt") and not path.is_dir():
            raise InputError(f"{path} is only a tokenizer's vocabulary; give its folder, or a tokenizer.json")
        if not path.is_dir():
            return Text(read_tokenizer(path))
        named = any((path / name).exists() for name in SETTINGS)
        if (path / "tokenizer.json").exists() and not named and not in_hub_format(path):
            return Text(read_tokenizer(path / "tokenizer.json"))
    text = read_text_settings(Repository.of(tokenizer, trust_remote_code))
    if text.tokenizer is None:
        raise InputError(f"{tokenizer}: {''.join(text.notes) or 'there is no tokenizer'}; give a tokenizer.json")
    return text


def _end_ids(given: Any, vocab_size: int) -> tuple[int, ...]:
    try:
        ids = [operator.index(token) for token in (given if isinstance(given, Iterable) else [given])]
    except TypeError:
        raise InputError(f"eos_ids must be token ids, such as [2], not {given!r:.60}") from None
    for token in ids:
        if not 0 <= token < vocab_size:
            raise InputError(f"eos_ids holds {token}, but the model's ids are 0 to {vocab_size - 1}")
    return tuple(dict.fromkeys(ids))


def _template(given: Any) -> str:
    """The template itself, or a file that holds it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(given, str | os.PathLike):
        raise InputError(f"chat_template must be a Jinja template or its file, not {type(given).__name__}")
    template = read_text(Path(given)) if isinstance(given, os.PathLike) or os.path.isfile(given) else given
    if "messages" not in template or "{" not in template:
        raise InputError(f"chat_template is neither a file nor a Jinja template that reads `messages`: {given!r:.80}")
    try:
        render_jinja_template([], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"chat_template is not valid Jinja, at line {error.lineno}: {brief(error)}") from None
    return template
