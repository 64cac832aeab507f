"""Putting constant weights in the arena, and their products and convolutions on mdha's own CPU operators."""

import copy
from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from mdha.plugins import native

from .composites import DOMAIN
from .editing import Builder, array_of, attributes_of, inputs_of, made_by, nodes_of, only_consumer
from .matmuls import MatMul, matmuls_of

WEIGHTS = "mdha.weights"


def native_products(model: ir.Model, arena: native.Arena) -> int:
    """MatMul, with its DequantizeLinear, bias and squared ReLU -> one operator on packed weights in `arena`."""
    sites = [x for x in matmuls_of(model) if x.bits == 32 or (x.block and x.block % 16 == x.inputs % x.block == 0)]
    for site in sites:
        sizes = {"columns": site.outputs, "block": site.block or 0, "bits": site.bits}
        offset = arena.reserve(site.inputs, **sizes, read=partial(_read, site))
        op, square = Builder(), _squared_relu_of(site.last.outputs[0])
        result = op(
            f"{native.DOMAIN}::Product",
            site.x,
            _weights(model),
            site.bias,
            offset=offset,
            **sizes,
            squared_relu=int(bool(square)),
        )
        op.replace(square or site.last, [result])
    return len(sites)


def native_convolutions(model: ir.Model, arena: native.Arena, keep: Collection[str]) -> int:
    """Concat, Transpose, grouped Conv, Transpose and Gather -> the end of the product before, or one operator."""
    count = 0
    for node in nodes_of(model, "CausalConv", DOMAIN):
        x, state, _, weight, bias, *_ = *inputs_of(node), None
        if attributes_of(node)["groups"] == 1 or not all(v.is_initializer() for v in (weight, bias) if v):
            continue
        taps = array_of(weight)[:, 0].T
        rows = np.vstack([taps, array_of(bias) if bias else np.zeros_like(taps[0])])
        op, offset = Builder(), arena.reserve_floats(rows)
        product = made_by(x, "Product")
        if product and only_consumer(x, "CausalConv") and x.name not in keep:
            operands = [*product.inputs, None][:3]  # An absent bias keeps its place.
            kind, settings = "ConvolvedProduct", attributes_of(product)
        else:
            kind, operands, settings = "Convolution", [x, _weights(model)], {}
        op.replace(node, op.many(f"{native.DOMAIN}::{kind}", 2, *operands, state, **settings, taps_offset=offset))
        count += 1
    return count


def _weights(model: ir.Model) -> ir.Value:
    """The input that the arena is bound to."""
    if not model.graph.inputs or model.graph.inputs[-1].name != WEIGHTS:
        model.graph.inputs.append(ir.val(WEIGHTS, ir.DataType.UINT8, ["bytes"]))
    return model.graph.inputs[-1]


def _squared_relu_of(value: ir.Value) -> ir.Node | None:
    """The Mul that ends it, if nothing else reads `value`."""
    relu = only_consumer(value, "Relu")
    square = relu and only_consumer(relu.outputs[0], "Mul")
    return square if square and square.inputs[0] is square.inputs[1] else None


def _read(site: MatMul) -> list[np.ndarray]:
    """Through a mapping of their own, which goes with the arrays, so that loading holds one matrix twice at most."""
    arrays = []
    for tensor in (value.const_value for value in site.weights):
        if isinstance(tensor, ir.ExternalTensor):
            tensor = copy.copy(tensor)
        assert tensor is not None
        arrays.append(tensor.numpy().T if site.transposed else tensor.numpy())
    return arrays
