"""Names, releases, reloads and stopping."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
import typer
import yaml

from mdha.cli.serve import serve
from mdha.errors import InputError
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.server.registry import Registry
from mdha.runtime.server.settings import Settings
from tests.runtime.server.conftest import eventually, intercept, metric, serving
from tests.support import models
from tests.support.bundles import copied

BODY = {"model": "m", "prompt": [1, 2, 3], "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def second(exported):
    return exported("second", lambda: models.decoder(seed=1, layers=1), max_length=40, max_batch=2, label='v2 "ü"')


@pytest.fixture(scope="module")
def answers(tiny, second):
    """Each release's fingerprint and tokens."""

    def of(bundle):
        with load(bundle.path, "cpu", threads=1) as model:
            return bundle.report.fingerprint, model.generate(BODY["prompt"], 8).token_ids

    old, new = of(tiny), of(second)
    assert old[1] != new[1]
    return old, new


@pytest.fixture
def current(tiny, tmp_path):
    (tmp_path / "current").symlink_to(tiny.path)
    return tmp_path / "current"


def point(link, path):
    link.unlink()
    link.symlink_to(path)


def answer(http):
    reply = http.post("/v1/completions", json=BODY).raise_for_status()
    assert reply.headers["x-mdha-fingerprint"] == reply.json()["system_fingerprint"]
    return reply.json()["system_fingerprint"], reply.json()["choices"][0]["token_ids"]


def logged(caplog, event):
    return [record.fields for record in caplog.records if record.getMessage() == event]


def test_models_take_names_and_a_path_may_hold_an_equals_sign(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copied(tiny.path, tmp_path / "lr=3")
    with serving("lr=3", "org/m=lr=3", loaded=False) as server:
        assert [card.id for card in server.client.models.list()] == ["lr=3", "org/m"]
        assert server.client.models.retrieve("org/m").fingerprint == tiny.report.fingerprint
    for bundles in (["a=lr=3", "a=lr=3"], ["=lr=3"], ["a="]):
        with pytest.raises(InputError, match="NAME=BUNDLE"):
            Registry(Settings(bundles=bundles))


def test_running_and_queued_requests_finish_on_the_old_release_which_is_then_freed(
    current, second, answers, monkeypatch, caplog
):
    caplog.set_level("INFO", "mdha")
    with serving(f"m={current}") as server, ThreadPoolExecutor(6) as threads:
        old, go = weakref.ref(server.registry.workers["m"].engine), threading.Event()
        with monkeypatch.context() as patch:
            intercept(server, "m", patch, lambda step: go.wait(60) and step())
            held = [threads.submit(answer, server.http) for _ in range(6)]  # There are four slots.
            eventually(lambda: metric(server, "queue_depth") + metric(server, "running_requests") == 6)
            point(current, second.path)
            server.registry.reload()
            assert answer(server.http) == answers[1] and not logged(caplog, "unloaded")
            assert metric(server, "queue_depth") + metric(server, "running_requests") == 6
            go.set()
            assert [request.result() for request in held] == [answers[0]] * 6
        eventually(lambda: logged(caplog, "unloaded") and old() is None)
        assert server.client.models.retrieve("m").label == 'v2 "ü"' and metric(server, "slots_in_use") == 0
        assert metric(server, "model_info") == metric(
            server, f'model_info{{backend="cpu",fingerprint="{answers[1][0]}"'
        )


def test_a_request_that_is_still_being_tokenised_keeps_its_release(current, second, answers, monkeypatch):
    with serving(f"m={current}") as server:
        vocabulary = server.registry.workers["m"].engine.vocabulary
        point(current, second.path)
        monkeypatch.setattr(vocabulary, "ids", lambda *x, ids=vocabulary.ids: server.registry.reload() or ids(*x))
        assert (answer(server.http), answer(server.http)) == answers


@pytest.mark.parametrize("fault", ["does not exist", "truncated", "parity failed", "another kind"])
def test_a_bad_bundle_leaves_the_old_one_serving(current, tiny, second, answers, tmp_path, exported, caplog, fault):
    caplog.set_level("INFO", "mdha")
    bad = tmp_path / "bad"
    if fault == "another kind":
        bad = exported("relu", torch.nn.ReLU, example_inputs={"input": torch.randn(2, 3)}).path
    elif fault != "does not exist":
        weights = copied(second.path, bad) / "model.onnx.data"
        data = weights.read_bytes()
        weights.write_bytes(data[:-4096] + bytes(4096))
        if fault == "parity failed":
            seal(bad, open_bundle(second.path).manifest)
    with serving(f"m={current}") as server:
        point(current, bad)
        server.registry.reload()
        assert fault in logged(caplog, "reload failed")[0]["cause"]
        assert answer(server.http) == answers[0] and server.http.get("/ready").status_code == 200
        assert metric(server, 'reloads_total{model="m",result="failed"}') == 1


def test_a_stateless_reply_names_its_release(exported):
    relu = exported("relu", torch.nn.ReLU, example_inputs={"input": torch.randn(2, 3)})
    with serving(f"m={relu.path}") as server:
        server.registry.reload()
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, 3], "data": [-1, 0, 2]}
        reply = server.http.post("/v2/models/m/infer", json={"inputs": [tensor]}).json()
        assert reply["outputs"][0]["data"] == [0, 0, 2]
        assert reply["parameters"] == {"system_fingerprint": relu.report.fingerprint}


