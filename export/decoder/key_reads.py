"""What attention in standard operators reads of each key's token, and so what its KV cache must hold."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .integers import to_bytes
from .ir import Cells, Term, Terms, distinct

REDUCTIONS = ("mixture", "sum of keys", "amax of keys", "logsumexp of keys")
"""The terms that take each query's pairs to one result. A mixture is the product of weights with V."""


@dataclass
class KeyReads:
    keys: list[Cells] = field(default_factory=list)
    """K of each query-key product, [heads, size]."""
    values: list[Cells] = field(default_factory=list)
    """Whatever else, such as a padding flag or a gate. Each is flat, and of one term."""


def key_reads(terms: Terms, reduction: Term) -> KeyReads:
    found, seen = KeyReads(), set[tuple[Term, bool]]()
    waiting = [(term, False) for term in terms.owners(reduction.args[0])]
    while waiting:
        term, swapped = entry = waiting.pop()
        if entry in seen or not term.dynamic or term.axes < 2:
            continue
        seen.add(entry)
        if term.kind == "scores":
            keys = term.args[not swapped]
            found.keys.append(keys[grouped(keys)[0]])
        elif term.kind != "along":
            args = term.args[:1] if term.kind == "weights" else term.args
            waiting += [(x, swapped != (term.kind == "swapped")) for cells in args for x in terms.owners(cells)]
        elif term.data["axis"] != swapped:
            found.values += _cached(terms, term.args[0])
    return found


def _cached(terms: Terms, cells: Cells) -> list[Cells]:
    found: list[Cells] = []
    for term, _, local in terms.split(cells):
        if term.dynamic and made_of_flags(terms, term):
            found += [x for arg in term.args for x in _cached(terms, arg)]
        elif term.dynamic:
            found.append(term.base + local.unique())
    return found


def made_of_flags(terms: Terms, term: Term) -> bool:
    """Then the booleans are cached in its place, since a mask's -inf or -1e9 would not survive fp16."""
    return "elementwise" in term.data and flags_of(terms, term.args) is not None


def flags_of(terms: Terms, cells: list[Cells]) -> set[int] | None:
    """The first true-or-false cells through which these depend on the token. None if they do in another way too."""
    found: set[int] = set()
    for term, _, local in terms.split(torch.cat([x.flatten() for x in cells])):
        if term.dynamic:
            inner = flags_of(terms, [x[local] for x in term.args]) if "elementwise" in term.data else None
            if inner is None and term.dtype != torch.bool:
                return None
            found |= set((term.base + local).tolist()) if inner is None else inner
    return found


def as_one_head(terms: Terms, cells: Cells) -> Cells:
    """One of `KeyReads.values` as the cache holds it, [1, size]."""
    dtype = terms.owners(cells)[0].dtype
    return (cells if dtype.is_floating_point else to_bytes(terms, cells, dtype)).reshape(1, -1)


def grouped(rows: Cells) -> tuple[Tensor, Tensor]:
    """The heads that the cache holds, and an order of all heads that brings those together which share one (GQA)."""
    firsts, groups = distinct(rows)
    if bool((groups.bincount() != len(rows) // len(firsts)).any()):
        firsts = groups = torch.arange(len(rows))
    return firsts, groups.argsort(stable=True)
