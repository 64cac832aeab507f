"""What calibration keeps of the inputs of a product."""

import torch
from torch import Tensor

BLOCK_CHANNELS = 4096
"""A wider input keeps only blocks along its covariance's diagonal. The whole would cost the cube of its width."""
_SAMPLE_ROWS, _GROUP = 256, 64


class Moments:
    """Of one tensor's channels: mean, covariance or only variance, range, and an even sample of its rows."""

    def __init__(self, size: int, covariance: bool) -> None:
        self.mean, self.sample = torch.zeros(size), torch.zeros(0, size)
        self.divisors: Tensor | None = None
        """What `divide` was given."""
        self._rows, self._stride = 0, 1
        self._block = -(-size // (-(-size // BLOCK_CHANNELS) * _GROUP)) * _GROUP
        self._squares = torch.zeros(size)
        self._scatters = [torch.zeros(len(x), len(x)) for x in self.mean.split(self._block) if covariance]
        self._low, self._high = torch.full([size], torch.inf), torch.full([size], -torch.inf)

    def widen(self, x: Tensor) -> None:
        self._low, self._high = self._low.minimum(x.amin(0)), self._high.maximum(x.amax(0))

    def add(self, x: Tensor) -> None:
        self.widen(x)
        self.sample = torch.cat([self.sample, x[-self._rows % self._stride :: self._stride]])
        while len(self.sample) > _SAMPLE_ROWS:
            self.sample, self._stride = self.sample[::2].clone(), 2 * self._stride
        mean, rows = x.mean(0), self._rows + len(x)
        between = (mean - self.mean) * (self._rows * len(x) / rows) ** 0.5
        deviations = torch.cat([x - mean, between[None]])
        self._squares += deviations.square().sum(0)
        for scatter, part in zip(self._scatters, deviations.split(self._block, 1), strict=False):
            scatter.addmm_(part.T, part)
        self._rows, self.mean = rows, self.mean + (mean - self.mean) * len(x) / rows

    def subtract(self, shift: Tensor) -> None:
        self.mean, self.sample, self._low, self._high = (x - shift for x in self._values)

    def divide(self, divisors: Tensor) -> None:
        self.mean, self.sample, self._low, self._high = (x / divisors for x in self._values)
        self._squares /= divisors**2
        for scatter, part in zip(self._scatters, divisors.split(self._block), strict=False):
            scatter /= torch.outer(part, part)
        self.divisors = divisors

    @property
    def _values(self) -> tuple[Tensor, ...]:
        return self.mean, self.sample, self._low, self._high

    @property
    def variance(self) -> Tensor:
        return self._squares / self._rows

    @property
    def peaks(self) -> Tensor:
        return self._high.maximum(-self._low)

    def hessians(self) -> list[Tensor]:
        """The blocks of the mean of x x^T, if they were kept, with noise as strong as the model's own median channel.

        Other text wakes other channels, so this much damping loses less on it than GPTQ's usual 1%.
        """
        squares = torch.ones_like(self.mean) if self.divisors is None else self.divisors**2
        own = (self.variance + self.mean**2) * squares
        damping, found = (own.median() + 1e-4 * own.mean() + 1e-12) / squares, []
        for scatter, mean, noise in zip(
            self._scatters, *(x.split(self._block) for x in (self.mean, damping)), strict=False
        ):
            found.append(torch.addr(scatter, mean, mean, beta=1 / self._rows))
            found[-1].diagonal().add_(noise)
        return found
