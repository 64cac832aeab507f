"""The probes tell a dead back end from a bad request."""

import threading

import numpy as np
import pytest

from mdha import BackendError
from tests.runtime.server.conftest import eventually, intercept, serving
from tests.support import models

PROBES = ["/health", "/ready", "/v2/health/live", "/v2/health/ready"]


def probes(server):
    return {server.http.get(path).status_code for path in PROBES}


def fails(step):
    raise BackendError("an illegal memory access was encountered")


def gives_nan(step):
    return {name: np.full_like(array, np.nan) for name, array in step().items()}


def ask(server, name, value=1):
    if name == "tiny":
        return server.http.post("/v1/completions", json={"model": name, "prompt": [value], "max_tokens": 3})
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 3, 16, 16]}
    content = str({"inputs": [tensor | {"data": [value] * 768}]}).replace("'", '"').replace("nan", "NaN")
    return server.http.post(f"/v2/models/{name}/infer", content=content)


@pytest.fixture
def server(tiny, exported):
    with serving(tiny.path, exported("pictures", lambda: models.vision(layers=1)).path) as running:
        yield running


@pytest.mark.parametrize("fault", [fails, gives_nan])
@pytest.mark.parametrize("name, other", [("tiny", "pictures"), ("pictures", "tiny")])
def test_a_dead_back_end_fails_the_probes_until_it_works_again(server, monkeypatch, name, other, fault):
    intercept(server, name, monkeypatch, fault)
    assert ask(server, name).status_code == 500
    assert ask(server, other).status_code == 200
    assert probes(server) == {503}
    assert [server.http.get(f"/v2/models/{model}/ready").status_code for model in (name, other)] == [503, 200]
    monkeypatch.undo()
    eventually(lambda: probes(server) == {200})
    assert ask(server, name).status_code == 200


def test_no_run_of_bad_requests_or_single_failures_fails_a_probe(server, monkeypatch):
    faults = []
    intercept(server, "tiny", monkeypatch, lambda step: faults.pop()(step) if faults else step())
    for token, fault in enumerate([fails, gives_nan] * 5):
        faults.append(fault)
        answers = [ask(server, "tiny", token), ask(server, "tiny", -1), ask(server, "pictures", np.nan)]
        assert [answer.status_code for answer in answers] == [500, 400, 500]
        assert probes(server) == {200}


def test_a_step_that_never_returns_fails_the_probes(tiny, monkeypatch):
    monkeypatch.setattr("mdha.runtime.server.workers._HUNG_SECONDS", 0)
    with serving(tiny.path, request_timeout=0.5) as server:
        release = threading.Event()
        intercept(server, "tiny", monkeypatch, lambda step: release.wait(30) and step())
        assert ask(server, "tiny").status_code == 503
        eventually(lambda: probes(server) == {503})
        release.set()
        eventually(lambda: probes(server) == {200})
