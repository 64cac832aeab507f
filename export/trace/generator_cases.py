"""What the gate and calibration feed a model that generates."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from mdha.runtime.parity.cases import Case, Row
from mdha.runtime.text.tokenizer import Vocabulary

from ..verification.corpus import Corpus, read_sequences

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


class GeneratorCases:
    """`sources` is an encoder-decoder's. With `last_only` each scored position costs a pass, so fewer are scored."""

    def __init__(
        self,
        targets: Vocabulary,
        sources: Vocabulary | None,
        max_chunk: int,
        last_only: bool,
        is_padding: Callable[[int, bool], bool] | None,
    ) -> None:
        self._targets, self._sources, self._chunk, self._last_only = targets, sources, max_chunk, last_only
        self._length, self._is_padding = targets.max_length, is_padding

    def gate(self) -> list[Case]:
        corpus = Corpus(self._targets, "gate")
        sources = Corpus(self._sources, "gate") if self._sources else None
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
                    tokens[0] = (0, self._targets.size - 1)[index % 2]
                size = {"one token": 1, "maximum length": self._length}.get(name, 3 + 7 * index)
                source = sources.take(min(size, self._length)) if sources else None
                case.rows.append(self._row(tokens, chunks, source, score_all=name != "maximum length"))
        return cases

    def from_file(self, path: Path) -> list[Case]:
        smaller = min(self._targets, self._sources or self._targets, key=lambda vocabulary: vocabulary.size)
        return self._plain_cases(read_sequences(path, smaller, min(self._length, 512)))

    def calibration(self, path: Path | None) -> list[Case]:
        corpus, length = Corpus(self._targets, "calibration"), min(self._length, 512)
        text = (
            self.from_file(path)
            if path
            else self._plain_cases([corpus.take(length) for _ in range(min(64, 4096 // length))])
        )
        # First tokens and special ones have activations of their own, which running text hardly shows.
        added = self._targets.tokenizer.get_added_tokens_decoder() if self._targets.tokenizer else {}
        special = [token for token in sorted(added) if token < self._targets.size][:16]
        firsts = special * 2 + np.random.default_rng(0).integers(self._targets.size, size=24).tolist()
        starts = self._plain_cases([[first, *corpus.take(min(length, 8) - 1)] for first in firsts])
        return [*text, Case("starts", [case.rows[0] for case in starts])]

    def _plain_cases(self, sequences: list[list[int]]) -> list[Case]:
        cases = []
        for number, tokens in enumerate(sequences, 1):
            source = [token % self._sources.size for token in tokens] if self._sources else None
            last_steps = min(4, len(tokens) - 1)
            chunks = self._chunks(len(tokens) - last_steps) + [1] * last_steps
            cases.append(Case(f"input {number}", [self._row(tokens + tokens[:1], chunks, source, score_all=True)]))
        return cases

    def _chunks(self, length: int) -> list[int]:
        return [min(self._chunk, length - start) for start in range(0, length, self._chunk)]

    def _row(self, tokens: list[int], chunks: list[int], source: list[int] | None, score_all: bool) -> Row:
        length = len(tokens) - 1
        ends = np.cumsum(chunks)
        # In a long row, the tokens on both sides of each cut, where state is handed over.
        edges = sorted({int(p) for end in ends for p in (end - 2, end - 1, end, end + 1) if 0 <= p < length} | {0})
        traced = list(range(length)) if length <= 64 else edges
        scored = list(range(length)) if score_all else edges
        if self._last_only and length > 64:
            scored = scored[::-16][::-1] if score_all else scored[-2:]
        return Row(self._unpadded(tokens, False), chunks, scored, traced, source and self._unpadded(source, True))

    def _unpadded(self, tokens: list[int], source: bool) -> list[int]:
        """A first token that the model masks would leave its attention no key, so it moves to second place."""
        if self._is_padding is None or not self._is_padding(tokens[0], source):
            return tokens
        size = (self._sources if source and self._sources else self._targets).size
        first = next((token for token in range(size) if not self._is_padding(token, source)), tokens[0])
        return [first, *tokens[:-1]]
