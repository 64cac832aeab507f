"""What the model computes for one token, or for one pair of tokens, as a graph of terms.

Each channel of each term has a number, its cell. A tensor of cells stands for a tensor of the model with its
time axes cut to one token. So whatever only moves values (views, splits, `repeat_kv`) is just done to the
cells, however the code spells it, and leaves nothing in the graph.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

Cells = Tensor
Places = tuple[Tensor, ...]
"""The positions along each time axis, shaped to broadcast against each other."""


@dataclass(eq=False)
class Term:
    kind: str
    args: list[Cells]
    dtype: torch.dtype
    data: dict[str, Any] = field(default_factory=dict)
    compute: Callable[..., Tensor] | None = None
    """From its arguments' values, which may have any leading axes."""
    axes: int = 0
    """How many time axes it varies along."""
    dynamic: bool = False
    """Whether it depends on the tokens, and not only on their positions."""
    scored: bool = False
    """Whether it is made of attention scores that have not met the values yet."""
    refusal: str = ""
    """Set if it holds later tokens' values: why the logits must not depend on it."""
    node: Node | None = None
    base: int = 0
    width: int = 0

    @property
    def cells(self) -> Cells:
        return torch.arange(self.base, self.base + self.width)


def content(x: Tensor) -> Hashable:
    data = torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()).reshape(-1).view(torch.uint8).numpy()
    return tuple(x.shape), x.dtype, hashlib.blake2b(data.data, digest_size=16).digest()


