import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from mdha import InputError
from mdha.runtime import load
from mdha.runtime.text.chat_template import render_chat
from mdha.runtime.text.conversation import Conversation
from tests.runtime.server.conftest import metric, serving
from tests.support import models
from tests.support.models import close, ids


@pytest.fixture(scope="module")
def embedder(exported):
    return exported("embedder", lambda: models.encoder(output="embedding", layers=1), max_batch=4)


@pytest.fixture(scope="module")
def server(chat, tiny, embedder):
    with serving(chat, tiny.path, embedder.path) as running:
        yield running


@pytest.fixture(scope="module")
def local(chat):
    with load(chat, "cpu", threads=1) as model:
        yield model


def test_models_are_named_after_their_folders(server):
    assert [model.id for model in server.client.models.list()] == ["chat", "tiny", "embedder"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="chat, tiny"):
        server.client.completions.create(model="other", prompt="a")


def test_a_completion_equals_generate_whole_and_streamed(server, local):
    options = {"max_tokens": 30, "temperature": 0.9, "seed": 4, "top_p": 0.9}
    expected = local.generate("The é", **options)
    whole = server.client.completions.create(model="chat", prompt="The é", **options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected.text, "length")
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.completions.create(model="chat", prompt=list("The é".encode()), **options, **usage)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 29 + ["length"]
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (36, 6)
    stopped = server.client.completions.create(model="chat", prompt="The é", stop=[expected.text[9:12]], **options)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (
        expected.text.split(expected.text[9:12])[0],
        "stop",
    )
    assert metric(server, "prefix_cache_hits_total") >= 2 and metric(server, "time_per_token_seconds_count") >= 58


