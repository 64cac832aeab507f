"""Recognising the attention that one fused operator computes: a scale, a soft cap, a bias, a mask and a softmax."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch

from ..arithmetic import pointwise
from ..bounds import HIDDEN
from ..ir import Cells, Term, Terms
from ..key_reads import grouped
from ..time_tensor import Context
from .attention_mask import NotFused, pattern_of
from .key_padding import key_cells, widened, without_padding
from .rope import rotation_of
from .sinks import as_sinks, reads_all_keys


@dataclass
class _Scores:
    """softcap(scale * q . k) + biases, for each head. Each of `gates` must be 1 wherever a key is seen."""

    q: Cells | None = None
    k: Cells | None = None
    scale: float = 1.0
    softcap: float = 0.0
    biases: list[Cells] = field(default_factory=list)
    gates: list[Cells] = field(default_factory=list)
    shifted: bool = False
    """Whether all of a query's scores were moved by as much, such as their largest, which a softmax does not notice."""


def _unswapped(terms: Terms, cells: Cells, swapped: bool) -> tuple[Term | None, Cells, bool]:
    while (inner := terms.operands(cells, "swapped")) is not None:
        cells, swapped = inner[0], not swapped
    return terms.only(cells), cells, swapped


def per_query(terms: Terms, cells: Cells, swapped: bool = False) -> Cells | None:
    """The query's own cells, if these vary with the query alone."""
    term, cells, swapped = _unswapped(terms, cells, swapped)
    if term is None or term.kind != "along" or term.data["axis"] != swapped:
        return None
    return term.args[0][cells - term.base]


def _read(terms: Terms, cells: Cells, swapped: bool = False) -> _Scores:
    term, cells, swapped = _unswapped(terms, cells, swapped)

    def upright(x: Cells) -> Cells:
        return terms.swapped(x) if swapped else x

    scored = any(owner.scored for owner in terms.owners(cells))
    if term is not None and term.kind == "scores":
        q, k = (x[cells - term.base] for x in (term.args[::-1] if swapped else term.args))
        return _Scores(q, k)
    if term is not None and (steady := without_drift(terms, term, cells)) is not None:
        return _Scores(biases=[upright(steady)], shifted=True)
    if term is not None and term.dynamic and "elementwise" in term.data:
        args = [x[cells - term.base] for x in term.args]
        live = [
            index for index, x in enumerate(args) if any(t.scored if scored else t.dynamic for t in terms.owners(x))
        ]
        found = None
        if term.kind == "add" or (term.kind == "sub" and live[0] == 0):
            found = _added(terms, term.kind, [_read(terms, x, swapped) for x in args])
        elif term.kind == "where" and live in ([1], [2]):
            kept = upright(args[0] if live == [1] else pointwise(terms, "logical_not", args[0]))
            found = _gated(terms, _read(terms, args[live[0]], swapped), kept, upright(args[3 - live[0]]))
        elif scored and len(live) == 1:
            other = upright(args[1 - live[0]]) if len(args) == 2 else None
            found = _changed(terms, term.kind, _read(terms, args[live[0]], swapped), live[0], other)
        if found is not None:
            return found
    if scored:
        raise NotFused
    return _Scores(biases=[upright(cells)])


def without_drift(terms: Terms, term: Term, cells: Cells) -> Cells | None:
    """A bias that moves as a whole with the length, which a softmax does not notice."""
    along = term.kind == "along"
    steady = terms.operands(term.args[0][cells - term.base] if along else cells, "drifting")
    return None if steady is None else terms.along(steady[0], term.data["axis"]) if along else steady[0]


def _added(terms: Terms, kind: str, parts: list[_Scores]) -> _Scores | None:
    first, second = parts
    if first.q is not None and first.k is not None and second.q is not None and second.k is not None:
        if kind != "add" or first.softcap + second.softcap or first.gates + second.gates:
            return None
        q = pointwise(terms, "mul", second.q, second.scale / first.scale)
        first.q, first.k = torch.cat([first.q, q], 1), torch.cat([first.k, second.k], 1)
    elif second.q is not None:
        first, second = second, first
    if kind == "sub":
        shift = per_query(terms, second.biases[0]) if len(second.biases) == 1 and not second.gates else None
        if shift is not None and all(term.kind == "amax of keys" for term in terms.owners(shift)):
            return replace(first, shifted=True)
        second.biases = [pointwise(terms, "neg", x) for x in second.biases]
    shifted = first.shifted or second.shifted
    return replace(first, biases=first.biases + second.biases, gates=first.gates + second.gates, shifted=shifted)


