"""What a body's shape can cost. benchmarks/serving.py times the same bodies."""

import json
import tracemalloc

import numpy as np
import pytest

from benchmarks.bodies import BODIES
from mdha import MdhaError
from mdha.runtime.server.bodies import numbers, parse, without_tensors
from mdha.runtime.server.schemas import ChatBody, CompletionBody


@pytest.mark.parametrize("name", ["keys", "keys under the count", "lists", "ids", "nesting", "parts", "strings"])
def test_an_inflating_body_is_refused_briefly_in_little_memory(name):
    route, make = BODIES[name]
    body = make()
    tracemalloc.start()
    try:
        with pytest.raises(MdhaError) as refusal:
            parse(ChatBody if "chat" in route else CompletionBody, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 and len(str(refusal.value)) < 1000


def test_punctuation_inside_a_string_is_not_counted():
    prompt = '\\"[{,\\' * 300_000
    assert parse(CompletionBody, json.dumps({"model": "a", "prompt": prompt}).encode()).prompt == prompt


@pytest.mark.parametrize("shape", [(0,), (1,), (50_000,), (30_000, 1), (20, 3, 500)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "float64"])
def test_a_tensor_reads_as_json_does(dtype, shape):
    array = (np.random.default_rng(0).random(shape) * 100 - 50 * (dtype != "uint64")).astype(dtype)
    text = json.dumps({"name": '"data": [1]', "data": array.tolist()}, indent=1 if len(shape) == 3 else None)
    head, (cut,) = without_tensors(text.encode(), 4)
    assert json.loads(head) == {"name": '"data": [1]', "data": [0]}
    np.testing.assert_array_equal(numbers(cut, array.dtype), array.ravel(), strict=True)


@pytest.mark.parametrize(
    "dtype, text",
    [
        *(("int8", text) for text in ("[128]", "[1.5]", "[true]", "[null]", "[1,]", "[,1]", "[1 2]", "[1],[2]")),
        *(("int8", text) for text in ("[[1,2],[3]]", "[[1],2]", "[[1]", "[1]]", "[" * 99 + "1" + "]" * 99)),
        ("uint8", "[-1]"),
        ("int64", "[9223372036854775808]"),
        ("bool", "[2]"),
        ("float16", "[1e5]"),
        ("float32", "[1e39]"),
        ("float64", "[1" + "0" * 400 + "]"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_no_tensor_of_the_declared_type_is_refused(dtype, text):
    with pytest.raises(ValueError):
        numbers(text.encode(), np.dtype(dtype))
