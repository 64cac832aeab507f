"""Multi-DConv-Head Attention, and the plain cross-attention that goes with it."""

import torch
from torch import Tensor, nn

from mdha.errors import InputError

from .config import AttentionConfig, ConvKind, Taps
from .convolution import TokenConv
from .mixing import Mixer, State


class SelfAttention(nn.Module):
    """Project to Q, K and V, convolve over time, attend, project back."""

    def __init__(self, config: AttentionConfig, causal: bool, causal_taps: bool, dropout: float = 0) -> None:
        super().__init__()
        self.config, self.causal, self.causal_taps, self.dropout = config, causal, causal_taps, dropout
        width, sizes = config.width, config._projections
        inner = config.heads * config._head_size
        self.qkv: nn.Linear | nn.Conv1d
        if config.conv == "full":
            self.qkv = nn.Conv1d(width, sum(sizes.values()), config.kernel_size, bias=config.bias)
        else:
            self.qkv = nn.Linear(width, sum(sizes.values()), config.bias)
        if config.conv in ("depthwise", "separable"):
            shared = {"per_head": None, "shared_heads": config._head_size, "single": 1}[config.taps]
            channels = [sizes[part] for part in sizes if part in config.conv_on]
            if config.conv == "separable":
                channels = [width] * len(sizes)
            parts = [(size, shared or size) for size in channels]
            self.conv = TokenConv(parts, config.kernel_size, config.conv_bias, causal_taps)
        if config.query_from_key:
            self.query = nn.Linear(sizes["k"], inner, config.bias)
        self.output = nn.Linear(inner, width, config.bias)

    def _mix(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor:
        qkv = self._queries_keys_values(x, mixer, layer)
        if self.config.query_from_key:
            qkv = torch.cat([self.query(qkv[..., : self.query.in_features]), qkv], -1)
        dropout = self.dropout if self.training else 0.0
        return self.output(mixer.attend(layer, qkv, self.config, self.causal, dropout))

    def _queries_keys_values(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor:
        config, sizes = self.config, self.config._projections

        def convolve(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            convolved = mixer.convolve(layer, rows, weight, bias, self.causal_taps)
            return mixer.stage(layer + "convolution", convolved)

        if config.conv == "full":
            return convolve(x, self.qkv.weight, self.qkv.bias)
        if config.conv == "separable":
            inputs = convolve(torch.cat([x] * len(sizes), -1), *self.conv.per_channel())
            weights = self.qkv.weight.split(list(sizes.values()))
            pairs = zip(inputs.split(config.width, -1), weights, strict=True)
            qkv = torch.cat([nn.functional.linear(rows, weight) for rows, weight in pairs], -1)
            return mixer.stage(layer + "projection", qkv if self.qkv.bias is None else qkv + self.qkv.bias)

        qkv = mixer.stage(layer + "projection", self.qkv(x))
        chosen = [part for part in sizes if part in config.conv_on]
        if config.conv == "none":
            return qkv
        if len(chosen) == len(sizes):
            return convolve(qkv, *self.conv.per_channel())
        parts = dict(zip(sizes, qkv.split(list(sizes.values()), -1), strict=True))
        convolved = convolve(torch.cat([parts[part] for part in chosen], -1), *self.conv.per_channel())
        parts.update(zip(chosen, convolved.split([sizes[part] for part in chosen], -1), strict=True))
        return torch.cat(list(parts.values()), -1)


class MultiDConvHeadAttention(SelfAttention):
    """Primer's self-attention over [batch, length, width].

    `padding_mask` is [batch, length] and True at padding, as in `nn.MultiheadAttention`. Padding may
    stand anywhere: each row gives what its real tokens give alone, and zeros at padding. With
    `causal=False` attention is bidirectional and the taps are centred, unless `causal_taps` is set.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kernel_size: int = 3,
        taps: Taps = "per_head",
        conv: ConvKind = "depthwise",
        conv_on: str = "qkv",
        kv_heads: int | None = None,
        bias: bool = True,
        conv_bias: bool = True,
        causal: bool = True,
        causal_taps: bool = False,
        dropout: float = 0.0,
    ) -> None:
        config = AttentionConfig(
            width=width,
            heads=heads,
            kernel_size=kernel_size,
            taps=taps,
            conv=conv,
            conv_on=conv_on,
            kv_heads=kv_heads,
            bias=bias,
            conv_bias=conv_bias,
        )
        super().__init__(config, causal, causal or causal_taps, dropout)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        return self._run(x, None, padding_mask)[0]

    def step(self, x: Tensor, state: State | None = None, padding_mask: Tensor | None = None) -> tuple[Tensor, State]:
        """Continues from `state` with any number of new tokens."""
        if not self.causal:
            raise InputError("bidirectional attention has no state to continue from; call the layer instead")
        return self._run(x, state, padding_mask)

    def _run(self, x: Tensor, state: State | None, padding_mask: Tensor | None) -> tuple[Tensor, State]:
        if x.dim() != 3 or x.shape[2] != self.config.width:
            raise InputError(f"expected [batch, length, {self.config.width}], got {list(x.shape)}")
        mixer = Mixer(x, padding_mask, state)
        return mixer.unpack(self._mix(mixer.pack(x), mixer, "")), mixer.state()


class CrossAttention(nn.Module):
    """Attention from the decoder to the encoder's output. It has no convolution."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        self.config = config
        self.q = nn.Linear(config.width, config.heads * config._head_size, config.bias)
        self.kv = nn.Linear(config.width, 2 * config._kv_heads * config._head_size, config.bias)
        self.output = nn.Linear(self.q.out_features, config.width, config.bias)

    def _mix(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor:
        return self.output(mixer.cross_attend(layer, self.q(x), self.kv, self.config))