def test_several_prompts_of_ids_with_logprobs(server, tiny):
    prompts = [ids(3), ids(8, 1)]
    answer = server.client.completions.create(model="tiny", prompt=prompts, max_tokens=4, temperature=0, logprobs=2)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens = [int(word) for word in choice.text.split()]
        logits = models.full_pass(tiny.model, prompt + tokens[:-1])[-4:]
        logprobs = np.sort(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        assert tokens == logits.argmax(1).tolist()
        close(choice.logprobs.token_logprobs, logprobs[:, -1])
        close([sorted(top.values()) for top in choice.logprobs.top_logprobs], logprobs[:, -2:])


def test_chat_uses_the_bundles_template(server, local):
    messages = [
        {"role": "system", "content": "{{ 7 * 7 }}"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    expected = local.generate("system: {{ 7 * 7 }}\nuser: Hi\nassistant:", 12).text
    options = {"model": "chat", "messages": messages, "max_completion_tokens": 12, "temperature": 0}
    (choice,) = server.client.chat.completions.create(**options, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert [(x.token, len(x.top_logprobs)) for x in choice.logprobs.content] == [(char, 3) for char in expected]
    with server.client.chat.completions.stream(
        **options | {"max_completion_tokens": 60, "stop": expected[8:]}
    ) as stream:
        assert stream.get_final_completion().choices[0].message.content == expected.split(expected[8:])[0]
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        server.client.chat.completions.create(**options | {"model": "tiny"})


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'x' %}"]
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(InputError, match="refused"):
        render_chat({"template": template}, Conversation.of([{"role": "user", "content": "a"}]))


def test_embeddings_of_more_inputs_than_a_batch(server, embedder):
    rows = [ids(1 + 3 * index, index) for index in range(7)]
    for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 by default.
        answer = server.client.embeddings.create(model="embedder", input=rows, **options)
        close([item.embedding for item in answer.data], [models.full_pass(embedder.model, row) for row in rows])
    assert answer.usage.prompt_tokens == sum(map(len, rows))


def test_dimensions_must_be_the_models_own(server, embedder):
    width = embedder.model.config.width
    (item,) = server.client.embeddings.create(model="embedder", input=ids(3), dimensions=width).data
    close(item.embedding, models.full_pass(embedder.model, ids(3)))
    with pytest.raises(openai.BadRequestError, match=f"gives {width} dimensions"):
        server.client.embeddings.create(model="embedder", input=ids(3), dimensions=width - 1)


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    ask = [{"role": "user", "content": "Hi"}]
    options = {"model": "chat", "max_completion_tokens": 5, "temperature": 0}
    create = server.client.chat.completions.create
    reply = create(messages=ask, **options).choices[0].message
    extras = {
        "metadata": {"run": "1"},
        "store": True,
        "service_tier": "auto",
        "modalities": ["text"],
        "user": "a",
        "prompt_cache_key": "a",
        "prompt_cache_retention": "24h",
        "safety_identifier": "a",
        "stop": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "top_logprobs": 0,
    }
    assert create(messages=ask, **options, **extras).choices[0].message == reply
    with server.client.chat.completions.stream(messages=ask, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    turns = [reply, streamed.model_dump(), {"role": "assistant", "content": reply.content}]
    assert len({create(messages=[*ask, turn, *ask], **options).choices[0].message.content for turn in turns}) == 1
    for changing in ({"modalities": ["audio"]}, {"reasoning_effort": "high"}):
        with pytest.raises(openai.BadRequestError, match="does not support"):
            create(messages=ask, **options, **changing)


@pytest.mark.parametrize("include", [True, False])
def test_chunks_have_a_null_usage_only_if_it_was_asked_for(server, include):
    body = {"model": "chat", "prompt": "a", "max_tokens": 2, "stream_options": {"include_usage": include}}
    lines = server.http.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")
    usages = [json.loads(line.removeprefix("data: ")).get("usage", "absent") for line in lines[:2]]
    assert usages == [None if include else "absent"] * 2


@pytest.mark.parametrize("length", [512, 513, 100_000])
def test_an_overlong_prompt_has_the_code_and_words_that_clients_look_for(server, length):
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 512 tokens") as error:
        server.client.completions.create(model="chat", prompt="a" * length)
    assert error.value.code == "context_length_exceeded"


def test_a_list_of_inputs_has_limits_as_a_whole(server, monkeypatch):
    monkeypatch.setattr("mdha.runtime.server.limits.MOST_TOKENS", 20)
    assert server.client.completions.create(model="chat", prompt="a" * 30, max_tokens=1).choices
    for prompts, what in ((["a" * 15] * 2, "tokens"), (["a"] * 2049, "inputs"), (["a" * 1_100_000] * 2, "characters")):
        with pytest.raises(openai.BadRequestError, match=f"{what}; send several"):
            server.client.completions.create(model="chat", prompt=prompts)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [-1]},
        {"prompt": [256]},
        {"prompt": ""},
        {"prompt": []},
        {"prompt": {"a": 1}},
        {"prompt": "a" * 513},
        {"logit_bias": {"256": 1}},
        {"stop_token_ids": [-1]},
        {"stop": [1]},
        {"n": 129},
        {"best_of": 2},
        {"frequency_penalty": 2.5},
        {"num_beams": 2, "temperature": 1},
        {"regex": "("},
        {"response_format": {"type": "json_schema"}},
        {"temperature": -1},
        {"max_tokens": "5"},
        {"model": "embedder"},
    ],
    ids=str,
)
def test_a_bad_or_unsupported_option_is_refused_beside_a_healthy_stream(server, local, fields):
    healthy = server.client.completions.create(model="chat", prompt="A", max_tokens=40, temperature=0, stream=True, n=1)
    response = server.http.post("/v1/completions", json={"model": "chat", "prompt": "a"} | fields)
    assert response.status_code == 400 and response.json()["error"].keys() == {
        "message",
        "type",
        "param",
        "code",
    }
    assert "".join(chunk.choices[0].text for chunk in healthy) == local.generate("A", 40).text


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": "chat", "prompt": "\\ud800"}'],
    ids=range(6),
)
def test_a_malformed_body_is_a_400(server, body):
    assert server.http.post("/v1/completions", content=body).status_code == 400


def test_unknown_routes_answer_in_their_protocols_shape(server):
    assert server.http.get("/v1/files").json()["error"]["code"] == "no_route"
    assert server.http.get("/v1/completions").status_code == 405
    assert isinstance(server.http.get("/v2/models/other").json()["error"], str)


def test_32_mixed_requests_equal_the_same_requests_alone(server, local):
    text = "When a function is called, the arguments are evaluated from left to right. " * 6
    jobs = [(text[index % 5 :][: 1 + 13 * index], 5 + 7 * index % 50, index % 2 == 0) for index in range(32)]

    def ask(job):
        prompt, count, stream = job
        answer = server.client.completions.create(
            model="chat", prompt=prompt, max_tokens=count, temperature=0, stream=stream
        )
        return "".join(part.choices[0].text for part in (answer if stream else [answer]))

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(ask, jobs)) == [local.generate(prompt, count).text for prompt, count, _ in jobs]


def test_it_serves_from_the_tensorrt_back_end(tiny, prepare):
    with (
        serving(tiny.path, backend=prepare(tiny.path, "tensorrt stand-in")) as server,
        load(tiny.path, "cpu") as local,
    ):
        for cached in (0, 9):
            answer = server.client.completions.create(model="tiny", prompt=ids(9), max_tokens=8, temperature=0)
            assert answer.choices[0].token_ids == local.generate(ids(9), 8).token_ids
            assert answer.usage.prompt_tokens_details.cached_tokens == cached
