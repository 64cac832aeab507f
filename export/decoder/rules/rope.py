"""Recognising RoPE in a head's channels, however the code pairs and turns them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir import Cells, Terms


@dataclass
class Rotation:
    x: Cells
    """[heads, head size], before it."""
    cos: Tensor
    sin: Tensor
    interleaved: bool


def rotation_of(terms: Terms, y: Cells) -> Rotation | None:
    """Each turned channel is a sum of two channels, each times a table of positions."""
    turned = torch.zeros(y.numel(), dtype=torch.bool)
    sources, tables, signs = (torch.zeros(2, y.numel(), dtype=torch.int64) for _ in range(3))
    for term, at, local in terms.split(y):
        products = [_product(terms, x[local]) for x in term.args] if term.kind in ("add", "sub") else []
        for side, found in enumerate(products if None not in products else ()):
            assert found is not None
            turned[at], (sources[side, at], tables[side, at], signs[side, at]) = True, found
            signs[side, at] *= -1 if side and term.kind == "sub" else 1
    count = int(turned.reshape(y.shape)[0].sum())
    if (
        not count
        or count % 2
        or not torch.equal(turned.reshape(y.shape), (torch.arange(y.shape[1]) < count).expand(y.shape))
    ):
        return None
    sources, tables, signs = (x.reshape(2, *y.shape)[..., :count] for x in (sources, tables, signs))
    if not (bool((tables == tables[:, :1]).all()) and bool((signs == signs[:, :1]).all())):
        return None
    factors = terms.values(tables[:, 0], (torch.arange(terms.limit),)).float() * signs[:, 0]
    factors, channels = factors.expand(terms.limit, 2, count), torch.arange(count)
    for interleaved in (False, True):
        first, second = (channels[0::2], channels[1::2]) if interleaved else channels.chunk(2)
        for own, other in ((0, 1), (1, 0)):
            a, b = sources[own][:, first], sources[other][:, first]
            cos, sin = factors[:, own, first], -factors[:, other, first]
            for side in (0, 1):
                paired = torch.equal(sources[side][:, second], a) and torch.equal(sources[1 - side][:, second], b)
                if (
                    paired
                    and torch.equal(factors[:, side, second], sin)
                    and torch.equal(factors[:, 1 - side, second], cos)
                ):
                    x = y.clone()
                    x[:, first], x[:, second] = a, b
                    return Rotation(x, cos, sin, interleaved)
    return None


def _product(terms: Terms, cells: Cells) -> tuple[Cells, Cells, Tensor] | None:
    """For each cell: a channel, a table, and the sign of their product."""
    cells, outer = _unsigned(terms, cells)
    args = terms.operands(cells, "mul")
    if args is None or terms.is_dynamic(args[0]) == terms.is_dynamic(args[1]):
        return None
    x, table = args if terms.is_dynamic(args[0]) else args[::-1]
    x, inner = _unsigned(terms, x)
    return x, table, outer * inner


def _unsigned(terms: Terms, cells: Cells) -> tuple[Cells, Tensor]:
    plain, signs = cells.clone(), torch.ones_like(cells)
    for term, at, local in terms.split(cells):
        if term.kind == "neg" or (term.kind == "mul" and terms.number(term.args[1]) == -1):
            plain[at], signs[at] = term.args[0][local], -1
    return plain, signs
