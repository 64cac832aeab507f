"""The sizes of each dynamic axis that a module takes, found by trying it."""

import functools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import sympy

from mdha.errors import InputError, brief

from ..capture.guards import symbol
from .examples import Examples

_LONGEST_PERIOD = 128


@dataclass
class Axis:
    name: str
    sizes: list[int]
    """In order."""
    period: int = 1
    """Sizes that it does not take come again at this distance, as where it must be a multiple of something."""

    @property
    def limits(self) -> tuple[int, int]:
        return self.sizes[0], self.sizes[-1]

    def nearest(self, size: int) -> int:
        """The first that is no smaller, or the largest."""
        return self.sizes[min(bisect_left(self.sizes, size), len(self.sizes) - 1)]

    def beside(self, size: int) -> int:
        """Another size that torch.export takes for no constant."""
        return self.nearest(size + 1 if size < self.sizes[-1] else 2)

    @property
    def in_a_gap(self) -> sympy.Basic:
        return sympy.And(*(sympy.Ne(symbol(self.name) % self.period, rest) for rest in self._remainders))

    @property
    def rule(self) -> str:
        more = "" if self._remainders == [0] else f", plus {' or '.join(map(str, self._remainders))}"
        return f"the {self.name} must be a multiple of {self.period}{more}"

    @property
    def _remainders(self) -> list[int]:
        return sorted({size % self.period for size in self.sizes})


def find_axes(examples: Examples, max_batch: int, max_length: int) -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    for name in examples.sizes:
        base = examples.sizes | ({"batch": 1} if "batch" in axes and axes["batch"].sizes[0] == 1 else {})
        axes[name] = _axis(examples, name, base, max_batch if name == "batch" else max_length)
    return axes


def _axis(examples: Examples, name: str, base: dict[str, int], cap: int) -> Axis:
    given, lengths = examples.sizes[name], [axis for axis in base if axis != "batch"]

    @functools.cache
    def takes(size: int) -> bool:
        """With the other lengths as they are, or the same as this one: the module may hold one against another."""
        together = base | dict.fromkeys(lengths if name in lengths else [name], size)
        shapes = [base | {name: size}] + [together] * (together != base | {name: size})
        return size >= 1 and not all(map(examples.error_at, shapes))

    period, remainders = _period(takes, given) or (1, {0})
    if period == 1 and not takes(given + 1) and not takes(given - 1):
        error = examples.error_at(base | {name: given + 1})
        assert error is not None
        raise InputError(
            f"the module's code bakes in a {name} of {given}: it fails at {given + 1} ({brief(error)}); "
            "remove the constant, or name only the axes that may vary in dynamic_axes"
        )
    sizes = [size for size in range(1, max(cap, given) + 1) if size % period in remainders]
    below, above = [x for x in sizes if x < given], [x for x in sizes if x >= given]
    start = 0 if not below or takes(below[0]) else bisect_left(below, True, key=takes)
    end = None if not above[1:] or takes(above[-1]) else bisect_left(above, True, key=lambda x: not takes(x))
    if not (sizes := [size for size in below[start:] + above[:end] if size <= cap]):
        raise InputError(f"the module takes no {name} up to the limit of {cap}; raise that limit")
    return Axis(name, sizes, period)


def _period(takes: Callable[[int], bool], given: int) -> tuple[int, set[int]] | None:
    """The shortest pattern with gaps that repeats twice from the example's size on, and the remainders in it."""
    if any(all(takes(given + step * n) for n in (1, 2, 3)) for step in (1, -1)):
        return None
    for step in (1, -1):
        for period in range(2, _LONGEST_PERIOD + 1):
            first = [given + step * n for n in range(period + 1)]
            if takes(first[-1]) and all(takes(x) == takes(x + step * period) for x in first):
                return None if all(map(takes, first)) else (period, {x % period for x in first if takes(x)})
    return None