def _gated(terms: Terms, found: _Scores, kept: Cells, filling: Cells) -> _Scores:
    """`where(kept, scores, filling)`."""
    # A bias from the query's token is not evaluated with the mask, so it needs no gate.
    biases = [
        x if terms.is_dynamic(x) and not key_cells(terms, x) else pointwise(terms, "where", kept, x, 0.0)
        for x in found.biases
    ]
    return replace(found, biases=[*biases, pointwise(terms, "where", kept, 0.0, filling)], gates=[*found.gates, kept])


def _changed(terms: Terms, kind: str, found: _Scores, place: int, other: Cells | None) -> _Scores | None:
    if other is None:
        plain = not (found.softcap or found.biases or found.shifted)
        return replace(found, softcap=1.0) if kind == "tanh" and plain else None
    number = terms.number(other)
    if kind == "maximum":
        return found if number is not None and number <= HIDDEN else None
    if kind != "mul" and (kind, place) != ("div", 0):
        return None
    found.biases = [pointwise(terms, kind, x, other) for x in found.biases]
    if number is not None and number > 0:
        factor = number if kind == "mul" else 1 / number
        return replace(found, scale=found.scale * factor, softcap=found.softcap * factor)
    factors = other if terms.fixed(other) is not None else per_query(terms, other)
    if factors is not None and found.q is not None and not found.softcap:
        return replace(found, q=pointwise(terms, kind, found.q, factors[:, None]))
    return None if terms.is_dynamic(other) else replace(found, gates=[*found.gates, other])


def fused(context: Context, weights: Cells, v: Cells, cross: bool) -> Cells | None:
    """Each head's weights times its V [heads, size], if fused attentions compute that."""
    try:
        return _mixture(context, weights, v, cross, False, [])
    except NotFused:
        return None


def fused_with_sinks(context: Context, weights: Cells, v: Cells) -> Cells | None:
    """The same for weights that leave a share to a sink."""
    if (found := as_sinks(context.terms, weights)) is None:
        return None
    try:
        return _attention(context, _read(context.terms, found[0]), v, False, False, found[1])
    except NotFused:
        return None


