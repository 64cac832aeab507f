"""Packed steps on our own kernels, against onnxruntime's standard operators and against themselves."""

import numpy as np
import onnx_ir as ir
import pytest

from mdha.runtime.backends.base import Segment
from mdha.runtime.lowering.cpu.lower import lower_for_cpu, missed_kernels
from tests.support.graphs import CAPACITY, SETS, SPARE, VOCABULARY, Packed, StepGraph, needs_kernels
from tests.support.models import close

pytestmark = needs_kernels
TOKENS = np.random.default_rng(1).integers(VOCABULARY, size=300).tolist()
WIDTH = 40


def attention(heads, kv_heads, size, value_size=None, rotary=None, normed=False, shared=False, **settings):
    g, value_size = StepGraph(), value_size or size
    op, widths = g.op, [heads * size, kv_heads * size, kv_heads * value_size]
    x = g.convolve(g.linear(g.embed(WIDTH), WIDTH, sum(widths)), sum(widths), sum(widths), 3, sum(widths))
    q, k, v = op.many("Split", 3, x, widths, axis=2)
    if normed:
        q, k = (op("RMSNormalization", op("Reshape", x, [0, 0, -1, size]), g.weight(g.normal(size))) for x in (q, k))
        q, k = (op("Reshape", x, [0, 0, -1]) for x in (q, k))
    if rotary:
        q, k = g.rotate([(q, heads), (k, kv_heads)], size, *rotary)
    caches = g.cache("key", k, kv_heads, size), g.cache("value", v, kv_heads, value_size)
    y = g.attend(q, caches, heads, kv_heads, size, value_size, **settings)
    if shared:  # LeakyRelu is not ours, so the second reader is in another program.
        y = op("Add", y, g.attend(op("LeakyRelu", q), caches, heads, kv_heads, size, value_size, span=7))
    return g.finish(g.select(y))


ATTENTIONS = {
    "plain": lambda: attention(2, 2, 64),
    "three shared heads with rotary": lambda: attention(9, 3, 16, rotary=(16, 0)),
    "size 24 with partial rotary": lambda: attention(4, 2, 24, rotary=(12, 0)),
    "interleaved rotary after a norm": lambda: attention(2, 1, 40, rotary=(20, 1), normed=True),
    "a window, and narrower values": lambda: attention(7, 1, 32, 8, span=37),
    "a window of several spans": lambda: attention(1, 1, 8, 112, span=150),
    "ALiBi": lambda: attention(3, 3, 10, alibi=True),
    "a bias and a soft cap": lambda: attention(4, 2, 16, bias=True, softcap=1.5),
    "the widest heads": lambda: attention(1, 1, 256),
    "a cache with two readers": lambda: attention(2, 1, 16, shared=True),
}


def check(graph, tokens, tolerance=1e-5, **options):
    """Returns the lowered step."""
    step = Packed(graph, **options)
    whole = step.whole(tokens)
    close(whole, graph.canonical(tokens), tolerance)
    for seed, name in enumerate(SETS):
        pieces = Packed(graph, name, threads=2 + seed, **options).in_pieces(tokens, seed)
        assert np.array_equal(pieces, whole), name
    return step


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_right_and_has_the_same_bits_however_it_is_fed(name):
    step = check(ATTENTIONS[name](), TOKENS, 2e-5)
    assert step.op_types.count("Program") == 1 + (name == "a cache with two readers")


@pytest.mark.parametrize("name", ["plain", "size 24 with partial rotary", "ALiBi"])
def test_half_precision_caches_only_round_what_they_hold(name):
    graph = ATTENTIONS[name]()
    half, full = check(graph, TOKENS, 1e-2, kv_dtype=ir.DataType.FLOAT16), Packed(graph)
    full.whole(TOKENS)
    for spec in graph.state[1:]:
        assert np.array_equal(half.arrays[spec.name], full.arrays[spec.name].astype(np.float16), equal_nan=True)


