import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.runtime.server import kserve_client
from tests.runtime.server.conftest import eventually, metric, serving
from tests.support import models
from tests.support.models import close, ids


class AcrossTheBatch(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.fixture(scope="module")
def made(exported):
    return {
        "states": exported("one-layer encoder", lambda: models.encoder(layers=1)),
        "pictures": exported("pictures", lambda: models.vision(layers=1)),
        "mixing": exported("mixing", AcrossTheBatch, example_inputs={"x": torch.randn(3, 4)}),
    }


@pytest.fixture(scope="module")
def server(made):
    with serving(*(f"{name}={bundle.path}" for name, bundle in made.items())) as running:
        yield running


def infer(server, model, output, binary=True, **arrays):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        inputs = [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
        inputs = [item.set_data_from_numpy(x, binary) for item, x in zip(inputs, arrays.values(), strict=True)]
        outputs = None if binary else [triton.InferRequestedOutput(output, binary_data=False)]
        return client.infer(model, inputs, outputs=outputs, request_id="7").as_numpy(output)


def test_health_and_metadata(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("pictures", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        assert client.get_model_metadata("pictures")["inputs"] == [
            {"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 16, 16]}
        ]
        assert client.get_model_config("pictures")["output"][0]["dims"] == [-1, 7]


@pytest.mark.parametrize("binary", [True, False])
def test_inference_equals_the_source_model(server, made, binary):
    pixels = torch.randn(2, 3, 16, 16)
    close(infer(server, "pictures", "scores", binary, pixels=pixels.numpy()), made["pictures"].model(pixels))
    tokens, padding = torch.tensor([ids(4)]), torch.tensor([[True, False, False, False]])
    hidden = infer(server, "states", "hidden", binary, tokens=tokens.numpy(), padding_mask=padding.numpy())
    close(hidden, made["states"].model(tokens, padding))


def test_kserves_own_client_probes_and_infers(server, made):
    pixels = torch.randn(2, 3, 16, 16)
    probes, (binary, plain) = kserve_client.ask(server.url, "pictures", "pixels", "FP32", pixels.tolist())
    assert probes == [True, True, True, False] and binary[:2] == plain[:2] == ["7", "pictures"]
    for answer in (binary, plain):
        close(answer[2], made["pictures"].model(pixels))


def test_tritons_parameters_are_accepted_unless_they_would_change_the_answer(server):
    x = np.random.default_rng(0).random((2, 4), np.float32)
    inputs = [triton.InferInput("x", [2, 4], "FP32").set_data_from_numpy(x)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        answer = client.infer("mixing", inputs, timeout=10**7, priority=2, parameters={"trace": "a"})
        close(answer.as_numpy("output"), x - x.mean(0))
        for options in ({"sequence_id": 3}, {"outputs": [triton.InferRequestedOutput("output", class_count=2)]}):
            with pytest.raises(InferenceServerException, match="does not support"):
                client.infer("mixing", inputs, **options)


def test_a_large_json_answer_is_streamed_whole(server, made, monkeypatch):
    monkeypatch.setattr("mdha.runtime.server.inference._CHUNK_VALUES", 5)
    tensor = {"name": "tokens", "datatype": "INT32", "shape": [1, 6], "data": [ids(6)]}
    response = server.http.post("/v2/models/states/infer", json={"inputs": [tensor]})
    (output,) = response.json()["outputs"]
    assert "content-length" not in response.headers
    close(np.reshape(output["data"], output["shape"])[0], models.full_pass(made["states"].model, ids(6)))


def at_once(server, model, calls, monkeypatch):
    """Holds the first call in the model until all the others wait behind it."""
    worker, release = server.registry.workers[model], threading.Event()
    run = worker.engine.run
    monkeypatch.setattr(worker.engine, "run", lambda arrays: release.wait(20) and run(arrays))
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(calls[0])]
        eventually(lambda: metric(server, "running_requests") == 1)
        futures += [threads.submit(call) for call in calls[1:]]
        eventually(lambda: metric(server, "queue_depth") == len(calls) - 1)
        release.set()
    return futures


def test_waiting_requests_of_any_length_run_as_one_batch(server, made, monkeypatch):
    rows, runs = [ids(2 + index, index) for index in range(6)], metric(server, "batch_rows_count")
    calls = [lambda row=row: infer(server, "states", "hidden", tokens=np.array([row])) for row in rows]
    for row, future in zip(rows, at_once(server, "states", calls, monkeypatch), strict=True):
        close(future.result()[0], models.full_pass(made["states"].model, row))
    assert metric(server, "batch_rows_count") - runs == 2


def test_a_nan_request_fails_alone(server, made, monkeypatch):
    images = [torch.randn(1, 3, 16, 16) * factor for factor in (1, torch.nan, 1)]
    calls = [lambda x=x: infer(server, "pictures", "scores", pixels=x.numpy()) for x in images]
    futures = at_once(server, "pictures", calls, monkeypatch)
    assert "NaN" in str(futures[1].exception())
    close(futures[2].result(), made["pictures"].model(images[2]))


def test_a_model_that_mixes_rows_is_never_batched(server, monkeypatch):
    inputs = [np.random.default_rng(seed).random((2, 4), np.float32) for seed in range(3)]
    calls = [lambda x=x: infer(server, "mixing", "output", x=x) for x in inputs]
    for x, future in zip(inputs, at_once(server, "mixing", calls, monkeypatch), strict=True):
        close(future.result(), x - x.mean(0))


def test_bad_tensors_are_refused(server):
    with pytest.raises(InferenceServerException, match="ids are 0 to 60"):
        infer(server, "states", "hidden", tokens=np.array([[61]]))
    tensor = {"name": "tokens", "datatype": "INT64", "shape": [1, 2]}
    for change in (
        {"data": [1]},
        {"data": [1, "a"]},
        {"data": [1.5, 2]},
        {"data": [1, 2], "datatype": "BYTES"},
        {"data": [1, 2], "datatype": "BOOL"},
        {"data": [1, 2], "datatype": "FP32"},
        {"data": 5},
        {},
        {"parameters": {"binary_data_size": 16}},
        {"data": [1, 2], "parameters": {"shared_memory_region": "a"}},
    ):
        assert server.http.post("/v2/models/states/infer", json={"inputs": [tensor | change]}).status_code == 400
