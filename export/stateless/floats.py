"""Floats on the scale of an example's, column by column, from statistics too coarse to give its values away."""

from typing import Literal

import torch
from torch import Tensor

Style = Literal["wide", "narrow", "whole", "shares", "unit", "rising"]
"""From the most natural to those that only a module's own checks ask for."""

_MANY, _QUANTILES, _SIGNIFICANT = 64, 33, 8


class Floats:
    def __init__(self, example: Tensor, fixed_axes: list[int]) -> None:
        example = example.double().nan_to_num(torch.nan, torch.nan, torch.nan)
        # An image's rows and columns would be a picture of it, so only its channels count.
        axes = [x for x in fixed_axes if example.shape[x] > 1 and (example.dim() < 4 or x == 1 or example.shape[x] < 5)]
        contrasts = {axis: _contrast(_columns(example, axis)) for axis in axes}
        self._axis = max((x for x in axes if contrasts[x] > _SIGNIFICANT), key=contrasts.__getitem__, default=None)
        columns = [example.flatten()] if self._axis is None else _columns(example, self._axis)
        self._columns = [x[~x.isnan()] for x in columns]

    def draw(self, shape: list[int], style: Style, generator: torch.Generator) -> Tensor:
        if self._axis is None:
            x = _like(self._columns[0], shape, style, generator)
        else:
            rest = shape[: self._axis] + shape[self._axis + 1 :]
            x = torch.stack([_like(column, rest, style, generator) for column in self._columns], self._axis)
        match style:
            case "whole":
                x = x.round()
            case "shares":
                x = x.abs() / x.abs().sum(-1, keepdim=True)
            case "unit":
                x = x / x.norm(dim=-1, keepdim=True)
            case "rising":
                x = x.sort(-1).values
        return x.float()


def inward(low: float, high: float) -> tuple[float, float]:
    """Round numbers between the two."""
    step = _round(high - low) / 8
    return (-(-low // step) * step, high // step * step) if high > low else (low, high)


def _round(size: float) -> float:
    """The nearest power of two."""
    return float(2 ** torch.tensor(size or 1.0, dtype=torch.float64).log2().round())


def _columns(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)


def _contrast(columns: Tensor) -> float:
    """How much more the columns differ than their own values do, in level or in magnitude: an F statistic."""
    magnitudes = columns.abs().log().where(columns != 0, torch.nan)
    if columns.shape[1] == 1:  # The logarithms of a normal variable's magnitudes have a variance of 1.2.
        return 2 * float((magnitudes - magnitudes.nanmean()).square().nanmean().nan_to_num())
    ratios = []
    for x in (columns, magnitudes):
        means = x.nanmean(1, keepdim=True)
        between, within = (means - means.nanmean()).square().nanmean(), (x - means).square().nanmean()
        ratios.append(float(((x.shape[1] - 1) * between / within).nan_to_num()))
    return max(ratios)


def _like(values: Tensor, shape: list[int], style: Style, generator: torch.Generator) -> Tensor:
    levels, count = values.unique(), len(values)
    chance = torch.rand(shape, generator=generator, dtype=torch.float64)
    if len(levels) > 1 and bool(((levels == 0) | (levels.abs() == 1)).all()):  # flags
        return levels[(chance * len(levels)).long()]
    if len(levels) < 2:  # One record, or dummy data, which is often all 0 or 1.
        value = float(levels.sum())
        dummy = value in (0, 1) and count > 1
        spread = 1.0 if dummy or not value else _round(abs(value) / (2 * count))
        if style != "wide":
            return (value // spread - (value > 0) + chance).abs().copysign(torch.tensor(value)) * spread
        x = round(value / spread) * spread + spread * torch.randn(shape, generator=generator, dtype=torch.float64)
        return x if dummy or not value else x.copysign(torch.tensor(value))
    if style != "wide":
        low, high = inward(float(levels[0]), float(levels[-1]))
        return low + (high - low) * chance
    spread = _round(float(values.std()) * (1 + 2 / count))
    if count < _MANY:
        centre = round(2 * float(values.mean()) / spread) * spread / 2
        x = centre + spread * torch.randn(shape, generator=generator, dtype=torch.float64)
        return x.abs() if levels[0] >= 0 else x
    step, place = spread / 4, chance * (_QUANTILES - 1)
    edges = values.sort().values[torch.arange(_QUANTILES) * (count - 1) // (_QUANTILES - 1)]
    cells = torch.lerp(edges[:-1].div(step).floor()[place.long()], edges[1:].div(step).ceil()[place.long()], place % 1)
    return cells * step
