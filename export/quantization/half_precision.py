"""fp16 and bf16 in the graph's own types. Products, convolutions and attention narrow; the rest stays fp32.

Norms, softmax, recurrences and the residual stream never narrow, and neither is a node whose measured values
come near fp16's limit. A product of 8-bit inputs and weights is written in fp32, as its sum is, and only its result
narrows.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from mdha._scratch import spilled
from mdha.runtime.graph.composites import DOMAIN
from mdha.runtime.graph.editing import Builder, add_weight, append, array_of, inputs_of, made_by

FP16_LIMIT = 65504 / 4  # Room for inputs that calibration did not see.
_FLOAT = ir.DataType.FLOAT
_ATTENTIONS = ("Attention", "SinkAttention")
_HEAVY = {*_ATTENTIONS, "Conv", "Gemm", "MatMul", "CausalConv", "CacheWrite", "CrossAttention", "Experts"}
# These narrow only where their inputs already are.
_FOLLOWING = {
    *("Concat", "Flatten", "Gelu", "Mul", "Pad", "Relu", "Reshape", "Rotary", "Sigmoid"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def floats_of(model: ir.Model) -> list[ir.Value]:
    """The computed fp32 tensors whose range decides what narrows."""
    nodes = (node for node in model.graph if node.op_type not in ("Constant", "DequantizeLinear"))
    values = (value for node in nodes for value in node.outputs)
    return [x for x in values if x.dtype == _FLOAT and not x.is_graph_output() and not _is_weight(x)]


def _is_weight(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in ("Transpose", "DequantizeLinear"):
        return _is_weight(inputs_of(node)[0])
    return value.is_initializer()


def _has_rounded_input(node: ir.Node) -> bool:
    return node.op_type == "MatMul" and made_by(node.inputs[0], "DequantizeLinear") is not None


def _sharing_a_type(node: ir.Node) -> list[ir.Value]:
    """An attention and its caches narrow together or not at all, so that no step casts a whole cache."""
    if node.domain != DOMAIN or node.op_type not in (*_ATTENTIONS, "CacheWrite"):
        return []
    readers = [node] if node.op_type in _ATTENTIONS else node.outputs[0].consumers()
    readers = [reader for reader in readers if reader.op_type in _ATTENTIONS]
    writes = [write for reader in readers for cache in inputs_of(reader)[1:3] if (write := cache.producer())]
    return [inputs_of(reader)[0] for reader in readers] + [inputs_of(write)[1] for write in writes]


class HalfPrecision:
    """`peaks` has each computed tensor's largest measured size. `state` names the inputs that are state."""

    def __init__(self, model: ir.Model, dtype: ir.DataType, peaks: dict[str, float], state: set[str]) -> None:
        self._graph, self._dtype, self._measured, self._state = model.graph, dtype, peaks, state
        self._casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._narrowed: set[ir.Value] = set()

    def apply(self, stages: set[str], spared: Collection[ir.Node] = ()) -> dict[str, float]:
        """Leaves the `spared` nodes in fp32. Returns each of the `stages` that stays so for its range, and its peak."""
        wide: dict[str, float] = {}
        pending: dict[str, float] = {}
        for node in list(self._graph):
            floats = [x for x in node.inputs if x is not None and (x.dtype == _FLOAT or x in self._narrowed)]
            narrow = self._wants(node, floats) and node not in spared
            if narrow and self._dtype == ir.DataType.FLOAT16:
                peak = max(self._peak(value) for value in [*floats, *node.outputs, *_sharing_a_type(node)])
                if not peak <= FP16_LIMIT:
                    narrow, pending[node.name or node.op_type] = False, peak
            stage = next((x.name for x in node.outputs if x.name in stages), None)
            if stage and pending:
                wide[stage], pending = max(pending.values()), {}
            if narrow and _has_rounded_input(node):
                self._narrow_result(node)
            else:
                self._convert(node, floats, narrow)
        return wide | pending

    def _narrow_result(self, node: ir.Node) -> None:
        if not node.outputs[0].is_graph_output():
            append(node, "Cast", to=self._dtype)
            (result,) = node.outputs[0].consumers()[0].outputs
            result.type = ir.TensorType(self._dtype)
            self._narrowed.add(result)

    def _wants(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        if not floats or node.outputs[0].dtype != _FLOAT or _is_weight(node.outputs[0]):
            return False
        if node.op_type in _HEAVY:
            return True
        computed = [value for value in floats if not _is_weight(value)]
        if node.op_type == "Gather":
            return not computed
        follows = node.op_type in _FOLLOWING or (node.op_type == "Add" and len(computed) == 1)
        last = node.outputs[0].is_graph_output()
        return follows and not last and bool(computed) and all(value in self._narrowed for value in computed)

    def _peak(self, value: ir.Value) -> float:
        if value.is_initializer() or made_by(value, "Constant"):
            values = array_of(value)
            return float(np.maximum(values.max(initial=0), -values.min(initial=0)))
        # A mask is made to fit fp16, though without the usual room.
        is_mask = (node := value.producer()) is not None and node.op_type == "Mask"
        return 0.0 if is_mask else self._measured.get(value.name or "", 0.0)

    def _convert(self, node: ir.Node, floats: list[ir.Value], narrow: bool) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value in (floats if narrow else self._narrowed) and node.op_type != "Shape":
                node.replace_input_with(index, self._as(value, self._dtype if narrow else _FLOAT, node))
        for inner in node.attributes.values():
            if inner.type == ir.AttributeType.GRAPH:  # Branches and loops read outer values by name.
                for child in ir.traversal.RecursiveGraphIterator(inner.value):
                    for index, value in enumerate(child.inputs):
                        if value in self._narrowed and value is not None:
                            child.replace_input_with(index, self._as(value, _FLOAT, node))
        for value in [value for value in node.outputs if narrow and value.dtype == _FLOAT]:
            if value.is_graph_output() and node.domain != DOMAIN:
                append(node, "Cast", to=_FLOAT)
            value.type = ir.TensorType(self._dtype)
            self._narrowed.add(value)

    def _as(self, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value.name in self._state:
            value.type = ir.TensorType(dtype)
            return value
        if (value, dtype) not in self._casts:
            self._casts[value, dtype] = self._made(value, dtype, before)
        return self._casts[value, dtype]

    def _made(self, value: ir.Value, dtype: ir.DataType, before: ir.Node) -> ir.Value:
        name, producer = f"{value.name}.{dtype.short_name()}", value.producer()
        if value.is_initializer():
            return add_weight(self._graph, name, spilled(array_of(value).astype(dtype.numpy())))
        op = Builder()
        if producer is not None and _is_weight(value):
            inputs = [self._as(x, dtype, before) if x.dtype == _FLOAT else x for x in inputs_of(producer)]
            result = op(producer.op_type, *inputs, **producer.attributes)
        else:
            result = op("Cast", value, to=dtype)
        result.name, result.type, result.shape = name, ir.TensorType(dtype), value.shape
        op.insert_before(before, name)
        return result
