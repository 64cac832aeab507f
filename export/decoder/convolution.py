"""Finite windows over time, each as one causal convolution.

A shift is a convolution with one tap. Sums of scaled shifts of the same channels fold into one, so that
`x + conv(x)`, or `unfold` with a product and a sum, needs one state and one grouped Conv.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capture.refusals import Refusal
from .integers import from_bytes, is_integer, to_bytes
from .ir import Cells, Term, Terms, content

_DEPTH = 5


def window(terms: Terms, x: Cells, weight: Tensor, bias: Tensor | None, initial: Tensor) -> Cells:
    """`x` is flat, and `weight` as `conv1d` takes it. `initial` [k - 1, channels] is NaN where it is never read."""
    groups = len(x) // weight.shape[1]
    if not terms.is_dynamic(x):
        rows = terms.values(x, (torch.arange(terms.limit),)).expand(terms.limit, -1)
        rows = torch.cat([initial.nan_to_num(0), rows.float()])
        return terms.table(F.conv1d(rows.T[None], weight, bias, groups=groups)[0].T)
    identity = weight.shape[:2] == (len(x), 1) and not weight[..., :-1].any() and bool((weight[..., -1] == 1).all())
    if identity and (bias is None or not bias.any()):
        return x
    data = {"weight": weight, "bias": bias, "initial": initial, "groups": groups}
    return terms.add(Term("window", [x], torch.float32, data), [len(weight)])


def padded_window(terms: Terms, x: Cells, head: Sequence[Cells], weight: Tensor, bias: Tensor | None) -> Cells:
    """A window after the flat rows `head`. What a row of the first token's values adds is a window over that token."""
    rows, own = head[max(len(head) + 1 - weight.shape[2], 0) :], dict[Hashable, tuple[Cells, Tensor]]()
    constants = [terms.constant(0.0).expand(len(x)) if terms.is_dynamic(row) else row for row in rows]
    result = window(terms, x, weight, bias, history(terms, constants, weight.shape[2] - 1, len(x)))
    for distance, row in enumerate(reversed(rows), 1):
        if terms.is_dynamic(row):
            own.setdefault(content(row), (row, torch.zeros_like(weight)))[1][..., distance:] += weight[..., :-distance]
    for row, taps in own.values():
        start = terms.table((torch.arange(terms.limit) == 0).float()).expand(len(row))
        first = terms.add(Term("mul", [row, start], torch.float32, {"elementwise": True, "first": True}), [len(row)])
        early = window(terms, first, taps, None, torch.zeros(weight.shape[2] - 1, len(row)))
        result = terms.add(Term("add", [result, early], torch.float32, {"elementwise": True}), [len(result)])
    return result


def restarted(terms: Terms, x: Cells, kept: Tensor, filling: float | None) -> Cells | None:
    """One window for a shift whose first rows are then filled. `kept` [positions, ...] is where they are not."""
    term = terms.only(x)
    if filling is None or not term or not _is_depthwise(term) or term.data["bias"] is not None:
        return None
    taps, initial = term.data["weight"], term.data["initial"]
    shift = bool((taps[..., 0] == 1).all()) and not taps[..., 1:].any()
    if not shift or not bool((kept.movedim(0, -1) == (torch.arange(terms.limit) >= len(initial))).all()):
        return None
    return window(terms, term.args[0], taps, None, torch.full_like(initial, filling))[x - term.base]


def history(terms: Terms, head: Sequence[Cells], rows: int, channels: int) -> Tensor:
    """The last `rows` constants before the first token."""
    known = [terms.values(row, ()).flatten().float() for row in head[-rows:]] if rows else []
    return (
        torch.stack([torch.full((channels,), torch.nan)] * (rows - len(known)) + known)
        if rows
        else torch.zeros(0, channels)
    )


def delayed(terms: Terms, cells: Cells, head: Sequence[Cells], steps: int) -> Cells:
    """What the cells were `steps` tokens earlier."""
    if not terms.is_dynamic(cells):
        rows = terms.values(cells, (torch.arange(terms.limit),)).expand(terms.limit, *cells.shape)
        known = [terms.values(row, ()) for row in head[-steps:]]
        before = torch.stack([known[0] if known else rows[0]] * (steps - len(known)) + known)
        return terms.table(torch.cat([before.to(rows.dtype), rows])[: terms.limit])
    if cells.is_complex():
        raise Refusal("shifts complex numbers along time, which has no rule")
    if is_integer(terms, cells):
        dtype = terms.owners(cells)[0].dtype
        parts, *earlier = (to_bytes(terms, x, dtype) for x in (cells, *head))
        return from_bytes(terms, delayed(terms, parts, earlier, steps), dtype)
    taps = F.pad(torch.ones(cells.numel(), 1, 1), (0, steps))
    return padded_window(terms, cells.flatten(), [row.flatten() for row in head], taps, None).reshape(cells.shape)