@pytest.mark.parametrize(
    "inputs, outputs, taps, groups",
    [(100, 100, 5, 100), (1, 1, 2, 1), (40, 70, 3, 1), (48, 144, 2, 48), (90, 90, 4, 3)],
)
def test_convolutions_of_any_grouping_stay_packed(inputs, outputs, taps, groups):
    g = StepGraph()
    check(g.finish(g.select(g.convolve(g.embed(inputs), inputs, outputs, taps, groups))), TOKENS[:70])


def f(x):
    return np.float32(x)


def by_head(g, x, inside):
    return g.op("Reshape", inside(g.op("Reshape", x, [0, 0, 3, 14])), [0, 0, -1])


def handwritten_norm(g, x):
    op = g.op
    centred = op("Sub", x, op("ReduceMean", x, [-1]))
    variance = op("Add", op("ReduceMean", op("Pow", centred, f(2)), [-1]), f(1e-5))
    return op("Mul", op("Reciprocal", op("Sqrt", variance)), centred)


OURS = {
    **{name: lambda g, x, name=name: g.op(name, x) for name in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Neg")},
    **{name: lambda g, x, name=name: g.op(name, x) for name in ("Softplus", "Elu", "Selu", "Mish", "Sin", "Cos")},
    "Log": lambda g, x: g.op("Log", g.op("Add", g.op("Mul", x, x), f(1))),
    "Exp": lambda g, x: g.op("Exp", g.op("Div", x, f(8))),
    "GELU by tanh": lambda g, x: g.op("Gelu", x, approximate="tanh"),
    "SiLU": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "squared ReLU": lambda g, x: g.op("Pow", g.op("Relu", g.op("Div", x, f(4))), f(2)),
    "a cube": lambda g, x: g.op("Pow", g.op("Div", x, f(8)), f(3)),
    "bounds": lambda g, x: g.op("Max", f(-2), g.op("Clip", x, None, f(3))),
    "constants on the left": lambda g, x: g.op("Sub", g.weight(g.normal(1, 1, 42)), x),
    "a gate": lambda g, x: g.op("Mul", *g.op.many("Split", 2, g.op("Tanh", x), axis=-1, num_outputs=2)),
    "layer norm": lambda g, x: g.op("LayerNormalization", x, g.weight(g.normal(42)), g.weight(g.normal(42))),
    "a norm by hand": handwritten_norm,
    "a norm by hand for each head": lambda g, x: by_head(g, x, lambda x: handwritten_norm(g, x)),
    "an L2 norm for each head": lambda g, x: by_head(g, x, lambda x: g.op("Div", x, g.op("ReduceL2", x, [3]))),
    "two halves swapped": lambda g, x: g.op("Concat", *g.op.many("Split", 2, x, [40, 2], axis=2)[::-1], x, axis=-1),
    "heads side by side": lambda g, x: by_head(g, x, lambda x: g.op("Concat", x, g.op("Neg", x), axis=3)),
    "every other, backwards": lambda g, x: g.op("Slice", x, [-1], [-99], [2], [-2]),
    "repeated channels": lambda g, x: g.op("Gather", x, np.arange(60) // 3 - 5, axis=-1),
    "heads transposed": lambda g, x: by_head(g, x, lambda x: g.op("Transpose", x, perm=[0, 1, 3, 2])),
    "a new axis": lambda g, x: g.op("Squeeze", g.op("ReduceSum", g.op("Unsqueeze", x, [-1]), [3]), [-1]),
    "a slice of each head": lambda g, x: by_head(g, x, lambda x: g.op("Slice", x, [2], [-1], [3])),
}
THEIRS = {
    **{name: lambda g, x, name=name: g.op(name, x) for name in ("LeakyRelu", "HardSwish", "Softmax", "Softsign")},
    "a matmul for each head": lambda g, x: by_head(g, x, lambda x: g.linear(x, 14, 5)),
}


@pytest.mark.parametrize("name", OURS | THEIRS)
def test_nodes_between_the_matmuls_have_the_same_bits_in_any_row(name):
    g = StepGraph()
    x = g.op("Mul", g.linear(g.embed(WIDTH), WIDTH, 42), f(4))
    step = check(g.finish(g.select((OURS | THEIRS)[name](g, x))), TOKENS[:90], 2e-5)
    assert (step.op_types == ["Gather", "Program"]) == (name in OURS)


@pytest.mark.parametrize("bits, group", [(32, None), (8, 32), (8, None), (4, 32), (4, 16)])
def test_a_tied_table_is_held_once_and_read_exactly(bits, group):
    g = StepGraph()
    table = g.matrix(80, VOCABULARY, bits, group, by_row=True, half_scales=bits == 4)
    rows = g.select(g.tokens(g.op("Gather", table(), g.inputs["tokens"]), 80))
    head = g.op("MatMul", rows, g.op("Transpose", table(), perm=[1, 0]))
    graph = g.finish(g.op("Concat", rows, head, axis=2))
    step = check(graph, TOKENS[:60], 1e-5 if bits == 32 else 2e-2)
    assert step.op_types == ["Program"]
    assert np.array_equal(Packed(graph).whole(TOKENS[:60])[:, :80], graph.canonical(TOKENS[:60])[:, :80])
    with pytest.raises(Exception, match="expected ids"):
        step.whole([VOCABULARY])


def test_axes_that_shape_inference_renamed_are_still_the_tokens():
    g = StepGraph()
    x = g.tokens(g.convolve(g.embed(WIDTH), WIDTH, WIDTH, 3, WIDTH), WIDTH, length="unknown")
    y = g.tokens(g.op("Softsign", x), WIDTH, length="unknown")
    z = g.tokens(g.op("Max", x, y), WIDTH, length="another")
    step = check(g.finish(g.select(g.op("Mish", g.op("Add", y, z)))), TOKENS[:30])
    assert step.op_types == ["Gather", "Program", "Softsign", "Max", "Program"]


def test_an_int4_table_is_never_dequantised_whole():
    g = StepGraph()
    table = g.matrix(64, VOCABULARY, 4, 32, by_row=True)
    step = check(g.finish(g.select(g.tokens(g.op("Gather", table(), g.inputs["tokens"]), 64))), TOKENS[:9], 0)
    assert "DequantizeLinear" not in step.op_types


def test_a_step_may_want_no_logits():
    graph = ATTENTIONS["plain"]()
    step = Packed(graph)
    assert step.run([Segment(0, 0, TOKENS[:20], 0, 0, 0, 1, 0)]).shape == (0, 128)
    assert np.array_equal(
        step.run([Segment(0, 20, TOKENS[20:21], 1, 1, 0, 0, 0)]), Packed(graph).whole(TOKENS[:21])[20:]
    )


@pytest.mark.parametrize(
    "wrong",
    [
        *({"slot": 3}, {"slot": -1}, {"position": -1}, {"position": CAPACITY - 7}, {"logits": 9}),
        *({"read": 6}, {"write": -1}, {"write": 0}, {"start": SPARE + 1}, {"keep": SPARE + 1}),
    ],
    ids=str,
)
def test_a_segment_that_reaches_outside_the_state_is_refused_and_changes_nothing(wrong):
    step = Packed(ATTENTIONS["ALiBi"]())
    before = {name: array.copy() for name, array in step.arrays.items()}
    with pytest.raises(Exception, match="expected"):
        step.run([Segment(0, 0, TOKENS[:8], 1, 0, 0, 1, 0)._replace(**wrong)])
    assert all(np.array_equal(before[name], array, equal_nan=True) for name, array in step.arrays.items())


def test_what_misses_the_kernels_is_named_with_its_reason():
    graph = ATTENTIONS["a bias and a soft cap"]()
    assert missed_kernels(graph.model(), graph.state) == []
    graph = attention(1, 1, 264)
    first, second = missed_kernels(graph.model(), graph.state)
    assert "CacheWrite" in first and "heads of size 264" in first and "without packed steps" in second
    assert "packed steps" not in lower_for_cpu(graph.model(), None, (), graph.state)

    g = StepGraph()
    graph = g.finish(g.select(g.op("MatMul", g.embed(WIDTH), g.weight(g.normal(1, WIDTH, 3)))))
    (note,) = missed_kernels(graph.model(), graph.state)
    assert note.startswith("step/MatMul") and "not one matrix" in note
