"""Rewrites for onnxruntime's CUDA provider, which keep each weight in the form that it is stored in."""

from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph.composites import expand, lift
from ...graph.editing import Builder, add_weight, array_of, inputs_of, made_by, nodes_of, only_consumer, tidy
from ..emulation import NARROW
from ..integer import gather_integer_rows, integer_product
from ..matmuls import MatMul, fuse_transposed_weights, matmuls_of
from .in_place import Reading, attend_in_place
from .shortlist import add_shortlist

_FLOAT, _HALF, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, np.finfo(np.float16)
_LARGEST_CODE = {ir.DataType.INT4: 8, ir.DataType.INT8: 128, ir.DataType.FLOAT8E4M3FN: 448}
_LEAST_FLASH_ARCH = 80


def lower_for_cuda(model: ir.Model, arch: int, vocab_size: int = 0) -> bool:
    """For a compute capability such as 89. A step has a `vocab_size`.

    Returns whether it rounds activations that the canonical graph does not.
    """
    if vocab_size:
        lift(model)
        attend_in_place(model, partial(_reads_in_place, arch), _attend)
        expand(model)
    _drop_widening(model)
    rounds = _fuse_quantised_products(model)
    gather_integer_rows(model)
    fuse_transposed_weights(model, as_stored=True)
    if vocab_size:
        add_shortlist(model, vocab_size)
    tidy(model)
    return rounds


def _reads_in_place(arch: int, reading: Reading) -> bool:
    """Flash attention takes no mask and no fp32. The other kernels would copy or score a whole grouped cache."""
    settings, size = reading.settings, reading.settings["head_size"]
    if size % 8 or size > 256 or settings.get("value_size", size) != size:
        return False
    grouped = settings.get("kv_heads", settings["heads"]) != settings["heads"]
    return not grouped or (arch >= _LEAST_FLASH_ARCH and not reading.masked and reading.dtype != _FLOAT)


def _attend(op: Builder, reading: Reading, qkv: list[ir.Value], mask: ir.Value | None, lengths: ir.Value) -> ir.Value:
    """Given the lengths, `is_causal` aligns the last query with each row's last key."""
    settings = {"scale": reading.settings["scale"], "is_causal": int(reading.causal)}
    return op("Attention", *qkv, mask, None, None, lengths, **settings)


def _drop_widening(model: ir.Model) -> None:
    """Undoes `sum_in_fp32`. cuBLAS sums in fp32 unasked, and onnxruntime would fold the casts into fp32 weights."""
    for node in [*nodes_of(model, "MatMul"), *nodes_of(model, "Gemm")]:
        after = only_consumer(node.outputs[0], "Cast")
        narrow = [inputs_of(cast)[0] for value in node.inputs if (cast := made_by(value, "Cast"))]
        if after is None or len(narrow) != len(node.inputs) or after.outputs[0].dtype not in NARROW:
            continue
        if all(value.dtype == after.outputs[0].dtype for value in narrow):
            op = Builder()
            op.replace(after, [op(node.op_type, *narrow, **node.attributes)])
    tidy(model)


def _fuse_quantised_products(model: ir.Model) -> bool:
    """Each reads its codes directly, in half precision wherever that is known to have the range.

    Returns whether that rounds an input which was exact.
    """
    normalised: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for site in [site for site in matmuls_of(model, as_stored=True) if site.bits < 32]:
        op, x, dtype = Builder(), inputs_of(site.product)[0], site.weights[1].dtype
        if dtype in NARROW:
            op.replace(site.last, [_product(op, site, x, dtype, site.bias)])
        elif _was_measured_to_fit(site):
            y = _product(op, site, op("Cast", x, to=_HALF), _HALF)
            op.replace(site.product, [op("Cast", y, to=_FLOAT)])
        elif _fits_once_normalised(site):
            if x not in normalised:
                normalised[x] = _normalise(op, model.graph, x, site.inputs)
            unit, factor = normalised[x]
            op.replace(site.product, [op("Div", op("Cast", _product(op, site, unit, _HALF), to=_FLOAT), factor)])
        elif not site.fp8:
            op.replace(site.last, [_product(op, site, x, _FLOAT, site.bias)])
    tidy(model)
    return not all(made_by(x, "DequantizeLinear") for x in normalised)


def _was_measured_to_fit(site: MatMul) -> bool:
    """Its input is rounded to a grid that fp16 spans, and the export narrowed its result."""
    rounded, after = made_by(site.x, "DequantizeLinear"), only_consumer(site.product.outputs[0], "Cast")
    if rounded is None or after is None or after.outputs[0].dtype != _HALF:
        return False
    codes, scale = inputs_of(rounded)[:2]
    if codes.dtype not in _LARGEST_CODE or not scale.is_initializer():
        return False
    return bool(_LARGEST_CODE[codes.dtype] * array_of(scale).max() <= _FP16.max) and _has_half_scales(site)


def _fits_once_normalised(site: MatMul) -> bool:
    """By Cauchy-Schwarz, for any input whose root mean square is 1."""
    scales = array_of(site.weights[1]).astype(float)
    squares = np.square(scales).mean(int(site.transposed)) if site.block else np.square(scales)
    bound = site.inputs * _LARGEST_CODE[site.weights[0].dtype] * np.sqrt(squares.max())  # type: ignore[index]
    return bool(bound <= _FP16.max) and _has_half_scales(site)


def _has_half_scales(site: MatMul) -> bool:
    return site.fp8 or bool(np.abs(array_of(site.weights[1])).max() >= _FP16.smallest_normal)


def _normalise(op: Builder, graph: ir.Graph, x: ir.Value, width: int) -> tuple[ir.Value, ir.Value]:
    """Each row in fp16 with a root mean square of 1, and what it was multiplied by. One kernel finds both."""
    name = f"ones.{width}"
    ones = graph.initializers.get(name) or add_weight(graph, name, np.ones(width, np.float32))
    unit, factor = op.many("SimplifiedLayerNormalization", 2, x, ones, axis=-1, epsilon=1e-30)
    return op("Cast", unit, to=_HALF), factor


def _product(op: Builder, site: MatMul, x: ir.Value, dtype: ir.DataType, bias: ir.Value | None = None) -> ir.Value:
    # Where a column has one scale, each block repeats it, so they are long.
    block = site.block or next((size for size in (128, 64) if site.inputs % size == 0), 32)
    if not site.fp8:
        return integer_product(op, site, x, bias, block, dtype)
    graph, (codes, scales) = site.product.graph, map(array_of, site.weights)
    assert graph is not None
    if not site.transposed:
        codes, scales = codes.T, scales.T
    scales = scales if site.block else scales[:, None].repeat(-(-site.inputs // block), 1)
    arrays = np.ascontiguousarray(codes), np.ascontiguousarray(scales, np.float32)
    weights = [add_weight(graph, f"{site.weights[0].name}.by_row", array) for array in arrays]
    return op("com.microsoft::MatMulBlockQuantizedFp8Weight", x, *weights, None, bias, block_size=block)
