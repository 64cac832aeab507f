"""Evaluates, on the CPU, the network that TensorRT's real parser made of a graph.

Each layer follows TensorRT's documented meaning, not ONNX's. An unknown layer or an unused input fails.
"""

import ctypes
import functools
import graphlib

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F


class ReplayError(AssertionError):
    pass


_TYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "INT4": np.int8,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": bool,
}
_NARROW = {np.dtype(_TYPES[name]) for name in ("HALF", "BF16", "FP8")}


def dtype_of(data_type):
    return np.dtype(_TYPES[data_type.name])


class _Weights(ctypes.Structure):
    """`nvinfer1::Weights`, as NvInferRuntime.h declares it."""

    _fields_ = [("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64)]


def _array(weights):
    """The bindings give no array for a type that numpy lacks, only the wrapped struct."""
    if isinstance(weights, np.ndarray):
        return _widened(weights)
    if not weights.size:
        return np.zeros(0, np.float32)
    struct = ctypes.POINTER(_Weights).from_address(id(weights) + object.__basicsize__).contents
    assert (struct.type, struct.count) == (int(weights.dtype), weights.size)
    if weights.dtype.name != "INT4":
        dtype = dtype_of(weights.dtype)
        return _widened(np.frombuffer(ctypes.string_at(struct.values, struct.count * dtype.itemsize), dtype))
    pairs = np.frombuffer(ctypes.string_at(struct.values, (struct.count + 1) // 2), np.int8)
    return np.stack([pairs << 4 >> 4, pairs >> 4], 1).ravel()[: struct.count]


def _widened(x):
    return x.astype(np.float32) if x.dtype in _NARROW else x


def _torch(function):
    return lambda *arrays, **options: function(
        *(None if x is None else torch.tensor(x, dtype=torch.float32) for x in arrays), **options
    ).numpy()


_BINARY = {
    "SUM": np.add,
    "XOR": np.logical_xor,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "DIV": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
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
_UNARY = {"NOT": np.logical_not, "RECIP": np.reciprocal, "NEG": np.negative, "ERF": _torch(torch.erf)}
_UNARY |= {name: getattr(np, name.lower()) for name in ("ABS", "SQRT", "ISNAN", "ISINF", "EXP", "LOG", "SIN", "COS")}
_UNARY |= {"FLOOR": np.floor, "CEIL": np.ceil, "SIGN": np.sign, "ROUND": np.rint}
_REDUCTIONS = {"SUM": np.sum, "AVG": np.mean, "MAX": np.max, "MIN": np.min, "PROD": np.prod}
_ACTIVATIONS = {
    "RELU": _torch(F.relu),
    "SIGMOID": _torch(F.sigmoid),
    "TANH": np.tanh,
    "SOFTPLUS": _torch(F.softplus),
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
        within = tuple(slice(None if axis == layer.axis else size) for axis, size in enumerate(index.shape))
        return np.take_along_axis(x[within], index, layer.axis)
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
    kernel = _array(layer.kernel).reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    x = np.pad(x, [(0, 0), (0, 0), *zip(layer.pre_padding, layer.post_padding, strict=True)])
    options = {
        "stride": tuple(layer.stride_nd),
        "dilation": tuple(layer.dilation_nd),
        "groups": layer.num_groups,
    }
    return _torch(F.conv2d)(x, kernel, _array(layer.bias) if layer.bias.size else None, **options)


def _normalisation(layer, x, scale, bias):
    assert layer.num_groups == 1
    x = x.astype(np.float32) - x.mean(_axes(layer.axes), np.float32, keepdims=True)
    return x / np.sqrt((x * x).mean(_axes(layer.axes), keepdims=True) + layer.epsilon) * scale + bias


def _attention(layer, q, k, v, mask=None, scale=None, query_lengths=None, lengths=None):
    """Unscaled. A mask broadcasts over batch and heads only, and a row's keys end at its length."""
    attention, (count, capacity) = layer.attention, (q.shape[2], k.shape[2])
    assert attention.norm_op.name == "SOFTMAX" and scale is None and query_lengths is None
    if mask is not None and mask.shape[2:] != (count, capacity):
        raise ReplayError(f"{layer.name} would broadcast its mask over queries or keys")
    ends = np.reshape(capacity if lengths is None else lengths, (-1, 1, 1, 1))
    if not (ends.min() >= 1 and ends.max() <= capacity):
        raise ReplayError(f"{layer.name} has a length outside its keys")
    keys, queries = np.arange(capacity), np.arange(count)[:, None]
    last = {"NONE": capacity, "UPPER_LEFT": queries, "LOWER_RIGHT": queries + ends - count}[attention.causal_kind.name]
    mask = 0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    mask = np.where((keys < ends) & (keys <= last), mask, -np.inf)
    return _torch(F.scaled_dot_product_attention)(q, k, v, mask, scale=1.0, enable_gqa=True)


def _cache_update(layer, cache, new, at):
    assert layer.cache_mode.name == "LINEAR"
    cache = cache.copy()
    for row, start in enumerate(at):  # Writes past the end vanish.
        cache[row, :, start : start + new.shape[2]] = new[row, :, : cache.shape[2] - start]
    return cache


def _rotary(layer, x, cos, sin, positions):
    size, cos, sin = layer.rotary_embedding_dim or x.shape[-1], cos[positions][:, None], sin[positions][:, None]
    first, second = (
        (np.s_[0:size:2], np.s_[1:size:2]) if layer.interleaved else (np.s_[: size // 2], np.s_[size // 2 : size])
    )
    turned, a, b = x.copy(), x[..., first], x[..., second]
    turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
    return turned


def _spread(layer, scales, x, zero):
    """One scale for the tensor, for each index of an axis, or for each block."""
    assert zero is None or not zero.any()
    if scales.size == 1:
        return scales.item()
    if scales.ndim == 1:
        return scales.reshape([-1 if axis == layer.axis else 1 for axis in range(x.ndim)])
    if np.any(np.array(x.shape) % scales.shape):
        raise ReplayError(f"{layer.name} has blocks that do not divide its tensor")
    return np.kron(scales, np.ones(np.array(x.shape) // scales.shape, scales.dtype))


def _dequantise(layer, codes, scales, zero=None):
    return codes.astype(np.float32) * _spread(layer, scales, codes, zero)


def _quantise(layer, x, scales, zero=None):
    x = x / _spread(layer, scales, x, zero)
    return {"INT8": np.rint(x).clip(-128, 127), "FP8": x.clip(-448, 448)}[layer.get_output(0).dtype.name]


def _activation(layer, x):
    return x.clip(layer.alpha, layer.beta) if layer.type.name == "CLIP" else _ACTIVATIONS[layer.type.name](x)


def _pooling(layer, x):
    assert layer.padding_mode.name == "EXPLICIT_ROUND_DOWN" and not any([*layer.pre_padding, *layer.post_padding])
    pool = {"AVERAGE": F.avg_pool2d, "MAX": F.max_pool2d}[layer.type.name]
    return _torch(pool)(x, kernel_size=tuple(layer.window_size_nd), stride=tuple(layer.stride_nd))


def _top_k(layer, x, count=None):
    """Ties go to the highest index here, so that nothing comes to rely on their order."""
    (axis,) = _axes(layer.axes)
    order = np.flip(np.argsort({"MAX": x, "MIN": -x}[layer.op.name], axis, kind="stable"), axis)
    order = order.take(range(layer.k if count is None else count.item()), axis)
    return np.take_along_axis(x, order, axis), order


def _cumulative(layer, x, axis):
    assert layer.op.name == "SUM" and not layer.exclusive and not layer.reverse
    return x.cumsum(int(axis))


_LAYERS = {
    "Activation": _activation,
    "AttentionInput": _attention,
    "AttentionOutput": lambda layer, x: x,
    "Cast": lambda layer, x: x,
    "Concatenation": lambda layer, *parts: np.concatenate(parts, layer.axis),
    "Constant": lambda layer: _array(layer.weights).reshape(tuple(layer.shape)),
    "Convolution": _convolution,
    "Cumulative": _cumulative,
    "Dequantize": _dequantise,
    "ElementWise": lambda layer, a, b: _BINARY[layer.op.name](a, b),
    "Einsum": lambda layer, *operands: np.einsum(layer.equation, *operands),
    "Fill": _fill,
    "Gather": _gather,
    "Identity": lambda layer, x: x,
    "KVCacheUpdate": _cache_update,
    "MatrixMultiply": _product,
    "Normalization": _normalisation,
    "Pooling": _pooling,
    "Quantize": _quantise,
    "Reduce": lambda layer, x: _REDUCTIONS[layer.op.name](x, _axes(layer.axes), keepdims=layer.keep_dims),
    "RotaryEmbedding": _rotary,
    "Scatter": _scatter,
    "Select": lambda layer, condition, a, b: np.where(condition, a, b),
    "Shape": lambda layer, x: np.array(x.shape),
    "Shuffle": _shuffle,
    "Slice": _slice,
    "SoftMax": lambda layer, x: _torch(F.softmax)(x, dim=_axes(layer.axes)[0]),
    "Squeeze": lambda layer, x, axes=None: x.squeeze(None if axes is None else tuple(axes.ravel())),
    "TopK": _top_k,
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
            outputs = {x.name: dtype_of(x.dtype) for x in map(layer.get_output, range(layer.num_outputs))}
            self._steps.append((_LAYERS[kind], layer, inputs, outputs))
            if kind == "KVCacheUpdate":
                self.aliases[layer.get_output(0).name] = inputs[0]
        if unused := self.inputs.keys() - {name for step in self._steps for name in step[2]}:
            raise ReplayError(f"TensorRT does not read the input {', '.join(sorted(unused))}")
        makers = {name: index for index, step in enumerate(self._steps) for name in step[3]}
        needs = {index: [makers[x] for x in step[2] if x in makers] for index, step in enumerate(self._steps)}
        # The parser adds some inputs after their layer.
        self._steps = [self._steps[index] for index in graphlib.TopologicalSorter(needs).static_order()]
        self._constants, self._varying = {None: None}, []
        for step in self._steps:
            if all(name in self._constants for name in step[2]):
                _evaluate(step, self._constants)
            else:
                self._varying.append(step)

    @np.errstate(all="ignore")
    def __call__(self, arrays):
        values = self._constants | {name: _widened(array) for name, array in arrays.items()}
        for step in self._varying:
            _evaluate(step, values)
        return {name: values[name].astype(dtype_of(x.dtype)) for name, x in self.outputs.items()}


def _evaluate(step, values):
    """Narrow floats are computed in fp32, and each result is rounded to its type."""
    function, layer, inputs, outputs = step
    results = function(layer, *(values[name] for name in inputs))
    for (name, dtype), result in zip(outputs.items(), results if len(outputs) > 1 else [results], strict=True):
        values[name] = _widened(np.asarray(result).astype(dtype, copy=False))
