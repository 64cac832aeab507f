"""Evaluates, on the CPU, the network that TensorRT's real parser made of a graph.

Each layer follows TensorRT's documented meaning, not ONNX's. An unknown layer or an unused input fails.
"""

import functools
import graphlib

import numpy as np
import torch
import torch.nn.functional as F


class ReplayError(AssertionError):
    pass


def _torch(function):
    return lambda *arrays, **options: function(
        *(None if x is None else torch.tensor(x, dtype=torch.float32) for x in arrays), **options
    ).numpy()


_BINARY = {
    "SUM": np.add,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "DIV": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
    "FLOOR_DIV": np.floor_divide,
    "POW": np.power,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "EQUAL": np.equal,
    "LESS": np.less,
    "GREATER": np.greater,
}
_UNARY = {"ABS": np.abs, "NOT": np.logical_not, "SQRT": np.sqrt, "RECIP": np.reciprocal, "ISNAN": np.isnan}
_ACTIVATIONS = {
    "RELU": _torch(F.relu),
    "SIGMOID": _torch(F.sigmoid),
    "GELU_ERF": _torch(F.gelu),
    "GELU_TANH": functools.partial(_torch(F.gelu), approximate="tanh"),
}


def _axes(bits):
    return tuple(axis for axis in range(8) if bits >> axis & 1)


def _shuffle(layer, x, shape=None):
    x = x.transpose(list(layer.first_transpose)[: x.ndim])
    if shape is None and layer.reshape_dims is not None:
        shape = list(layer.reshape_dims)
    if shape is not None:
        x = x.reshape([x.shape[i] if n == 0 and layer.zero_is_placeholder else n for i, n in enumerate(shape)])
    return x.transpose(list(layer.second_transpose)[: x.ndim])


def _slice(layer, x, start=None, size=None, stride=None, fill=None, axes=None):
    given = zip((start, size, stride), ("start", "shape", "stride"), strict=True)
    start, size, stride = (getattr(layer, name) if value is None else value for value, name in given)
    if axes is None:
        axes = layer.axes or range(x.ndim)
    for axis, first, count, step in zip(axes, start, size, stride, strict=True):
        index = first + step * np.arange(count)
        outside = (index < 0) | (index >= x.shape[axis])
        if outside.any() and layer.mode.name != "FILL":
            raise ReplayError(f"{layer.name} reads outside its input")
        x = x.take(index, axis, mode="clip")
        np.moveaxis(x, axis, 0)[outside] = 0 if fill is None else fill
    return x


def _gather(layer, x, index):
    if layer.mode.name == "ELEMENT":
        return np.take_along_axis(x, index, layer.axis)
    if layer.mode.name == "ND" and layer.num_elementwise_dims == 1:
        return np.stack([row[tuple(np.moveaxis(at, -1, 0))] for row, at in zip(x, index, strict=True)])
    if layer.mode.name == "ND" and layer.num_elementwise_dims == 0:
        return x[tuple(np.moveaxis(index, -1, 0))]
    assert (layer.mode.name, layer.num_elementwise_dims) == ("DEFAULT", 0)
    return x.take(index, layer.axis)


def _scatter(layer, x, index, updates):
    assert layer.mode.name == "ELEMENT"
    np.put_along_axis(x := x.copy(), index, updates, layer.axis)
    return x


def _fill(layer, shape, start, steps):
    assert layer.operation.name == "LINSPACE"
    return start + np.tensordot(steps, np.indices(shape), 1)


def _product(layer, a, b):
    turn = {"NONE": lambda x: x, "TRANSPOSE": lambda x: x.swapaxes(-1, -2)}
    return _torch(torch.matmul)(turn[layer.op0.name](a), turn[layer.op1.name](b))


def _convolution(layer, x):
    assert layer.padding_mode.name == "EXPLICIT_ROUND_DOWN"
    kernel = layer.kernel.reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    x = np.pad(x, [(0, 0), (0, 0), *zip(layer.pre_padding, layer.post_padding, strict=True)])
    options = {
        "stride": tuple(layer.stride_nd),
        "dilation": tuple(layer.dilation_nd),
        "groups": layer.num_groups,
    }
    return _torch(F.conv2d)(x, kernel, layer.bias if layer.bias.size else None, **options)


def _normalisation(layer, x, scale, bias):
    assert layer.num_groups == 1
    x = x.astype(np.float32) - x.mean(_axes(layer.axes), np.float32, keepdims=True)
    return x / np.sqrt((x * x).mean(_axes(layer.axes), keepdims=True) + layer.epsilon) * scale + bias


