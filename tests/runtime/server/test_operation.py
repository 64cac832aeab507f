"""Limits, keys, departures and shutdown, over real sockets."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import numpy as np
import openai
import pytest

from tests.runtime.server.conftest import eventually, intercept, metric, serving
from tests.support.bundles import mdha


def post(port, **fields):
    """Sends a completion request, and returns the socket without reading from it."""
    body = json.dumps({"model": "chat", "prompt": "a", "max_tokens": 500} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    return connection


@contextlib.contextmanager
def stepped(server):
    """Each graph call waits for a permit."""
    backend, permits = server.registry.workers["chat"].engine.backend, threading.Semaphore(0)
    run = backend.run
    backend.run = lambda *arguments: permits.acquire(timeout=30) and run(*arguments)
    try:
        yield permits
    finally:
        del backend.run
        permits.release()


def text_of(server, **fields):
    options = {"model": "chat", "prompt": "The", "max_tokens": 20, "temperature": 0} | fields
    return server.client.completions.create(**options).choices[0].text


def test_ready_comes_only_after_loading(chat):
    with serving(chat, loaded=False) as server:
        assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert server.http.post("/v1/completions", json={"model": "chat", "prompt": "a"}).status_code == 503
        server.registry.load()
        assert server.http.get("/ready").status_code == 200


def test_the_api_key_guards_all_but_the_probes(chat, monkeypatch):
    monkeypatch.setenv("MDHA_API_KEY", "secret")
    with serving(chat) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.client.with_options(api_key="secret").models.list().data
        paths = ("/health", "/ready", "/metrics", "/v2/models/chat")
        assert [server.http.get(path).status_code for path in paths] == [200, 200, 401, 401]


def test_a_large_body_is_refused_before_it_is_read(chat):
    with (
        serving(chat) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection,
    ):
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 8388609\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
        assert server.http.post("/v1/completions", content=iter([b" " * 2**20] * 9)).status_code == 413


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"], ids=["new", "reused"])
@pytest.mark.parametrize("trickle", [b"", b"GET /health HTTP/1.1\r\nHost: " + b"a" * 1000], ids=["silent", "slow"])
def test_a_connection_that_never_ends_its_headers_is_closed(chat, before, trickle):
    with (
        serving(chat, loaded=False, request_timeout=0.5) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=0.05) as connection,
    ):
        connection.sendall(before)
        unsent = iter(trickle)

        def closed():
            try:
                connection.sendall(bytes(itertools.islice(unsent, 1)))
                return not connection.recv(1000)
            except TimeoutError:
                return False
            except ConnectionError:
                return True

        eventually(closed)


def test_the_limit_on_headers_does_not_cut_a_slow_answer(chat, monkeypatch):
    monkeypatch.setattr("mdha.runtime.server.connections._HEADER_SECONDS", 0.5)
    with serving(chat) as server:
        expected = text_of(server)
        intercept(server, "chat", monkeypatch, lambda step: time.sleep(0.06) or step())
        assert text_of(server) == expected


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
def test_a_departed_client_is_cancelled(chat, stage, stream):
    with serving(chat, state_mib=3) as server:  # one slot
        with stepped(server) as permits:
            connections = [post(server.port, stream=stream, prompt="a" * (400 if stage == "prefill" else 1))]
            eventually(lambda: metric(server, "running_requests") == 1)
            if stage == "queued":
                connections.append(post(server.port, stream=stream))
                eventually(lambda: metric(server, "queue_depth") == 1)
            if stage == "decoding":
                permits.release(3)
                eventually(lambda: metric(server, "generated_tokens_total") == 3)
            for connection in connections:
                connection.close()
            eventually(
                lambda: metric(server, 'requests_total{route="/v1/completions",status="499"}') == len(connections)
            )
        eventually(lambda: metric(server, "slots_in_use") == metric(server, "queue_depth") == 0)
        assert metric(server, "generated_tokens_total") == {"queued": 1, "prefill": 0, "decoding": 4}[stage]


def test_a_full_queue_is_a_429_and_slow_work_a_503(chat):
    with serving(chat, state_mib=3, max_queue=1, request_timeout=2) as server:
        with stepped(server), post(server.port, stream=True) as streaming:
            eventually(lambda: metric(server, "running_requests") == 1)
            with post(server.port) as waiting:
                eventually(lambda: metric(server, "queue_depth") == 1)
                with pytest.raises(openai.RateLimitError):
                    text_of(server)
                assert waiting.recv(100).startswith(b"HTTP/1.1 503")
            assert any(b'"code": "timeout"' in line for line in streaming.makefile("rb"))
        assert text_of(server)


def test_a_client_that_does_not_read_holds_nobody_up(chat):
    with serving(chat, state_mib=3) as server:
        expected = text_of(server)
        with post(server.port, prompt=["a"] * 12, stream=True, logprobs=20, max_tokens=500):
            eventually(lambda: metric(server, "generated_tokens_total") == 6020, 90)
            assert text_of(server) == expected


def test_a_nan_row_fails_only_its_request_and_is_counted(chat, monkeypatch):
    with serving(chat) as server:
        expected, pool = text_of(server, max_tokens=300), server.registry.workers["chat"].engine.pool
        run = pool.run

        def faulty(feeds):
            run(feeds)
            for feed in (feed for feed in feeds if 255 in feed.tokens):
                feed.outputs["logits"][:] = np.nan

        monkeypatch.setattr(pool, "run", faulty)
        healthy = server.client.completions.create(
            model="chat", prompt="The", max_tokens=300, temperature=0, stream=True
        )
        with pytest.raises(openai.InternalServerError, match="not finite"):
            text_of(server, prompt=[255])
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(model="chat", prompt=[255], stream=True))
        assert "".join(chunk.choices[0].text for chunk in healthy) == expected
        assert metric(server, 'errors_total{code="non_finite"}') == 2
        monkeypatch.undo()
        assert (
            server.client.completions.create(model="chat", prompt=[255]).usage.prompt_tokens_details.cached_tokens == 0
        )


def test_the_command_needs_no_torch_logs_no_prompt_and_drains_at_sigterm(chat):
    start = "import sys; sys.modules['torch'] = None; from mdha.cli import main; main()"
    command = [sys.executable, "-P", "-c", start, "serve", chat, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stderr.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            while json.loads(process.stderr.readline())["event"] != "ready":
                time.sleep(0)
            assert "already in use" in mdha("serve", chat, "--port", url.rpartition(":")[2]).stderr
            body = {"model": "chat", "prompt": ["private words"] * 4, "max_tokens": 400, "stream": True}
            httpx.post(f"{url}/v1/completions", json=body | {"model": "private"})
            with httpx.stream("POST", f"{url}/v1/completions", json=body) as response:
                process.send_signal(signal.SIGTERM)
                events = [line for line in response.iter_lines() if line]
            assert len(events) == 1601 and events[-1] == "data: [DONE]" and process.wait(30) == 0
        finally:
            process.kill()
        logs = process.stderr.read()
    assert "private" not in logs and [json.loads(line).get("status") for line in logs.splitlines()] == [
        404,
        200,
        None,
    ]
