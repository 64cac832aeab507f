"""Moving a text encoder's work from padded tensors to their packed twins.

A tensor with an axis of texts and one of tokens has the twin [1, all real tokens, its other axes].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.editing import Builder, add_weight
from .emit import PackedInputs, constant
from .packed import PLACES, SEGMENTS

ROWS, KEY_ROWS = "mdha.rows", "mdha.key_rows"
TEXTS, TOKENS = "batch", "length"
Dims = list[Any]
"""Sizes, and the names of those that vary. None is unknown."""


def dims_of(value: ir.Value) -> Dims | None:
    return None if value.shape is None else [x if isinstance(x, int) else x.value for x in value.shape]


def layout_of(value: ir.Value) -> Dims | None:
    """Its dims, if it can have a twin."""
    dims = dims_of(value)
    varying = [x for x in dims or () if not isinstance(x, int)]
    return dims if sorted(map(str, varying)) == [TEXTS, TOKENS] else None


def fixed(dims: Dims) -> list[int]:
    return [x for x in dims if isinstance(x, int)]


def twin_axis(dims: Dims, axis: int) -> int | None:
    """Where a fixed axis lies in the twin."""
    return 2 + len(fixed(dims[: axis % len(dims)])) if isinstance(dims[axis], int) else None


class Twins:
    """`op` collects the nodes that go before the one being moved."""

    def __init__(self, model: ir.Model) -> None:
        self._graph, self.op = model.graph, Builder()
        self._padding = next(value for value in model.graph.inputs if value.name == "padding_mask")
        places, self._rows = (
            ir.val(PLACES, ir.DataType.INT64, [1, "total"]),
            ir.val(ROWS, ir.DataType.INT64, [TEXTS, TOKENS]),
        )
        segments, key_rows = ir.val(SEGMENTS, ir.DataType.INT64), ir.val(KEY_ROWS, ir.DataType.UINT8)
        model.graph.inputs.extend([places, self._rows, segments, key_rows])
        self.inputs = PackedInputs(places, places, places, segments, key_rows)
        self.of: dict[ir.Value, ir.Value] = {}
        """For each result of a moved node."""
        self._packed: dict[tuple[ir.Value, tuple[Any, ...]], ir.Value] = {}

    def shape(self, dims: Dims) -> ir.Value:
        axes = {TEXTS: {"end": 1}, TOKENS: {"start": 1}}
        return self.op(
            "Concat", *(self.op("Shape", self._padding, **axes[x]) if x in axes else [x] for x in dims), axis=0
        )

    def typed(self, twin: ir.Value, sizes: Sequence[int], dtype: ir.DataType | None = ir.DataType.FLOAT) -> ir.Value:
        twin.shape, twin.type = ir.Shape([1, "total", *sizes]), ir.TensorType(dtype) if dtype else None
        return twin

    def packed(self, value: ir.Value, dims: Dims) -> ir.Value:
        """The twin of `value` when it is broadcast to `dims`."""
        if value in self.of and dims_of(value) == dims:
            return self.of[value]
        if (key := (value, tuple(dims))) not in self._packed:
            whole = value if dims_of(value) == dims else self.op("Expand", value, self.shape(dims))
            rows = self.op("Reshape", self._transposed(whole, _order(dims)), [-1, *fixed(dims)])
            self._packed[key] = self.typed(self.op("Gather", rows, self.inputs.places), fixed(dims), value.dtype)
        return self._packed[key]

    def operand(self, value: ir.Value, result: Dims) -> ir.Value | None:
        """What takes the place of an operand that is broadcast to `result`."""
        if (given := dims_of(value)) is None:
            return None
        dims = [1] * (len(result) - len(given)) + given
        sizes = [own if own == 1 else full for own, full in zip(dims, result, strict=True) if isinstance(full, int)]
        if all(own == 1 for own, full in zip(dims, result, strict=True) if not isinstance(full, int)):
            if len(given) == len(fixed(given)) == len(fixed(result[len(result) - len(given) :])):
                return value
            if (array := constant(value)) is not None:
                return add_weight(self._graph, f"{value.name}.packed", array.reshape(sizes))
        if value in self.of and layout_of(value) and len(given) == len(result):
            return self.of[value]
        # The kernels broadcast along a row's last axes only.
        spread = max((axis + 1 for axis, size in enumerate(sizes) if size > 1), default=0)
        wanted = iter([*fixed(result)[:spread], *sizes[spread:]])
        return self.packed(value, [next(wanted) if isinstance(x, int) else x for x in result])

    def move(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """The node's readers get its results with zeros for padding. Where they are moved too, that is never run."""
        unpacked = []
        for value, twin in zip(node.outputs, results, strict=True):
            dims = layout_of(value) or []
            rows = self.op("Reshape", self.typed(twin, fixed(dims)), [-1, *fixed(dims)])
            rows = self.op("Concat", rows, np.zeros([1, *fixed(dims)], np.float32), axis=0)
            unpacked.append(self._transposed(self.op("Gather", rows, self._rows), np.argsort(_order(dims)).tolist()))
        self.op.replace(node, unpacked)
        self.of.update(zip(unpacked, results, strict=True))
        self.op = Builder()

    def flush(self, node: ir.Node) -> None:
        """For a node that stays. What was packed on trying it may serve a later one."""
        self.op.insert_before(node, f"{node.name}/packed")
        self.op = Builder()

    def _transposed(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == sorted(order) else self.op("Transpose", value, perm=order)


def _order(dims: Dims) -> list[int]:
    return [dims.index(TEXTS), dims.index(TOKENS), *(axis for axis, size in enumerate(dims) if isinstance(size, int))]
