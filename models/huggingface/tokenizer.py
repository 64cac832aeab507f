"""A transformers tokenizer as the text settings of a bundle."""

from typing import Any

from mdha.errors import InputError, brief

from ..text import Text, plain
from .repository import Repository, quiet

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_PROBES = ("Hello, world.", "  two  spaces\n\tand 1234 Ünïcode: 日本語 🙂 ")


def read_text_settings(repository: Repository) -> Text:
    from transformers import AutoTokenizer

    if not repository.has("tokenizer_config.json", *_FILES):
        return Text()
    tokenizer = repository.load("tokenizer", AutoTokenizer)
    files = [name for name in tokenizer.vocab_files_names.values() if name != "tokenizer_config.json"]
    if files and not repository.has(*_FILES, *files):  # transformers then makes up an empty vocabulary
        return Text(notes=("there is no tokenizer, as its vocabulary file is missing",))
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return Text(notes=(f"there is no tokenizer, as {type(tokenizer).__name__} runs only in Python",))
    return text_settings(tokenizer)


def text_settings(tokenizer: Any) -> Text:
    """Refuses a tokenizer that does more in Python than its tokenizer.json says."""
    name = type(tokenizer).__name__
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise InputError(f"{name} runs only in Python, so a bundle cannot hold it; give a fast tokenizer")
    if tokenizer.split_special_tokens:
        raise InputError("the tokenizer has split_special_tokens set, which a bundle cannot hold; turn it off")
    core = plain(tokenizer.backend_tokenizer)
    for probe in (*_PROBES, " a ".join(tokenizer.all_special_tokens[:8])):
        try:
            ours = core.encode(probe).ids
        except Exception:  # tokenizers raises the base class where a small vocabulary has no token for the unknown
            continue
        try:
            with quiet():
                theirs = tokenizer(probe)["input_ids"]
        except Exception as error:  # a subclass can raise anything
            raise InputError(f"{name} cannot encode plain text: {brief(error)}") from error
        if ours != theirs:
            raise InputError(f"{name} encodes {probe!r} otherwise than its tokenizer.json, so a bundle cannot hold it")

    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    settings = ("clean_up_tokenization_spaces", "sanitize_control_tokens")
    return Text(
        core,
        template.removeprefix("\ufeff") if template else None,
        dict(tokenizer.special_tokens_map),
        () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,),
        tuple(f"the tokenizer's {x} is not applied" for x in settings if getattr(tokenizer, x, False)),
    )
