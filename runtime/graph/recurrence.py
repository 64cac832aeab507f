"""The composite op `Recurrence` in standard operators, with no loop. Like every expansion, it never changes.

Each head has a state S [key size, value size]. For each token, in fp32:

    S = S * exp(decay)
    u = beta * (v - k S)    with the delta rule, and else u = v
    S = S + k' u
    result = q S

That is the gated delta rule (a decay for each head), KDA (for each key channel), Mamba-2 (for each head, without the
delta rule), Mamba-1 (for each value of the state) and a running sum (no decay). A chunk is computed all at once.
"""

import numpy as np
import onnx_ir as ir

from .editing import Builder

Value = ir.Value
DECAYS = ("none", "head", "key", "value")
_ZERO, _ONE, _END = np.float32(0), np.float32(1), 2**31 - 1


def recurrence(
    op: Builder,
    q: Value,
    k: Value,
    v: Value,
    state: Value,
    counts: Value,
    *gates: Value,
    heads: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    decay: str,
    most: int,
) -> list[Value]:
    """The results [B, T, heads * value_size], and the state [B, heads * key_size, value_size] after `counts` tokens.

    `gates` are the logarithms of the decay, if there is one, and then any beta. T is at most `most`.
    """
    steps = op("Range", 0, op("Gather", op("Shape", v), 1), 1)
    real = op("Less", op("Unsqueeze", steps, [0, 2]), op("Unsqueeze", counts, [1, 2]))

    def by_head(x: Value, count: int, size: int) -> Value:
        """[B, heads, T, size]. With zeros for its operands, a row of padding leaves the state as it is."""
        x = op("Transpose", op("Reshape", op("Where", real, x, _ZERO), [0, 0, count, size]), perm=[0, 2, 1, 3])
        return x if count == heads else op("Gather", x, np.arange(heads) // (heads // count), axis=1)

    q, k, v = by_head(q, key_heads, key_size), by_head(k, key_heads, key_size), by_head(v, heads, value_size)
    sizes = {"none": 0, "head": 1, "key": key_size, "value": key_size * value_size}[decay], 1
    g, beta, *_ = *(by_head(x, heads, size) for x, size in zip(gates, sizes, strict=False)), None, None
    state = op("Reshape", state, [0, heads, key_size, value_size])
    if g is None or decay == "value":
        result, state = _by_states(op, q, k, v, state, g, (key_size, value_size), most)
    else:
        result, state = _by_pairs(op, q, k, v, state, g, beta, steps, decay == "key", most)
    result = op("Reshape", op("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, heads * value_size])
    return [result, op("Reshape", state, [0, heads * key_size, value_size])]


def _last(op: Builder, x: Value) -> Value:
    return op("Slice", x, [-1], [_END], [2])


def _spans(most: int) -> list[int]:
    return [2**power for power in range((most - 1).bit_length())]


def _by_states(
    op: Builder, q: Value, k: Value, v: Value, state: Value, g: Value | None, shape: tuple[int, int], most: int
) -> tuple[Value, Value]:
    """Makes every token's state. Each round doubles the span of earlier tokens that a row has taken in."""
    sums = op("Reshape", op("Mul", op("Unsqueeze", k, [4]), op("Unsqueeze", v, [3])), [0, 0, 0, -1])
    start = op("Reshape", state, [0, 0, 1, -1])

    def earlier(x: Value, span: int, filling: np.float32) -> Value:
        return op("Slice", op("Pad", x, [0, 0, span, 0, 0, 0, 0, 0], filling), [0], length, [2])

    if g is None:
        states = op("Add", op("CumSum", sums, 2), start)
    else:
        kept, length = op("Exp", g), op("Shape", v, start=2, end=3)
        for span in _spans(most):
            sums = op("Add", sums, op("Mul", kept, earlier(sums, span, _ZERO)))
            kept = op("Mul", kept, earlier(kept, span, _ONE))
        states = op("Add", sums, op("Mul", kept, start))
    products = op("Mul", op("Reshape", states, [0, 0, 0, *shape]), op("Unsqueeze", q, [4]))
    return op("ReduceSum", products, [3], keepdims=0), _last(op, states)


def _by_pairs(
    op: Builder,
    q: Value,
    k: Value,
    v: Value,
    state: Value,
    g: Value,
    beta: Value | None,
    steps: Value,
    by_key: bool,
    most: int,
) -> tuple[Value, Value]:
    """As attention within the chunk, plus what is left of the state before it.

    The decay between two tokens is summed over just those between them. A difference of two long sums would be noise.
    """
    rows, columns = op("Unsqueeze", steps, [1, 2]), op("Unsqueeze", steps, [0, 2])
    between = op("CumSum", op("Where", op("Less", columns, rows), op("Unsqueeze", g, [3]), _ZERO), 2)
    kept = op("Where", op("LessOrEqual", columns, rows), op("Exp", between), _ZERO)  # [B, heads, T, T, 1 or key size]
    from_start, to_end = op("Exp", op("CumSum", g, 2)), op("Squeeze", _last(op, kept), [2])
    keys = op("Mul", op("Unsqueeze", k, [2]), kept) if by_key else op("Transpose", k, perm=[0, 1, 3, 2])

    def pairs(x: Value) -> Value:
        if by_key:
            return op("ReduceSum", op("Mul", op("Unsqueeze", x, [3]), keys), [4], keepdims=0)
        return op("Mul", op("MatMul", x, keys), op("Squeeze", kept, [4]))

    if beta is not None:
        wanted = op("Mul", beta, op("Sub", v, op("MatMul", op("Mul", k, from_start), state)))
        v = op("MatMul", _inverse(op, op("Mul", beta, pairs(k)), steps, most), wanted)
    result = op("Add", op("MatMul", op("Mul", q, from_start), state), op("MatMul", pairs(q), v))
    added = op("MatMul", op("Transpose", op("Mul", k, to_end), perm=[0, 1, 3, 2]), v)
    return result, op("Add", op("Mul", state, op("Transpose", _last(op, from_start), perm=[0, 1, 3, 2])), added)


def _inverse(op: Builder, a: Value, steps: Value, most: int) -> Value:
    """Of I + A, where A is `a` below its diagonal. Each round joins neighbouring blocks, whose inverses it has.

    The shorter product (I - A)(I + A^2)... loses every digit where keys are alike.
    """

    def blocks(size: int) -> tuple[Value, Value]:
        numbers = op("Div", steps, size)
        return op("Unsqueeze", numbers, [1]), op("Unsqueeze", numbers, [0])

    inverse = op("Where", op("Equal", *blocks(1)), _ONE, _ZERO)
    for span in _spans(most):
        joining = op("Where", op("And", op("Equal", *blocks(2 * span)), op("Greater", *blocks(span))), a, _ZERO)
        inverse = op("Sub", inverse, joining if span == 1 else op("MatMul", op("MatMul", inverse, joining), inverse))
    return inverse
