import contextlib
import json
import threading
import time
from types import SimpleNamespace

import httpx
import openai
import pytest

from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.server.app import http_server
from mdha.runtime.server.connections import listen
from mdha.runtime.server.registry import Registry
from mdha.runtime.server.settings import Settings
from tests.support.bundles import copied

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def serving(*bundles, loaded=True, **settings):
    """The real server on a loopback socket, in this process so that tests can look inside."""
    registry = Registry(Settings(bundles=bundles, threads=1, **{"backend": "cpu"} | settings))
    with contextlib.closing(registry), listen("127.0.0.1", 0) as listener:
        if loaded:
            registry.load()
        server, port = http_server(registry), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{port}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
                yield SimpleNamespace(url=url, port=port, http=http, client=client, registry=registry)
        finally:
            server.should_exit = True
            thread.join(30)


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"mdha_{name}"))


def intercept(server, name, monkeypatch, fault):
    """Each step of a model's back end becomes `fault(step)`."""
    backend = server.registry.workers[name].engine.backend
    for method in [method for method in dir(backend) if method.startswith("run")]:
        run = getattr(backend, method)
        monkeypatch.setattr(backend, method, lambda *arguments, run=run: fault(lambda: run(*arguments)))


@pytest.fixture(scope="session")
def chat(demo, tmp_path_factory):
    path = copied(demo, tmp_path_factory.mktemp("bundles") / "chat")
    (path / "chat.json").write_text(json.dumps({"template": TEMPLATE, "eos_token": "\n"}))
    return seal(path, open_bundle(demo).manifest).path
