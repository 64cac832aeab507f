"""GridMask: occlusion by a regular grid of squares."""

import math

import torch
from torch import Tensor, nn

from mdha.errors import InputError


class GridMask(nn.Module):
    """Multiplies normalised images [..., channels, height, width] by a grid of zeros and ones.

    The grid tiles a unit of side `d`, a number or an inclusive range to draw from. In each unit,
    stripes of width `ceil(r * d)` are kept and the square between them is dropped. The first stripes
    start at column `delta_x` and row `delta_y`, drawn from 0 to d - 1 unless given. Each image gets
    its own draw. In `eval()` mode images pass unchanged.
    """

    def __init__(
        self,
        r: float = 0.6,
        d: int | tuple[int, int] = (96, 224),
        delta_x: int | None = None,
        delta_y: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        low, high = (d, d) if isinstance(d, int) else d
        if not 0 <= r <= 1:
            raise InputError(f"r must be between 0 and 1, not {r}")
        if not 1 <= low <= high:
            raise InputError(f"d must be a positive size or a range (low, high), not {d}")
        self.r, self.d, self.delta_x, self.delta_y, self.seed = r, (low, high), delta_x, delta_y, seed
        self._generator: torch.Generator | None = None
        self._worker: int | None = None

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() < 3:
            raise InputError(f"expected images [..., channels, height, width], got {list(images.shape)}")
        if not self.training or not images.numel():
            return images
        height, width = images.shape[-2:]
        masks = torch.stack([self._mask(height, width) for _ in range(math.prod(images.shape[:-3]))])
        return images * masks.view(*images.shape[:-3], 1, height, width).to(images)

    def _mask(self, height: int, width: int) -> Tensor:
        d = self._draw(*self.d)
        stripe = math.ceil(round(self.r * d, 9))  # 0.55 * 100 is 55.00000000000001
        rows, columns = (
            (torch.arange(size) - (self._draw(0, d - 1) if delta is None else delta)) % d < stripe
            for size, delta in ((height, self.delta_y), (width, self.delta_x))
        )
        return rows[:, None] | columns

    def _draw(self, low: int, high: int) -> int:
        # A DataLoader worker holds a copy of this object, and would repeat the other workers' draws.
        info = torch.utils.data.get_worker_info()
        worker = info.seed if info else 0
        if self.seed is not None and worker != self._worker:
            self._generator, self._worker = torch.Generator().manual_seed(self.seed ^ worker), worker
        return int(torch.randint(low, high + 1, (), generator=self._generator))
