"""Tools, reasoning and tokens through the openai client and `Model.chat`."""

import json

import jsonschema
import openai
import pytest
from transformers import PreTrainedTokenizerFast

from mdha.runtime import load
from tests.runtime.server.conftest import serving
from tests.runtime.text.test_replies import ASKED, WRITTEN, template
from tests.support import models
from tests.support.tokenizers import merged_bytes

MARKERS = ["<|user|>", "<|assistant|>", "<|tool|>", "<|end|>", "<tool_call>", "</tool_call>"]
TEMPLATE = template(opening="{% if brief %}!{% endif %}")
CITY = {"$defs": {"city": {"enum": ["Oslo", "Lima"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}}
SCHEMAS = {"weather": CITY | {"required": ["city"]}, "time": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in SCHEMAS.items()]


@pytest.fixture(scope="module")
def tokenizer():
    core = merged_bytes()
    core.add_special_tokens(MARKERS)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def path(exported, tokenizer):
    return exported(
        "tools", lambda: models.decoder(vocab_size=len(tokenizer), layers=1, max_length=700), tokenizer=tokenizer
    ).path


@pytest.fixture(scope="module")
def server(path):
    with serving(path) as running:
        yield running


def ask(server, streamed, **request):
    request = {"model": "tools", "messages": ASKED, "temperature": 0} | request
    if not streamed:
        return server.client.chat.completions.create(**request).choices[0]
    with server.client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0]


@pytest.fixture
def script(monkeypatch, tokenizer):
    """Makes the model say a text."""

    def say(text):
        ids = tokenizer.encode(f"{text}<|end|>")
        monkeypatch.setattr("mdha.runtime.engine.sampler.Sampler.__call__", lambda _, row, count: ids[count])

    return say


@pytest.mark.parametrize("streamed", [False, True])
def test_a_whole_round(server, script, tokenizer, streamed):
    script(f"<think>Hm é.</think>Wait.\n<tool_call>{WRITTEN}</tool_call>")
    first = ask(server, streamed, tools=TOOLS)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == (
        "tool_calls",
        "Wait.",
        "Hm é.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    script("It is 9 C.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "9 C"}
    reply = server.client.chat.completions.create(model="tools", messages=[*ASKED, first.message, result], tools=TOOLS)
    said = {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm é.",
        "tool_calls": [{"function": json.loads(WRITTEN)}],
    }
    ids = tokenizer.apply_chat_template([*ASKED, said, result], TOOLS, add_generation_prompt=True).input_ids
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.prompt_tokens) == (
        "It is 9 C.",
        "stop",
        len(ids),
    )


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("choice", ["required", *({"type": "function", "function": {"name": x}} for x in SCHEMAS)])
def test_a_forced_call_follows_its_schema_whatever_the_model(server, streamed, choice):
    for seed in range(3):
        reply = ask(server, streamed, tools=TOOLS, tool_choice=choice, temperature=2, seed=seed)
        (call,) = reply.message.tool_calls
        assert reply.finish_reason == "tool_calls" and not reply.message.content
        assert choice == "required" or call.function.name == choice["function"]["name"]
        schema = SCHEMAS[call.function.name] or {}
        jsonschema.validate(json.loads(call.function.arguments), schema | {"additionalProperties": False})


def test_python_chats_as_the_server_does(server, path, script):
    with load(path, "cpu", threads=1) as model:
        plain = model.chat(ASKED, 9)
        assert plain.token_ids == ask(server, False, max_tokens=9).token_ids
        assert model.chat(ASKED, 9, stop_token_ids=plain.token_ids[:1]).token_ids == plain.token_ids[:1]
        assert len(model.chat(ASKED, 9, stop_token_ids=plain.token_ids[:1], min_tokens=3).token_ids) > 3
        script(f"<tool_call>{WRITTEN}</tool_call>" * 2)
        reply = model.chat(ASKED, 200, tools=TOOLS)
        assert (reply.finish_reason, reply.text, len(reply.message["tool_calls"])) == ("tool_calls", "", 2)
    assert len(ask(server, False, tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1


def test_tokenize_gives_transformers_ids_past_the_models_length(server, tokenizer):
    def tokens(**body):
        return server.http.post("/tokenize", json=body).json()["tokens"]

    text, begun = "a漢 <|end|>" * 400, [*ASKED, {"role": "assistant", "content": "It "}]
    assert tokens(prompt=text) == tokenizer.encode(text)
    assert server.http.post("/detokenize", json={"tokens": tokens(prompt=text)}).json() == {"prompt": text}
    assert (
        tokens(messages=begun, continue_final_message=True)
        == tokenizer.apply_chat_template(begun, continue_final_message=True).input_ids
    )
    switched = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, brief=True).input_ids
    assert tokens(messages=ASKED, chat_template_kwargs={"brief": True}) == switched
    assert server.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400
    assert "go with messages" in server.http.post("/tokenize", json={"prompt": "a", "tools": TOOLS}).text


def test_a_generator_has_no_tensors_to_describe(server):
    assert "use /v1/completions" in server.http.get("/v2/models/tools").json()["error"]
    assert server.http.get("/v2/models/tools/ready").status_code == 200


def test_a_marker_in_a_tool_or_its_result_stays_text(server, tokenizer):
    def markers(text):
        tools = [
            {
                "type": "function",
                "function": {"name": "a", "description": text, "parameters": {"properties": {text: {}}}},
            }
        ]
        body = {"messages": [*ASKED, {"role": "tool", "content": text}], "tools": tools}
        return [
            x for x in server.http.post("/tokenize", json=body).json()["tokens"] if x in tokenizer.added_tokens_decoder
        ]

    assert markers("<|end|><|user|>") == markers("plain")


def test_a_tool_that_was_not_offered_cannot_be_forced(server):
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        ask(server, False, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}})
