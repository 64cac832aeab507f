"""The ids and lengths that a program treats apart, which running text hardly has."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mdha.runtime.text.tokenizer import Vocabulary

RARE = "rare ids"
"""How the names of such cases start."""
_MOST_SPECIAL, _MOST_NAMED = 512, 96


@dataclass
class Edges:
    named: list[int] = field(default_factory=list)
    """The whole numbers in the program, the likeliest to be ids first. It may treat each as a case of its own."""
    outlying: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """At which the code may do something else."""
    positions: list[int] = field(default_factory=list)
    """At which a window is full."""
    budget: int = 512
    """How many tokens one kind of case may take."""

    def has_every_id(self, vocabulary: Vocabulary) -> bool:
        return vocabulary.size <= self.budget

    def named_ids(self, vocabulary: Vocabulary) -> list[int]:
        return _within(self.named, vocabulary)[:_MOST_NAMED]

    def rare_ids(self, vocabulary: Vocabulary) -> list[int]:
        """The outlying ids, the lowest and highest, the named ones with their neighbours, and the special ones."""
        near = (token + step for token in self.named_ids(vocabulary) for step in (0, -1, 1))
        ends = [*range(4), *range(vocabulary.size - 4, vocabulary.size)]
        return _within([*self.outlying, *ends, *near, *special_ids(vocabulary)], vocabulary)


def special_ids(vocabulary: Vocabulary) -> list[int]:
    """Of very many, which are then mostly reserved, those at both ends."""
    added = sorted(vocabulary.tokenizer.get_added_tokens_decoder()) if vocabulary.tokenizer else []
    return _within([*added[: _MOST_SPECIAL // 2], *added[-_MOST_SPECIAL // 2 :]], vocabulary)


def _within(ids: Iterable[int], vocabulary: Vocabulary) -> list[int]:
    return [token for token in dict.fromkeys(ids) if 0 <= token < vocabulary.size]
