"""Rounding one weight matrix to integers or fp8.

Zero points are zero and scales positive, as TensorRT needs. Every scale is exact in fp16, so it can be kept so.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_RANGES = {"int4": (-8, 7), "int8": (-127, 127), "fp8": (-448, 448)}
_INT4_CLIPPING = (1.03, 0.97, 0.91, 0.85)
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
        return (self.codes.float().unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None]).flatten(1)


def round_matrix(weight: Tensor, format: Format, hessian: Tensor | None = None) -> Rounded:
    """With the `hessian` of its inputs it is the product that stays close, and not each weight."""
    if hessian is not None and (rounded := _compensated(weight, format, hessian)):
        return rounded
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


def _compensated(weight: Tensor, format: Format, hessian: Tensor) -> Rounded | None:
    """GPTQ (Frantar et al. 2022): rounds the strongest inputs first, and lets the others absorb their error.

    A group's scale is chosen when its turn comes, by rounding the group with each option. With
    hessian = U D U^T, the loss is the sum of each input's rounding error squared, times its entry in D.
    """
    size, strengths = format.group or _RUN, hessian.diag().view(-1, format.group or 1)
    groups = strengths.mean(1).argsort(descending=True)
    order = (strengths[groups].argsort(1, descending=True) + groups[:, None] * strengths.shape[1]).flatten()
    backwards = order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(hessian[backwards][:, backwards].double())
    if failed:
        return None
    factor = factor.flip(0, 1)
    feedback, costs = (factor / factor.diag()).T.float(), (factor.diag() / factor.diag().max()).square().tolist()
    errors = weight.T[order].contiguous()  # A row holds its weights until it is rounded.
    options, codes, scales = format.scales(errors, 0), torch.empty_like(errors), []
    for start in range(0, len(errors), size):
        run = slice(start, start + size)
        within = feedback[run, run].contiguous()
        wanted = errors[run] + torch.linalg.solve_triangular(
            within, feedback[run, :start] @ errors[:start], upper=False
        )
        options = format.scales(wanted, 0) if format.group else options
        tried, losses = _round_run(wanted, within, costs[run], format, options)
        best = losses.argmin(0)[None]
        codes[run] = tried.gather(1, best.expand(len(wanted), 1, -1))[:, 0]
        scales.append(options.gather(0, best)[0])
        errors[run] -= codes[run] * scales[-1]
    by_group = torch.stack(scales)[groups.argsort()] if format.group else options
    return Rounded(format, format.stored(codes[order.argsort()].T), by_group.T)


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
