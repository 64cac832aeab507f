"""Tables that tell a model where each token stands."""

import math

import torch
from torch import Tensor


def _angles(length: int, size: int, base: float, divisors: tuple[float, ...] | None = None) -> Tensor:
    frequencies = 1.0 / base ** (torch.arange(0, size, 2, device="cpu") / size)
    if divisors:
        frequencies = frequencies / torch.tensor(divisors, device="cpu")
    return torch.outer(torch.arange(length, dtype=torch.float32, device="cpu"), frequencies)


def sinusoids(length: int, width: int) -> Tensor:
    """[length, width], sines in the even channels and cosines in the odd ones."""
    angles = _angles(length, width, 10000.0)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].contiguous()


def rotary_tables(
    length: int, head_size: int, base: float, divisors: tuple[float, ...] | None
) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [length, head_size / 2]."""
    angles = _angles(length, head_size, base, divisors)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns channel i of each head against channel i + head_size / 2, as Llama does."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series; heads past a power of two take every other slope of the next one."""
    whole = 2 ** int(math.log2(heads))
    exponents = [(i + 1) / whole for i in range(whole)] + [(i + 0.5) / whole for i in range(heads - whole)]
    return torch.tensor([2.0 ** (-8 * exponent) for exponent in exponents], device="cpu")


def relative_buckets(buckets: int, distance: int, causal: bool) -> Tensor:
    """T5's bucket for each offset of a key from its query, from `-distance` to `distance`.

    Near keys have a bucket each, and far ones share buckets that widen geometrically. Unless attention is
    causal, the upper half of the buckets is for later keys.
    """
    offsets = torch.arange(-distance, distance + 1, device="cpu")
    count, gaps = (buckets, (-offsets).clamp(min=0)) if causal else (buckets // 2, offsets.abs())
    exact = count // 2
    widening = (gaps.clamp(min=exact) / exact).log() / math.log(distance / exact) * (count - exact)
    found = torch.where(gaps < exact, gaps, (exact + widening.long()).clamp(max=count - 1))
    return found if causal else found + count * (offsets > 0)
