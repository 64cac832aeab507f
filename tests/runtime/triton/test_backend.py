"""On the real Triton server, with its real client. The oracle is the bundle run in this process."""

import json
import queue
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers as hf
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from mdha.export import export
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.tasks import hub
from tests.export.tasks import test_hub_images as images
from tests.support import models

from .server import triton_server, write

pytestmark = pytest.mark.slow
PROMPT = "The return statement"


class Scaled(torch.nn.Module):
    def forward(self, x, factor):
        return {"scaled": x * factor, "total": x.sum()}


@pytest.fixture(scope="module")
def bundles(exported, demo):
    examples = {"x": torch.rand(2, 3), "factor": torch.tensor(2.0)}
    return {
        "demo": demo,
        "seq2seq": exported("triton-seq2seq", lambda: models.encoder_decoder(layers=1, encoder_layers=1)).path,
        "encoder": exported("triton-encoder", lambda: models.encoder(layers=1)).path,
        "scaled": exported("triton-scaled", Scaled, example_inputs=examples).path,
    }


@pytest.fixture(scope="module")
def server(bundles, tmp_path_factory):
    work = tmp_path_factory.mktemp("triton")
    one_slot = 1.5 * open_bundle(bundles["demo"]).manifest.state_bytes / 2**20
    write(work / "first", *(f"{name}={path}" for name, path in bundles.items()))
    write(work / "first", f"narrow={bundles['demo']}", state_mib=one_slot, max_queue=1)
    write(work / "first", f"hasty={bundles['demo']}", request_timeout=1e-3)
    with triton_server((work / "first").rename(work / "moved"), work) as running:
        yield running


@pytest.fixture(scope="module")
def local(demo):
    with load(demo, "cpu", threads=1) as model:
        yield model


def tensors(client, **values):
    made = []
    for name, value in values.items():
        array = np.atleast_1d(value)
        array = array.astype(object) if array.dtype.kind in "SU" else array
        made.append(client.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array)
    return made


@contextmanager
def stream(server):
    """Yields a client, and a function that gives its next response. Leaving the block cancels what is open."""
    inbox = queue.Queue()

    def receive():
        result, error = inbox.get(timeout=120)
        if error:
            raise error
        return result

    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: inbox.put((result, error)))
        try:
            yield client, receive
        finally:
            client.stop_stream(cancel_requests=True)


def text_of(result, name="text_output"):
    return result.as_numpy(name)[0].decode()


def events(server, model, **body):
    with server.web.stream("POST", f"/{model}/generate_stream", json=body) as response:
        return [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:")]


def test_http_streams_a_token_at_a_time_or_answers_whole(server, local):
    expected, body = local.generate("Où est " + PROMPT, 24), {"text_input": "Où est " + PROMPT, "max_tokens": 24}
    pieces = events(server, "demo", **body, stream=True)
    assert len(pieces) == 24 and "".join(piece["text_output"] for piece in pieces) == expected.text
    assert [piece["finish_reason"] for piece in pieces] == [""] * 23 + ["length"]
    whole = server.web.post("/demo/generate", json=body).json()
    assert (whole["text_output"], whole["output_ids"]) == (expected.text, expected.token_ids)
    assert server.web.post("/demo/generate", json=body | {"max_tokens": 0}).json()["finish_reason"] == "length"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "top_k": 20, "top_p": 0.95, "seed": 7},
        {"temperature": 1, "seed": -1},
        {"stop": ["e ", "zz"]},
        {"stop": "e "},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "min_p": 0.1, "ignore_eos": True},
        {"regex": "[a-c ]{9}"},
        {"logit_bias": {101: -100}},
        {"json_schema": {"enum": ["yes", "no"]}},
    ],
)
def test_options_mean_what_they_mean_in_python(server, local, options):
    expected = local.generate(PROMPT, 40, **options)
    assert expected.text != local.generate(PROMPT, 40).text
    sent = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    body = {"text_input": PROMPT, "parameters": {"max_tokens": 40, **sent}}
    answer = server.web.post("/demo/generate", json=body).json()
    assert (answer.get("text_output"), answer.get("finish_reason")) == (expected.text, expected.finish_reason), answer


