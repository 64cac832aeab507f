"""What each composite op is in standard operators. Activations are token-major, [B, T, channels].

Released bundles hold these nodes, and are lowered to tuned kernels only while they still match. So an
expansion never changes: add the new one under the next version, and upgrade the old in `bundle/migrations.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .editing import Builder
from .recurrence import recurrence

Value = ir.Value
Expansion = Callable[..., list[Value]]
MASKED = np.float32(-3e4)  # Far below any score, and still finite in fp16 after a score is added.


def positions(op: Builder, tokens: Value, starts: Value, *, last: int) -> list[Value]:
    """Each token's position, [B, T]."""
    steps = op("Range", 0, op("Gather", op("Shape", tokens), 1), 1)
    places = op("Add", op("Unsqueeze", starts, [1]), op("Unsqueeze", steps, [0]))
    return [op("Min", places, last)]  # Padding may run past the end of the position table.


def mask(op: Builder, places: Value, window: Value, slopes: Value | None = None, *, span: int) -> list[Value]:
    """The causal mask, bool [B, 1, T, W], or with ALiBi's `slopes` float [B, heads, T, W].

    With a `span`, a query sees that many keys, its own included. The mask is explicit because runtimes
    anchor `is_causal` at different corners, and TensorRT ignores `nonpad_kv_seqlen`.
    """
    queries, keys = op("Unsqueeze", places, [1, 3]), op("Unsqueeze", window, [0, 1, 2])
    seen = op("LessOrEqual", keys, queries)
    if span:
        seen = op("And", seen, op("Greater", keys, op("Sub", queries, span)))
    if slopes is not None:
        distance = op("Cast", op("Sub", keys, queries), to=ir.DataType.FLOAT)
        seen = op("Where", seen, op("Mul", distance, op("Reshape", slopes, [1, -1, 1, 1])), MASKED)
    return [seen]


def causal_conv(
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


def split_heads(op: Builder, x: Value, heads: int, head_size: int) -> Value:
    return op("Transpose", op("Reshape", x, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])


def attend(
    op: Builder, q: Value, caches: Sequence[Value], seen: Value, window: Value, width: int, scale: float
) -> Value:
    size = op("Shape", window)
    k, v = (op("Slice", cache, [0], size, [2]) for cache in caches)
    return _merge_heads(op, op("Attention", q, k, v, seen, scale=scale), width)


def rotary(
    op: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    places: Value,
    *,
    heads: int,
    head_size: int,
    rotated: int,
    interleaved: int,
) -> list[Value]:
    """RoPE on the first `rotated` channels of each head, paired as neighbours or as two halves."""
    settings = {"interleaved": 1} if interleaved else {}
    if rotated != head_size:
        settings["rotary_embedding_dim"] = rotated
    turned = op("RotaryEmbedding", split_heads(op, x, heads, head_size), cos, sin, places, **settings)
    return [_merge_heads(op, turned, heads * head_size)]


def cache_write(op: Builder, cache: Value, x: Value, starts: Value, *, heads: int, head_size: int) -> list[Value]:
    """The KV cache [B, heads, capacity, head_size], with the chunk written from each row's position on."""
    return [op("TensorScatter", cache, split_heads(op, x, heads, head_size), starts, axis=2)]


def attention(
    op: Builder,
    q: Value,
    keys: Value,
    values: Value,
    window: Value,
    seen: Value,
    bias: Value | None = None,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    value_size: int,
    scale: float,
    softcap: float,
) -> list[Value]:
    """Attends over the window of the caches. With a `bias` or a `softcap`, the mask `seen` is bool."""
    q = split_heads(op, q, heads, head_size)
    if not softcap:
        if bias is not None:
            low = op("CastLike", MASKED, bias)
            seen = op("Where", seen, op("Max", bias, low), low)
        return [attend(op, q, (keys, values), seen, window, heads * value_size, scale)]
    # TensorRT's Attention has no soft cap, and runtimes disagree on whether it comes before the mask.
    size = op("Shape", window)
    k, v = (op("Slice", cache, [0], size, [2]) for cache in (keys, values))
    q = op("Mul", op("Reshape", q, [0, kv_heads, -1, head_size]), op("CastLike", np.float32(scale / softcap), q))
    scores = op("Tanh", op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2])))
    scores = op("Reshape", op("Mul", scores, op("CastLike", np.float32(softcap), scores)), [0, heads, -1, 0])
    low = op("CastLike", MASKED, scores)
    scores = scores if bias is None else op("Max", op("Add", scores, bias), low)
    weights = op("Reshape", op("Softmax", op("Where", seen, scores, low), axis=3), [0, kv_heads, -1, 0])
    return [_merge_heads(op, op("Reshape", op("MatMul", weights, v), [0, heads, -1, 0]), heads * value_size)]


