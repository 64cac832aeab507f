"""Rounding one weight matrix to integers or fp8. Zero points are zero and scales positive, as TensorRT needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

BYTES = {"int4": 0.5, "int8": 1.0, "fp8": 1.0, "float": 4.0}
_BLOCKS = (64, 32)
_DAMPING = 0.1  # Calibration text is small and narrow, so its covariance is only partly trusted.


@dataclass
class Rounded:
    format: str
    codes: Tensor
    """[outputs, inputs]: int8, or float8."""
    scales: Tensor
    """[outputs, blocks]."""

    @property
    def block(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def restored(self) -> Tensor:
        return (self.codes.float().unflatten(1, (-1, self.block)) * self.scales[..., None]).flatten(1)


def block_size(inputs: int) -> int | None:
    return next((size for size in _BLOCKS if inputs % size == 0), None)


def round_matrix(weight: Tensor, format: str, covariance: Tensor | None) -> Rounded:
    """Integers get a scale per block of inputs where the inputs divide into blocks, else one per output."""
    if format == "fp8":
        # The scales are stored in fp16, so the codes are chosen for what they will be there.
        scales = (weight.abs().amax(1, keepdim=True) / 448).clamp(min=2**-20).half().float()
        return Rounded(format, (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales)
    blocks = weight.unflatten(1, (-1, block_size(weight.shape[1]) or weight.shape[1]))
    if format == "int8":
        scales = (blocks.abs().amax(2) / 127).clamp(min=1e-30)
        return Rounded(format, (blocks / scales[..., None]).round().flatten(1).to(torch.int8), scales)
    scales = _int4_scales(blocks)
    if covariance is None:
        codes = (blocks / scales[..., None]).round().clamp(-8, 7).flatten(1)
    else:
        codes = _compensated(weight, scales.repeat_interleave(blocks.shape[2], 1), covariance)
    return Rounded(format, codes.to(torch.int8), scales)


def _int4_scales(blocks: Tensor) -> Tensor:
    """Of a few clipping levels, each block takes the one with the least squared error."""
    chosen = []
    for part in blocks.split(256):
        part = part.contiguous()
        widest = torch.maximum(part.amax(2) / 7, part.amin(2) / -8).clamp(min=1e-30)
        options = torch.stack([widest * share for share in (1.0, 0.93, 0.86, 0.79)])
        steps = options[..., None]
        errors = ((part / steps).round_().clamp_(-8, 7).mul_(steps) - part).square_().sum(3)
        chosen.append(options.gather(0, errors.argmin(0)[None])[0])
    return torch.cat(chosen)


def _compensated(weight: Tensor, steps: Tensor, covariance: Tensor) -> Tensor:
    """GPTQ (Frantar et al. 2022): rounds the strongest input first, and lets the others absorb its error."""
    order = covariance.diag().argsort(descending=True)
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(_DAMPING * damped.diag().median().clamp(min=0) + 1e-4 * damped.diag().mean() + 1e-12)
    lower, failed = torch.linalg.cholesky_ex(damped)
    if failed:
        return (weight / steps).round().clamp(-8, 7)
    spread = torch.linalg.cholesky(torch.cholesky_inverse(lower), upper=True).float()
    rest, steps = weight.T[order].contiguous(), steps.T[order].contiguous()
    codes = torch.empty_like(rest)
    for start in range(0, len(rest), 32):
        stop = min(start + 32, len(rest))
        errors = torch.empty(stop - start, rest.shape[1])
        for i in range(start, stop):
            column = rest[i] - spread[start:i, i] @ errors[: i - start]
            codes[i] = (column / steps[i]).round().clamp(-8, 7)
            errors[i - start] = (column - codes[i] * steps[i]) / spread[i, i]
        rest[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)
    return codes[order.argsort()].T