def _attention(layer, q, k, v, mask=None):
    """Unscaled. Causal means upper-left, and a mask broadcasts over batch and heads only."""
    attention = layer.attention
    assert attention.norm_op.name == "SOFTMAX" and attention.key_value_lengths is None
    if mask is not None and mask.shape[2:] != (q.shape[2], k.shape[2]):
        raise ReplayError(f"{layer.name} would broadcast its mask over queries or keys")
    causal = {"NONE": False, "UPPER_LEFT": True}[attention.causal_kind.name]
    mask = np.where(mask, 0, -np.inf) if mask is not None and mask.dtype == bool else mask
    return _torch(F.scaled_dot_product_attention)(q, k, v, mask, is_causal=causal, scale=1.0, enable_gqa=True)


def _cache_update(layer, cache, new, at):
    assert layer.cache_mode.name == "LINEAR"
    cache = cache.copy()
    for row, start in enumerate(at):  # Writes past the end vanish.
        cache[row, :, start : start + new.shape[2]] = new[row, :, : cache.shape[2] - start]
    return cache


def _rotary(layer, x, cos, sin, positions):
    assert not layer.interleaved and layer.rotary_embedding_dim in (0, x.shape[-1])
    (a, b), cos, sin = np.split(x, 2, -1), cos[positions][:, None], sin[positions][:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _dequantise(layer, codes, scales):
    if scales.ndim == 1:
        return codes * np.expand_dims(scales, 1 - layer.axis)
    return codes * np.kron(scales, np.ones(np.array(codes.shape) // scales.shape, scales.dtype))


def _cumulative(layer, x, axis):
    assert layer.op.name == "SUM" and not layer.exclusive and not layer.reverse
    return x.cumsum(int(axis))


_LAYERS = {
    "Activation": lambda layer, x: _ACTIVATIONS[layer.type.name](x),
    "AttentionInput": _attention,
    "AttentionOutput": lambda layer, x: x,
    "Cast": lambda layer, x: x,
    "Concatenation": lambda layer, *parts: np.concatenate(parts, layer.axis),
    "Constant": lambda layer: np.asarray(layer.weights).reshape(tuple(layer.shape)),
    "Convolution": _convolution,
    "Cumulative": _cumulative,
    "Dequantize": _dequantise,
    "ElementWise": lambda layer, a, b: _BINARY[layer.op.name](a, b),
    "Fill": _fill,
    "Gather": _gather,
    "Identity": lambda layer, x: x,
    "KVCacheUpdate": _cache_update,
    "MatrixMultiply": _product,
    "Normalization": _normalisation,
    "Reduce": lambda layer, x: {"SUM": np.sum, "AVG": np.mean}[layer.op.name](
        x, _axes(layer.axes), keepdims=layer.keep_dims
    ),
    "RotaryEmbedding": _rotary,
    "Scatter": _scatter,
    "Select": lambda layer, condition, a, b: np.where(condition, a, b),
    "Shape": lambda layer, x: np.array(x.shape),
    "Shuffle": _shuffle,
    "Slice": _slice,
    "SoftMax": lambda layer, x: _torch(F.softmax)(x, dim=_axes(layer.axes)[0]),
    "Squeeze": lambda layer, x, axes=None: x.squeeze(None if axes is None else tuple(axes.ravel())),
    "Unary": lambda layer, x: _UNARY[layer.op.name](x),
    "Unsqueeze": lambda layer, x, axes: np.expand_dims(x, tuple(axes.ravel())),
}


class Replay:
    def __init__(self, trt, parsed):
        self._parsed, network, self._steps = parsed, parsed.network, []
        self.inputs = {x.name: x for x in map(network.get_input, range(network.num_inputs))}
        self.outputs = {x.name: x for x in map(network.get_output, range(network.num_outputs))}
        self.aliases, kinds = {}, {name.upper(): name for name in _LAYERS}
        for layer in network:
            kind = kinds.get(layer.type.name.replace("_", ""))
            if kind is None:
                raise ReplayError(f"the replay does not know the layer type {layer.type.name}")
            layer.__class__ = getattr(trt, f"I{kind}Layer")
            inputs = [x and x.name for x in map(layer.get_input, range(layer.num_inputs))]
            output = layer.get_output(0)
            self._steps.append((_LAYERS[kind], layer, inputs, output.name, trt.nptype(output.dtype)))
            if kind == "KVCacheUpdate":
                self.aliases[output.name] = inputs[0]
        if unused := self.inputs.keys() - {name for step in self._steps for name in step[2]}:
            raise ReplayError(f"TensorRT does not read the input {', '.join(sorted(unused))}")
        by_output = {step[3]: step for step in self._steps}  # The parser adds some inputs after their layer.
        order = graphlib.TopologicalSorter({name: step[2] for name, step in by_output.items()}).static_order()
        self._steps = [by_output[name] for name in order if name in by_output]

    def __call__(self, arrays):
        values = dict(arrays)
        for function, layer, inputs, output, dtype in self._steps:
            values[output] = np.asarray(function(layer, *(name and values[name] for name in inputs)), dtype)
        return {name: values[name] for name in self.outputs}
