"""Rounding a product's input: with one calibrated scale for the whole tensor, or as the CPU's kernels do."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha.runtime.graph.editing import Builder, add_weight

from .gptq import Format, round_matrix
from .moments import Moments

_STRENGTHS = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)
TRIED_OUTPUTS = 128


@dataclass
class InputRounding:
    format: Format
    scale: float
    divisors: Tensor | None
    """Smooth the channels first, where no norm could."""

    def write(self, op: Builder, graph: ir.Graph, x: ir.Value, name: str) -> ir.Value:
        if self.divisors is not None:
            x = op("Mul", x, add_weight(graph, f"{name}.smoothing", (1 / self.divisors).numpy()))
        zero = np.zeros((), np.int8 if self.format.kind == "int8" else ml_dtypes.float8_e4m3fn)
        grid = add_weight(graph, f"{name}.input_scale", np.array(self.scale, np.float32)), zero
        return op("DequantizeLinear", op("QuantizeLinear", x, *grid), *grid)


def round_as_the_cpu(op: Builder, x: ir.Value, group: int) -> ir.Value:
    """To int8, with a scale for each group of a row. No bundle has these nodes: they are for measuring."""
    groups = op("Reshape", x, [-1, group])
    steps = op("Div", op("Max", op("ReduceMax", op("Abs", groups), [1]), np.float32(1e-30)), np.float32(127))
    return op("Reshape", op("Mul", op("Round", op("Div", groups, steps)), steps), op("Shape", x), allowzero=1)


def input_scale(peaks: Tensor, format: Format, normed: bool) -> Tensor:
    """Room for larger inputs costs a float no precision. A norm's output needs little, and a squared ReLU's much."""
    room = 2.0 if format.kind == "fp8" else 1.0 if normed else 1.5
    return format.scales(room * peaks, 0)[0]


def typical_error(errors: Tensor, exact: Tensor) -> float:
    """The mean of each row's relative squared error, so that a few huge rows do not decide."""
    sizes = exact.square().sum(1)
    return float((errors.square().sum(1) / sizes.clamp(min=float(sizes.median()) + 1e-30)).mean())


def searched_smoothing(weight: Tensor, moments: Moments, format: Format, normed: bool) -> Tensor:
    """SmoothQuant's divisors (Xiao et al. 2023), at the strength that gives this product the least error."""
    x, peaks, columns = moments.sample, moments.peaks, weight.amax(0).maximum(-weight.amin(0))
    # A channel that calibration hardly woke must not be made to fill the range.
    floored, columns = peaks + 0.2 * peaks.median() + 1e-12, columns + 0.05 * columns.median() + 1e-12
    weight = weight[:: -(-len(weight) // TRIED_OUTPUTS)]
    exact = x @ weight.T

    def error(divisors: Tensor) -> float:
        scale = input_scale(peaks / divisors, format, normed)
        product = format.codes(x / divisors, scale) * scale @ round_matrix(weight * divisors, format).restored().T
        return typical_error(product - exact, exact)

    ratios = (floored**strength / columns ** (1 - strength) for strength in _STRENGTHS)
    return min([torch.ones_like(peaks), *((x / x.median()).clamp(1 / 64, 64) for x in ratios)], key=error)
