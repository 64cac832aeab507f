"""Masks of the example's kind: padding on its side, a triangle, or flags. Which of its places were set is not kept."""

import re
from typing import Literal

import torch
from torch import Tensor

from mdha.runtime.bundle.manifest import TensorSpec

Padded = Literal["most", "all", "none"]
"""Which rows of a batch have padding. With "most" the first has none, as in a batch padded to its longest row."""


def is_mask(name: str, x: Tensor, first: bool) -> bool:
    """By its type or name, or by holding two of 0, 1 and a very negative number. A constant is dummy data."""
    if x.dtype == torch.bool or re.search(r"(mask|padding)s?$|^mask_", name.lower()):
        return True
    values = x.unique()
    return not first and len(values) == 2 and bool(((values == 0) | (values == 1) | (values <= -1e4)).all())


def stretched(x: Tensor, shape: list[int]) -> Tensor:
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size) * x.shape[axis] // size)
    return x


def mask_like(x: Tensor, spec: TensorSpec, shape: list[int], padded: Padded, generator: torch.Generator) -> Tensor:
    """`x` holds at most two values."""
    along = [i for i, axis in enumerate(spec.shape) if isinstance(axis, str) and axis != "batch"]
    values = x.unique()
    if len(along) == 2 and spec.shape[along[0]] == spec.shape[along[1]]:
        return _square(x, along, shape, generator)
    if len(values) == 1:
        if len(along) != 1 or "batch" not in spec.shape or x.is_floating_point() or values[0] not in (0, 1):
            return values[0].expand(shape).clone()
        values = torch.cat([values, (values == 0).to(x.dtype)])
    if len(along) > 1:
        return stretched(x, shape)
    axis = along[0] if along else x.dim() - 1
    rows = x.movedim(axis, -1).reshape(-1, x.shape[axis])
    changes, (*batch, length) = (rows[:, 1:] != rows[:, :-1]).sum(1), torch.empty(shape).movedim(axis, -1).shape
    whole, cut = rows[changes == 0, 0], rows[changes > 0, 0]
    if changes.max() > 1 or len(cut.unique()) > 1:
        common = values[int((x == values[1]).float().mean() > 0.5)]
        drawn = torch.where(torch.rand(*batch, length, generator=generator) < 0.7, common, values[values != common][0])
        drawn[..., 0] = common if along else drawn[..., 0]
        return drawn.movedim(-1, axis).contiguous()
    start = cut[0] if len(cut) else whole[0]
    cuts = torch.randint(1, max(2, length), (*batch, 1), generator=generator)
    drawn = torch.where(torch.arange(length) < cuts, start, values[values != start][0])
    if len(whole) and (padded != "all" or length == 1):
        drawn.view(-1, length)[: 1 if padded == "most" and length > 1 else None] = whole[0]
    return drawn.movedim(-1, axis).contiguous()


def _square(x: Tensor, along: list[int], shape: list[int], generator: torch.Generator) -> Tensor:
    """What depends only on the distance, as a triangle or a band does, goes on. The rest is drawn, but the diagonal."""
    x, size = x.movedim(along, [-2, -1]), shape[along[0]]
    first, last = x.reshape(-1, *x.shape[-2:])[0], x.shape[-1] - 1
    batch, distance = (
        [n for i, n in enumerate(shape) if i not in along],
        torch.arange(size) - torch.arange(size)[:, None],
    )
    if bool((x == first).all() and (first[1:, 1:] == first[:-1, :-1]).all()):
        by_distance = torch.cat([first[1:, 0].flip(0), first[0]])
        drawn = by_distance[distance.clamp(-last, last) + last].expand(*batch, size, size)
    else:
        kept = (torch.rand(*batch, size, size, generator=generator) < 0.7) | (distance == 0)
        own = x.diagonal(0, -2, -1).flatten().long().eq(x.max().long()).float().mean() >= 0.5
        drawn = torch.where(kept == own, x.max(), x.min())
    return drawn.movedim([-2, -1], along).contiguous()
