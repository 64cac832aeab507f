"""Output that follows a JSON schema or a regex. llguidance says which tokens may come next."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from mdha.errors import InputError, as_exception, brief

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
_QUICK_MASK, _MOST_DEBT = 0.002, 0.02  # CPU seconds
# A trial is first given little time, so that the quick ones do not queue behind the costly.
_TRIALS = {MAX_SECONDS / 20: threading.Semaphore(2), MAX_SECONDS: threading.Semaphore(1)}
_TRIAL = """
import os, sys, threading, time
from llguidance import LLMatcher, LLTokenizer
threading.stack_size(2**21)
arguments, limit = (LLTokenizer("byte"), sys.stdin.buffer.read().decode()), time.process_time() + float(sys.argv[1])
(thread := threading.Thread(target=LLMatcher, args=arguments)).start()
while thread.is_alive() and time.process_time() < limit:
    thread.join(0.01)
os._exit(thread.is_alive())
"""


@dataclass
class _Pace:
    debt: float = 0.0
    """How much longer than quick ones the masks of a grammar and its copies have lately taken."""


class Grammar:
    """Its answers follow from the tokens alone, so drafts, beams and a repeated step need no care."""

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, eos_ids: Collection[int], never_last: Collection[int] = ()
    ) -> None:
        self._start, self._size, self._eos_ids, self._never_last = matcher, vocab_size, list(eos_ids), never_last
        self._at: tuple[LLMatcher, list[int]] | None = None
        self._masks: dict[tuple[int, ...], np.ndarray | Exception] = {}
        self._pace, self._thread = _Pace(), threading.Thread()

    def copy(self) -> Self:
        """For another request."""
        other = copy(self)
        other._at = None
        return other

    @property
    def slow(self) -> bool:
        return self._pace.debt > _MOST_DEBT

    def prepare(self, sequences: Sequence[Sequence[int]], wait: float = 0) -> bool:
        """Whether `allowed` has its answer for each. A slow grammar works them out on another thread, so that the
        model's goes on with other requests. Until this is true, call nothing else.
        """
        if self._thread.is_alive():
            self._thread.join(wait)
            if self._thread.is_alive():
                return False
        keys = list(map(tuple, sequences))
        self._masks = {key: self._masks[key] for key in keys if key in self._masks}
        for key in keys:
            if key not in self._masks and self.slow:
                self._thread = threading.Thread(target=self._work_out, args=[keys], name="mdha-grammar")
                self._thread.start()
                return False
            self._work_out([key])
        return True

    def _work_out(self, keys: list[tuple[int, ...]]) -> None:
        for key in (key for key in keys if key not in self._masks):
            began = time.thread_time()
            try:
                self._masks[key] = self._mask(key)
            except BaseException as error:
                self._masks[key] = as_exception(error)
            self._pace.debt = max(0.0, self._pace.debt + time.thread_time() - began - _QUICK_MASK)

    def allowed(self, tokens: Sequence[int]) -> np.ndarray:
        """True for the ids that may follow. A whole value may be followed by an end id, or by any if there is none."""
        if isinstance(known := self._masks.get(tuple(tokens)), Exception):
            raise known
        return self._mask(tokens) if known is None else known

    def _mask(self, tokens: Sequence[int]) -> np.ndarray:
        matcher = self._after(tokens)
        whole = matcher.is_accepting() and not (tokens and tokens[-1] in self._never_last)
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
        return tokens[-1] in self._eos_ids or (self._after(tokens).is_stopped() and tokens[-1] not in self._never_last)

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
        self._word_ends = {i for i, text in enumerate(texts) if text and spelling.ends_word(i)}
        texts = [text + b" " * (i in self._word_ends) for i, text in enumerate(texts)]
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(texts)))

    def compile(self, json_schema: Any, regex: str | None, opens_text: bool) -> Grammar:
        """`opens_text` says that nothing precedes the output, where many tokenizers drop a first space."""
        value = _from_schema(json_schema) if regex is None else _from_regex(regex)
        if self._word_ends and regex is None:  # The space after a last word never shows, and JSON does not need it.
            value += ' " "?'
        space = '" "' if opens_text and self._drops_space else ""
        # Forcing would need the tokenizer to encode a part of a text, which few do as they would within the whole.
        source = f'%llguidance {{"no_forcing": true}}\nstart: {space} {value}'
        if (len(source) > _ALWAYS_QUICK or _IGNORES_CASE.search(source)) and not _compiles_quickly(source):
            raise _too_costly()
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        grammar = Grammar(matcher, self._size, self._eos_ids, () if regex is None else self._word_ends)
        grammar.prepare([[]])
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
        if len(dump(schema, ensure_ascii=False)) > MAX_CHARACTERS:
            raise _too_costly()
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
    if len(regex) > MAX_CHARACTERS:
        raise _too_costly()
    try:
        return f"/{regex_to_lark(regex, 'd')}/"
    except UnicodeError:
        raise InputError("regex is not valid Unicode") from None


@lru_cache(64)
def _compiles_quickly(source: str) -> bool:
    """Tried in another process. llguidance 1.9's own limits miss some inputs that take minutes, and a long chain
    of `$ref` overflows its stack.
    """
    for seconds, turn in _TRIALS.items():
        with turn:
            command = [sys.executable, "-P", "-c", _TRIAL, str(seconds)]
            if subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0:
                return True
    return False


def _too_costly() -> InputError:
    return InputError(
        f"the json_schema or regex is too costly: it may have {MAX_CHARACTERS} characters, and must compile "
        f"in {MAX_SECONDS} s; use fewer properties, levels or character classes"
    )


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = brief(ValueError(re.split(r"<non-verbose/>|\n *\d+ \|", matcher.get_error())[0]))  # without our source
        raise InputError(f"the json_schema or regex is invalid, unsupported or too costly; simplify it ({cause})")