def sink_attention(
    op: Builder,
    q: Value,
    keys: Value,
    values: Value,
    window: Value,
    seen: Value,
    sinks: Value,
    bias: Value | None = None,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    value_size: int,
    scale: float,
) -> list[Value]:
    """With one more score in each softmax, `sinks` [B, T, heads]: that of a key whose K and V are zero."""
    size, low = op("Shape", window), op("CastLike", MASKED, q)
    k, v = (op("Pad", op("Slice", cache, [0], size, [2]), [0, 0, 0, 0, 0, 0, 1, 0]) for cache in (keys, values))
    column = op("Max", op("Unsqueeze", op("Transpose", sinks, perm=[0, 2, 1]), [3]), low)
    added = op("Where", seen, op("CastLike", np.float32(0), q) if bias is None else op("Max", bias, low), low)
    added = op("Concat", op("Expand", added, op("Concat", op("Shape", column, end=3), size, axis=0)), column, axis=3)
    attended = op("Attention", split_heads(op, q, heads, head_size), k, v, added, scale=scale)
    return [_merge_heads(op, attended, heads * value_size)]


def _merge_heads(op: Builder, x: Value, width: int) -> Value:
    return op("Reshape", op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width])


def cross_attention(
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
    seen = op("Expand", real, op("Concat", op("Shape", q, start=1, end=2), [1], axis=0))
    q = split_heads(op, q, heads, head_size)
    return [attend(op, q, (keys, values), seen, window, heads * head_size, scale)]


def select_rows(op: Builder, x: Value, rows: Value) -> list[Value]:
    return [op("GatherND", x, op("Unsqueeze", rows, [2]), batch_dims=1)]


def experts(
    op: Builder, x: Value, ids: Value, weight: Value, *, count: int, slots: int, inputs: int, outputs: int, shared: int
) -> list[Value]:
    """[B, T, slots * outputs]: for each of `ids` [B, T, slots], x times that expert's rows of `weight`.

    `weight` is [count * outputs, inputs]. Unless x is `shared` it has inputs for each slot, which are the same where
    two slots name one expert. This form does every expert's work, as gathering weights for each token would cost more.
    """

    def take(rows: Value, at: Value, width: int) -> Value:
        return op("GatherElements", rows, op("Expand", op("Unsqueeze", at, [3]), [1, 1, 1, width]), axis=2)

    if shared:
        every = op("Reshape", op("MatMul", x, op("Transpose", weight, perm=[1, 0])), [0, 0, count, outputs])
    else:
        matches = op("Cast", op("Equal", op("Unsqueeze", ids, [2]), np.arange(count)[:, None]), to=ir.DataType.FLOAT)
        rows = take(op("Reshape", x, [0, 0, slots, inputs]), op("ArgMax", matches, axis=3, keepdims=0), inputs)
        matrices = op("Transpose", op("Reshape", weight, [count, outputs, inputs]), perm=[0, 2, 1])
        every = op("Transpose", op("MatMul", op("Transpose", rows, perm=[0, 2, 1, 3]), matrices), perm=[0, 2, 1, 3])
    return [op("Reshape", take(every, ids, outputs), [0, 0, slots * outputs])]


EXPANSIONS: dict[tuple[str, int], Expansion] = {
    ("Positions", 1): positions,
    ("Mask", 1): mask,
    ("CausalConv", 1): causal_conv,
    ("Rotary", 1): rotary,
    ("CacheWrite", 1): cache_write,
    ("Attention", 1): attention,
    ("CrossAttention", 1): cross_attention,
    ("SelectRows", 1): select_rows,
    ("SinkAttention", 1): sink_attention,
    ("Recurrence", 1): recurrence,
    ("Experts", 1): experts,
}
