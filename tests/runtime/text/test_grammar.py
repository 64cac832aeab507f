import json
import re
from functools import partial

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from mdha import InputError
from mdha.runtime import load
from mdha.runtime.engine.request import Request
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.engine.speculation import Drafter
from mdha.runtime.text.detokenizer import TextStream
from mdha.runtime.text.grammar import Grammars
from mdha.runtime.text.spelling import Spelling
from tests.support.tokenizers import merged_bytes, pieces, word_ends, word_pieces

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["loop", "é漢"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(demo):
    with load(demo, "cpu", threads=1) as loaded:
        yield loaded


def proteins():
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(["?", "<s>", *"abé "])}, "?"))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


@pytest.mark.parametrize("eos", [[], [1]])
@pytest.mark.parametrize("context", [[], [3]])
@pytest.mark.parametrize("make", [pieces, merged_bytes, word_pieces, proteins])
def test_any_kind_of_tokenizer_gives_text_that_matches(make, context, eos):
    tokenizer, pattern, texts = make(), "[ab]{1,3} (é|b)+", set()
    size, spelling = tokenizer.get_vocab_size() + 3, Spelling(tokenizer)
    context = context and tokenizer.encode("a").ids
    grammar = Grammars(spelling, size, eos).compile(None, pattern, spelling.opens_text(context))
    for seed in range(12):
        params, text = (
            SamplingParams(temperature=1, seed=seed, regex=pattern),
            partial(TextStream, tokenizer, context, ()),
        )
        request = Request([0], None, params, 99, frozenset(eos), text, grammar=grammar.copy())
        while not request.done:
            request.accept(*request.choose(np.zeros((1, size))))
        texts.add("".join(update.text for update in request.updates))
        assert request.updates[-1].finish_reason == "stop"
    assert len(texts) > 3 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize("eos", [[], [1]])
@pytest.mark.parametrize(
    "schema, pattern", [({"type": "boolean"}, "true|false"), (None, r"\d{4}"), (None, "[ab]+ ?[12]"), (None, "a[b ]+")]
)
def test_the_space_after_a_word_end_counts_as_text(schema, pattern, eos):
    tokenizer = word_ends()
    size = tokenizer.get_vocab_size()
    grammar = Grammars(Spelling(tokenizer), size, eos).compile(schema, None if schema else pattern, True)
    for seed in range(12):
        params, text = SamplingParams(temperature=1, seed=seed, regex=pattern), partial(TextStream, tokenizer, [], ())
        request = Request([0], None, params, 99, frozenset(eos), text, grammar=grammar.copy())
        while not request.done:
            request.accept(*request.choose(np.zeros((1, size))))
        assert request.updates[-1].finish_reason == "stop"
        assert re.fullmatch(pattern, "".join(update.text for update in request.updates))


def test_json_is_valid_ends_by_itself_and_cannot_be_padded(model):
    assert not model.engine.manifest.text.eos_ids
    pads = {ord(" "): 50, ord("\n"): 50, ord("\t"): 50}
    schema = SCHEMA | {"x-guidance": {"whitespace_flexible": True}}
    for options in ({"temperature": 1.5, "seed": 0}, {"num_beams": 4}, {"logit_bias": pads}):
        for done in model.generate_batch(["x = "], 150, n=4, json_schema=schema, **options):
            jsonschema.validate(value := json.loads(done.text), SCHEMA)
            assert done.finish_reason == "stop" and done.text == done.text.strip()
            assert sum(map(str.isspace, done.text)) <= 7 + len(value["name"])


def test_a_value_that_could_go_on_ends_where_the_model_leaves_it(model):
    free = model.generate("The return state", 20).text
    done = model.generate("The return state", 20, regex="[a-z]+")
    assert (done.text, done.finish_reason) == (re.match("[a-z]+", free)[0], "stop")
    assert bytes(done.token_ids).decode() == done.text
    for done in model.generate_batch(["x = "], 40, json_schema={"type": "integer"}, num_beams=2, n=2):
        assert isinstance(json.loads(done.text), int) and done.finish_reason == "stop"
    assert model.generate("x = ", 3, json_schema=SCHEMA).finish_reason == "length"


def test_drafts_the_prefix_cache_and_streaming_change_nothing(demo, model, monkeypatch):
    options = {"json_schema": SCHEMA, "temperature": 1.0, "seed": 2, "repetition_penalty": 1.1}
    prompt, plain = "The result is ", model.generate("The result is ", 150, **options)
    tokens = [*prompt.encode(), *plain.token_ids, *b"  and on"]
    monkeypatch.setattr(Drafter, "draft", lambda self, fed, most: [*tokens[len(fed) : len(fed) + 6], 0][:most])
    with load(demo, "cpu", threads=1, speculate=True, prefix_cache_bytes=2**22) as fast:
        fast.generate(prompt, 2)
        assert fast.generate(prompt, 150, **options) == plain
        assert "".join(fast.stream(prompt, 150, **options)) == plain.text


def chained(length):
    steps = {f"d{i}": {"items": {"items": {"items": {"$ref": f"#/$defs/d{i + 1}"}}}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{length}": {}}}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": chained(1200)}, "too costly"),  # It would overflow the stack.
        ({"regex": r"(?i)" + r"[ -\x{10FFFF}]" * 5000}, "too costly"),
        ({"regex": "a" * 200_000}, "too costly"),
        ({"json_schema": {"type": "integer", "multipleOf": 999983, "minimum": 5}}, "too costly"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"name": "a", "schema": {"type": "null"}}}, "would allow anything"),
        ({"json_schema": {"items": {"enum": [1, 2**53 + 1]}}}, "would be rounded"),
        ({"json_schema": {"type": "integer", "minimum": 1e19}}, "would be rounded"),
        ({"json_schema": "{"}, "JSON object"),
        ({"json_schema": {"const": {1}}}, "JSON object"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "\ud800"}, "Unicode"),
    ],
)
def test_a_bad_or_costly_grammar_is_refused_before_any_step(model, options, message):
    with pytest.raises(InputError, match=message) as caught:
        model.stream("x", 4, **options)
    assert "\n" not in str(caught.value)


def test_the_bounds_of_int64_and_a_schema_of_annotations_are_taken(model):
    bounded = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    jsonschema.validate(json.loads(model.generate("x = ", 30, json_schema=bounded).text), bounded)
    assert model.generate("x = ", 2, json_schema={"description": "any value"}).text


def test_a_large_schema_that_is_cheap_is_taken(model):
    words = [f"word{number}" for number in range(500)]
    assert json.loads(model.generate("x", 20, json_schema={"enum": words}).text) in words


def test_a_tokenizer_that_cannot_spell_the_value_says_so():
    with pytest.raises(InputError, match="cannot spell"):
        Grammars(Spelling(proteins()), 6, []).compile(SCHEMA, None, False)