class _Taps(NamedTuple):
    """For each of n cells: `taps` [n, k] over one source cell, plus `bias` [n]. `initial` is [n, k - 1]."""

    taps: Tensor
    bias: Tensor
    initial: Tensor

    def widened(self, size: int) -> "_Taps":
        extra = (size - self.taps.shape[1], 0)
        return _Taps(F.pad(self.taps, extra), self.bias, F.pad(self.initial, extra, value=torch.nan))


def folded_sum(terms: Terms, addends: Sequence[Cells], signs: Sequence[int]) -> Cells | None:
    """One window for the sum of flat cells, if they all are windows over the same channels."""
    if any(terms.fixed(x) is not None for x in addends):  # A bias folds only into a whole convolution.
        wholes = [(x, terms.only(x)) for x in addends if terms.fixed(x) is None]
        if not all(term and term.kind == "window" and term.width == len(x) for x, term in wholes):
            return None
    source = next((found for x in addends if (found := _source(terms, x, _DEPTH)) is not None), None)
    total = None if source is None else _sum([_taps(terms, x, source, _DEPTH) for x in addends], signs)
    if source is None or total is None:
        return None
    return window(terms, source, total.taps[:, None], total.bias if total.bias.any() else None, total.initial.T)


def _is_depthwise(term: Term) -> bool:
    return term.kind == "window" and term.data["weight"].shape[1] == 1


def _source(terms: Terms, cells: Cells, depth: int) -> Cells | None:
    """The cell that a depthwise window behind each cell reads."""
    source = torch.empty_like(cells)
    for term, at, local in terms.split(cells):
        if _is_depthwise(term):
            source[at] = term.args[0][local * len(term.args[0]) // term.width]
            continue
        inner = [x[local] for x in term.args if terms.fixed(x) is None] if term.kind in ("mul", "add") else []
        if not depth or len(inner) != 1 or (found := _source(terms, inner[0], depth - 1)) is None:
            return None
        source[at] = found
    return source


def _taps(terms: Terms, cells: Cells, source: Cells, depth: int) -> _Taps | None:
    parts = []
    for term, at, local in terms.split(cells):
        count = len(at)
        if torch.equal(cells[at], source[at]):
            found: _Taps | None = _Taps(torch.ones(count, 1), torch.zeros(count), torch.zeros(count, 0))
        elif term.kind == "constant":
            found = _Taps(torch.zeros(count, 1), term.data["values"][local].float(), torch.zeros(count, 0))
        elif _is_depthwise(term):
            channels, bias = local * len(term.args[0]) // term.width, term.data["bias"]
            bias = torch.zeros(count) if bias is None else bias[local]
            found = _Taps(term.data["weight"][local, 0], bias, term.data["initial"].T[channels])
            found = found if torch.equal(term.args[0][channels], source[at]) else None
        elif depth and term.kind in ("add", "sub", "mul"):
            found = _combined(term.kind, [_taps(terms, x[local], source[at], depth - 1) for x in term.args])
        else:
            found = None
        if found is None:
            return None
        parts.append((at, found))
    size, order = max(x.taps.shape[1] for _, x in parts), torch.cat([at for at, _ in parts]).argsort()
    return _Taps(*(torch.cat(field)[order] for field in zip(*(x.widened(size) for _, x in parts), strict=True)))


def _combined(kind: str, parts: list[_Taps | None]) -> _Taps | None:
    if kind != "mul":
        return _sum(parts, (1, 1 if kind == "add" else -1))
    for x, factor in (parts, parts[::-1]):
        if x is not None and factor is not None and not factor.taps.any():
            return _Taps(x.taps * factor.bias[:, None], x.bias * factor.bias, x.initial)
    return None


def _sum(parts: Sequence[_Taps | None], signs: Sequence[int]) -> _Taps | None:
    """None if the parts disagree on what stood before the first token."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    size = max(part.taps.shape[1] for part in known)
    taps, bias, initial = torch.zeros(1), torch.zeros(1), torch.tensor(torch.nan)
    for part, sign in zip((part.widened(size) for part in known), signs, strict=True):
        if bool(((initial - part.initial).abs() > 0).any()):
            return None
        taps, bias, initial = taps + sign * part.taps, bias + sign * part.bias, initial.fmax(part.initial)
    return _Taps(taps, bias, initial)
