"""The integers that an input may hold, found by trying the module at the ends of its tables and at its constants."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .floats import inward

MOST_SWEEPS = 64
"""How many cases may go to trying ids."""

_SMALL_TABLE, _AT_EACH_END, _MOST_CONSTANTS = 4096, 32, 32


def ids_to_try(low: int, high: int, special: Collection[int], room: int) -> list[int]:
    """Every id of a small table, if there is room. Else the special ones, and those at its two ends."""
    if high - low < min(room, _SMALL_TABLE):
        return list(dict.fromkeys([*special, *range(low, high + 1)]))
    ends = [x for step in range(min(_AT_EACH_END, high - low)) for x in (high - step, low + step)]
    return list(dict.fromkeys([*special, *ends]))[:room]


@dataclass
class Integers:
    """Those of one input, or of one of its columns."""

    low: int
    high: int
    seen: tuple[int, int]
    """A range inside the example's."""
    axis: str | None = None
    """If it holds places or lengths along an axis, `high` is added to that axis's size."""
    is_table: bool = False
    special: list[int] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)

    def draw(self, shape: list[int], sizes: Mapping[str, int], wide: bool, generator: torch.Generator) -> Tensor:
        if self.axis is not None:
            return torch.randint(self.low, max(self.low, sizes[self.axis] + self.high) + 1, shape, generator=generator)
        low, high = (self.low, self.high) if wide else self.seen
        x = torch.randint(low, min(high + 1, torch.iinfo(torch.int64).max), shape, generator=generator)
        return x.masked_fill(torch.isin(x, torch.tensor(self.refused, dtype=x.dtype)), high)

    def worth_trying(self, room: int) -> list[int]:
        ids = ids_to_try(self.low, self.high, self.special, room) if self.is_table else []
        return [x for x in ids if x not in self.refused]


def found_by_trying(
    example: Tensor,
    accepts: Callable[[Tensor], bool],
    lookups: Collection[int],
    constants: Collection[int],
    sizes: Mapping[str, int],
) -> Integers:
    """`lookups` are the sizes of what the module indexes, and `sizes` those among them that are no table's."""
    least, most, limits = int(example.min()), int(example.max()), torch.iinfo(example.dtype)
    found = Integers(*(seen := _coarse(least, most)), seen)

    def takes(number: int) -> bool:
        return limits.min <= number <= limits.max and accepts(torch.full_like(example, number))

    end = next((n for n in sorted({m + more for m in lookups for more in (0, 1)}) if n > most and not takes(n)), None)
    if end is None:
        return found
    if takes(end - 1):
        found.high = end - 1
    elif takes(most):
        found.high = most - 1 + bisect_left(range(most, end), True, key=lambda n: not takes(n))
    else:
        return found
    found.low = next((n for n in (0, 1) if n < least and takes(n)), max(least, min(0, found.high)))
    if axis := next((axis for more in (1, 0) for axis, size in sizes.items() if size == found.high + more), None):
        found.axis, found.high = axis, found.high - sizes[axis]
        return found
    found.is_table, place = True, example.flatten().argmax()
    near = sorted((x for x in constants if x <= found.high + 1), key=lambda x: min(abs(x), found.high - x))
    for number in dict.fromkeys(x + step for step in (0, 1, -1) for x in near[:_MOST_CONSTANTS]):
        if limits.min <= number <= limits.max:
            changed = example.flatten().clone().index_fill_(0, place, number).view(example.shape)
            (found.special if accepts(changed) else found.refused).append(number)
    return found


def _coarse(least: int, most: int) -> tuple[int, int]:
    """The ends of a range of large numbers would be two of the example's values."""
    if least == most and abs(most) <= _SMALL_TABLE:  # dummy data
        return min(least, 0), max(most, 1)
    if max(-least, most) <= _SMALL_TABLE:
        return least, most
    low, high = inward(min(least, most - abs(most) // 16), most)
    return int(low), min(int(high), most)
