"""Making the terms that compute within one token, and recognising norms and activations that are spelled out."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capture.refusals import Refusal, TooLong
from .convolution import folded_sum, restarted
from .ir import Cells, Term, Terms, distinct

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf"}
_ACTIVATIONS: list[tuple[str, dict[str, Any]]] = [("gelu", {"approximate": "tanh"}), ("gelu", {}), ("silu", {})]
_REACH = torch.cat([torch.linspace(0, 12, 1201), torch.logspace(1, 30, 300)]).double()


def cast(terms: Terms, x: Cells, dtype: torch.dtype) -> Cells:
    """What depends on the tokens is computed in fp32, unless the code rounds it to less."""
    if x.is_complex():
        return x
    wide = dtype in (torch.float32, torch.float64)
    if all(t.dtype == dtype or (wide and t.dynamic and t.dtype.is_floating_point) for t in terms.owners(x)):
        return x
    return _elementwise(terms, Term("cast", [x], dtype, {"type": dtype}, lambda values: values.to(dtype)), dtype)


def pointwise(terms: Terms, name: str, *operands: Any, within: torch.dtype | None = None, **options: Any) -> Cells:
    """The ATen operator `name`, on cells or numbers that are first converted to the type `within`."""
    counted = operands[name == "where" :]
    within = within or reduce(torch.promote_types, (terms.owners(x)[0].dtype for x in counted if isinstance(x, Tensor)))
    if within.is_complex or any(isinstance(x, Tensor) and x.is_complex() for x in operands):
        return _complex(terms, name, operands)
    args = [cast(terms, x, within) if isinstance(x, Tensor) else terms.constant(x, within) for x in counted]
    args = list(torch.broadcast_tensors(*operands[: name == "where"], *args))
    if name == "where" and (chosen := terms.fixed(args[0])) is not None:
        return torch.where(chosen, args[1], args[2])
    if terms.rolled and name in ("where", "mul") and (shift := _masking(terms, name, args)) is not None:
        return shift
    if name == "pow" and terms.number(args[1]) == 2:
        name, args = "mul", [args[0]] * 2
    shape, args = args[0].shape, [x.flatten() for x in args]
    if within.is_floating_point and any(map(terms.is_dynamic, args)):
        within = torch.float32
        if (simpler := _simplified(terms, name, args)) is not None:
            return simpler.reshape(shape)
    compute = partial(getattr(torch.ops.aten, name), **options)
    term = Term(name, args, torch.bool if name in COMPARISONS else within, {"options": options}, compute)
    return _elementwise(terms, term, repr(options)).reshape(shape)


def _masking(terms: Terms, name: str, args: list[Cells]) -> Cells | None:
    """Takes out of `args` what a roll brought to rows that this masks. Returns the result if that is a plain shift."""
    for mask, live in ((0, 1), (0, 2)) if name == "where" else ((0, 1), (1, 0)):
        if not terms.is_dynamic(args[live]) or any(x.dynamic or x.axes > 1 for x in terms.owners(args[mask])):
            continue
        kept = terms.values(args[mask], (torch.arange(terms.limit),)).expand(terms.limit, *args[mask].shape)
        kept, filling = ~kept if live == 2 else kept, terms.number(args[3 - live]) if name == "where" else 0
        args[live] = _unrolled(terms, args[live], kept, 4)
        if (shift := restarted(terms, args[live], kept, filling)) is not None:
            return shift
    return None


def _unrolled(terms: Terms, x: Cells, kept: Tensor, depth: int) -> Cells:
    term = terms.only(x)
    if not depth or not term or not term.dynamic or term.axes > 1 or "options" not in term.data:
        return x
    args = [cells[x - term.base] for cells in term.args]
    if term.kind == "where" and (rolled := terms.only(args[1])) and rolled.kind == "rolled":
        return x if kept[: rolled.data["rows"]].any() else args[2]
    plain = [_unrolled(terms, cells, kept, depth - 1) for cells in args]
    return x if all(map(torch.equal, args, plain)) else pointwise(terms, term.kind, *plain, **term.data["options"])


def _elementwise(terms: Terms, term: Term, key: Any) -> Cells:
    """Cells that an `expand` repeated are computed once."""
    shape, term.args = term.args[0].shape, [x.flatten() for x in term.args]
    term.data["elementwise"] = True
    if any(bool((x[1:] > x[:-1]).all()) or len(x.unique()) == len(x) for x in term.args):
        return terms.add(term, shape, key)
    firsts, order = distinct(reduce(lambda a, b: distinct(a)[1] * len(b) + distinct(b)[1], term.args))
    term.args = [x[firsts] for x in term.args]
    return terms.add(term, firsts.shape, key)[order].reshape(shape)


def _complex(terms: Terms, name: str, operands: tuple[Any, ...]) -> Cells:
    """Complex cells hold the cell of the real part and that of the imaginary one."""
    if name != "mul" or not all(isinstance(x, Tensor) and x.is_complex() for x in operands):
        raise Refusal(f"applies {name} to complex numbers, which has no rule")
    (a, b), (c, d) = ((x.real.long(), x.imag.long()) for x in operands)
    times = partial(pointwise, terms, "mul")
    parts = pointwise(terms, "sub", times(a, c), times(b, d)), pointwise(terms, "add", times(a, d), times(b, c))
    return torch.complex(parts[0].double(), parts[1].double())


def _simplified(terms: Terms, name: str, args: list[Cells]) -> Cells | None:
    if name in ("add", "sub", "mul", "div"):
        for x, other in (args, args[::-1])[: 1 + (name in ("add", "mul"))]:
            if terms.number(other) == (name in ("mul", "div")):
                return x
    if name in ("add", "sub"):
        return folded_sum(terms, args, (1, 1 if name == "add" else -1))
    if name not in ("mul", "div"):
        return None
    for x, other in (args, args[::-1])[: 1 + (name == "mul")]:
        for match in (_rms_norm, _scaled_norm):
            if (found := match(terms, name, x, other)) is not None:
                return found
    return _activation(terms, args) if name == "mul" else None


def norm(terms: Terms, kind: str, x: Cells, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Cells:
    """`layer_norm` or `rms_norm` over the last axis of [rows, n]."""
    size = x.shape[-1:]

    def compute(values: Tensor) -> Tensor:
        if kind == "rms_norm":
            return F.rms_norm(values, size, weight, epsilon)
        return F.layer_norm(values, size, weight, bias, epsilon)

    data = {"weight": weight, "bias": bias, "epsilon": epsilon}
    return terms.add(Term(kind, [x], torch.float32, data, compute), x.shape)


def _rms_norm(terms: Terms, name: str, x: Cells, factor: Cells) -> Cells | None:
    """x * rsqrt(mean(x * x) + epsilon), or x / sqrt(...)."""
    root = terms.operands(factor, "rsqrt" if name == "mul" else "sqrt")
    shifted = root and terms.operands(root[0], "add")
    if not shifted or (epsilon := terms.number(shifted[1])) is None:
        return None
    mean = terms.only(shifted[0])
    squares = mean and mean.kind == "mean" and terms.operands(mean.args[0], "mul")
    if not mean or not squares or not torch.equal(*squares) or not torch.equal(squares[0].flatten(), x):
        return None
    same_rows = torch.equal(shifted[0], mean.cells.repeat_interleave(squares[0].shape[-1]))
    return norm(terms, "rms_norm", squares[0], None, None, epsilon) if same_rows else None


def _scaled_norm(terms: Terms, name: str, x: Cells, factor: Cells) -> Cells | None:
    """A norm without a weight, times a constant."""
    term, weights = terms.only(x), terms.fixed(factor)
    if name != "mul" or weights is None or not term or term.kind not in ("rms_norm", "layer_norm"):
        return None
    if term.data["weight"] is not None or term.data["bias"] is not None or not torch.equal(x, term.cells):
        return None
    weights = weights.float().reshape(term.args[0].shape)
    shared = bool((weights == weights[0]).all())
    return norm(terms, term.kind, term.args[0], weights[0], None, term.data["epsilon"]) if shared else None


def _activation(terms: Terms, args: list[Cells]) -> Cells | None:
    """A product of functions of one input that is GELU or SiLU over the whole range of floats."""
    (x, first), (y, second) = (_function_of(terms, cells, 8) for cells in args)
    if x is None or y is None or not torch.equal(x, y):
        return None
    points = torch.cat([-_REACH, _REACH])
    values = first(points) * second(points)
    for name, options in _ACTIVATIONS:
        if torch.allclose(values, getattr(F, name)(points, **options), rtol=1e-6, atol=1e-7):
            return pointwise(terms, name, x, **options)
    return None


def _function_of(terms: Terms, cells: Cells, depth: int) -> tuple[Cells | None, Callable[[Tensor], Tensor]]:
    """The cells that these are an elementwise function of (None for a number), and that function."""
    if (number := terms.number(cells)) is not None:
        return None, lambda points: torch.full_like(points, number)
    term = terms.only(cells)
    if depth and term and term.compute and "options" in term.data and term.dtype == torch.float32:
        parts, compute = [_function_of(terms, x[cells - term.base], depth - 1) for x in term.args], term.compute
        inputs = [x for x, _ in parts if x is not None]
        if term.kind != "where" and inputs and all(torch.equal(x, inputs[0]) for x in inputs):
            return inputs[0], lambda points: compute(*(function(points) for _, function in parts))
    return cells, lambda points: points


def weighted_taps(terms: Terms, x: Cells, weights: Cells) -> Cells | None:
    """One window for the products of [rows, k] with constants, if each row is a channel's last k values."""
    term = terms.only(x)
    if not term or term.kind != "window" or term.data["weight"].shape[1:] != (1, x.shape[1]):
        return None
    if terms.fixed(weights) is None:
        return None
    return folded_sum(terms, pointwise(terms, "mul", x, weights).unbind(1), [1] * x.shape[1])


