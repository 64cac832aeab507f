"""Putting products with a constant weight on mdha's own CPU operator."""

import copy
from functools import partial

import numpy as np
import onnx_ir as ir

from mdha.plugins import native
from mdha.runtime.graph.editing import Builder, only_consumer
from mdha.runtime.graph.products import Product, products_of

WEIGHTS = "mdha.weights"


def native_products(model: ir.Model, arena: native.Arena) -> int:
    """MatMul, with its DequantizeLinear, bias and squared ReLU -> one operator on packed weights in `arena`."""
    sites = [x for x in products_of(model) if x.bits == 32 or (x.block and x.block % 16 == x.inputs % x.block == 0)]
    if sites:
        model.graph.inputs.append(weights := ir.val(WEIGHTS, ir.DataType.UINT8, ["bytes"]))
    for site in sites:
        sizes = {"columns": site.outputs, "block": site.block or 0, "bits": site.bits}
        offset = arena.reserve(site.inputs, **sizes, read=partial(_read, site))
        op, square = Builder(), _squared_relu_of(site.last.outputs[0])
        result = op(
            f"{native.DOMAIN}::Product",
            site.x,
            weights,
            site.bias,
            offset=offset,
            **sizes,
            squared_relu=int(bool(square)),
        )
        op.replace(square or site.last, [result])
    return len(sites)


def _squared_relu_of(value: ir.Value) -> ir.Node | None:
    """The Mul that ends it, if nothing else reads `value`."""
    relu = only_consumer(value, "Relu")
    square = relu and only_consumer(relu.outputs[0], "Mul")
    return square if square and square.inputs[0] is square.inputs[1] else None


def _read(site: Product) -> list[np.ndarray]:
    """Through a mapping of their own, which goes with the arrays, so that loading holds one matrix twice at most."""
    arrays = []
    for tensor in (value.const_value for value in site.weights):
        if isinstance(tensor, ir.ExternalTensor):
            tensor = copy.copy(tensor)
        assert tensor is not None
        arrays.append(tensor.numpy().T if site.transposed else tensor.numpy())
    return arrays
