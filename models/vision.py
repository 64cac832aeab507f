"""The Vision Transformer, with MDHA or CvT's Convolutional Attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdha.errors import InputError

from .attention import SelfAttention
from .blocks import Attention, Stack
from .checkpoint import Architecture
from .config import AttentionConfig, VisionConfig
from .mixing import Mixer, merge_heads, split_heads


class ConvolutionalAttention(nn.Module):
    """CvT's attention over [batch, tokens, width], where the tokens are a `grid` of patches, row by row.

    Each of Q, K and V is a centred depthwise 2D convolution, BatchNorm, then a linear layer. A class
    token comes first and bypasses the convolution. Scores are scaled by the width, not the head size.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        grid: tuple[int, int],
        *,
        kernel_size: int = 3,
        kv_stride: int = 1,
        class_token: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.head_size = AttentionConfig(width=width, heads=heads)._head_size
        if kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd for a centred 2D convolution, not {kernel_size}")
        self.grid, self.bypass = grid, int(class_token)
        self.conv = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, kernel_size, stride, kernel_size // 2, groups=width, bias=False),
                nn.BatchNorm2d(width),
            )
            for stride in (1, kv_stride, kv_stride)
        )
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(3))
        self.output = nn.Linear(width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.bypass + self.grid[0] * self.grid[1]
        if x.dim() != 3 or x.shape[1] != tokens:
            raise InputError(f"expected [batch, {tokens}, width] for grid {self.grid}, got {list(x.shape)}")
        return self._mix(x, Mixer(x), "")

    def _mix(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor:
        image = x[:, self.bypass :].transpose(1, 2).unflatten(2, self.grid)
        projected = []
        for part, conv, linear in zip("qkv", self.conv, self.qkv, strict=True):
            rows = mixer.stage(f"{layer}convolution_{part}", conv(image).flatten(2).transpose(1, 2))
            rows = torch.cat([x[:, :1], rows], 1) if self.bypass else rows
            rows = mixer.stage(f"{layer}projection_{part}", linear(rows))
            projected.append(split_heads(rows, self.head_size))
        q, k, v = projected
        return self.output(merge_heads(F.scaled_dot_product_attention(q, k, v, scale=x.shape[2] ** -0.5)))


def _attention(config: VisionConfig) -> Attention:
    if config.attention == "mdha":
        return SelfAttention(config, causal=False, causal_taps=config.encoder_taps == "causal")
    side = config.image_size // config.patch_size
    return ConvolutionalAttention(
        config.width,
        config.heads,
        (side, side),
        kernel_size=config.kernel_size,
        kv_stride=config.kv_stride,
        bias=config.bias,
    )


class VisionTransformer(Stack, Architecture):
    """Normalised pixels [batch, channels, size, size] to class scores."""

    _kind = "vision"
    _config_type = VisionConfig
    config: VisionConfig

    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config, [_attention(config) for _ in range(config.layers)])
        self.config = config
        patches = (config.image_size // config.patch_size) ** 2
        self.patches = nn.Conv2d(config.channels, config.width, config.patch_size, config.patch_size)
        self.class_token = nn.Parameter(torch.randn(1, 1, config.width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, 1 + patches, config.width) * 0.02)
        self.head = nn.Linear(config.width, len(config.labels))

    def forward(self, pixels: Tensor) -> Tensor:
        return self._run(pixels, Mixer(pixels, observer=self._observer))

    def _run(self, pixels: Tensor, mixer: Mixer) -> Tensor:
        size = (self.config.channels, self.config.image_size, self.config.image_size)
        if pixels.shape[1:] != size:
            raise InputError(f"expected pixels [batch, {', '.join(map(str, size))}], got {[*pixels.shape]}")
        x = self.patches(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self._blocks(x, mixer)[:, 0]))
