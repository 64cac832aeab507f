"""Log-probabilities of scripted answers."""

import json
from functools import partial
from itertools import accumulate

import numpy as np
import pytest

from mdha.runtime.engine.request import Request
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.server.choices import Choice
from mdha.runtime.text.detokenizer import TextStream
from mdha.runtime.text.replies import ReplyReader
from mdha.runtime.text.spelling import Spelling
from tests.support.tokenizers import merged_bytes, pieces, word_pieces


def rendered(tokenizer, prompt, rows, chat, **options):
    updates, params = [], SamplingParams(**{"logprobs": 2} | options)
    text = partial(TextStream, tokenizer, prompt, ())
    request = Request(prompt, None, params, len(rows), frozenset(), text, updates.append)
    for row in rows:
        request.accept(*request.choose(row[None]))
    return Choice(0, request, Spelling(tokenizer), ReplyReader() if chat else None).render(updates, False)


def choosing(tokenizer, ids):
    return np.eye(tokenizer.get_vocab_size())[ids]


@pytest.mark.parametrize("prompt", ["a", "<s>"])
@pytest.mark.parametrize("make", [pieces, merged_bytes, word_pieces])
def test_the_tokens_bytes_join_to_the_text(make, prompt):
    tokenizer = make()
    answer = tokenizer.encode("a é ab 漢 abé." + "".join(map(chr, range(128, 192))) * (make is not word_pieces)).ids
    choice = rendered(tokenizer, tokenizer.encode(prompt).ids, choosing(tokenizer, answer), chat=True)
    spelt = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert spelt.decode() == choice["message"]["content"]


def test_names_keep_their_spaces_and_parts_of_characters_are_named_by_their_bytes():
    tokenizer = pieces()
    rows = choosing(tokenizer, tokenizer.encode("a béc").ids)
    rows[0, tokenizer.token_to_id("a")] = 0.5
    choice = rendered(tokenizer, tokenizer.encode("x").ids, rows, chat=False)
    found = choice["logprobs"]
    assert choice["text"] == " a béc" and found["tokens"] == [" a", " b", "bytes:\\xc3", "bytes:\\xa9", "c"]
    assert found["top_logprobs"][0].keys() == {" a", "a"}
    assert found["text_offset"] == [0, *accumulate([2, 2, 0, 1])]


@pytest.mark.parametrize("count", [0, 1])
def test_completions_list_the_sampled_token_beside_the_likeliest(count):
    tokenizer = pieces()
    rows = np.random.default_rng(0).normal(size=(8, tokenizer.get_vocab_size()))
    found = rendered(tokenizer, [5], rows, chat=False, temperature=5, seed=0, logprobs=count)["logprobs"]
    assert [top[name] for top, name in zip(found["top_logprobs"], found["tokens"], strict=True)] == found[
        "token_logprobs"
    ]
    assert max(map(len, found["top_logprobs"])) == count + 1


def test_an_impossible_alternative_is_left_out():
    tokenizer = pieces()
    choice = rendered(tokenizer, [5], np.where(choosing(tokenizer, [300]), 0, -np.inf), chat=True)
    (entry,) = json.loads(json.dumps(choice, allow_nan=False))["logprobs"]["content"]
    assert [x["logprob"] for x in entry["top_logprobs"]] == [0]
