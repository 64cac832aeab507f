"""Integers in state. Each is kept as its bytes, which every float type holds exactly, down to bf16.

So one kind of state serves every back end and precision, and no value of an int64 is rounded on its way through.
"""

from functools import partial

import torch
from torch import Tensor

from .ir import Cells, Term, Terms


def is_integer(terms: Terms, cells: Cells) -> bool:
    """Booleans count too."""
    return not cells.is_complex() and not terms.owners(cells)[0].dtype.is_floating_point


def to_bytes(terms: Terms, cells: Cells, dtype: torch.dtype) -> Cells:
    """[bytes, *cells.shape] floats, the lowest first. The highest has the sign."""
    parts = []
    for index in range(dtype.itemsize):
        data = {"elementwise": True, "index": index, "highest": index == dtype.itemsize - 1}
        term = Term("byte", [cells.flatten()], torch.float32, data, partial(_byte, index, bool(data["highest"])))
        parts.append(terms.add(term, cells.shape, (index, dtype)))
    return torch.stack(parts)


def from_bytes(terms: Terms, parts: Cells, dtype: torch.dtype) -> Cells:
    term = Term("from bytes", [x.flatten() for x in parts], dtype, {"elementwise": True}, partial(_whole, dtype))
    return terms.add(term, parts.shape[1:], "whole")


def _byte(index: int, highest: bool, values: Tensor) -> Tensor:
    shifted = values.long() >> 8 * index
    return (shifted if highest else shifted & 255).float()


def _whole(dtype: torch.dtype, *parts: Tensor) -> Tensor:
    return torch.stack([part.long() * 256**index for index, part in enumerate(parts)]).sum(0).to(dtype)
