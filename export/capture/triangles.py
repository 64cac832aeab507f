"""Tracing masks that are filled at `triu_indices` or `tril_indices`, whose sizes torch would fix."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class _Indices:
    """Stands for where `mask` is true, or for one `part` of that: 0 is the rows, and 1 the columns.

    Writing one number there becomes a `masked_fill`. Any other use gets the `plain` tensor.
    """

    def __init__(self, mask: Tensor, plain: Callable[[], Tensor], part: int | None = None) -> None:
        self.mask, self._plain, self.part = mask, plain, part

    def tensor(self) -> Tensor:
        return self._plain() if self.part is None else self._plain()[self.part]

    def __getitem__(self, item: Any) -> Any:
        row = item[0] if isinstance(item, tuple) and item[1:] == (slice(None),) else item
        return self.unbind()[row] if self.part is None and isinstance(row, int) else self.tensor()[item]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        if self.part is not None or dim:
            return self.tensor().unbind(dim)
        return _Indices(self.mask, self._plain, 0), _Indices(self.mask, self._plain, 1)

    def to(self, *_: Any, **__: Any) -> "_Indices":
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__setitem__", "index_put", "index_put_") and len(args) == 3 and not kwargs:
            x = args[0].clone() if name == "index_put" else args[0]
            if _filled(x, args[1], args[2]):
                return x
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _filled(x: Tensor, items: Any, value: Any) -> bool:
    """Does `x[..., rows, columns] = value` if that is what the items are."""
    if not isinstance(items, tuple | list) or len(items) < 2 or (isinstance(value, Tensor) and value.dim()):
        return False
    *leading, first, second = items
    paired = isinstance(first, _Indices) and isinstance(second, _Indices) and first.mask is second.mask
    if (
        not paired
        or {first.part, second.part} != {0, 1}
        or not all(isinstance(i, slice | int) or i is ... for i in leading)
    ):
        return False
    mask = first.mask.T if first.part else first.mask
    trailing = 0 if any(item is ... for item in leading) else x.dim() - len(items)
    part = x[(*leading, slice(mask.shape[0]), slice(mask.shape[1]))]
    part.masked_fill_(mask[(..., *[None] * trailing)], value)
    return True


def _indices(
    plain: Callable[..., Tensor], cut: Callable[..., Tensor], row: Any, col: Any, offset: Any = 0, **options: Any
) -> Any:
    whole = partial(plain, row, col, offset, **options)
    if not any(isinstance(size, torch.SymInt) for size in (row, col)):
        return whole()
    return _Indices(cut(torch.ones(row, col, dtype=torch.bool), offset), whole)


def symbolic_triangles() -> AbstractContextManager[Any]:
    return patch.multiple(
        torch,
        triu_indices=partial(_indices, torch.triu_indices, torch.triu),
        tril_indices=partial(_indices, torch.tril_indices, torch.tril),
    )
