"""Rounding one weight matrix to integers or fp8.

Zero points are zero and scales positive, as TensorRT needs. Every scale is exact in fp16, so it can be kept so.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

_RANGES = {"int4": (-8, 7), "int8": (-127, 127), "fp8": (-448, 448)}
_INT4_CLIPPING = (1.03, 0.97, 0.91, 0.85)
_AT_ONCE = 2**25  # Weights. Outputs do not affect each other, so a large head goes in pieces.
_RUN = 32  # Inputs rounded between two updates of the rest, where a scale covers them all.


@dataclass(frozen=True)
class Format:
    kind: Literal["int4", "int8", "fp8"]
    group: int | None = None
    """The inputs that share a scale. Without one, each output has a single scale."""

    @property
    def bytes(self) -> float:
        """Per weight."""
        return 0.5 if self.kind == "int4" else 1.0

    def scales(self, weights: Tensor, axis: int) -> Tensor:
        """Those that just cover the weights. Only int4's few levels make clipping worth a search."""
        low, high = _RANGES[self.kind]
        widest = torch.maximum(weights.amax(axis) / high, weights.amin(axis) / low)
        if self.kind == "int4":
            return _in_fp16(torch.stack([widest * share for share in _INT4_CLIPPING]))
        # A subnormal scale may round far down, which would clip.
        return _in_fp16(widest + 2**-25)[None]

    def codes(self, values: Tensor, scales: Tensor) -> Tensor:
        """The nearest, in fp32."""
        steps = (values / scales).clamp_(*_RANGES[self.kind])
        return steps.to(torch.float8_e4m3fn).float() if self.kind == "fp8" else steps.round_()

    def stored(self, codes: Tensor) -> Tensor:
        return codes.to(torch.float8_e4m3fn if self.kind == "fp8" else torch.int8)


@dataclass
class Rounded:
    format: Format
    codes: Tensor
    """[outputs, inputs]: int8, or float8."""
    scales: Tensor
    """[outputs, groups]."""

    def restored(self) -> Tensor:
        return self.codes.float().unflatten(1, (self.scales.shape[1], -1)).mul_(self.scales[..., None]).flatten(1)


def round_matrix(weight: Tensor, format: Format, hessians: Sequence[Tensor] = ()) -> Rounded:
    """With the diagonal blocks of its inputs' Hessian it is the product that stays close, and not each weight."""
    plans = [plan for hessian in hessians if (plan := _plan(hessian, format))]
    if plans and len(plans) == len(hessians):
        parts = [_compensated(rows, format, plans) for rows in weight.split(max(_AT_ONCE // weight.shape[1], 1))]
        return Rounded(format, torch.cat([x.codes for x in parts]), torch.cat([x.scales for x in parts]))
    codes, scales = [], []
    for part in weight.split(256):
        groups = part.contiguous().unflatten(1, (-1, format.group or weight.shape[1]))
        options = format.scales(groups, 2)[..., None]
        if len(options) > 1:
            errors = (format.codes(groups, options) * options - groups).square_().sum(3, keepdim=True)
            options = options.gather(0, errors.argmin(0)[None])
        codes.append(format.stored(format.codes(groups, options[0]).flatten(1)))
        scales.append(options[0, ..., 0])
    return Rounded(format, torch.cat(codes), torch.cat(scales))


def _in_fp16(scales: Tensor) -> Tensor:
    return scales.clamp(2**-24, 65504).half().float()


class _Plan(NamedTuple):
    """With hessian = U D U^T, the loss is the sum of each input's rounding error squared, times its entry in D."""

    groups: Tensor
    order: Tensor
    """Of the groups and of the inputs: the strongest first."""
    feedback: Tensor
    costs: list[float]


def _plan(hessian: Tensor, format: Format) -> _Plan | None:
    strengths = hessian.diag().view(-1, format.group or 1)
    groups = strengths.mean(1).argsort(descending=True)
    order = (strengths[groups].argsort(1, descending=True) + groups[:, None] * strengths.shape[1]).flatten()
    backwards = order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(hessian[backwards][:, backwards].double())
    if failed:
        return None
    factor = factor.flip(0, 1)
    diagonal = factor.diag()
    return _Plan(groups, order, factor.div_(diagonal).T.float(), (diagonal / diagonal.max()).square().tolist())


def _compensated(weight: Tensor, format: Format, plans: list[_Plan]) -> Rounded:
    """GPTQ (Frantar et al. 2022): rounds the strongest inputs first, and lets their block absorb their error."""
    whole = None if format.group else format.scales(weight, 1)
    blocks = weight.split([len(plan.order) for plan in plans], 1)
    codes, scales = zip(
        *(_round_block(x, format, plan, whole) for x, plan in zip(blocks, plans, strict=True)), strict=True
    )
    return Rounded(format, torch.cat(codes, 1), torch.cat(scales, 1) if whole is None else whole.T)


def _round_block(weight: Tensor, format: Format, plan: _Plan, whole: Tensor | None) -> tuple[Tensor, Tensor]:
    """A group's scale is chosen when its turn comes, by rounding the group with each option."""
    size, (groups, order, feedback, costs) = format.group or _RUN, plan
    errors = weight.T[order].contiguous()  # A row holds its weights until it is rounded.
    codes, scales = torch.empty_like(errors), []
    for start in range(0, len(errors), size):
        run = slice(start, start + size)
        within = feedback[run, run].contiguous()
        wanted = errors[run] + torch.linalg.solve_triangular(
            within, feedback[run, :start] @ errors[:start], upper=False
        )
        options = format.scales(wanted, 0) if whole is None else whole
        tried, losses = _round_run(wanted, within, costs[run], format, options)
        best = losses.argmin(0)[None]
        codes[run] = tried.gather(1, best.expand(len(wanted), 1, -1))[:, 0]
        scales.append(options.gather(0, best)[0])
        errors[run] -= codes[run] * scales[-1]
    by_group = torch.stack(scales)[groups.argsort()] if whole is None else whole
    return format.stored(codes[order.argsort()].T), by_group.T


def _round_run(
    wanted: Tensor, feedback: Tensor, costs: list[float], format: Format, options: Tensor
) -> tuple[Tensor, Tensor]:
    """The codes [inputs, options, outputs] and losses [options, outputs] of every option for the scales."""
    codes, errors = (torch.empty(len(wanted), *options.shape) for _ in range(2))
    losses = torch.zeros_like(options)
    for index, (row, cost) in enumerate(zip(wanted, costs, strict=True)):
        aim = (feedback[index, :index] @ errors[:index].flatten(1)).view_as(options).add_(row)
        codes[index] = format.codes(aim, options)
        restored = codes[index] * options
        torch.sub(row, restored, out=errors[index])
        losses.addcmul_(aim.sub_(restored), aim, value=cost)
    return codes, losses
