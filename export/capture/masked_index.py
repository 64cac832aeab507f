"""Tracing code that picks tokens by their values, as a Python loop over experts does.

`x[mask]`, `nonzero` and `where(mask)` are traced as if they picked every row, and the mask is applied where results
are put back. Two marker operators enclose those rows. Between them only per-token rules apply, so no row can tell
which others were picked.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .places import Place, own_place

Picks = Literal["every row", "every row in vain", "no row"]
"""Code may skip work where a mask is empty. It changes nothing if the last two traces compute the same."""


def _marker(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def copied(rows: Tensor, mask: Tensor) -> Tensor:
        return rows.clone(memory_format=torch.contiguous_format)

    marker = torch.library.custom_op(f"mdha::{name}", copied, mutates_args=())
    marker.register_fake(copied)
    return marker


_picked, _placed = _marker("picked"), _marker("placed")


class _Index(NamedTuple):
    """Where a mask is true, along some of its axes."""

    mask: Tensor
    axes: tuple[int, ...]


@dataclass(eq=False)
class _Count:
    """How many rows a mask picks, of which code may only ask whether it is zero."""

    some: bool

    def __bool__(self) -> bool:
        return self.some

    def __gt__(self, other: Any) -> Any:
        return self.some if _is_zero(other) else NotImplemented

    def __eq__(self, other: Any) -> bool:
        return not self > other


class Selections(TorchFunctionMode):
    """`asked` gets the places where Python asks whether a mask is empty."""

    def __init__(self, picks: Picks, asked: set[Place]) -> None:
        super().__init__()
        self._asked = asked
        self._picks, self._tags = picks, dict[int, tuple[Tensor, _Index | _Count]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        x, *rest = args or [None]
        if isinstance(x, Tensor) and (found := self._dense(name, x, rest, kwargs)) is not NotImplemented:
            return found
        result, tag = func(*args, **kwargs), self._tag(x)
        whole = not rest and not kwargs and _is_mask(x)
        if name in ("any", "sum", "count_nonzero") and whole:
            self._tagged(result, _Count(self._picks != "no row"))
        elif isinstance(tag, _Count) and name in ("gt", "ne", "eq", "__eq__") and rest and _is_zero(rest[0]):
            self._tagged(result, _Count(tag.some != ("eq" in name)))
        elif isinstance(tag, _Count) and name in ("unbind", "__getitem__"):
            for part in tree_leaves(result):
                self._tagged(part, tag)
        elif isinstance(tag, _Index) and len(tag.axes) == 1 and name in ("squeeze", "flatten", "view", "reshape"):
            self._tagged(result, tag)
        return result

    def _dense(self, name: str, x: Tensor, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        tag = self._tag(x)
        if isinstance(tag, _Count) and name in ("__bool__", "item", "tolist"):
            if (place := own_place()) is not None and place.only_checks:
                return NotImplemented
            self._asked |= {place} if place else set()
            return [tag] * len(x) if x.dim() else tag.some if name == "__bool__" or x.dtype == torch.bool else tag
        if (name == "nonzero" or (name == "where" and not rest and not kwargs)) and _has_time(x):
            mask, axes = self._used(x), range(x.dim())
            grids = (torch.arange(x.shape[axis]) for axis in axes)
            parts = [self._taken(grid, _Index(mask, (axis,))) for axis, grid in enumerate(grids)]
            if name == "where" or kwargs.get("as_tuple"):
                return tuple(self._tagged(part, _Index(mask, (axis,))) for axis, part in enumerate(parts))
            return self._tagged(torch.stack(parts, 1), _Index(mask, tuple(axes)))
        if name == "bincount" and not rest and list(kwargs) == ["minlength"]:
            counts = (x[:, None] == torch.arange(kwargs["minlength"])).sum(0)
            return self._tagged(counts, _Count(self._picks != "no row"))
        if name in ("__getitem__", "__setitem__"):
            return self._subscript(x, list(rest[0]) if isinstance(rest[0], tuple) else rest[:1], *rest[1:])
        index = self._index(rest[1]) if len(rest) > 1 and _is_zero(rest[0]) and not kwargs else None
        if index and name == "index_select":
            return self._taken(x, index)
        if index and name in ("index_add", "index_add_"):
            added = self._put(x, index, rest[2], True)
            return x.copy_(added) if name.endswith("_") else added
        return NotImplemented

    def _subscript(self, x: Tensor, items: list[Any], *value: Any) -> Any:
        tag, wrapped = self._tag(x), not value and bool(items) and items[0] is None
        if isinstance(tag, _Index) and x.dim() == 2 and [type(item) for item in items] == [slice, int] and not value:
            column = _Index(tag.mask, (tag.axes[items[1]],))
            return self._tagged(x[:, items[1]], column) if items[0] == slice(None) else NotImplemented
        items = items[wrapped:]
        given = [index for index in map(self._index, items) if index]
        items, axes = items[len(given) :], tuple(axis for index in given for axis in index.axes)
        if not given or any(index.mask is not given[0].mask for index in given) or len(set(axes)) < len(axes):
            return NotImplemented
        index = _Index(given[0].mask, axes)
        if not value and not any(isinstance(item, Tensor | list) for item in items):
            rows = self._taken(x, index)[(slice(None), *items)]
            return rows[None] if wrapped else rows
        if not value or any(not isinstance(item, slice) or item != slice(None) for item in items):
            return NotImplemented
        x.copy_(self._put(x, index, torch.as_tensor(value[0], dtype=x.dtype), False))
        return None

    def _taken(self, x: Tensor, index: _Index) -> Tensor:
        (mask, axes), tail = index, x.shape[len(index.axes) :]
        if self._picks == "no row":
            return torch.zeros(0, *tail, dtype=x.dtype)
        x = _in_order(x, axes)[tuple(slice(None) if axis in axes else None for axis in range(mask.dim()))]
        return _picked(x.expand(*mask.shape, *tail).reshape(-1, *tail), mask)

    def _put(self, x: Tensor, index: _Index, rows: Tensor, add: bool) -> Tensor:
        (mask, axes), tail = index, x.shape[len(index.axes) :]
        if self._picks == "no row":
            return x
        rows = _placed(rows.expand(mask.numel(), *tail), mask).reshape(*mask.shape, *tail)
        parts = [(mask[(..., *[None] * len(tail))], rows)]
        for axis in reversed([axis for axis in range(mask.dim()) if axis not in axes]):
            parts = [pair for part in parts for pair in zip(*(y.unbind(axis) for y in part), strict=True)]
        x = _in_order(x, axes)
        for chosen, part in parts:
            x = x + torch.where(chosen, part, 0) if add else torch.where(chosen, part, x)
        return x.movedim(list(range(len(axes))), sorted(range(len(axes)), key=axes.__getitem__))

    def _index(self, x: Any) -> _Index | None:
        if isinstance(tag := self._tag(x), _Index):
            return tag if x.dim() == 1 else None
        return _Index(self._used(x), tuple(range(x.dim()))) if _is_mask(x) else None

    def _used(self, mask: Tensor) -> Tensor:
        return torch.zeros_like(mask, dtype=torch.bool) if self._picks == "every row in vain" else mask.bool().clone()

    def _tag(self, x: Any) -> _Index | _Count | None:
        return self._tags[id(x)][1] if id(x) in self._tags else None

    def _tagged(self, x: Tensor, tag: _Index | _Count) -> Tensor:
        self._tags[id(x)] = x, tag
        return x


def _in_order(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With its first axes, which stand for these of a mask, in the mask's order."""
    return x.movedim(sorted(range(len(axes)), key=axes.__getitem__), list(range(len(axes))))


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and _has_time(x)


def _has_time(x: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in x.shape)


def _is_zero(x: Any) -> bool:
    return isinstance(x, int) and x == 0
