"""A transformers tokenizer as the text settings of a bundle."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tokenizers import models

from mdha._files import read_text
from mdha.errors import InputError, brief

from ..text import Text, plain, without_randomness
from .marian import marian_tokenizer
from .repository import Repository, quiet

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_PROBES = (
    "Hello, world.",
    "  two  spaces\n\tand 1234 Ünïcode: 日本語 🙂 ",
    "It's THE cat's hat, isn't it? a b c\r\n\ndef f(x):\n    return x ** 2.50",
)
_OF_PROCESSORS = ("chat_template.json", "processor_config.json")
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    *_OF_PROCESSORS,
)


def read_text_settings(*repositories: Repository) -> Text:
    """The tokenizer of the first that has one, and likewise the chat template. An adapter comes before its base."""
    text, template = Text(), None
    for repository in repositories:
        if text.tokenizer is None and repository.has("tokenizer_config.json", *_FILES):
            text = _tokenizer_in(repository)
            template = template or text.template
        template = template or _template_in(repository)
    return replace(text, template=template) if text.tokenizer else text


def _tokenizer_in(repository: Repository) -> Text:
    from transformers import AutoTokenizer

    tokenizer = repository.load("tokenizer", AutoTokenizer)
    files = [name for name in tokenizer.vocab_files_names.values() if name != "tokenizer_config.json"]
    if files and not repository.has(*_FILES, *files):  # transformers then makes up an empty vocabulary
        return Text(notes=("there is no tokenizer, as its vocabulary file is missing",))
    return _converted(tokenizer) or Text(
        eos_ids=_end(tokenizer), notes=(f"there is no tokenizer, as {type(tokenizer).__name__} runs only in Python",)
    )


def _template_in(repository: Repository) -> str | None:
    """Where it is saved apart from a tokenizer."""
    if file := repository.file("chat_template.jinja"):
        return read_text(file)
    saved = (repository.fields(name).get("chat_template") for name in (*_OF_PROCESSORS, "tokenizer_config.json"))
    return next(filter(None, map(_default, saved)), None)


def _default(template: Any) -> str | None:
    if isinstance(template, list):
        template = {x.get("name"): x.get("template") for x in template if isinstance(x, dict)}
    if isinstance(template, dict) and template and "default" not in template:
        raise InputError(f"the chat templates are named {', '.join(map(str, template))}, and none default; rename one")
    template = template.get("default") if isinstance(template, dict) else template
    return template.removeprefix("\ufeff") if isinstance(template, str) and template else None


def text_settings(tokenizer: Any) -> Text:
    """Of the caller's tokenizer, which stays as it is."""
    try:
        text = _converted(deepcopy(tokenizer))
    except InputError:
        raise
    except Exception:  # tokenizers raises the base class for a part that it cannot copy
        text = None
    if text is None:
        raise InputError(
            f"{type(tokenizer).__name__} runs only in Python, so a bundle cannot hold it; give a fast tokenizer"
        )
    return text


def _converted(tokenizer: Any) -> Text | None:
    """It turns off the randomness that training may have left in `tokenizer`."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        core: Any = plain(without_randomness(backend))
    elif type(tokenizer).__name__ == "MarianTokenizer" and (core := marian_tokenizer(tokenizer)):
        tokenizer.spm_source = tokenizer.current_spm = type(tokenizer.spm_source)(tokenizer.spm_files[0])
    else:
        return None
    if tokenizer.split_special_tokens:
        raise InputError("the tokenizer has split_special_tokens set, which a bundle cannot hold; turn it off")
    cleans = tokenizer.clean_up_tokenization_spaces and (
        not isinstance(core.model, models.BPE)
        or getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False)
    )
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    extras = {
        "tool_template": named.get("tool_use"),
        "response_template": getattr(tokenizer, "response_template", None),
    }
    return Text(
        core,
        _default(tokenizer.chat_template),
        dict(tokenizer.special_tokens_map),
        _end(tokenizer),
        generation={"clean_up_tokenization_spaces": True} if cleans else {},
        original=tokenizer,
        chat_extras={name: value for name, value in extras.items() if value},
    )


def with_response_template(text: Text, config: Any) -> Text:
    """One of transformers' for a tokenizer that has none, if it reads a call as the chat template writes it."""
    if not text.template or "response_template" in text.chat_extras or "tool" not in text.template:
        return text
    from transformers.cli.serving.utils import get_response_template
    from transformers.utils.chat_parsing import parse_response
    from transformers.utils.chat_template_utils import render_jinja_template

    call, asking = {"name": "probe", "arguments": {"key": "b"}}, {"role": "user", "content": "a"}
    chat: Any = [asking, {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}]
    families: list[Any] = [config, SimpleNamespace(model_type="qwen3_5")]  # The second's form has spread to others.
    for family in families:
        with suppress(Exception), quiet():  # A template is a program, and can fail in any way.
            known = deepcopy(get_response_template(None, family)) or {}
            written = render_jinja_template([chat], chat_template=text.template, **text.special_tokens)[0][0]
            if parse_response("", known, prefix=written)["tool_calls"][0]["function"] == call:
                fields = known["fields"].items()
                known["fields"] = {name: x for name, x in fields if x.get("open", "").strip() in text.template}
                return replace(text, chat_extras=text.chat_extras | {"response_template": known})
    return text


def _end(tokenizer: Any) -> tuple[int, ...]:
    return () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)


def check_texts(tokenizer: Any, encode: Callable[[str], list[int]]) -> int:
    """Refuses a tokenizer that does more in Python than `encode` does. Returns how many texts were compared."""
    name, count = type(tokenizer).__name__, 0
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    ordinary = (
        token
        for token in range(0, len(tokenizer), len(tokenizer) // 40 + 1)
        if token not in tokenizer.added_tokens_decoder
    )
    with quiet():
        for probe in filter(None, (*_PROBES, " a ".join(added[:8] + added[8:][-8:]), tokenizer.decode(list(ordinary)))):
            try:
                theirs = tokenizer(probe)["input_ids"]
            except Exception as error:  # A subclass can raise anything.
                if type(error) is Exception:  # A small vocabulary may have no token for the unknown.
                    continue
                raise InputError(f"{name} cannot encode plain text: {brief(error)}") from error
            if theirs and encode(probe) != theirs:
                raise InputError(
                    f"{name} encodes {probe!r:.80} otherwise than its tokenizer.json, so a bundle cannot hold it; "
                    "give another with --tokenizer"
                )
            count += bool(theirs)
    return count
