"""The steps of a forward pass that look across tokens: convolution and attention.

Layers hold the weights and a `Mixer` does these steps, so the same layers serve a whole pass, a padded batch,
and a step that continues from earlier state.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mdha.errors import InputError

from .config import AttentionConfig
from .positions import rotate

Observer = Callable[[str, Tensor], None]
"""Receives each stage's result, as [batch, length, channels]."""

_MASKED = -3e4  # Far below any score, and still finite in fp16 after a score is added.


@dataclass(frozen=True)
class State:
    """What a later `step` needs. A step returns a new one and never changes the one it was given."""

    tensors: dict[str, Tensor]
    """Per layer: `conv` [batch, kernel_size - 1, channels], the last real rows before the convolution,
    and `key` and `value` [batch, heads, length, head_size], after it."""
    positions: Tensor
    """[batch, length]: the position of each cached token, and -1 at padding."""


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Mixer:
    """One eager pass over a chunk of tokens, with any padding mask and an optional earlier state.

    `pack` moves each row's real tokens to its front, so that between `pack` and `unpack` padding
    only ever follows them and cannot enter a causal window.
    """

    def __init__(
        self,
        chunk: Tensor,
        padding_mask: Tensor | None = None,
        state: State | None = None,
        observer: Observer | None = None,
    ) -> None:
        batch, length = chunk.shape[:2]
        if state is not None and state.positions.shape[0] != batch:
            raise InputError(f"the state has {state.positions.shape[0]} rows, but the input has {batch}")
        self.rotary: tuple[Tensor, Tensor] | None = None
        self.slopes: Tensor | None = None
        self.offset_bias: Tensor | None = None
        """[2 * reach + 1, heads]: what a score gains at each offset of the key. The end rows hold beyond them."""
        self.memory: tuple[Tensor, Tensor | None] | None = None
        """For cross-attention: the encoder's output and which of its rows are real."""
        self.real: Tensor | None = None
        self._observer, self._padding = observer, padding_mask
        self._past = state.tensors if state else {}
        self._present: dict[str, Tensor] = {}
        self._plain = padding_mask is None and state is None

        steps = torch.arange(length, device=chunk.device).expand(batch, length)
        self.positions = steps + (state.positions >= 0).sum(1, keepdim=True) if state else steps
        self._keys = self.positions
        if padding_mask is not None:
            if padding_mask.dtype != torch.bool or padding_mask.shape != chunk.shape[:2]:
                raise InputError(
                    "padding_mask must be a bool tensor [batch, length] that is True at padding; "
                    "for a Hugging Face mask pass `attention_mask == 0`"
                )
            seen = (~padding_mask).long().cumsum(1)
            self._counts = seen[:, -1:]
            self._places = torch.where(padding_mask, self._counts + steps - seen, seen - 1)
            self.real = steps < self._counts
            self._keys = torch.where(self.real, self.positions, -1)
            self.positions = torch.where(self.real, self.positions, 0)
        if state:
            self._keys = torch.cat([state.positions, self._keys], 1)

    def pack(self, x: Tensor) -> Tensor:
        if self._padding is None:
            return x
        x = x.masked_fill(_spread(self._padding, x), 0)
        return x.scatter(1, _spread(self._places, x), x)

    def unpack(self, x: Tensor) -> Tensor:
        """Puts rows back where they came from, with zeros at padding."""
        if self._padding is None:
            return x
        return x.gather(1, _spread(self._places, x)).masked_fill(self._padding[..., None], 0)

    def state(self) -> State:
        return State(self._present, self._keys)

    def stage(self, name: str, x: Tensor) -> Tensor:
        """Marks `x` as the result of a stage, which the parity gate can compare."""
        if self._observer is not None:
            self._observer(name, x)
        return x

    def convolve(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
        history = weight.shape[2] - 1
        if causal and history:
            name = layer + "conv"
            past = self._past.get(name)
            x = F.pad(x, (0, 0, history, 0)) if past is None else torch.cat([past, x], 1)
            if self.real is None:
                self._present[name] = x[:, -history:].clone()
            else:
                rows = self._counts + torch.arange(history, device=x.device)
                self._present[name] = x.gather(1, _spread(rows, x))
        elif history:
            if self.real is not None:
                x = x.masked_fill(~self.real[..., None], 0)
            x = F.pad(x, (0, 0, history // 2, history - history // 2))
        groups = x.shape[2] // weight.shape[1]
        return F.conv1d(x.transpose(1, 2), weight, bias, groups=groups).transpose(1, 2)

    def attend(self, layer: str, qkv: Tensor, config: AttentionConfig, causal: bool, dropout: float) -> Tensor:
        heads = [config.heads, config._kv_heads, config._kv_heads]
        # A convolution leaves time as the innermost axis, for which torch's attention would hold every score.
        q, k, v = split_heads(qkv.contiguous(), config._head_size).split(heads, 1)
        if self.rotary is not None:
            cos, sin = (table[self.positions][:, None] for table in self.rotary)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if causal:
            k, v = self._extend(layer + "key", k), self._extend(layer + "value", v)
        mask = self._mask(causal, q.dtype)
        return merge_heads(_attention(q, k, v, mask, config, causal and mask is None, dropout))

    def cross_attend(
        self, layer: str, q: Tensor, project: Callable[[Tensor], Tensor], config: AttentionConfig
    ) -> Tensor:
        assert self.memory is not None
        memory, real = self.memory
        k, v = project(memory).chunk(2, -1)
        mask = None if real is None else (real | ~real[:, :1])[:, None, None]
        q, k, v = (split_heads(x, config._head_size) for x in (q, k, v))
        return merge_heads(_attention(q, k, v, mask, config, False, 0.0))

    def _extend(self, name: str, new: Tensor) -> Tensor:
        self._present[name] = torch.cat([self._past[name], new], 2) if self._past else new
        return self._present[name]

    def _mask(self, causal: bool, dtype: torch.dtype) -> Tensor | None:
        if self._plain and self.slopes is None and self.offset_bias is None:
            return None
        keys, queries = self._keys[:, None, None, :], self.positions[:, None, :, None]
        allowed = (keys >= 0) & ((keys <= queries) if causal else (queries >= 0))
        if self.real is not None:
            # Padding may look anywhere: its result is dropped, and a row with no key would be NaN.
            allowed = allowed | ~self.real[:, None, :, None]
        if self.offset_bias is not None:
            reach = self.offset_bias.shape[0] // 2
            rows = (self._keys[:, None, :] - self.positions[:, :, None]).clamp(-reach, reach) + reach
            return torch.where(allowed, F.embedding(rows, self.offset_bias).permute(0, 3, 1, 2).to(dtype), _MASKED)
        if self.slopes is None:
            return allowed
        distance = (keys - queries).abs().to(dtype)
        return torch.where(allowed, -self.slopes[:, None, None] * distance, _MASKED)


def _spread(index: Tensor, like: Tensor) -> Tensor:
    """[batch, length] repeated over the channels of `like`, if it has any."""
    return index if like.dim() == 2 else index[..., None].expand(-1, -1, like.shape[2])


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, config: AttentionConfig, causal: bool, p: float
) -> Tensor:
    grouped = config.heads != config._kv_heads
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, scale=config._scale, enable_gqa=grouped)