def linear(terms: Terms, x: Cells, weight: Tensor, bias: Tensor | None = None) -> Cells:
    """[..., inputs] times the weight [outputs, inputs]."""
    rows = x.reshape(-1, x.shape[-1])
    if len(weight) == 1 and bias is None and (taps := weighted_taps(terms, rows, terms.constant(weight))) is not None:
        return taps.reshape(*x.shape[:-1], 1)
    if len(rows) > 1 and bool((rows == rows[0]).all()):
        return linear(terms, rows[0], weight, bias).expand(*x.shape[:-1], -1)

    def compute(values: Tensor) -> Tensor:
        return F.linear(values.to(weight.dtype), weight, bias)

    term = Term("linear", [rows], weight.dtype, {"weight": weight, "bias": bias}, compute)
    return terms.add(term, (*x.shape[:-1], len(weight)))


def lookup(terms: Terms, table: Tensor, index: Cells) -> Cells:
    """`table[index]`. An index of positions that runs past the table's end limits the model's length."""
    if not terms.is_dynamic(index) and all(term.axes < 2 for term in terms.owners(index)):
        places = terms.values(index, (torch.arange(terms.limit),)).expand(terms.limit, *index.shape)
        if (outside := ((places >= len(table)) | (places < -len(table))).reshape(terms.limit, -1).any(1)).any():
            raise TooLong(int(outside.nonzero()[0]))
    term = Term("lookup", [cast(terms, index, torch.int64).flatten()], table.dtype, {"table": table}, table.__getitem__)
    return terms.add(term, (*index.shape, *table.shape[1:]), (table.data_ptr(), table.shape, table.stride()))
