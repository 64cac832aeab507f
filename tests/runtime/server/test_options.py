"""Scoring with `echo`, the generation options and text inputs, through real clients."""

import gc
import json
import tracemalloc
from functools import partial
from typing import Literal

import numpy as np
import pydantic
import pytest
import tritonclient.http as triton

from mdha.runtime import load
from tests.runtime.engine.test_scoring import MIXED, count_fed, expected
from tests.runtime.server import kserve_client
from tests.runtime.server.conftest import metric, serving
from tests.support.models import close, full_pass
from tests.support.reader import classified, classifier


@pytest.fixture(scope="module")
def reader(exported):
    return exported("reader", classifier, max_batch=4)


@pytest.fixture(scope="module")
def server(chat, tiny, reader):
    with serving(chat, tiny.path, reader.path) as running:
        yield running


@pytest.fixture(scope="module")
def local(chat):
    with load(chat, "cpu", threads=1) as model:
        yield model


@pytest.mark.parametrize("count", [0, 2])
def test_echo_scores_the_prompts_and_shares_their_prefixes(server, tiny, monkeypatch, count):
    prompts, steps = MIXED[:12], count_fed(server.registry.workers["tiny"], monkeypatch)
    options, before = {"echo": True, "logprobs": 2, "temperature": 0}, metric(server, "prompt_tokens_total")
    answer = server.client.completions.create(model="tiny", prompt=prompts, max_tokens=count, **options)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens, found = prompt + choice.token_ids, choice.logprobs
        logits = full_pass(tiny.model, tokens)
        assert len(choice.token_ids) == count and found.tokens == choice.text.split(" ") == list(map(str, tokens))
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        close(found.token_logprobs[1:], expected(logits, tokens))
        for row, token, top in zip(logits, tokens[1:], found.top_logprobs[1:], strict=False):
            assert set(map(int, top)) == {*np.argsort(row)[-2:].tolist(), token}
    assert answer.usage.prompt_tokens == sum(map(len, prompts)) == metric(server, "prompt_tokens_total") - before
    assert sum(steps) < 0.7 * answer.usage.total_tokens


def test_an_echo_that_would_fill_the_memory_is_refused(server):
    body = {"model": "chat", "prompt": "a" * 500, "n": 100, "echo": True, "logprobs": 20, "max_tokens": 0}
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 400 and "log-probabilities" in response.text


def test_a_refused_body_is_freed_without_the_garbage_collector(server):
    body = b'{"model": "chat", "seed": "%b"}' % (b"a" * 2**21)
    gc.disable()
    tracemalloc.start()
    try:
        assert {server.http.post("/v1/completions", content=body).status_code for _ in range(8)} == {400}
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 7 * len(body)


def test_an_echoed_text_is_the_same_streamed_and_its_offsets_point_into_it(server, local):
    options = {"model": "chat", "prompt": "Thé loop", "echo": True, "max_tokens": 5, "temperature": 0}
    (whole,) = server.client.completions.create(logprobs=0, **options).choices
    assert whole.text == "Thé loop" + local.generate("Thé loop", 5).text
    assert whole.logprobs.text_offset == [0, 1, 2, *range(2, 13)]
    close(whole.logprobs.token_logprobs[1:9], local.score(["Thé loop"])[0])
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(logprobs=0, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == whole.logprobs.text_offset
    plain = server.client.completions.create(**options | {"max_tokens": 0, "prompt": list(b"The")}).choices[0]
    assert (plain.text, plain.logprobs, plain.finish_reason) == ("The", None, "length")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "seed": 1, "min_p": 0.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"num_beams": 3, "repetition_penalty": 1.2, "logit_bias": {"32": -100}, "ignore_eos": True},
        {"temperature": 1, "seed": 1, "regex": "[a-z]+"},
    ],
)
def test_options_give_what_they_give_in_python(server, local, options):
    prompts, fields = ["The loop", "A state"], {"model": "chat", "n": 2, "max_tokens": 12, "extra_body": options}
    wanted = [done.text for done in local.generate_batch(prompts, 12, n=2, **options)]
    answer, streamed = server.client.completions.create(prompt=prompts, **fields), [""] * 4
    assert [choice.text for choice in answer.choices] == wanted and answer.usage.prompt_tokens == 15
    for chunk in server.client.completions.create(prompt=prompts, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted
    said = server.client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **fields).choices
    wanted = local.generate_batch(["user: Hi\nassistant:"], 12, n=2, **options)
    assert [choice.message.content for choice in said] == [done.text for done in wanted]


class Verdict(pydantic.BaseModel):
    kind: Literal["loop", "branch"]
    sure: bool


def test_the_clients_structured_output_parses(server):
    fields = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "seed": 0}
    answer = server.client.chat.completions.parse(response_format=Verdict, **fields)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    answer = server.client.chat.completions.create(
        response_format={"type": "json_object"}, logit_bias={125: 100}, **fields
    )
    assert json.loads(answer.choices[0].message.content) == {}


@pytest.mark.parametrize("binary, shape", [(True, [2]), (False, [2]), (True, [2, 1])])
def test_an_encoder_takes_text_as_bytes(server, reader, binary, shape):
    texts = ['é "data": [1]', "two"]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        given = triton.InferInput("text", shape, "BYTES")
        given.set_data_from_numpy(np.array(texts, object).reshape(shape), binary)
        close(client.infer("reader", [given]).as_numpy("scores"), classified(reader.model, texts))


def test_kserves_client_sends_text(server, reader):
    _, (binary, plain) = kserve_client.ask(server.url, "reader", "text", "BYTES", ["é a", "[1]"])
    for answer in (binary, plain):
        close(answer[2], classified(reader.model, ["é a", "[1]"]))


@pytest.mark.parametrize(
    "fields, binary, message",
    [
        ({"data": [1]}, b"", "list of strings"),
        ({"data": ["a", "b"]}, b"", "hold 1 strings"),
        ({"data": ["a" * 49]}, b"", "text 0: the prompt has 49 tokens"),
        ({"data": ["a"], "shape": [2**40]}, b"", "n up to 4"),
        ({"parameters": {"binary_data_size": 5}}, b"\2\0\0\0a", "hold 1 strings"),
        ({"parameters": {"binary_data_size": 5}}, b"\1\0\0\0\xff", "not UTF-8"),
    ],
)
def test_bad_text_is_refused(server, fields, binary, message):
    head = json.dumps({"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1]} | fields]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = server.http.post("/v2/models/reader/infer", content=head + binary, headers=headers)
    assert response.status_code == 400 and message in response.text


def test_the_models_settings_are_the_defaults_of_both_routes(server, local, monkeypatch):
    own = {"num_beams": 2, "no_repeat_ngram_size": 1, "max_tokens": 20}
    monkeypatch.setattr(server.registry.workers["chat"].engine, "defaults", own)
    expected, complete = local.generate("The", **own).token_ids, partial(server.client.completions.create, model="chat")
    assert complete(prompt="The").choices[0].token_ids == expected and len(set(expected)) == 20
    plain = complete(prompt="The", extra_body={"num_beams": 1, "no_repeat_ngram_size": 0}, temperature=0)
    assert plain.choices[0].token_ids == local.generate("The", 20).token_ids != expected
    reply = server.client.chat.completions.create(model="chat", messages=[{"role": "user", "content": "a"}])
    assert len(set(reply.choices[0].token_ids)) == reply.usage.completion_tokens == 20
