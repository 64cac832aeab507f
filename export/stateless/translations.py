"""Where torch's ONNX exporter and its optimiser change a result or fail, what takes their place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import onnxscript.rewriter
import torch
from onnxscript import INT64
from onnxscript.function_libs.torch_lib.ops import core
from onnxscript.onnx_opset import opset18
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import _no_op

aten = torch.ops.aten
op: Any = opset18


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    return op.Expand(op.CastLike(source, target), op.Shape(target))


def _empty_like(x: Any, dtype: int = -1, **_: Any) -> Any:
    return core.aten_zeros_like(x, dtype)


def _empty_permuted(size: Sequence[INT64], order: Sequence[int], dtype: int = -1, **_: Any) -> Any:
    return core.aten_zeros(size, dtype)


def _amax(x: Any, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    return op.ReduceMax(x, list(dim) or None, keepdims=keepdim)


def _amin(x: Any, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    return op.ReduceMin(x, list(dim) or None, keepdims=keepdim)


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _remainder(a: Any, b: Any) -> Any:
    """With the divisor's sign. `a - floor(a / b) * b` would round twice."""
    b = op.CastLike(b, a)
    if a.dtype.is_integer():
        return op.Mod(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Less(op.Mul(rest, op.Sign(b)), op.CastLike(0, a)), op.Add(rest, b), rest)


def _keeping_type(shift: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """onnxscript 0.7 makes the result of a shift signed, even that of a uint8."""

    def shifted(x: Any, by: Any) -> Any:
        by = op.Constant(value=ir.tensor(by, x.dtype)) if isinstance(by, int) else op.Cast(by, to=x.dtype)
        by.dtype = x.dtype
        return op.Cast(shift(x, by), to=x.dtype)

    return shifted


TRANSLATIONS: dict[Any, Any] = {
    aten.amax.default: _amax,
    aten.amin.default: _amin,
    aten.copy.default: _copy,
    aten.empty_permuted.default: _empty_permuted,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.empty_like.default: _empty_like,
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar), _remainder),
    **dict.fromkeys(
        (
            aten.__lshift__.Tensor,
            aten.__lshift__.Scalar,
            aten.bitwise_left_shift.Tensor,
            aten.bitwise_left_shift.Tensor_Scalar,
        ),
        _keeping_type(core.aten_bitwise_left_shift),
    ),
    **dict.fromkeys(
        (
            aten.__rshift__.Tensor,
            aten.__rshift__.Scalar,
            aten.bitwise_right_shift.Tensor,
            aten.bitwise_right_shift.Tensor_Scalar,
        ),
        _keeping_type(core.aten_bitwise_right_shift),
    ),
}


@contextmanager
def exact_optimiser() -> Iterator[None]:
    """onnxscript 0.7 takes any number within 1e-8 of 0, or 1e-5 of 1, for that number, and so drops `x + 1e-9`."""

    def dropping(name: str, number: int) -> Any:
        return pattern.RewriteRule(
            lambda op, x: getattr(op, name)(x, pattern.Constant(number, rel_tol=0, abs_tol=0)), _no_op.identity
        )

    rules = [rule for rule in onnxscript.rewriter._DEFAULT_REWRITE_RULES if rule not in _no_op.rules]
    rules += [*dropping("Mul", 1).commute(), *dropping("Add", 0).commute(), dropping("Sub", 0), dropping("Div", 1)]
    rules += [_no_op.dropout_zero_rule, _no_op.dropout_inference_rule]
    with patch.object(onnxscript.rewriter, "_DEFAULT_REWRITE_RULES", rules):
        yield
