"""The stateful parts of the decoder graph, each written once in standard operators.

While a graph is being traced or rewritten, each block is one node in the `mdha` domain. `expand`
writes it out for the canonical graph. `lift` folds it up again, but only where the nodes still are
exactly what `expand` writes, so a lowering can never hide a fault in the canonical graph.

Released bundles hold these expansions. To change one, add a block under a new name.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .editing import Builder, attributes_of, take_over, tidy, values_of

DOMAIN = "mdha"
_TAG, _CALL = "mdha.block", "mdha.call"
_MASKED = np.float32(-3e4)  # Far below any score, and still finite in fp16 after a score is added.

Value = ir.Value


def _layout(
    op: Builder, tokens: Value, positions: Value, window: Value, slopes: Value | None = None, *, last: int
) -> list[Value]:
    """Each token's position [B, T], and the attention mask [B, 1 or heads, T, W].

    The mask is explicit because runtimes anchor `is_causal` at different corners, and TensorRT
    ignores `nonpad_kv_seqlen`.
    """
    steps = op("Range", 0, op("Gather", op("Shape", tokens), 1), 1)
    places = op("Add", op("Unsqueeze", positions, [1]), op("Unsqueeze", steps, [0]))
    places = op("Min", places, last)  # Padding may run past the end of the position table.
    queries, keys = op("Unsqueeze", places, [1, 3]), op("Unsqueeze", window, [0, 1, 2])
    mask = op("LessOrEqual", keys, queries)
    if slopes is not None:
        distance = op("Cast", op("Sub", keys, queries), to=ir.DataType.FLOAT)
        mask = op("Where", mask, op("Mul", distance, op("Reshape", slopes, [1, -1, 1, 1])), _MASKED)
    return [places, mask]


def _causal_conv(
    op: Builder,
    x: Value,
    state: Value,
    counts: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    groups: int,
    kernel_size: int,
) -> list[Value]:
    """The convolved [B, T, C], and the new state: the k - 1 rows that end at each row's count."""
    history = op("Concat", state, x, axis=1)
    operands = [op("Transpose", history, perm=[0, 2, 1]), weight] + ([] if bias is None else [bias])
    convolved = op("Conv", *operands, group=groups, kernel_shape=[kernel_size])
    offsets = np.arange(kernel_size - 1, dtype=np.int64).reshape(1, -1, 1)
    rows = op("Add", op("Unsqueeze", counts, [1, 2]), offsets)
    return [op("Transpose", convolved, perm=[0, 2, 1]), op("GatherND", history, rows, batch_dims=1)]


def _split_heads(op: Builder, x: Value, heads: int, head_size: int) -> Value:
    return op("Transpose", op("Reshape", x, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])


def _attend(
    op: Builder, q: Value, caches: Sequence[Value], mask: Value, window: Value, width: int, scale: float
) -> Value:
    size = op("Shape", window)
    k, v = (op("Slice", cache, [0], size, [2]) for cache in caches)
    attended = op("Attention", q, k, v, mask, scale=scale)
    return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, width])


def _cached_attention(
    op: Builder,
    qkv: Value,
    keys: Value,
    values: Value,
    positions: Value,
    window: Value,
    mask: Value,
    *rotary: Value,
    heads: int,
    kv_heads: int,
    head_size: int,
    scale: float,
) -> list[Value]:
    """Writes the chunk's K and V at `positions`, then attends over the window."""
    counts = (heads, kv_heads, kv_heads)
    parts = op.many("Split", 3, qkv, [count * head_size for count in counts], axis=2)
    q, k, v = (_split_heads(op, x, count, head_size) for x, count in zip(parts, counts, strict=True))
    if rotary:  # cosines, sines and each token's position
        q, k = op("RotaryEmbedding", q, *rotary), op("RotaryEmbedding", k, *rotary)
    caches = [op("TensorScatter", old, new, positions, axis=2) for old, new in ((keys, k), (values, v))]
    return [_attend(op, q, caches, mask, window, heads * head_size, scale), *caches]


def _cross_attention(
    op: Builder,
    q: Value,
    keys: Value,
    values: Value,
    counts: Value,
    window: Value,
    *,
    heads: int,
    head_size: int,
    scale: float,
) -> list[Value]:
    """Attends over the first `counts` rows of the encoder's K and V."""
    real = op("Less", op("Unsqueeze", window, [0, 1, 2]), op("Unsqueeze", counts, [1, 2, 3]))
    mask = op("Expand", real, op("Concat", op("Shape", q, start=1, end=2), [1], axis=0))
    q = _split_heads(op, q, heads, head_size)
    return [_attend(op, q, (keys, values), mask, window, heads * head_size, scale)]


def _select_rows(op: Builder, x: Value, rows: Value) -> list[Value]:
    return [op("GatherND", x, op("Unsqueeze", rows, [2]), batch_dims=1)]


_BLOCKS: dict[str, Callable[..., list[Value]]] = {
    "Layout": _layout,
    "CausalConv": _causal_conv,
    "CachedAttention": _cached_attention,
    "CrossAttention": _cross_attention,
    "SelectRows": _select_rows,
}


def expand(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        op, attributes = Builder(), attributes_of(node)
        results = _BLOCKS[node.op_type](op, *node.inputs, **attributes)
        call = [node.op_type, [value.name for value in node.inputs if value], attributes]
        for new in op.nodes:
            new.metadata_props[_TAG] = node.name or ""
        op.nodes[0].metadata_props[_CALL] = json.dumps(call)
        op.replace(node, results)
    tidy(model)


def lift(model: ir.Model) -> None:
    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph:
        if _TAG in node.metadata_props:
            groups[node.metadata_props[_TAG]].append(node)
    values = values_of(model)
    for name, nodes in groups.items():
        if _CALL not in nodes[0].metadata_props:
            continue
        kind, inputs, attributes = json.loads(nodes[0].metadata_props[_CALL])
        model_nodes = Builder()
        results = _BLOCKS[kind](model_nodes, *(ir.Value(name=x) for x in inputs), **attributes)
        if _signature(model_nodes.nodes) != _signature(nodes):
            continue
        pairs = zip(_outputs(model_nodes.nodes), _outputs(nodes), strict=True)
        actual = dict(pairs)
        outputs = [actual.pop(result) for result in results]
        if any(v.is_graph_output() or not set(v.consumers()) <= set(nodes) for v in actual.values()):
            continue
        op = Builder()
        lifted = op.many(f"{DOMAIN}::{kind}", len(outputs), *(values[x] for x in inputs), **attributes)
        op.insert_before(nodes[-1], name)
        op.nodes[0].name = name
        take_over(outputs, lifted)
        values.update({value.name or "": value for value in lifted})
        model.graph.remove(nodes, safe=True)


def _outputs(nodes: Sequence[ir.Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs]


def _signature(nodes: Sequence[ir.Node]) -> list[Any]:
    """What the nodes compute, without the names of their inner values."""
    inner = {value: index for index, value in enumerate(_outputs(nodes))}

    def plain(value: Any) -> Any:
        if isinstance(value, ir.TensorProtocol):
            return value.dtype, value.numpy().tolist()
        return np.float32(value) if isinstance(value, float) else value

    return [
        (
            node.op_identifier(),
            [x and inner.get(x, x.name) for x in node.inputs],
            {name: plain(value) for name, value in attributes_of(node).items()},
        )
        for node in nodes
    ]