def test_metrics_are_per_model_and_may_go_without_the_key(tiny, second, monkeypatch):
    monkeypatch.setenv("MDHA_API_KEY", "secret")
    with serving(f"m={second.path}", f"idle={tiny.path}", public_metrics=True) as server:
        assert server.http.get("/v1/models").status_code == 401
        for change in ({}, {"prompt": [999]}, {"unknown": 1}, {"model": "typo"}):
            server.http.post("/v1/completions", json=BODY | change, headers={"authorization": "Bearer secret"})
        eventually(lambda: metric(server, 'requests_total{route="/v1/completions"') == 4)
        assert metric(server, 'model_requests_total{model="m",route="/v1/completions",status="400"}') == 2
        assert metric(server, "model_requests_total") == 3 and metric(server, 'model_errors_total{code="inv') == 1
        labels = rf'fingerprint="{second.report.fingerprint}",label="v2 \"ü\"",model="m",precision="fp32"'
        assert metric(server, f'model_info{{backend="cpu",{labels},simulated="false"}}') == 1
        assert "typo" not in server.http.get("/metrics").text


def test_a_requests_id_and_trace_reach_the_reply_and_the_log(second, caplog):
    caplog.set_level("INFO", "mdha")
    parent = f"00-{'a1' * 16}-{'b2' * 8}-01"
    with serving(f"m={second.path}") as server:
        for change in ({}, {"stream": True}, {"prompt": []}):
            sent = {"x-request-id": 'job "7"', "traceparent": parent}
            headers = server.http.post("/v1/completions", json=BODY | change, headers=sent).headers
            assert {name: headers[name] for name in sent} == sent and headers["x-mdha-label"] == 'v2 "%C3%BC"'
        odd = server.http.get("/v1/models", headers={"x-request-id": b"\xff" + b"a" * 999, "traceparent": "00-x"})
        assert odd.headers["x-request-id"] == "%FF" + "a" * 199 and "traceparent" not in odd.headers
        made = server.http.get("/v1/models").headers["x-request-id"]
    lines = logged(caplog, "request")
    wanted = {"request_id": 'job "7"', "traceparent": parent, "fingerprint": second.report.fingerprint}
    assert all(line.items() >= (wanted | {"label": 'v2 "ü"'}).items() for line in lines[:3])
    assert [line["request_id"] for line in lines[3:]] == [odd.headers["x-request-id"], made]


def test_sighup_reloads_and_sigterm_fails_readiness_before_the_port_closes(current, second, answers):
    options = ["--port", "0", "--threads", "1", "--backend", "cpu", "--shutdown-delay", "3"]
    command = [sys.executable, "-P", "-m", "mdha.cli", "serve", f"m={current}", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)

        def until(*events):
            return next(line for line in map(json.loads, process.stderr) if line["event"] in events)

        http = stack.enter_context(httpx.Client(base_url=until("listening")["url"], trust_env=False, timeout=60))
        until("ready")
        point(current, second.path)
        process.send_signal(signal.SIGHUP)
        assert until("reloaded", "reload failed")["fingerprint"] == answers[1][0]
        process.send_signal(signal.SIGTERM)
        eventually(lambda: http.get("/ready").status_code == 503)
        assert answer(http) == answers[1] and http.get("/health").status_code == 200
        assert process.wait(30) == 0


def test_the_kubernetes_example_fits_the_servers_limits(tiny, monkeypatch):
    deployment, _ = yaml.safe_load_all((Path(__file__).parents[3] / "deploy/kubernetes.yaml").read_text())
    pod, found = deployment["spec"]["template"]["spec"], []
    (container,) = pod["containers"]
    monkeypatch.setattr("mdha.runtime.server.app.serve", lambda *arguments: found.extend(arguments))
    (app := typer.Typer()).command()(serve)
    app(container["args"], standalone_mode=False)
    (settings, _, port), ready = found, container["readinessProbe"]
    assert ready["periodSeconds"] * ready["failureThreshold"] + ready["timeoutSeconds"] < settings.shutdown_delay
    assert settings.shutdown_delay + settings.drain_seconds + 10 <= pod["terminationGracePeriodSeconds"]
    assert container["ports"][0]["containerPort"] == port and settings.public_metrics
    monkeypatch.setenv("MDHA_API_KEY", "secret")
    with serving(tiny.path, loaded=False) as server:
        paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness", "liveness")]
        assert [server.http.get(path).status_code for path in paths] == [503, 503, 200]
