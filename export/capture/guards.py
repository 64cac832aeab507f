"""Conditions on the sizes of named axes, evaluated at every shape within the limits, or written as ONNX."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from mdha.errors import InputError

from .places import Place

Sizes = dict[str, int]

_MOST_SHAPES, _CHUNK = 2**28, 2**21
_OPERATORS = {  # ONNX's name, and the one that NumPy and torch share.
    **{name: name.lower() for name in ("Add", "Pow", "Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Log", "Exp")},
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Min": "minimum",
    "Max": "maximum",
    "Where": "where",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_HANDLERS = {  # The names of `sympy_interp`.
    **{name.lower(): name for name in ("Add", "Mul", "Pow", "Abs", "Sqrt", "Log", "Exp", "Where")},
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "and_": "And",
    "or_": "Or",
    "not_": "Not",
    "minimum": "Min",
    "maximum": "Max",
    "truediv": "Div",
    "int_truediv": "Div",
    "pow_by_natural": "Pow",
    "floor_to_int": "Floor",
    "ceil_to_int": "Ceil",
    "round_to_int": "Round",
}


def symbol(axis: str) -> sympy.Symbol:
    return sympy.Symbol(axis, integer=True, positive=True)


@dataclass(frozen=True)
class Condition:
    expr: sympy.Basic
    where: str = ""
    """The source line that tested it, if that is the module's own code and not an operator's."""
    place: Place | None = None
    """The last line of the module's own code that led to it."""
    own: bool = False
    """Whether that line tested it, and not an operator that chose a stride or a kernel."""
    counts: bool = False
    """Whether Python needed a size as a number, as `range` does."""

    @property
    def axes(self) -> set[str]:
        return {str(x) for x in self.expr.free_symbols}

    def __str__(self) -> str:
        relation = getattr(self.expr, "rel_op", None)
        text = f"{self.expr.args[0]} {relation} {self.expr.args[1]}" if relation else str(self.expr)
        return text.replace("PythonMod", "Mod") + (f" ({self.where})" if self.where else "")


def evaluate(expr: Any, sizes: Mapping[str, Any], op: Callable[..., Any]) -> Any:
    """In float64, by `op(name of an ONNX operator, *operands)`."""
    try:
        return sympy_interp(_InOperators(op), {x: sizes[x.name] for x in expr.free_symbols}, expr)
    except (AttributeError, KeyError):
        raise InputError(
            f"the module's code depends on whether {Condition(expr)}, which cannot be checked for every shape; "
            "simplify that test"
        ) from None


class _InOperators:
    def __init__(self, op: Callable[..., Any]) -> None:
        self._op = op
        for handler, name in _HANDLERS.items():
            setattr(self, handler, functools.partial(self._plain, name))
        for name in ("And", "Or", "Xor"):
            setattr(self, f"bitwise_{name.lower()}", functools.partial(self._bitwise, f"Bitwise{name}"))

    def _plain(self, name: str, *args: Any) -> Any:
        return self._op(name, *(x for x in args if not isinstance(x, torch.dtype)))

    def _bitwise(self, name: str, *args: Any) -> Any:
        whole = (self._op("Cast", x, to=ir.DataType.INT64) for x in args)
        return self._op("Cast", self._op(name, *whole), to=ir.DataType.DOUBLE)

    def constant(self, value: Any, dtype: torch.dtype) -> Any:
        return np.bool_(bool(value)) if dtype == torch.bool else np.float64(value)

    def identity(self, x: Any, *_: Any) -> Any:
        return x

    def ne(self, a: Any, b: Any) -> Any:
        return self._op("Not", self._op("Equal", a, b))

    def floordiv(self, a: Any, b: Any) -> Any:
        return self._op("Floor", self._op("Div", a, b))

    def mod(self, a: Any, b: Any) -> Any:
        return self._op("Sub", a, self._op("Mul", b, self.floordiv(a, b)))

    def trunc(self, x: Any, *_: Any) -> Any:
        return self._op("Mul", self._op("Sign", x), self._op("Floor", self._op("Abs", x)))

    def log2(self, x: Any) -> Any:
        """Exact at the powers of two."""
        rough = self._op("Div", self._op("Log", x), np.log(2))
        whole = self._op("Round", rough)
        return self._op("Where", self._op("Equal", self._op("Pow", np.float64(2), whole), x), whole, rough)

    to_dtype, python_mod, trunc_to_int = identity, mod, trunc


