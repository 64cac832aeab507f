"""The parts that every architecture shares: feed-forward, block and stack."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from mdha.errors import InputError

from .attention import CrossAttention, SelfAttention
from .config import StackConfig, TokenConfig
from .mixing import Mixer
from .positions import alibi_slopes, relative_buckets, rotary_tables, sinusoids


class Attention(Protocol):
    def _mix(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor: ...


def _squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "squared_relu": _squared_relu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _norm(config: StackConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class FeedForward(nn.Module):
    def __init__(self, config: StackConfig) -> None:
        super().__init__()
        inner = config.ffn_width or 4 * config.width
        self.activation = config.activation
        self.up = nn.Linear(config.width, inner, config.bias)
        self.gate = nn.Linear(config.width, inner, config.bias) if config.gated else None
        self.down = nn.Linear(inner, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        activate = _ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, config: StackConfig, attention: Attention, cross: bool) -> None:
        super().__init__()
        self.placement = config.norm_placement
        self.attention, self.attention_norm = attention, _norm(config)
        self.cross_attention = CrossAttention(config) if cross else None
        if cross:
            self.cross_attention_norm = _norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), _norm(config)

    def forward(self, x: Tensor, mixer: Mixer, layer: str) -> Tensor:
        def residual(x: Tensor, stage: str, branch: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
            if self.placement == "post":
                return norm(x + mixer.stage(layer + stage, branch(x)))
            if self.placement == "primer" and stage == "feed_forward":
                return x + mixer.stage(layer + stage, norm(branch(x)))
            return x + mixer.stage(layer + stage, branch(norm(x)))

        attend = partial(self.attention._mix, mixer=mixer, layer=layer)
        x = residual(x, "attention", attend, self.attention_norm)
        if self.cross_attention is not None:
            attend = partial(self.cross_attention._mix, mixer=mixer, layer=layer)
            x = residual(x, "cross_attention", attend, self.cross_attention_norm)
        return residual(x, "feed_forward", self.feed_forward, self.feed_forward_norm)


class Stack(nn.Module):
    """Blocks, then the final norm."""

    def __init__(self, config: StackConfig, attentions: list[Attention], cross: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(config, attention, cross) for attention in attentions)
        self.norm = _norm(config) if config.final_norm else nn.Identity()

    def _blocks(self, x: Tensor, mixer: Mixer) -> Tensor:
        x = mixer.stage("embedding_sum", x)
        for index, block in enumerate(self.layers):
            x = block(x, mixer, f"layers.{index}.")
        return x


class TokenStack(Stack):
    """A stack over embedded token ids."""

    table: Tensor
    cos: Tensor
    sin: Tensor
    slopes: Tensor
    buckets: Tensor

    def __init__(self, config: TokenConfig, causal: bool, causal_taps: bool, cross: bool = False) -> None:
        layers: list[Attention] = [SelfAttention(config, causal, causal_taps) for _ in range(config.layers)]
        super().__init__(config, layers, cross)
        self._tokens = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        tables = {}
        if config.positions == "learned":
            self.positions = nn.Embedding(config.max_length, config.width)
            nn.init.normal_(self.positions.weight, std=0.02)
        elif config.positions == "sinusoidal":
            tables["table"] = sinusoids(config.max_length, config.width)
        elif config.positions == "rotary":
            tables["cos"], tables["sin"] = rotary_tables(
                config.max_length, config._head_size, config.rotary_base, config.rotary_divisors
            )
        elif config.positions == "alibi":
            tables["slopes"] = alibi_slopes(config.heads // config.alibi_groups).repeat(config.alibi_groups)
        elif config.positions == "relative":
            self.relative_bias = nn.Embedding(config.relative_buckets, config.heads)
            nn.init.normal_(self.relative_bias.weight, std=config.width**-0.5)
            tables["buckets"] = relative_buckets(config.relative_buckets, config.relative_distance, causal)
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def _hidden(self, tokens: Tensor, mixer: Mixer) -> Tensor:
        """The last block's output for packed `tokens`, before the final norm."""
        config = self._tokens
        x = self.embedding(tokens)
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if config.positions == "learned":
            x = x + self.positions(mixer.positions)
        elif config.positions == "sinusoidal":
            x = x + F.embedding(mixer.positions, self.table)
        elif config.positions == "rotary":
            mixer.rotary = (self.cos, self.sin)
        elif config.positions == "alibi":
            mixer.slopes = self.slopes
        elif config.positions == "relative":
            mixer.offset_bias = self.relative_bias(self.buckets)
        return self._blocks(x, mixer)

    def _checked(self, tokens: Tensor, mixer: Mixer) -> Tensor:
        """`tokens`, packed. Refuses ids and positions that the tables do not hold."""
        config, tokens = self._tokens, mixer.pack(tokens)
        if is_compiling():  # The runtime makes the same checks before it runs the graph.
            return tokens
        if tokens.dim() != 2 or not tokens.numel():
            raise InputError(f"tokens must be [batch, length] and not empty, got {list(tokens.shape)}")
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise InputError(f"token ids must be 0 to {config.vocab_size - 1}")
        if (length := int(mixer.positions.max()) + 1) > config.max_length:
            raise InputError(f"the sequence has {length} tokens, but max_length is {config.max_length}")
        return tokens
