"""What the gate and calibration feed a model that generates."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mdha.errors import InputError
from mdha.runtime.parity.cases import Case, Row
from mdha.runtime.text.tokenizer import Vocabulary

from .corpus import Corpus, read_sequences
from .edges import RARE, Edges, special_ids

# Tokens per step for each row. Short cases come first, as they locate a fault most exactly.
_SCHEDULES = {
    "chunks": [[3, 1, 2, 1, 1, 9, 4, 1, 2]],
    "one token": [[1]],
    "prefill": [[37]],
    "decode": [[2] + [1] * 48],
    "ragged batch": [
        [1, 5, 1, 1, 0, 1, 1],
        [2, 1, 1, 0, 4, 1, 0],
        [9, 0, 1, 1, 2, 1, 1],
        [0, 3, 1, 0, 1, 1, 1],
    ],
}


Accepts = Callable[[list[int], list[int] | None], bool]
"""Whether the model takes these tokens, with this source."""
_ROWS, _SAVED_RARE, _ALONE = 4, 32, 16


@dataclass
class GeneratorCases:
    targets: Vocabulary
    sources: Vocabulary | None
    """An encoder-decoder's."""
    max_chunk: int
    last_only: bool
    """Each scored position then costs a pass, so fewer are scored."""
    edges: Edges
    accepts: Accepts
    example: tuple[list[int], list[int] | None]
    """A short row that the model takes, with its source."""

    start: int | None = None
    """The id that an encoder-decoder's every target starts with."""

    def __post_init__(self) -> None:
        self._length = self.targets.max_length
        self.refused: list[tuple[list[int], list[int] | None]] = []
        """What had to be mended in the cases so far."""

    @cached_property
    def _prose(self) -> Corpus:
        return Corpus(self.sources or self.targets, "gate")

    def gate(self) -> list[Case]:
        corpus = Corpus(self.targets, "gate")
        sources = Corpus(self.sources, "gate") if self.sources else None
        last_steps = min(3, self._length - 1)
        schedules = _SCHEDULES | {
            "text": [self._chunks(min(self._length, 256))] * 3,
            "maximum length": [self._chunks(self._length - last_steps) + [1] * last_steps],
        }
        cases = []
        for name, schedule in schedules.items():
            cases.append(case := Case(name))
            for index, wanted in enumerate(schedule):
                chunks = np.diff(np.minimum(np.cumsum([0, *wanted]), self._length)).tolist()
                tokens = corpus.take(sum(chunks) + 1)
                if name == "ragged batch":
                    tokens[0] = (0, self.targets.size - 1)[index % 2]
                else:
                    tokens = self._opened(tokens)
                size = {"one token": 1, "maximum length": self._length}.get(name, 3 + 7 * index)
                source = sources.take(min(size, self._length)) if sources else None
                case.rows.append(self._row(tokens, chunks, source, score_all=name != "maximum length"))
        return [*cases, *self._rare(corpus), *self._alone(corpus), *self._edge_lengths(corpus)]

    def _rare(self, corpus: Corpus) -> list[Case]:
        """Rare ids amid running text, and every id of a small vocabulary. The bundle keeps the first few."""
        rare = self.edges.rare_ids(self.targets)
        cases = self._batches(RARE, self._amid(corpus, rare[:_SAVED_RARE]), private=False)
        if not self.edges.has_every_id(self.targets):
            return cases + self._batches("more rare ids", self._amid(corpus, rare[_SAVED_RARE:]))
        return cases + self._batches("every id", self._every_id(1))

    def _amid(self, corpus: Corpus, ids: list[int]) -> list[list[int]]:
        return list(map(self._opened, self._pieces([token for rare in ids for token in (*corpus.take(3), rare)], 64)))

    def _opened(self, tokens: list[int]) -> list[int]:
        """Starting as the model's every sequence does. Without the marks that it was trained on, a model's own fp32
        logits can be off by more than the gate allows, as BART's are."""
        marks = [*[self.start or 0] * (self.start is not None), *_marks(self.targets)[0]][:3]
        return marks + tokens[len(marks) :] if len(tokens) > len(marks) + 1 else tokens

    def _every_id(self, seed: int) -> list[list[int]]:
        return self._pieces(np.random.default_rng(seed).permutation(self.targets.size).tolist(), 256)

    def _pieces(self, tokens: list[int], most: int) -> list[list[int]]:
        most = min(most, self._length)
        return [tokens[start : start + most] for start in range(0, len(tokens), most)]

    def alone(self, corpus: Corpus) -> list[list[int]]:
        """Each named id with no other beside it, as code that tests for several may take the first only."""
        named = self.edges.named_ids(self.targets)
        plain = [token for token in corpus.take(32) if token not in named][:3] or corpus.take(3)
        return [[*plain[:2], token, *plain[2:]][-self._length :] for token in named[:_ALONE]]

    def _alone(self, corpus: Corpus) -> list[Case]:
        return self._batches("named ids", self.alone(corpus))

    def edge_lengths(self) -> list[int]:
        """In their order, as far as the budget goes."""
        lengths, left = [], 2 * self.edges.budget
        for length in dict.fromkeys(self.edges.lengths):
            if 1 < length <= min(self._length, left):
                lengths.append(length)
                left -= max(length, 32)
        return lengths

    def _edge_lengths(self, corpus: Corpus) -> list[Case]:
        return self._batches("edge lengths", [corpus.take(n) for n in self.edge_lengths()], score_all=False)

    def _batches(self, name: str, rows: list[list[int]], private: bool = True, score_all: bool = True) -> list[Case]:
        cases, rare = list[Case](), self._source_ids()
        for start in range(0, len(rows), _ROWS):
            cases.append(case := Case(f"{name} {len(cases) + 1}".removesuffix(" 1"), private=private))
            cuts = [[*self._chunks(len(tokens) - 1), 1] for tokens in rows[start : start + _ROWS]]
            for index, (tokens, chunks) in enumerate(zip(rows[start:], cuts, strict=False), start):
                chunks += [0] * (max(map(len, cuts)) - len(chunks))
                source = self._source(rare[index :: len(rows)] or rare[:1]) if rare else None
                case.rows.append(self._row(tokens + tokens[:1], chunks, source, score_all))
        return cases

    def _source(self, ids: list[int]) -> list[int]:
        """Amid running text, where there is room."""
        gap = min(3, max(self._length - 2, 1) // len(ids) - 1)
        return [token for rare in ids[: self._length] for token in (*self._prose.take(max(gap, 0)), rare)]

    def _source_ids(self) -> list[int]:
        if self.sources is None:
            return []
        small = self.edges.has_every_id(self.sources)
        return list(range(self.sources.size))[::-1] if small else self.edges.rare_ids(self.sources)

    def from_file(self, path: Path) -> list[Case]:
        smaller = min(self.targets, self.sources or self.targets, key=lambda vocabulary: vocabulary.size)
        return self._plain_cases(read_sequences(path, smaller, min(self._length, 512)))

    def calibration(self, path: Path | None) -> list[Case]:
        corpus, length = Corpus(self.targets, "calibration"), min(self._length, 512)
        text = (
            self.from_file(path)
            if path
            else self._plain_cases([corpus.take(length) for _ in range(min(64, 4096 // length))])
        )
        # First tokens and rare ones have activations of their own, which running text hardly shows.
        firsts = special_ids(self.targets)[:16] * 2
        firsts += np.random.default_rng(0).integers(self.targets.size, size=24).tolist()
        starts = self._plain_cases([[first, *corpus.take(min(length, 8) - 1)] for first in firsts])
        small = self.edges.has_every_id(self.targets)
        rare = self._every_id(2) if small else self._amid(corpus, self.edges.rare_ids(self.targets))
        return [*text, Case("starts", [case.rows[0] for case in starts]), *self._batches(RARE, rare)]

    def _plain_cases(self, sequences: list[list[int]]) -> list[Case]:
        cases = []
        for number, tokens in enumerate(sequences, 1):
            source = [token % self.sources.size for token in tokens] if self.sources else None
            last_steps = min(4, len(tokens) - 1)
            chunks = self._chunks(len(tokens) - last_steps) + [1] * last_steps
            cases.append(Case(f"input {number}", [self._row(tokens + tokens[:1], chunks, source, score_all=True)]))
        return cases

    def _chunks(self, length: int) -> list[int]:
        return [min(self.max_chunk, length - start) for start in range(0, length, self.max_chunk)]

    def _row(self, tokens: list[int], chunks: list[int], source: list[int] | None, score_all: bool) -> Row:
        length = len(tokens) - 1
        ends = np.cumsum(chunks)
        # In a long row, the tokens on both sides of each cut, where state is handed over.
        edges = sorted({int(p) for end in ends for p in (end - 2, end - 1, end, end + 1) if 0 <= p < length} | {0})
        edges = sorted({*edges, *(p for at in self.edges.positions for p in (at - 1, at, at + 1) if p < length)})
        traced = list(range(length)) if length <= 64 else edges
        scored = list(range(length)) if score_all else edges
        if self.last_only and length > 64:
            scored = scored[::-16][::-1] if score_all else scored[-2:]
        fed, source = self.mended(tokens[:-1], source and self._framed(source))
        return Row(fed + tokens[-1:], chunks, scored, traced, source)

    def _framed(self, source: list[int]) -> list[int]:
        """Between the tokenizer's marks. One token stays one, as the graph must take that too."""
        before, after = _marks(self.sources) if self.sources and source[1:] else ([], [])
        return (before + source[: max(self._length - len(before + after), 0)] + after)[: self._length]

    def mended(self, tokens: list[int], source: list[int] | None) -> tuple[list[int], list[int] | None]:
        """As long a row that the model takes. What it does not take gives way to a neighbour, or to the example's."""
        if not tokens or self.accepts(tokens, source):
            return tokens, source
        self.refused.append((tokens, source))
        own, own_source = self.example
        if source and own_source:
            source = _mended(source, own_source, lambda ids: self.accepts(own, ids))
        return _mended(tokens, own, lambda ids: self.accepts(ids, source)), source


def _marks(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The ids that its tokenizer puts before and after every text."""
    if vocabulary.tokenizer is None:
        return [], []
    probe = vocabulary.tokenizer.encode("a")
    text = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    fits = text and max(probe.ids) < vocabulary.size
    return (probe.ids[: text[0]], probe.ids[text[-1] + 1 :]) if fits else ([], [])


def _mended(ids: list[int], example: list[int], accepts: Callable[[list[int]], bool]) -> list[int]:
    ids, good = list(ids), 0
    while not accepts(ids):
        at = good + bisect_left(range(good + 1, len(ids) + 1), True, key=lambda n: not accepts(ids[:n]))
        others = [*ids[at + 1 : at + 4], *ids[max(at - 3, 0) : at], example[min(at, len(example) - 1)], *example]
        if (token := next((x for x in others if accepts([*ids[:at], x])), None)) is None:
            raise InputError(
                f"the model's own checks refuse every sequence of {at + 1} ids that the gate could make; "
                "a generator must take each prefix of what it takes, so move that check out of forward"
            )
        ids[at], good = token, at + 1
    return ids
