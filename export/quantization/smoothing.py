"""Exact changes that make a product's weights and inputs easier to round."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir
import torch
from torch import Tensor

from mdha.runtime.graph.editing import add_weight, append, array_of, inputs_of, only_consumer

from .activations import searched_smoothing
from .calibration import Key
from .formats import Scheme
from .matrices import Matrix
from .moments import Moments


def condition_inputs(
    matrices: list[Matrix], moments: dict[Key, Moments], scheme: Scheme, stages: Collection[str]
) -> None:
    """Takes the mean out of each norm's output, and evens out its channels where `scheme` gains by it.

    A few large, nearly constant channels would otherwise set the step for their whole group, and
    multiply every rounding error in their weights. Both changes fold into the norm's own weights, and
    `moments` follow them. The gate compares `stages`, so those stay as they are.
    """
    groups: dict[ir.Value, list[Matrix]] = defaultdict(list)
    for matrix in (matrix for matrix in matrices if matrix.input in moments):
        groups[inputs_of(matrix.products[0])[0]].append(matrix)
    for x, group in groups.items():
        norm = x.producer()
        if norm is None or norm.op_type not in ("LayerNormalization", "RMSNormalization"):
            continue
        if (
            any(matrix.of_experts for matrix in group)
            or x.is_graph_output()
            or x.name in stages
            or len(x.uses()) != len(group)
        ):
            continue
        _, *parameters = (value for value in inputs_of(norm) if value is not None)
        if not all(p.is_initializer() and len(p.shape) == 1 for p in parameters):
            continue
        found = moments[group[0].graph, x.name or ""]
        shift = found.mean if len(parameters) == 2 else torch.zeros_like(found.mean)
        found.subtract(shift)
        divisors = _divisors(group, found, scheme)
        for index, (parameter, minus) in enumerate(zip(parameters, (0 * shift, shift), strict=False), 1):
            _set_input(norm, index, (torch.tensor(array_of(parameter)) - minus) / (1 if divisors is None else divisors))
        for matrix in group:
            if len(parameters) == 2:
                _add_to_bias(matrix.products[0], matrix.weight() @ shift)
            if divisors is not None:
                _scale_columns(matrix, divisors)
        if divisors is not None:
            found.divide(divisors)


def _divisors(group: list[Matrix], moments: Moments, scheme: Scheme) -> Tensor | None:
    formats = scheme.formats(group[0]) if scheme.rounds_weights else []
    if not formats or (formats[0].kind == "fp8" and not scheme.rounds_activations):
        return None
    weight = torch.cat([matrix.weight() for matrix in group]) if group[1:] else group[0].weight()
    if scheme.rounds_activations:
        return searched_smoothing(weight, moments, formats[0], normed=True)
    inputs, columns = (moments.variance + moments.mean**2).sqrt(), weight.norm(dim=0) / len(weight) ** 0.5
    if formats[0].kind == "int4":
        # What the other channels predict of one, they also make up for. Only the rest of it counts.
        factors = [torch.linalg.cholesky_ex(hessian.double()) for hessian in moments.hessians()]
        if factors and not any(failed for _, failed in factors):
            inputs = torch.cat([torch.cholesky_inverse(factor).diag().rsqrt().float() for factor, _ in factors])
    ratio = (inputs + 0.05 * inputs.median() + 1e-12) / (columns + 0.05 * columns.median() + 1e-12)
    return (ratio / ratio.median()).sqrt().clamp(1 / 16, 16)


def _scale_columns(matrix: Matrix, scale: Tensor) -> None:
    tensor, factors = matrix.value.const_value, (scale if matrix.by_row else scale[:, None]).numpy()
    assert tensor is not None
    matrix.value.const_value = ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy() * factors), tensor.dtype, ir.Shape(tensor.shape.numpy()), name=matrix.name
    )
    for node in matrix.lookups:
        append(node, "Mul", add_weight(_graph(node), f"{matrix.name}.unscale", (1 / scale).numpy()))


def _graph(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def _set_input(node: ir.Node, index: int, data: Tensor) -> None:
    """As a new weight, since equal small ones are shared between nodes."""
    node.replace_input_with(index, add_weight(_graph(node), inputs_of(node)[index].name, data.numpy()))


def _add_to_bias(product: ir.Node, extra: Tensor) -> None:
    add = only_consumer(product.outputs[0], "Add")
    if add is not None and (bias := inputs_of(add)[1]).is_initializer() and bias.shape == list(extra.shape):
        _set_input(add, 1, torch.tensor(array_of(bias)) + extra)
    else:
        append(product, "Add", add_weight(_graph(product), f"{product.name}.bias", extra.numpy()))
