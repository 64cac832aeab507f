"""The per-token terms in standard ONNX operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from mdha.runtime.graph.editing import Builder

from ..capture.refusals import Refusal
from .ir import Term

_SAME = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Mul Neg Pow Reciprocal Relu Round"
_SAME += " Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
_NAMES = {name.lower(): name for name in _SAME.split()} | {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "maximum": "Max",
    "minimum": "Min",
    **{f"bitwise_{name.lower()}": f"Bitwise{name}" for name in ("And", "Or", "Xor", "Not")},
}
_LOGICAL = {f"{kind}_{name.lower()}": name for kind in ("logical", "bitwise") for name in ("And", "Or", "Xor", "Not")}
_LOGICAL |= {"mul": "And", "add": "Or", "minimum": "And", "maximum": "Or"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin", "prod": "ReduceProd"}
_ONE = np.float32(1)

_SPELLED: dict[str, Callable[..., ir.Value]] = {
    "ne": lambda op, a, b: op("Not", op("Equal", a, b)),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "log1p": lambda op, x: op("Log", op("Add", x, _ONE)),
    "erfc": lambda op, x: op("Sub", _ONE, op("Erf", x)),
    "expm1": lambda op, x: op("Sub", op("Exp", x), _ONE),
    "exp2": lambda op, x: op("Pow", np.float32(2), x),
    "log2": lambda op, x: op("Div", op("Log", x), np.float32(math.log(2))),
    "log10": lambda op, x: op("Div", op("Log", x), np.float32(math.log(10))),
    "trunc": lambda op, x: op("Mul", op("Sign", x), op("Floor", op("Abs", x))),
    "silu": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "gelu": lambda op, x, approximate="none": op("Gelu", x, approximate=approximate),
    "leaky_relu": lambda op, x, negative_slope=0.01: op("LeakyRelu", x, alpha=float(negative_slope)),
    "fmod": lambda op, a, b: op("Mod", a, b, fmod=1),
}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    """All floats are fp32 in the graph. The export's precision narrows them afterwards."""
    return ir.DataType.FLOAT if dtype.is_floating_point else ir.DataType[str(dtype).removeprefix("torch.").upper()]


def elementwise(op: Builder, term: Term, x: list[ir.Value], within: torch.dtype) -> ir.Value:
    """`within` is the type of the last operand."""
    kind, options = term.kind, term.data.get("options", {})
    if kind == "cast":
        narrow = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}.get(term.dtype)
        return op("Cast", op("Cast", x[0], to=narrow) if narrow else x[0], to=onnx_type(term.dtype))
    if kind == "byte":
        return _byte(op, x[0], term.data["index"], term.data["highest"])
    if kind == "from bytes":
        return joined_bytes(op, x, term.dtype)
    if within == torch.bool and kind in _LOGICAL:
        return op(_LOGICAL[kind], *x)
    if within == torch.bool and kind == "where":
        return op("Or", op("And", x[0], x[1]), op("And", op("Not", x[0]), x[2]))
    if kind == "remainder" or options.get("rounding_mode") == "floor":
        if not within.is_floating_point:
            rest = op("Mod", *x)
            return rest if kind == "remainder" else op("Div", op("Sub", x[0], rest), x[1])
        rest = op("Mod", *x, fmod=1)
        rest = op("Where", op("Less", op("Mul", rest, op("Sign", x[1])), np.float32(0)), op("Add", rest, x[1]), rest)
        return rest if kind == "remainder" else op("Round", op("Div", op("Sub", x[0], rest), x[1]))
    if "shift" in kind:
        step = op("Cast", op("Pow", np.float32(2), op("Cast", x[1], to=ir.DataType.FLOAT)), to=onnx_type(within))
        floored = op("Sub", x[0], op("Mod", x[0], step))
        return op("Mul", x[0], step) if "lshift" in kind or "left" in kind else op("Div", floored, step)
    if options.get("rounding_mode") and within.is_floating_point:
        return _SPELLED["trunc"](op, op("Div", *x))
    if kind == "softplus":
        beta = np.float32(options.get("beta", 1))
        return op("Softplus", x[0]) if beta == 1 else op("Div", op("Softplus", op("Mul", x[0], beta)), beta)
    if kind == "elu" and options.get("input_scale", 1) == 1:
        return op("Mul", op("Elu", x[0], alpha=float(options.get("alpha", 1))), np.float32(options.get("scale", 1)))
    if kind in _SPELLED:
        return _SPELLED[kind](op, *x, **options)
    if kind not in _NAMES:
        raise Refusal(f"uses the operator {kind}, which has no ONNX form here", term.node)
    return op(_NAMES[kind], *x)


def _byte(op: Builder, x: ir.Value, index: int, highest: bool) -> ir.Value:
    x = op("Cast", x, to=ir.DataType.INT64)
    if index:
        x = op("Div", op("Sub", x, op("Mod", x, 256**index)), 256**index)
    return op("Cast", x if highest else op("Mod", x, 256), to=ir.DataType.FLOAT)


def joined_bytes(op: Builder, parts: list[ir.Value], dtype: torch.dtype) -> ir.Value:
    """A GPU's convolution may be a little off even where its taps only move values, so each is rounded."""
    *rest, total = (op("Cast", op("Round", part), to=ir.DataType.INT64) for part in parts)
    for part in reversed(rest):
        total = op("Add", op("Mul", total, 256), part)
    return op("Cast", total, to=onnx_type(dtype))


def along_rows(op: Builder, term: Term, x: list[Any]) -> ir.Value:
    """Over the last axis."""
    kind = term.kind
    if kind in _REDUCTIONS:
        return op(_REDUCTIONS[kind], x[0], [-1])
    if kind in ("all", "any"):
        count = op("ReduceMin" if kind == "all" else "ReduceMax", op("Cast", x[0], to=ir.DataType.INT32), [-1])
        return op("Cast", count, to=ir.DataType.BOOL)
    if kind in ("argmax", "argmin"):
        return op(f"ArgM{kind[4:]}", x[0], axis=-1)
    if kind in ("softmax", "log_softmax"):
        return op("Softmax" if kind == "softmax" else "LogSoftmax", x[0], axis=-1)
    if kind == "top":
        size = term.width // len(term.args[0])
        return op.many("TopK", 2, x[0], [size], axis=-1, largest=int(term.data["largest"]))[term.data["output"]]
    if kind == "cumsum":
        return op("CumSum", x[0], -1)
    if kind == "gather":
        return op("GatherElements", *x, axis=-1)
    if kind in ("scatter", "scatter_add"):
        return op("ScatterElements", *x, axis=-1, **({"reduction": "add"} if kind == "scatter_add" else {}))
    if kind == "matmul":
        return op("MatMul", *x)
    raise Refusal(f"uses {kind} over time or across token pairs, where it has no rule", term.node)
