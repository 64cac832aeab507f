"""Output that follows a JSON schema or a regex. llguidance says which tokens may come next."""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from copy import copy
from functools import lru_cache, partial
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from mdha.errors import InputError, brief

from .spelling import Spelling

MAX_CHARACTERS, MAX_SECONDS = 100_000, 1
_ALWAYS_QUICK = 1000  # Characters that compile quickly, unless they fold the case of wide ranges.
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_LIMITS = LLParserLimits(verbose_errors=False)
# With free whitespace a model can pad for ever.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CONSTRAINT = re.compile(
    r"type|enum|const|\$ref|(all|any|one)Of|not|if|required|format|pattern|multipleOf|contains|depend.*"
    r"|.*([pP]roperties|[iI]tems|Length|[mM]inimum|[mM]aximum)"
)
_ANNOTATION = re.compile(r"\$.*|x-.*|title|description|default|examples")
_EXACT = 2**53  # llguidance reads numbers as doubles.
_TRIAL = f"""
import os, sys, threading, time
from llguidance import LLMatcher, LLTokenizer
threading.stack_size(2**21)
arguments, limit = (LLTokenizer("byte"), sys.stdin.buffer.read().decode()), time.process_time() + {MAX_SECONDS}
(thread := threading.Thread(target=LLMatcher, args=arguments)).start()
while thread.is_alive() and time.process_time() < limit:
    thread.join(0.01)
os._exit(thread.is_alive())
"""


class Grammar:
    """Its answers follow from the tokens alone, so drafts, beams and a repeated step need no care."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._start, self._size, self._eos_ids = matcher, vocab_size, list(eos_ids)
        self._at: tuple[LLMatcher, list[int]] | None = None

    def copy(self) -> Self:
        """For another request."""
        other = copy(self)
        other._at = None
        return other

    def allowed(self, tokens: Sequence[int]) -> np.ndarray:
        """True for the ids that may follow. A whole value may be followed by an end id, or by any if there is none."""
        matcher = self._after(tokens)
        whole = matcher.is_accepting()
        if whole and not self._eos_ids:
            return np.ones(self._size, bool)
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._size] > 0
        mask[self._eos_ids] = whole
        if not mask.any() and (not matcher.is_error() or matcher.get_error().startswith("NoExtension")):
            raise InputError("this model's tokens cannot spell what the json_schema or regex asks for next")
        _check(matcher)
        return mask

    def takes(self, tokens: Sequence[int], token: int) -> bool:
        """Whether an allowed token is a part of the value. If not, the value has ended before it."""
        return bool(self._eos_ids) or self._after(tokens).validate_tokens([token]) == 1

    def ends(self, tokens: Sequence[int]) -> bool:
        """Whether nothing can be added to them."""
        return tokens[-1] in self._eos_ids or self._after(tokens).is_stopped()

    def _after(self, tokens: Sequence[int]) -> LLMatcher:
        (matcher, taken), self._at = self._at or (self._start.deep_copy(), []), None  # An interrupt starts it afresh.
        tokens = list(tokens)
        same = len(taken) if tokens[: len(taken)] == taken else len(commonprefix([taken, tokens]))  # noqa: RUF071
        if same < len(taken):
            matcher.rollback(len(taken) - same)
        if same < len(tokens):
            matcher.consume_tokens(tokens[same:])
        _check(matcher)
        self._at = matcher, tokens
        return matcher


class Grammars:
    """Compiles for one vocabulary. It is told each token's bytes, so any kind of tokenizer will do."""

    def __init__(self, spelling: Spelling, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._size, self._eos_ids = vocab_size, eos_ids
        texts = [
            spelling.spell(i, False) if spelling.is_text(i) and i not in eos_ids else b"" for i in range(vocab_size)
        ]
        words = (i for i, text in enumerate(texts) if text[:1] == b" " and text[1:].isalnum())
        self._drops_space = any(spelling.of(i, True) != texts[i] for i in (next(words, None),) if i is not None)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(texts)))

    def compile(self, json_schema: Any, regex: str | None, opens_text: bool) -> Grammar:
        """`opens_text` says that nothing precedes the output, where many tokenizers drop a first space."""
        value = _from_schema(json_schema) if regex is None else _from_regex(regex)
        space = '" "' if opens_text and self._drops_space else ""
        # Forcing would need the tokenizer to encode a part of a text, which few do as they would within the whole.
        source = f'%llguidance {{"no_forcing": true}}\nstart: {space} {value}'
        doubtful = len(source) > _ALWAYS_QUICK or _IGNORES_CASE.search(source)
        if len(source) > MAX_CHARACTERS or (doubtful and not _compiles_quickly(source)):
            raise InputError(
                f"the json_schema or regex is too costly: it may have {MAX_CHARACTERS} characters, and must compile "
                f"in {MAX_SECONDS} s; use fewer properties, levels or character classes"
            )
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        grammar = Grammar(matcher, self._size, self._eos_ids)
        grammar.allowed([])
        return grammar


