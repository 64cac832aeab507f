"""Conditions on the sizes of named axes, evaluated at every shape within the limits, or written as ONNX."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from mdha.errors import InputError

Sizes = dict[str, int]

_MOST_SHAPES, _CHUNK = 2**28, 2**21
_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Min": np.minimum,
    "Max": np.maximum,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_SYMPY = {name: name for name in _NUMPY} | {
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "FloatPow": "Pow",
    "PowByNatural": "Pow",
    "FloorToInt": "Floor",
    "floor": "Floor",
    "CeilToInt": "Ceil",
    "ceiling": "Ceil",
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "OpaqueUnaryFn_log": "Log",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}


def symbol(axis: str) -> sympy.Symbol:
    return sympy.Symbol(axis, integer=True, positive=True)


@dataclass(frozen=True)
class Condition:
    expr: sympy.Basic
    where: str = ""
    """The source line that tested it, if that is the module's own code and not an operator's."""

    @property
    def axes(self) -> set[str]:
        return {str(x) for x in self.expr.free_symbols}

    def __str__(self) -> str:
        relation = getattr(self.expr, "rel_op", None)
        text = f"{self.expr.args[0]} {relation} {self.expr.args[1]}" if relation else str(self.expr)
        return text.replace("PythonMod", "Mod") + (f" ({self.where})" if self.where else "")


def evaluate(expr: Any, sizes: Mapping[str, Any], op: Callable[..., Any]) -> Any:
    """In float64, by `op(name of an ONNX operator, *operands)`."""
    if expr.is_Symbol:
        return sizes[expr.name]
    if expr.is_Number:
        return np.float64(expr)
    if expr in (sympy.true, sympy.false):
        return np.bool_(bool(expr))
    kind, args = type(expr).__name__, [evaluate(x, sizes, op) for x in expr.args]
    if kind in _SYMPY:
        return (
            op(_SYMPY[kind], *args) if len(args) == 1 else functools.reduce(functools.partial(op, _SYMPY[kind]), args)
        )
    match kind:
        case "ToFloat" | "Identity":
            return args[0]
        case "Unequality":
            return op("Not", op("Equal", *args))
        case "FloorDiv" | "CleanDiv":
            return op("Floor", op("Div", *args))
        case "Mod" | "PythonMod":
            return op("Sub", args[0], op("Mul", args[1], op("Floor", op("Div", *args))))
        case "TruncToInt" | "TruncToFloat":
            return op("Mul", op("Sign", *args), op("Floor", op("Abs", *args)))
    raise NotImplementedError(kind)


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
                try:
                    with np.errstate(all="ignore"):
                        truth = evaluate(condition.expr, dict(zip(self.limits, grid, strict=True)), _numpy)
                except NotImplementedError:
                    raise InputError(
                        f"the module's code depends on whether {condition}, which cannot be checked for every shape; "
                        "simplify that test, or leave the axis out of dynamic_axes"
                    ) from None
                parts.append(np.broadcast_to(truth, [x.size for x in grid]))
            self._tables[condition.expr] = np.concatenate(parts, longest)
        return self._tables[condition.expr]


def at_sizes(expr: Any, sizes: Mapping[str, np.ndarray]) -> Any:
    return evaluate(expr, sizes, _numpy)


def _numpy(name: str, *operands: Any) -> Any:
    return _NUMPY[name](*operands)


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
