"""Exact changes that make a product's weights and inputs easier to round."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir
import torch
from torch import Tensor

from mdha.runtime.graph.editing import Builder, add_weight, append, array_of, inputs_of, only_consumer

from .activations import TRIED_OUTPUTS, searched_smoothing, typical_error
from .calibration import Key
from .formats import Scheme
from .gptq import Format, round_matrix
from .matrices import Matrix
from .moments import Moments

_LEAST_GAIN = 0.95  # An operator of its own must leave at most this share of a product's squared error.


def condition_inputs(
    matrices: list[Matrix], moments: dict[Key, Moments], scheme: Scheme, stages: Collection[str]
) -> None:
    """Takes the mean out of each product's input, and evens out its channels, where `scheme` gains by it.

    A few large, nearly constant channels would otherwise set the step for their whole group, and multiply every
    rounding error in their weights. `moments` follow the changes. The gate compares `stages`, so those stay.
    """
    groups: dict[ir.Value, list[Matrix]] = defaultdict(list)
    for matrix in (matrix for matrix in matrices if matrix.input in moments):
        groups[inputs_of(matrix.products[0])[0]].append(matrix)
    for x, group in groups.items():
        if any(matrix.of_experts for matrix in group):
            continue
        key = group[0].graph, x.name or ""
        if x.name not in stages and (norm := _own_norm(x, group)):
            _in_the_norm(norm, group, moments[key], scheme)
        elif scheme.on_integer_kernels and scheme.precision == "int8":  # GPTQ gains nothing by it.
            smoothed = _in_operators(x, group, moments[key], scheme)
            moments[key[0], smoothed.name or ""] = moments.pop(key)


def _own_norm(x: ir.Value, group: list[Matrix]) -> ir.Node | None:
    """The norm that gives x, if only these products read that."""
    norm = x.producer()
    if norm is None or norm.op_type not in ("LayerNormalization", "RMSNormalization"):
        return None
    plain = all(p.is_initializer() and len(p.shape) == 1 for p in inputs_of(norm)[1:] if p is not None)
    return norm if plain and not x.is_graph_output() and len(x.uses()) == len(group) else None


def _in_the_norm(norm: ir.Node, group: list[Matrix], moments: Moments, scheme: Scheme) -> None:
    parameters = [torch.tensor(array_of(value)) for value in inputs_of(norm)[1:] if value is not None]
    if parameters[1:]:
        parameters[1] -= moments.mean
        _shift(group, moments)
    if (divisors := _divisors(group, moments, scheme)) is not None:
        parameters = [parameter / divisors for parameter in parameters]
        _divide(group, moments, divisors)
    for index, parameter in enumerate(parameters, 1):
        _set_input(norm, index, parameter)


def _in_operators(x: ir.Value, group: list[Matrix], moments: Moments, scheme: Scheme) -> ir.Value:
    """With a Sub and a Mul, as far as a sample shows that they pay. Returns the products' new input."""
    weight, format = _joined(group), Format("int8", scheme.formats(group[0])[-1].group)
    columns, weight = _sizes(weight), weight[:: -(-len(weight) // TRIED_OUTPUTS)]
    plain, centred = (_balancing((moments.variance + mean**2).sqrt(), columns) for mean in (moments.mean, 0))

    def error(rows: Tensor, divisors: Tensor | int) -> float:
        product = (
            round_matrix(rows / divisors, format).restored() @ round_matrix(weight * divisors, format).restored().T
        )
        return typical_error(product - rows @ weight.T, moments.sample @ weight.T)

    errors = error(moments.sample, 1), error(moments.sample, plain), error(moments.sample - moments.mean, centred)
    steps = min(range(3), key=lambda count: errors[count] / _LEAST_GAIN**count)
    if not steps:
        return x
    op, first, divisors = Builder(), group[0].products[0], centred if steps == 2 else plain
    if steps == 2:
        x = op("Sub", x, add_weight(_graph(first), f"{group[0].name}.mean", moments.mean.numpy()))
        _shift(group, moments)
    x = op("Mul", x, add_weight(_graph(first), f"{group[0].name}.smoothing", (1 / divisors).numpy()))
    _divide(group, moments, divisors)
    products = {matrix.products[0] for matrix in group}
    op.insert_before(next(node for node in _graph(first) if node in products), f"{first.name}/smoothing")
    for node in op.nodes:
        node.outputs[0].type, node.outputs[0].shape = inputs_of(first)[0].type, inputs_of(first)[0].shape
    for product in products:
        product.replace_input_with(0, x)
    return x


def _shift(group: list[Matrix], moments: Moments) -> None:
    for matrix in group:
        _add_to_bias(matrix.products[0], matrix.weight() @ moments.mean)
    moments.subtract(moments.mean)


def _divide(group: list[Matrix], moments: Moments, divisors: Tensor) -> None:
    for matrix in group:
        _scale_columns(matrix, divisors)
    moments.divide(divisors)


def _divisors(group: list[Matrix], moments: Moments, scheme: Scheme) -> Tensor | None:
    formats = scheme.formats(group[0]) if scheme.rounds_weights else []
    if not formats or (formats[0].kind == "fp8" and not scheme.rounds_activations):
        return None
    if scheme.rounds_activations:
        return searched_smoothing(_joined(group), moments, formats[0], normed=True)
    inputs = (moments.variance + moments.mean**2).sqrt()
    if formats[0].kind == "int4":
        # What the other channels predict of one, they also make up for. Only the rest of it counts.
        factors = [torch.linalg.cholesky_ex(hessian.double()) for hessian in moments.hessians()]
        if factors and not any(failed for _, failed in factors):
            inputs = torch.cat([torch.cholesky_inverse(factor).diag().rsqrt().float() for factor, _ in factors])
    return _balancing(inputs, _sizes(_joined(group)))


def _joined(group: list[Matrix]) -> Tensor:
    return torch.cat([matrix.weight() for matrix in group]) if group[1:] else group[0].weight()


def _sizes(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=0) / len(weight) ** 0.5


def _balancing(inputs: Tensor, columns: Tensor) -> Tensor:
    """The divisors that make each input channel as large as its weights, among the others."""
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