def rescaled(context: Context, name: str, x: Cells, factor: Cells) -> Cells | None:
    """An attention's results times or over a factor, if that makes it one with sinks."""
    terms, term = context.terms, context.terms.only(x)
    if term is None or term not in context.mixed or not reads_all_keys(terms, factor):
        return None
    (weights, v, results), (x, factor) = context.mixed[term], torch.broadcast_tensors(x, factor)
    ordered, places = results.flatten().sort()
    places = places[torch.searchsorted(ordered, x.contiguous())]
    by_head = factor.flatten()[:1].repeat(len(v))
    by_head[places // v.shape[1]] = factor
    if not torch.equal(by_head[places // v.shape[1]], factor):
        return None
    cells = fused_with_sinks(context, pointwise(terms, name, weights, terms.along(by_head, 0)), v)
    return None if cells is None else cells.flatten()[places]


def _mixture(context: Context, cells: Cells, v: Cells, cross: bool, swapped: bool, gates: list[Cells]) -> Cells:
    """The product with `v` is linear, so sums and multiples of weights are taken after it."""
    terms = context.terms
    term, cells, swapped = _unswapped(terms, cells, swapped)
    if term is None:
        result = torch.empty_like(v)
        for _, at, _ in terms.split(cells):
            result[at] = _mixture(context, cells[at], v[at], cross, swapped, gates)
        return result
    if term.kind == "weights" and not swapped and len(term.args) == 1:
        if not gates and terms.fixed(v) is not None:  # The weights add up to 1.
            return v
        read = _read(terms, term.data["written"][cells - term.base])
        return _attention(context, replace(read, gates=read.gates + gates), v, term.data["causal"], cross)
    args = [x[cells - term.base] for x in term.args] if "elementwise" in term.data else []
    if term.kind == "div" and (found := _spelled_softmax(terms, args[0], args[1], swapped)) is not None:
        return _attention(context, replace(found, gates=found.gates + gates), v, False, cross)
    live = [index for index, x in enumerate(args) if terms.is_dynamic(x)]
    if term.kind in ("add", "sub") and len(live) == 2:
        return pointwise(terms, term.kind, *(_mixture(context, x, v, cross, swapped, gates) for x in args))
    if term.kind == "mul" and len(live) == 1 and terms.fixed(factor := args[1 - live[0]]) is not None:
        return pointwise(terms, "mul", _mixture(context, args[live[0]], v, cross, swapped, gates), factor[:, None])
    gate = None
    if term.kind == "mul" and len(live) == 1:
        gate = args[1 - live[0]]
    elif term.kind == "where" and live in ([1], [2]) and terms.number(args[3 - live[0]]) == 0:
        gate = args[0] if live == [1] else pointwise(terms, "logical_not", args[0])
    if gate is None:
        raise NotFused
    return _mixture(context, args[live[0]], v, cross, swapped, [*gates, terms.swapped(gate) if swapped else gate])


def _spelled_softmax(terms: Terms, top: Cells, bottom: Cells, swapped: bool) -> _Scores | None:
    """The scores, if this is their `exp` over its sum along the keys."""
    own = per_query(terms, bottom, swapped)
    summed = None if own is None else terms.operands(own, "sum of keys")
    if summed is None:
        return None
    (_, top, swapped), (_, addends, turned) = _unswapped(terms, top, swapped), _unswapped(terms, summed[0], False)
    exponents = terms.operands(top, "exp") if swapped == turned and torch.equal(top, addends) else None
    return None if exponents is None else _read(terms, exponents[0], swapped)


def _attention(
    context: Context, found: _Scores, v: Cells, causal: bool, cross: bool, sinks: Cells | None = None
) -> Cells:
    terms = context.terms
    if found.q is None or found.k is None or (sinks is not None and (found.shifted or found.softcap)):
        raise NotFused
    (q, q_scale), (k, k_scale) = _unscaled(terms, found.q), _unscaled(terms, found.k)
    scale, size = found.scale * q_scale * k_scale, v.shape[1]
    # Query heads that share their K and V come together, and the cache holds each once.
    firsts, order = grouped(torch.cat([k, v], 1))
    q, k, v = q[order], k[firsts], v[firsts]
    padding, biases, gates = without_padding(terms, *([x[order] for x in xs] for xs in (found.biases, found.gates)))
    if any(map(terms.is_dynamic, gates)):
        raise NotFused
    pattern = pattern_of(terms, [x for x in biases if not terms.is_dynamic(x)], gates, causal, cross)
    if sinks is not None:
        if padding is not None:
            raise NotFused
        sinks, own = sinks[order], [torch.arange(terms.limit)] * 2
        for x in (x for x in biases if pattern.relative and not terms.is_dynamic(x)):
            sinks = pointwise(
                terms, "sub", sinks, terms.table(terms.values(x, tuple(own)).float().expand(terms.limit, -1))
            )
    biases = [x for x in biases if terms.is_dynamic(x)]
    slopes = None if biases or found.softcap or sinks is not None else pattern.slopes
    biases += [pattern.bias] if pattern.bias is not None and slopes is None else []
    if cross and (biases or found.softcap):
        raise NotFused
    q, k, v = _equally_wide(terms, q, k, v)
    if padding is not None:
        if found.softcap or not pattern.sees_first:
            raise NotFused
        q, k, v = widened(terms, q, k, v, padding, scale)
    rotations = [None if cross else rotation_of(terms, x) for x in (q, k)]
    args = [*(x if turned is None else turned.x for x, turned in zip((q, k), rotations, strict=True)), v]
    args += [] if sinks is None else [sinks]
    args += [reduce(lambda a, b: pointwise(terms, "add", a, b), biases)] if biases else []
    data: dict[str, Any] = {"scale": scale, "softcap": found.softcap, "span": pattern.span, "slopes": slopes}
    data |= {
        "keys": k,
        "rotations": [x and (x.cos, x.sin, x.interleaved) for x in rotations],
        "padded": padding is not None,
        "sinks": sinks is not None,
    }
    term = Term("cross_attention" if cross else "attention", args, torch.float32, data, axes=1, dynamic=True)
    return terms.add(term, (len(q), v.shape[1]))[order.argsort(), :size]


def _equally_wide(terms: Terms, q: Cells, k: Cells, v: Cells) -> tuple[Cells, Cells, Cells]:
    """TensorRT's attention takes one head size. The narrower of K and V repeats channels that have no effect."""
    channels = torch.arange(max(k.shape[1], v.shape[1]))
    if len(channels) > q.shape[1]:
        q = torch.cat([q, terms.constant(0.0).expand(len(q), len(channels) - q.shape[1])], 1)
    return q, k[:, channels % k.shape[1]], v[:, channels % v.shape[1]]


def _unscaled(terms: Terms, x: Cells) -> tuple[Cells, float]:
    """A factor that all channels share goes into the attention's scale."""
    for kind in ("mul", "div"):
        args = terms.operands(x, kind) or []
        for inner, other in (args, args[::-1])[: 1 + (kind == "mul")] if args else ():
            if (number := terms.number(other)) is not None and number > 0:
                return inner, number if kind == "mul" else 1 / number
    return x, 1.0