def test_grpc_takes_ids_and_parameters_and_gives_log_probabilities(server, local):
    ids = list(PROMPT.encode())
    with stream(server) as (client, receive):
        inputs = tensors(grpc, input_ids=np.int32(ids), logprobs=2)
        client.async_stream_infer("demo", inputs, parameters={"max_tokens": 5}, enable_empty_final_response=True)
        result = receive()
    new = result.as_numpy("output_ids").tolist()
    expected = torch.tensor(local.logits(ids + new)[len(ids) - 1 : -1]).log_softmax(-1)
    assert new == expected.argmax(-1).tolist() and len(new) == 5
    models.close(result.as_numpy("output_logprobs"), expected.amax(-1))
    assert list(map(int, json.loads(text_of(result, "top_logprobs")))) == expected[0].topk(2).indices.tolist()


def test_requests_decode_together(server, local):
    prompts, texts, order = [f"{PROMPT} {index}" for index in range(6)], [""] * 6, []
    with stream(server) as (client, receive):
        for index, prompt in enumerate(prompts):
            inputs = tensors(grpc, text_input=prompt, max_tokens=200, stream=True)
            client.async_stream_infer("demo", inputs, request_id=str(index))
        for _ in range(6 * 200):
            order.append(int((result := receive()).get_response().id))
            texts[order[-1]] += text_of(result)
    assert texts == [completion.text for completion in local.generate_batch(prompts, 200)]
    first_end = min(len(order) - order[::-1].index(index) for index in range(6))
    assert set(order[:first_end]) == set(range(6))


def test_cancelling_frees_the_slot_and_the_place_in_the_queue(server, local):
    def cancelled():
        return server.log.read_text().count("narrow: a request was cancelled")

    long = tensors(grpc, text_input="T", max_tokens=10**6, stream=True)
    with stream(server) as (client, receive):
        for _ in range(3):  # One runs, one waits, and one is too many.
            client.async_stream_infer("narrow", long)
        with pytest.raises(InferenceServerException, match="queue for narrow is full"):
            while True:
                receive()
    deadline = time.monotonic() + 60
    while cancelled() < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert cancelled() == 2
    answer = server.web.post("/narrow/generate", json={"text_input": PROMPT, "max_tokens": 8}).json()
    assert answer["text_output"] == local.generate(PROMPT, 8).text


@pytest.mark.parametrize(
    "model, body, message",
    [
        ("demo", {"max_tokens": 3}, "one of text_input and input_ids"),
        ("demo", {"text_input": "a", "input_ids": [1]}, "one of text_input and input_ids"),
        ("demo", {"text_input": "a", "temprature": 1}, "no option 'temprature'"),
        ("demo", {"text_input": "a", "top_p": 2}, "top_p must be"),
        ("demo", {"text_input": "a", "n": 2}, "no option 'n'"),
        ("demo", {"text_input": "a", "logit_bias": '{"x": 1}'}, "logit_bias"),
        ("demo", {"input_ids": [999]}, "999"),
        ("demo", {"text_input": "a" * 10**5}, "maximum context length"),
        ("seq2seq", {"text_input": "a"}, "tokenizer"),
        ("demo", {"text_input": "a", "max_tokens": 10**6, "parameters": {"timeout": 1000}}, "raise its timeout"),
        ("hasty", {"text_input": "a", "max_tokens": 10**6}, "raise request_timeout"),
    ],
)
def test_a_bad_request_is_told_why_and_harms_no_other(server, model, body, message):
    response = server.web.post(f"/{model}/generate", json=body)
    assert response.is_error and message in response.json()["error"]
    assert server.web.post("/demo/generate", json={"text_input": "a", "max_tokens": 1}).is_success


