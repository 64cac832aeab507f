"""From prompts and options to checked requests. Nothing here touches the back end, or waits for a step."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import InputError

from ..bundle.files import Bundle
from ..inputs.preconditions import Preconditions
from ..text.chat_prompt import ChatEncoder
from ..text.detokenizer import TextStream
from ..text.grammar import Grammar, Grammars
from ..text.spelling import Spelling
from ..text.tokenizer import ContextLengthError, Vocabulary
from .request import Request
from .sampler import ids_without_text
from .settings import SamplingParams
from .sharing import share_prefixes


class Intake(ABC):
    """The part of an `Engine` that needs no lock."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer | None) -> None:
        self.bundle, self.manifest, self.tokenizer = bundle, bundle.manifest, tokenizer
        self._grammars_lock = threading.Lock()
        self._preconditions = Preconditions(bundle)
        text, length = self.manifest.text, self.manifest.limits.max_length or 0
        self.vocabulary = Vocabulary(
            (text and text.input_vocab_size) or self.manifest.vocab_size, length, self.tokenizer
        )
        self._checked = bool(self._preconditions) or self.vocabulary.size < self.manifest.vocab_size
        self._sources = Vocabulary((text and text.source_vocab_size) or self.vocabulary.size, length, self.tokenizer)
        stored = bundle.file("generation.json")
        self.defaults: dict[str, Any] = json.loads(stored.read_text("utf-8")) if stored else {}
        """The model's own generation settings, as fields of `SamplingParams`."""
        self._eos_ids, self._start_id = (text.eos_ids, text.start_id or 0) if text else ([], 0)
        generates, size = self.manifest.generates, self.manifest.vocab_size
        self._banned = ids_without_text(self.tokenizer, size, self._eos_ids) if generates else None

    @property
    @abstractmethod
    def max_slots(self) -> int:
        """How many sequences can be open at once."""

    def require_generator(self) -> None:
        if not self.manifest.generates:
            raise InputError(f"this bundle holds a stateless model ({self.manifest.kind}); use run instead")

    def _admit(self, before: list[int], source: list[int] | None, tokens: list[int]) -> None:
        """Raises where the source module would, on the whole sequence."""
        if self._checked:
            ids = {"tokens": before + self.vocabulary.ids(tokens), "source": source}
            self._preconditions.check({name: np.array([x], np.int64) for name, x in ids.items() if x})

    def _scorable(self, ids: list[int]) -> list[int]:
        if self.vocabulary.size > (size := self.manifest.vocab_size) <= max(ids[1:], default=0):
            raise InputError(f"the model predicts ids 0 to {size - 1} only, so {max(ids[1:])} has no probability")
        return ids

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.tokenizer)

    @cached_property
    def chat(self) -> ChatEncoder:
        file = self.bundle.file("chat.json")
        return ChatEncoder(json.loads(file.read_bytes()) if file else None, self.vocabulary)

    def _grammar(self, params: SamplingParams, opens_text: bool) -> Grammar:
        with self._grammars_lock:  # A large vocabulary takes seconds to spell.
            grammars = self._grammars
        return grammars.compile(params.json_schema, params.regex, opens_text)

    @cached_property
    def _grammars(self) -> Grammars:
        if self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so its output cannot follow a json_schema or regex")
        return Grammars(self.spelling, self.manifest.vocab_size, self._eos_ids)

    def prompt_ids(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        """An encoder-decoder's prompt is its source."""
        vocabulary = self._sources if self.manifest.kind == "encoder_decoder" else self.vocabulary
        return vocabulary.ids(prompt, add_special_tokens)

    def settings(self, max_tokens: int | None, options: Mapping[str, Any]) -> SamplingParams:
        """A caller's options over the model's own."""
        return SamplingParams.of(max_tokens, options, self.defaults)

    def request(self, prompt: Any, params: SamplingParams, add_special_tokens: bool = True) -> Request:
        self.require_generator()
        if params.n > 1:
            raise InputError("this call gives one result; for n of them use generate_batch([prompt], n=...)")
        return self.requests([self.prompt_ids(prompt, add_special_tokens)], params)[0]

    def requests(self, prompts: Iterable[list[int]], params: SamplingParams) -> list[Request]:
        """`n` for each prompt, which `prompt_ids` has checked. Submit them together. It never waits for a step."""
        self._check(params)
        limit, requests = self.vocabulary.max_length, list[Request]()
        eos_ids = frozenset(() if params.ignore_eos and not params.constrained else self._eos_ids)
        grammar = cache(partial(self._grammar, params))
        for prompt in prompts:
            source, ids, context = None, prompt, prompt
            if self.manifest.kind == "encoder_decoder":
                source, ids, context = prompt, [self._start_id], []
            self._admit([], source, self._scorable(ids) if params.echo and params.logprobs is not None else ids)
            if len(ids) == limit and params.max_tokens:
                message = f"the prompt fills this bundle's limit of {limit} tokens; shorten it to generate"
                raise ContextLengthError(message, limit)
            room = min(params.room(len(ids)), limit - len(ids))
            if params.constrained and context and self.spelling.ends_word(context[-1]):
                context = []  # The space after the prompt is no part of the value.
            cleans = params.clean_up_tokenization_spaces
            stream = (
                partial(TextStream, self.tokenizer, context, params.stop, cleans) if self.tokenizer and room else None
            )
            first, *others = group = [
                Request(ids, source, params, room, eos_ids, stream, banned=self._banned, rank=rank)
                for rank in range(params.n)
            ]
            for request in group if self._checked else ():
                request.admit = partial(self._admit, ids, source)
            for request in group if params.constrained else ():
                request.grammar = grammar(self.spelling.opens_text(context)).copy()
            if params.num_beams > 1:
                first.runners_up = others
                for other in others:
                    other.leader = first
            elif others and not first.scores:
                share_prefixes(group)
            requests += group
        if requests and requests[0].scores and params.num_beams == 1:
            share_prefixes(requests)
        return requests

    def _check(self, params: SamplingParams) -> None:
        self.require_generator()
        if params.stop and self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so stop strings cannot be matched")
        params.check_ids(self.manifest.vocab_size)
        if params.num_beams > self.max_slots:
            raise InputError(
                f"num_beams is {params.num_beams}, but there is room for {self.max_slots} sequences; "
                "use fewer, or load with more state_bytes"
            )
        if params.echo and (self.manifest.kind == "encoder_decoder" or params.num_beams > 1):
            raise InputError("echo goes with neither an encoder-decoder nor beam search")

    def _source_ids(self, source: Any) -> list[int] | None:
        self.require_generator()
        if (source is None) == (self.manifest.kind == "encoder_decoder"):
            raise InputError("pass source= for an encoder-decoder, and only for one")
        return None if source is None else self._sources.ids(source)