class _Tokens(SimpleNamespace):
    """A vocabulary as llguidance takes it. It requires an end id, so it gets one of its own after the model's."""

    def __init__(self, texts: list[bytes]) -> None:
        special = [i for i, text in enumerate([*texts, b""]) if not text]
        tokens = [text or b"\xff<[%d]>" % i for i, text in enumerate([*texts, b""])]
        super().__init__(tokens=tokens, special_token_ids=special, eos_token_id=len(texts), bos_token_id=None)

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing encodes.


def _from_schema(schema: Any) -> str:
    wanted = 'json_schema must be a JSON object, such as {"type": "object"}'
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise TypeError(f"it is a {type(schema).__name__}")
        if not any(map(_CONSTRAINT.fullmatch, schema)) and not all(map(_ANNOTATION.fullmatch, schema)):
            raise TypeError(f"its keys {list(schema)!r:.80} are no keywords of JSON Schema, so it would allow anything")
        dump = partial(json.dumps, allow_nan=False, separators=(",", ":"))
        if len(text := dump(schema)) <= MAX_CHARACTERS:
            text = dump(_exact(schema) | {"x-guidance": _JSON})
    except InputError:
        raise
    except (TypeError, RecursionError, ValueError) as error:
        raise InputError(f"{wanted}: {brief(error)}") from None
    return f"%json {text}"


def _exact(value: Any, key: str = "") -> Any:
    """Without numbers that would be rounded. A far bound, such as int64's, is drawn in: that only allows less."""
    if isinstance(value, dict):
        return {name: _exact(item, key if key in ("const", "enum") else name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item, key) for item in value]
    if not isinstance(value, int | float) or abs(value) <= _EXACT or key in ("default", "example", "examples"):
        return value
    if key in (("maximum", "exclusiveMaximum") if value > 0 else ("minimum", "exclusiveMinimum")):
        return _EXACT if value > 0 else -_EXACT
    raise InputError(f"json_schema has {value!r:.40}, which is beyond 2**53 and would be rounded; use a string")


def _from_regex(regex: str) -> str:
    try:
        return f"/{regex_to_lark(regex, 'd')}/"
    except UnicodeError:
        raise InputError("regex is not valid Unicode") from None


@lru_cache(64)
def _compiles_quickly(source: str) -> bool:
    """Tried in another process. llguidance 1.9's own limits miss some inputs that take minutes, and a long chain
    of `$ref` overflows its stack.
    """
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=source.encode(), capture_output=True)
    return trial.returncode == 0


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = brief(ValueError(re.split(r"<non-verbose/>|\n *\d+ \|", matcher.get_error())[0]))  # without our source
        raise InputError(f"the json_schema or regex is invalid, unsupported or too costly; simplify it ({cause})")