def distinct(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where each different row first stands, in that order, and which of these each row is."""
    _, kinds = rows.unique(dim=0, return_inverse=True) if rows.dim() > 1 else rows.unique(return_inverse=True)
    firsts = torch.full((int(kinds.max()) + 1,), len(rows)).scatter_reduce(0, kinds, torch.arange(len(rows)), "amin")
    firsts, order = firsts.sort()
    return firsts, order.argsort()[kinds]


class Terms:
    """`limit` is the longest sequence. What depends on positions alone is computed at once, as a table."""

    def __init__(self, limit: int) -> None:
        self.limit, self.all = limit, list[Term]()
        self.node: Node | None = None
        self.rolled = False
        """Whether any term holds what a roll brought to the front."""
        self._bases = torch.zeros(0, dtype=torch.int64)
        self._known: dict[Hashable, Term] = {}

    def add(self, term: Term, shape: Sequence[int], key: Hashable = None) -> Cells:
        """With a `key`, a term of the same kind, arguments and key is made only once."""
        owners = [owner for cells in term.args for owner in self.owners(cells)]
        term.axes = term.axes or max((owner.axes for owner in owners), default=0)
        term.dynamic = term.dynamic or any(owner.dynamic for owner in owners)
        term.scored = term.scored or (term.axes == 2 and any(owner.scored for owner in owners))
        if term.compute is not None and not term.dynamic and term.axes < 2:
            places = (torch.arange(self.limit if term.axes else 1),)
            values = term.compute(*(self.values(x, places).expand(len(places[0]), *x.shape) for x in term.args))
            return self.table(values.reshape(len(values), *shape))
        key = key and (term.kind, term.dtype, key, *map(content, term.args))
        if key not in self._known:
            last = self.all[-1] if self.all else None
            term.base, term.width = last.base + last.width if last else 0, torch.Size(shape).numel()
            term.node = self.node
            self.all.append(term)
            self._bases = torch.cat([self._bases, torch.tensor([term.base])])
        return (self._known.setdefault(key, term) if key else term).cells.reshape(tuple(shape))

    def constant(self, values: Tensor | float, dtype: torch.dtype | None = None) -> Cells:
        values = torch.as_tensor(values, dtype=dtype).detach()
        flat = values.reshape(-1)
        if len(flat) > 1 and bool((flat == flat[0]).all()):
            return self.constant(flat[0]).expand(values.shape)
        return self._stored("constant", flat, values.shape, 0)

    def table(self, rows: Tensor) -> Cells:
        """[positions, ...]."""
        if bool((rows == rows[0]).all()):
            return self.constant(rows[0])
        return self._stored("table", rows.reshape(len(rows), -1), rows.shape[1:], 1)

    def grid(self, values: Tensor) -> Cells:
        """[positions, positions, ...]."""
        return self._stored("grid", values.reshape(*values.shape[:2], -1), values.shape[2:], 2)

    def positions(self) -> Cells:
        return self.table(torch.arange(self.limit))

    def _stored(self, kind: str, values: Tensor, shape: Sequence[int], axes: int) -> Cells:
        if values.is_complex():
            parts = self._stored(kind, torch.view_as_real(values.resolve_conj()).flatten(-2), (*shape, 2), axes)
            return torch.view_as_complex(parts.double())
        return self.add(Term(kind, [], values.dtype, {"values": values}, axes=axes), shape, content(values))

    def along(self, cells: Cells, axis: int) -> Cells:
        """One token's values, as those of a pair of tokens that vary along this one of its two axes."""
        return self._wrapped("along", cells, axis=axis)

    def swapped(self, cells: Cells) -> Cells:
        return self._wrapped("swapped", cells)

    def _wrapped(self, kind: str, cells: Cells, **data: int) -> Cells:
        result = cells.flatten().clone()
        for term, at, local in self.split(cells):
            if term.axes:
                used, order = local.unique(return_inverse=True)
                wrapper = Term(kind, [term.base + used], term.dtype, data, axes=2)
                result[at] = self.add(wrapper, used.shape, (kind, *data.values()))[order]
        return result.reshape(cells.shape)

    def split(self, cells: Cells) -> Iterator[tuple[Term, Tensor, Tensor]]:
        """Each term among the flattened cells, where its cells stand, and which of its channels they are."""
        cells = (torch.view_as_real(cells).long() if cells.is_complex() else cells).flatten().contiguous()
        first, last = (torch.searchsorted(self._bases, torch.stack(cells.aminmax()), right=True) - 1).tolist()
        if first == last:
            yield self.all[first], torch.arange(len(cells)), cells - self.all[first].base
            return
        owners = torch.searchsorted(self._bases, cells, right=True) - 1
        for index in owners.unique().tolist():
            at = (owners == index).nonzero()[:, 0]
            yield self.all[index], at, cells[at] - self.all[index].base

    def owners(self, cells: Cells) -> list[Term]:
        return [term for term, _, _ in self.split(cells)]

    def only(self, cells: Cells) -> Term | None:
        owners = self.owners(cells)
        return owners[0] if len(owners) == 1 else None

    def is_dynamic(self, cells: Cells) -> bool:
        return any(term.dynamic for term in self.owners(cells))

    def operands(self, cells: Cells, kind: str) -> list[Cells] | None:
        """If all the cells come from elementwise terms of this kind, what each was computed from."""
        parts = list(self.split(cells))
        if any(term.kind != kind for term, _, _ in parts):
            return None
        found = [torch.empty(cells.numel(), dtype=torch.int64) for _ in parts[0][0].args]
        for term, at, local in parts:
            for result, argument in zip(found, term.args, strict=True):
                result[at] = argument[local]
        return [x.reshape(cells.shape) for x in found]

    def fixed(self, cells: Cells) -> Tensor | None:
        """The values, if they are constants."""
        return None if any(term.axes for term in self.owners(cells)) else self.values(cells, ())

    def number(self, cells: Cells) -> float | None:
        """The value, if all are the same constant."""
        values = self.fixed(cells)
        return None if values is None or not bool((values == values.flatten()[0]).all()) else values.flatten()[0].item()

    def values(self, cells: Cells, places: Places, memo: dict[Any, Tensor] | None = None) -> Tensor:
        """Of cells that do not depend on the tokens. Leading axes, if any, broadcast against `places`."""
        memo = {} if memo is None else memo
        parts = [(at, self._evaluated(term, places, memo)[..., local]) for term, at, local in self.split(cells)]
        flat = parts[0][1]
        if len(parts) > 1:
            leading = torch.broadcast_shapes(*(values.shape[:-1] for _, values in parts))
            flat = torch.cat([values.expand(*leading, -1) for _, values in parts], -1)
            flat = flat[..., torch.cat([at for at, _ in parts]).argsort()]
        return flat.reshape((*flat.shape[:-1], *cells.shape))

    def _evaluated(self, term: Term, places: Places, memo: dict[Any, Tensor]) -> Tensor:
        key = (term, *map(id, places))
        if key in memo:
            return memo[key]
        if "values" in term.data:
            result = term.data["values"][places[: term.axes]]
        elif term.kind in ("along", "swapped"):
            chosen = (places[term.data["axis"]],) if term.kind == "along" else places[::-1]
            result = self.values(term.args[0], chosen, memo)
        else:
            assert term.compute is not None
            given = [self.values(x, places, memo) for x in term.args]
            leading = torch.broadcast_shapes(
                *(v.shape[: v.dim() - x.dim()] for v, x in zip(given, term.args, strict=True))
            )
            result = term.compute(*(v.expand(*leading, *x.shape) for v, x in zip(given, term.args, strict=True)))
            result = result.reshape(*leading, -1)
        memo[key] = result
        return result

    def ancestors(self, cells: Sequence[Cells], through: Callable[[Term], bool] = lambda term: True) -> list[Term]:
        """The terms of `cells` and those that they are made of, in the order of computation."""
        found, waiting = set[Term](), list(cells)
        while waiting:
            for term in self.owners(waiting.pop()):
                if term not in found:
                    found.add(term)
                    waiting += term.args if through(term) else []
        return sorted(found, key=lambda term: term.base)
