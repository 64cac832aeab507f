"""The taps of MDHA's convolution."""

import torch
from torch import Tensor, nn


class TokenConv(nn.Module):
    """Depthwise taps for several packed projections, oldest token first, as `Conv1d` has them.

    `parts` gives each projection's channels and how many distinct kernels repeat across them.
    """

    rows: Tensor

    def __init__(self, parts: list[tuple[int, int]], kernel_size: int, bias: bool, causal: bool) -> None:
        super().__init__()
        rows, kernels = [], 0
        for channels, distinct in parts:
            rows.append(kernels + torch.arange(channels, device="cpu") % distinct)
            kernels += distinct
        self.register_buffer("rows", torch.cat(rows), persistent=False)
        self.current = kernel_size - 1 if causal else (kernel_size - 1) // 2
        taps = torch.full((kernels, 1, kernel_size), 0.5 / kernel_size)  # Primer's initial taps
        taps[..., self.current] = 0.5
        self.weight = nn.Parameter(taps)
        self.bias = nn.Parameter(torch.zeros(kernels)) if bias else None

    def per_channel(self) -> tuple[Tensor, Tensor | None]:
        if len(self.rows) == len(self.weight):
            return self.weight, self.bias
        bias = None if self.bias is None else self.bias.index_select(0, self.rows)
        return self.weight.index_select(0, self.rows), bias

    def identity(self) -> Tensor:
        """Taps that pass each token through unchanged."""
        taps = torch.zeros(self.weight.shape, device="cpu")
        taps[..., self.current] = 1.0
        return taps