def test_a_request_s_own_timeout_ends_it(server):
    with stream(server) as (client, receive):
        client.async_stream_infer("demo", tensors(grpc, text_input="T", max_tokens=10**6), timeout=1000)
        with pytest.raises(InferenceServerException, match="raise its timeout"):
            receive()


def test_an_encoder_decoder_without_a_tokenizer_gives_ids(server, bundles):
    answer = server.web.post("/seq2seq/generate", json={"input_ids": models.ids(7), "max_tokens": 6}).json()
    assert answer["output_ids"] == load(bundles["seq2seq"], "cpu").generate(models.ids(7), 6).token_ids


def test_stateless_requests_of_any_length_are_batched_and_fail_alone(server, bundles):
    model = load(bundles["encoder"], "cpu")
    batches = [np.array([models.ids(3 + index % 5, index)] * (1 + index % 2)) for index in range(24)]
    batches[9] += models.VOCAB
    with http.InferenceServerClient(server.http, concurrency=24) as client:
        pending = [client.async_infer("encoder", tensors(http, tokens=tokens)) for tokens in batches]
        with pytest.raises(InferenceServerException, match="ids are 0 to"):
            pending.pop(9).get_result()
        for tokens, request in zip(batches[:9] + batches[10:], pending, strict=True):
            result = request.get_result()
            for name, expected in model.run(tokens=tokens).items():
                models.close(result.as_numpy(name), expected)
        (counts,) = client.get_inference_statistics("encoder")["model_stats"]
    assert max(batch["batch_size"] for batch in counts["batch_stats"]) > 2


def test_a_module_with_scalars_gives_the_outputs_asked_for(server):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    with grpc.InferenceServerClient(server.grpc) as client:
        inputs = tensors(grpc, x=x, factor=np.float32(3))
        assert np.array_equal(client.infer("scaled", inputs).as_numpy("scaled"), 3 * x)
        result = client.infer("scaled", inputs, outputs=[grpc.InferRequestedOutput("total")])
    assert result.as_numpy("total").tolist() == [15] and result.as_numpy("scaled") is None


def test_texts_and_image_files_give_what_transformers_gives(tmp_path):
    model, tokenizer = hub.text_folder(tmp_path / "text", auto=hf.AutoModelForSequenceClassification)
    export(tmp_path / "text", tmp_path / "ranker")
    vit = hf.ViTForImageClassification(hf.ViTConfig(**images.SMALL, intermediate_size=32))
    seen = images.exported(tmp_path, vit, hf.ViTImageProcessorPil(size={"height": 32, "width": 32}))
    write(tmp_path / "models", f"ranker={tmp_path / 'ranker'}", f"vit={seen.path}")
    texts, files = (np.array(x, object)[:, None] for x in (hub.TEXTS, list(map(images.png, images.IMAGES))))
    with triton_server(tmp_path / "models", tmp_path) as running, grpc.InferenceServerClient(running.grpc) as client:
        scores = client.infer("ranker", tensors(grpc, text=texts, text_pair=texts[::-1])).as_numpy("scores")
        models.close(scores, [hub.alone(model, tokenizer, *x) for x in zip(hub.TEXTS, hub.TEXTS[::-1], strict=True)])
        models.close(client.infer("vit", tensors(grpc, image=files)).as_numpy("scores"), seen.expected.logits)
        with pytest.raises(InferenceServerException, match="pixels"):
            client.infer("vit", tensors(grpc, image=np.array([[images.claiming(9000, 9000)]], object)))


def test_a_triton_that_would_garble_tensors_is_refused_at_load(demo, tmp_path):
    write(tmp_path / "models", demo)
    with (
        pytest.raises(RuntimeError, match="pip install 'numpy<2'"),
        triton_server(tmp_path / "models", tmp_path, False),
    ):
        pass
