"""From prompts and options to checked requests. Text and ids never wait for a step here."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mdha.errors import InputError

from ..bundle.files import Bundle
from ..inputs.arrays import checked
from ..inputs.preconditions import Preconditions
from ..inputs.sources import Features, Source, ids_of
from ..text.chat_prompt import ChatEncoder
from ..text.detokenizer import TextStream
from ..text.grammar import Grammar, Grammars
from ..text.spelling import Spelling
from ..text.tokenizer import ContextLengthError, Vocabulary
from .request import Request
from .sampler import ids_without_text
from .settings import SamplingParams
from .sharing import share_prefixes

Prompt = list[int] | tuple[Features, list[int] | None]
_BEGUN = "decoder_input_ids"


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
        stored = bundle.file("chat.json")
        self.chat_settings: dict[str, Any] | None = json.loads(stored.read_bytes()) if stored else None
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

    def _admit(self, before: list[int], source: Source | None, tokens: list[int]) -> None:
        """Raises where the source module would, on the whole sequence."""
        if self._checked:
            ids = {"tokens": before + self.vocabulary.ids(tokens), "source": ids_of(source)}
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
        return ChatEncoder(self.chat_settings, self.vocabulary)

    def _grammar(self, params: SamplingParams, opens_text: bool) -> Grammar:
        with self._grammars_lock:  # A large vocabulary takes seconds to spell.
            grammars = self._grammars
        return grammars.compile(params.json_schema, params.regex, opens_text)

    @cached_property
    def _grammars(self) -> Grammars:
        if self.tokenizer is None:
            raise InputError("this bundle has no tokenizer, so its output cannot follow a json_schema or regex")
        return Grammars(self.spelling, self.manifest.vocab_size, self._eos_ids)

    def prompt_ids(self, prompt: Any) -> list[int]:
        """An encoder-decoder's prompt is its source."""
        if self.manifest.takes_features:
            raise self._no_features()
        vocabulary = self._sources if self.manifest.kind == "encoder_decoder" else self.vocabulary
        return vocabulary.ids(prompt)

    def prompt(self, given: Any) -> Prompt:
        """The same, or for a source that is no text its tensors, and any `decoder_input_ids` that begin the target."""
        if not self.manifest.takes_features:
            return self.prompt_ids(given)
        if not isinstance(given, Mapping) or (begun := given.get(_BEGUN)) is None:
            return self._features(given), None
        source = self._features({name: x for name, x in given.items() if name != _BEGUN})
        return source, self.vocabulary.ids(begun[0] if np.ndim(begun) == 2 and len(begun) == 1 else begun, False)

    def _features(self, given: Any) -> Features:
        """The batch axis may be left out."""
        if isinstance(given, Features):
            return given
        if not isinstance(given, Mapping):
            raise self._no_features()
        ranks = {spec.name: len(spec.shape) for spec in self.manifest.graphs["encoder"].inputs}
        given = {
            name: np.asarray(x)[None] if getattr(x, "ndim", -2) + 1 == ranks.get(name) else x
            for name, x in given.items()
        }
        arrays = checked(self.manifest, given, "encoder")
        if not all(np.isfinite(x).all() for x in arrays.values()):
            raise InputError("the source holds NaN or infinity")
        return Features({name: x.copy() for name, x in arrays.items()})

    def _no_features(self) -> InputError:
        names = ", ".join(f'"{spec.name}": array' for spec in self.manifest.graphs["encoder"].inputs)
        return InputError(
            f"this model's source is no text; give {{{names}}} in Python, or --features on the command line"
        )

    def _opening(self, source: Source) -> list[int]:
        ids = [self._start_id]
        for choices in self.manifest.text.opening if self.manifest.text else ():
            ids.append(self._likeliest(ids, source, choices) if choices[1:] else choices[0])
        return ids

    @abstractmethod
    def _likeliest(self, before: list[int], source: Source, ids: list[int]) -> int:
        """Which of `ids` the model would give next. This alone waits for a step."""

    def settings(self, max_tokens: int | None, options: Mapping[str, Any]) -> SamplingParams:
        """A caller's options over the model's own."""
        return SamplingParams.of(max_tokens, options, self.defaults)

    def request(self, prompt: Any, params: SamplingParams) -> Request:
        self.require_generator()
        if params.n > 1:
            raise InputError("this call gives one result; for n of them use generate_batch([prompt], n=...)")
        return self.requests([self.prompt(prompt)], params)[0]

    def requests(self, prompts: Iterable[Prompt], params: SamplingParams, shown: Collection[int] = ()) -> list[Request]:
        """`n` for each prompt, which `prompt` has checked. Submit them together.

        Their text has the special tokens in `shown`.
        """
        self._check(params)
        limit, requests = self.vocabulary.max_length, list[Request]()
        eos_ids = frozenset(() if params.ignore_eos and not params.constrained else self._eos_ids)
        eos_ids |= set(params.stop_token_ids)
        grammar = cache(partial(self._grammar, params))
        for prompt in prompts:
            source: Source | None
            context: list[int]
            if isinstance(prompt, tuple):
                source, ids, context = prompt[0], prompt[1] or self._opening(prompt[0]), []
            elif self.manifest.kind == "encoder_decoder":
                source, ids, context = prompt, [self._start_id], []
            else:
                source, ids, context = None, prompt, prompt
            self._admit([], source, self._scorable(ids) if params.echo and params.logprobs is not None else ids)
            if len(ids) == limit and params.max_tokens:
                message = f"the prompt fills this bundle's limit of {limit} tokens; shorten it to generate"
                raise ContextLengthError(message, limit)
            room = min(params.room(len(ids)), limit - len(ids))
            if params.constrained and context and self.spelling.ends_word(context[-1]):
                context = []  # The space after the prompt is no part of the value.
            cleans = params.clean_up_tokenization_spaces
            stream = (
                partial(TextStream, self.tokenizer, context, params.stop, cleans, shown)
                if self.tokenizer and room
                else None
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

    def _source(self, source: Any) -> Source | None:
        self.require_generator()
        if (source is None) == (self.manifest.kind == "encoder_decoder"):
            raise InputError("pass source= for an encoder-decoder, and only for one")
        if source is None:
            return None
        return self._features(source) if self.manifest.takes_features else self._sources.ids(source)
