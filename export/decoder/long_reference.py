"""Running a long forward pass without holding its masks and scores, which grow as the square of the length.

A tensor with two axes of that length is put off until something sums over the second. Then the same operators
compute it, a few places of the first axis, the queries, at a time.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
Result = TypeVar("Result")
Rows = Callable[[int, int], Tensor]
"""The tensor for so many queries from the first one given."""

_LONGEST_WHOLE, _PIECE = 4096, 2**22
_SAME_PLACES = {"_to_copy", "alias", "clone", "detach", "full_like", "masked_fill", "ones_like", "where", "zeros_like"}
_FUSED = "_scaled_dot_product_flash_attention_for_cpu"


def in_pieces(run: Callable[[], Result], length: int) -> Result:
    """`run()`. If it does something to such a tensor that needs all the queries, it is run again as it is."""
    if length > _LONGEST_WHOLE:
        try:
            with _ByQueries(length):
                return run()
        except _NeedsWhole:
            pass
    return run()


class _NeedsWhole(BaseException):
    """The user's own `except Exception` must not catch it."""


class _Pairs(Tensor):
    rows: Rows
    aliased = False

    @staticmethod
    def __new__(cls, rows: Rows, shape: Sequence[int]) -> "_Pairs":
        pairs: _Pairs = Tensor._make_wrapper_subclass(cls, shape, dtype=rows(0, 1).dtype)
        pairs.rows = rows
        return pairs

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _NeedsWhole


class _ByQueries(TorchDispatchMode):
    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, func.overloadpacket
        put_off = any(isinstance(x, _Pairs) for x in tree_leaves((args, kwargs)))
        if func._schema.is_mutable:
            return self._in_place(op.__name__, args, kwargs) if put_off else func(*args, **kwargs)
        if found := self._follows(op, args, kwargs) if put_off else self._begins(op, args, kwargs):
            result = _Pairs(*found)
            if func.is_view:
                result.aliased = args[0].aliased = True
            return result
        if put_off and (op is aten.bmm or (op.__name__ == _FUSED and not any(args[3:]))):
            return self._summed(func, args, kwargs)
        return func(*args, **kwargs)

    def _in_place(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        target = args[0]
        known = name.endswith("_") and isinstance(target, _Pairs) and not target.aliased
        if not known or not (found := self._follows(getattr(aten, name[:-1]), args, kwargs)):
            raise _NeedsWhole
        rows, dtype = found[0], target.dtype
        target.rows = lambda *at: rows(*at).to(dtype)
        return target

    def _begins(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Rows, Sequence[int]] | None:
        if op in (aten.ones, aten.zeros, aten.full) and list(args[0]).count(self._length) == 2:
            return lambda _, count: op(self._narrowed(args[0], count), *args[1:], **kwargs), args[0]
        if op is aten.bmm and args[0].shape[1] == args[1].shape[2] == self._length:
            queries, keys = (x.clone(memory_format=torch.contiguous_format) for x in args)
            return lambda *at: op(queries.narrow(1, *at), keys), (*queries.shape[:2], self._length)
        # One that is held already may be no pairs at all, but a layer as wide as the sequence is long.
        sizes = ([n for n, step in zip(x.shape, x.stride(), strict=True) if step] for x in args if torch.is_tensor(x))
        grows = _keeps_places(op) and all(held.count(self._length) < 2 for held in sizes)
        return self._elementwise(op, args, kwargs) if grows else None

    def _elementwise(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Rows, Sequence[int]] | None:
        shape = torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
        if shape.count(self._length) != 2:
            return None
        parts = [self._cut(x, shape.index(self._length) - len(shape)) for x in args]
        return lambda *at: op(*(part(*at) for part in parts), **kwargs), shape

    def _follows(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Rows, Sequence[int]] | None:
        if _keeps_places(op):
            return self._elementwise(op, args, kwargs)
        if op is aten.embedding and not isinstance(args[0], _Pairs):
            table, index = args[0], args[1].rows
            return lambda *at: op(table, index(*at)), (*args[1].shape, table.shape[1])
        x, *rest = args
        if not isinstance(x, _Pairs):
            return None
        rows, dim = x.rows, x.shape.index(self._length)
        if op in (aten.tril, aten.triu) and dim == x.dim() - 2:
            return lambda first, count: op(rows(first, count), sum(rest) + first), x.shape
        if op in (aten._softmax, aten._safe_softmax) and rest[0] % x.dim() != dim:
            return lambda *at: op(rows(*at), *rest, **kwargs), x.shape
        if op not in (aten.view, aten._unsafe_view, aten.expand, aten.permute, aten.slice, aten.unsqueeze):
            return None
        moved = op(torch.empty(x.shape, device="meta"), *rest)
        if moved.shape.count(self._length) != 2 or moved.stride(moved.shape.index(self._length)) != x.stride(dim):
            return None
        if op in (aten.permute, aten.slice, aten.unsqueeze):
            return lambda *at: op(rows(*at), *rest), moved.shape
        shaped = op if op is aten.expand else aten.reshape
        return lambda first, count: shaped(rows(first, count), self._narrowed(moved.shape, count)), moved.shape

    def _narrowed(self, shape: Sequence[int], count: int) -> list[int]:
        dim = list(shape).index(self._length)
        return [*shape[:dim], count, *shape[dim + 1 :]]

    def _cut(self, x: Any, dim: int) -> Callable[[int, int], Any]:
        """`dim` is the queries' axis, counted from the end."""
        if isinstance(x, _Pairs):
            return x.rows
        if not isinstance(x, Tensor):
            return lambda *_: x
        kept = x if x.shape.count(self._length) == 2 else x.clone()  # The model may change it in place later.
        return lambda *at: kept.narrow(dim, *at) if kept.dim() >= -dim and kept.shape[dim] > 1 else kept

    def _summed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A product with the values, or fused attention. The first operand has a row for each query."""
        if any(isinstance(x, _Pairs) for x in args[1:]):
            raise _NeedsWhole
        queries, dim = self._cut(args[0], -2), args[0].dim() - 2
        step, results = max(1, _PIECE // (self._length * args[0].shape[:dim].numel())), list[Tensor]()
        for first in range(0, self._length, step):
            at = first, min(step, self._length - first)
            named = {name: x.rows(*at) if isinstance(x, _Pairs) else x for name, x in kwargs.items()}
            parts = tree_leaves(func(queries(*at), *args[1:], **named))
            results = results or [x.new_empty(*x.shape[:dim], self._length, *x.shape[dim + 1 :]) for x in parts]
            for whole, part in zip(results, parts, strict=True):
                whole.narrow(dim, *at).copy_(part)
        return results[0] if len(results) == 1 else tuple(results)


@cache
def _keeps_places(op: Any) -> bool:
    pointwise = any(torch.Tag.pointwise in getattr(op, overload).tags for overload in op.overloads())
    return op.__name__ in _SAME_PLACES or (pointwise and op not in (aten.max, aten.min))