class Shapes:
    """All shapes within the limits. A region is a list of conditions, which all hold in it."""

    def __init__(self, limits: Mapping[str, tuple[int, int]]) -> None:
        self.limits = dict(limits)
        self._sizes = [np.arange(least, most + 1) for least, most in limits.values()]
        self._tables: dict[sympy.Basic, np.ndarray] = {}

    def essential(self, region: Sequence[Condition]) -> list[Condition]:
        """Without most of what always holds, or follows from the rest."""
        kept: list[Condition] = []
        ranges = {symbol(axis): ValueRanges(*limits) for axis, limits in self.limits.items()}
        for condition in sorted(region, key=lambda x: (len(x.axes), not x.where)):
            if len(condition.axes) > 1 and _bounds_prove(condition.expr, ranges):
                continue
            table = self._table(condition)
            others = [self._table(x) for x in kept if x.axes <= condition.axes]
            if not (table | ~functools.reduce(operator.and_, others, np.ones((), bool))).all():
                kept.append(condition)
                if len(condition.axes) == 1 and table.any():
                    (axis,) = condition.axes
                    sizes = self.sizes_along(
                        axis, kept, {name: least for name, (least, _) in self.limits.items()}, True
                    )
                    ranges[symbol(axis)] = ValueRanges(min(sizes, default=1), max(sizes, default=1))
        return kept

    def holds(self, condition: Condition, sizes: Sizes) -> bool:
        return bool(
            self._at(self._table(condition), [[sizes[axis] - least] for axis, (least, _) in self.limits.items()]).all()
        )

    def sizes_along(self, axis: str, region: Sequence[Condition], start: Sizes, alone: bool = False) -> list[int]:
        """The sizes that one axis takes in the region, with the others as in `start`, or ignored if `alone`."""
        places = [
            np.arange(most - least + 1) if name == axis else [start[name] - least]
            for name, (least, most) in self.limits.items()
        ]
        inside = self._inside([x for x in region if not alone or x.axes == {axis}], places)
        return [int(index) + self.limits[axis][0] for index in np.flatnonzero(inside)]

    def outside(self, regions: Sequence[Sequence[Condition]]) -> Sizes | None:
        """A small shape that is in none of the regions, with as few sizes of 1 as can be."""
        places, owners = self.owners(regions)
        if not (owners < 0).any():
            return None
        sizes = np.ix_(*(all_sizes[chosen] for all_sizes, chosen in zip(self._sizes, places, strict=True)))
        cost = sum(np.where(x == 1, 100, np.log(x)).astype(np.float32) for x in sizes)
        best = np.unravel_index(np.where(owners < 0, cost, np.inf).argmin(), owners.shape)
        return {axis: int(x.flat[index]) for axis, x, index in zip(self.limits, sizes, best, strict=True)}

    def owners(self, regions: Sequence[Sequence[Condition]]) -> tuple[list[np.ndarray], np.ndarray]:
        """One place on each axis for all that no condition tells apart, and there the first region's number, or -1."""
        conditions = list({x.expr: x for region in regions for x in region}.values())
        places = []
        for index, sizes in enumerate(self._sizes):
            tables = [np.moveaxis(table, index, 0) for x in conditions if (table := self._table(x)).shape[index] > 1]
            rows = [np.packbits(table.reshape(len(sizes), -1), axis=1) for table in tables]
            keys = np.hstack([(sizes == 1).astype(np.uint8)[:, None], *rows])
            places.append(np.array(sorted({keys[i].tobytes(): i for i in reversed(range(len(keys)))}.values())))
        if math.prod(map(len, places)) > _MOST_SHAPES // 4:
            raise _too_many(max(conditions, key=lambda x: len(x.axes)))
        owners = np.full([len(x) for x in places], -1, np.int8)
        for number, region in reversed(list(enumerate(regions))):
            owners[self._inside(region, places)] = number
        return places, owners

    def _inside(self, region: Sequence[Condition], places: Sequence[Any]) -> np.ndarray:
        inside = np.ones([len(x) for x in places], bool)
        for condition in region:
            inside &= self._at(self._table(condition), places)
        return inside

    def _at(self, table: np.ndarray, places: Sequence[Any]) -> np.ndarray:
        return table[np.ix_(*(x if size > 1 else [0] for x, size in zip(places, table.shape, strict=True)))]

    def _table(self, condition: Condition) -> np.ndarray:
        """Whether it holds at each shape. Axes that it does not mention have one entry."""
        if condition.expr not in self._tables:
            sizes = [x if axis in condition.axes else x[:1] for axis, x in zip(self.limits, self._sizes, strict=True)]
            if (count := math.prod(map(len, sizes))) > _MOST_SHAPES:
                raise _too_many(condition)
            longest, parts = int(np.argmax([len(x) for x in sizes])), []
            for part in np.array_split(sizes[longest], count // _CHUNK + 1):
                grid = np.ix_(*(np.float64(1) * (part if i == longest else x) for i, x in enumerate(sizes)))
                truth = at_sizes(condition.expr, dict(zip(self.limits, grid, strict=True)))
                parts.append(np.broadcast_to(truth, [x.size for x in grid]))
            self._tables[condition.expr] = np.concatenate(parts, longest)
        return self._tables[condition.expr]


@np.errstate(all="ignore")
def at_sizes(expr: Any, sizes: Mapping[str, np.ndarray]) -> Any:
    return evaluate(expr, sizes, _numpy)


def _numpy(name: str, *operands: Any, to: ir.DataType | None = None) -> Any:
    if to is not None:
        return operands[0].astype(to.numpy())
    return getattr(np, _OPERATORS.get(name, "equal"))(*operands)


def torch_operator(name: str, *operands: Any, to: ir.DataType | None = None) -> Any:
    """For `evaluate`."""
    tensors = [
        torch.scalar_tensor(x.item(), dtype=getattr(torch, x.dtype.name)) if isinstance(x, np.generic) else x
        for x in operands
    ]
    if to is not None:
        return tensors[0].to(getattr(torch, to.numpy().name))
    return getattr(torch, _OPERATORS.get(name, "eq"))(*tensors)


def _bounds_prove(expr: sympy.Basic, ranges: dict[sympy.Symbol, Any]) -> bool:
    try:
        return bool(bound_sympy(expr, ranges).lower == sympy.true)
    except Exception:  # torch has bounds for some functions only
        return False


def _too_many(condition: Condition) -> InputError:
    return InputError(
        f"the module's code depends on whether {condition}, and the limits allow too many shapes to check that for "
        "each; lower --max-length, or give axes that are always equal one name in dynamic_axes"
    )
