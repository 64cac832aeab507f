"""Time axes, and the four blocks of a tensor that has two of them.

Learned keys, a learned prefix and attention sinks put fixed rows or columns beside the tokens'. The cells then hold
each of those, and one entry for the tokens. Only where both axes are at that entry does a cell stand for a pair of
tokens. Where one is, it stands for one token, and where neither is, it is a constant.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .ir import Cells

Block = tuple[bool, ...]
"""For each axis, whether the block is of its fixed entries."""
PAIRS: Block = False, False
FIXED_KEYS: Block = False, True
FIXED_QUERIES: Block = True, False
CORNER: Block = True, True
TOKENS: Block = (False,)
FIXED: Block = (True,)


class Axis(NamedTuple):
    dim: int
    inner: int = 1
    """Where a view merged time with other axes: how many entries one token has next to each other."""
    source: bool = False
    """Whether it runs over an encoder-decoder's source."""
    before: int = 0
    after: int = 0
    """How many fixed entries stand before and after the tokens, in a tensor with two time axes."""
    minor: bool = False
    """Whether it is the faster of two time axes that a view merged."""

    @property
    def fixed(self) -> int:
        return self.before + self.after

    @property
    def bare(self) -> "Axis":
        return Axis(self.dim, self.inner, self.source)


def blocks_of(axes: Sequence[Axis]) -> list[Block]:
    """Those that are not empty, with the tokens' first."""
    return list(product(*((False, True)[: 1 + bool(axis.fixed)] for axis in axes)))


def block(cells: Cells, axes: Sequence[Axis], which: Block) -> Cells:
    if not any(axis.fixed for axis in axes):
        return cells
    shape = list(cells.shape)
    for axis, fixed in zip(axes, which, strict=True):
        shape[axis.dim] = shape[axis.dim] // (axis.fixed + 1) * (axis.fixed if fixed else 1)
    return cells[_within(cells.shape, axes, which)].reshape(shape)


def assembled(parts: Mapping[Block, Cells], axes: Sequence[Axis]) -> Cells:
    tokens = parts[(False,) * len(axes)]
    if len(parts) == 1:
        return tokens
    shape = list(tokens.shape)
    for axis in axes:
        shape[axis.dim] *= axis.fixed + 1
    cells = tokens.new_empty(shape)
    for which, part in parts.items():
        cells[_within(shape, axes, which)] = part.flatten()
    return cells


def _within(shape: Sequence[int], axes: Sequence[Axis], which: Block) -> Tensor:
    chosen = torch.ones(tuple(shape), dtype=torch.bool)
    for axis, fixed in zip(axes, which, strict=True):
        entries = torch.arange(shape[axis.dim]) // axis.inner % (axis.fixed + 1)
        chosen &= ((entries != axis.before) == fixed).reshape(-1, *[1] * (len(shape) - 1 - axis.dim))
    return chosen
