"""Two replicas on a local Ray cluster, from the sample config."""

import functools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mdha.runtime import load
from tests.runtime.server.conftest import eventually, metric


def stream(client, count=40):
    return client.completions.create(model="chat", prompt="The", max_tokens=count, temperature=0, stream=True)


def text_of(client):
    return "".join(chunk.choices[0].text for chunk in stream(client))


def deployment():
    from ray import serve

    return serve.context._get_global_client().get_serve_details()["applications"]["default"]["deployments"]["mdha"]


def replicas():
    return {x["replica_id"]: x["actor_name"] for x in deployment()["replicas"] if x["state"] == "RUNNING"}


@pytest.fixture(scope="module")
def cluster(chat, tmp_path_factory):
    """A replica's back end fails while `faults` has a file of its id's name, and waits while it has `hold`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, it keeps Ray on loopback.
        import ray
        import yaml
        from ray import serve
        from ray._common.utils import import_attr

        (config,) = yaml.safe_load((Path(__file__).parents[3] / "deploy/ray-serve.yaml").read_text())["applications"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with load(chat, "cpu") as local:
            expected = local.generate("The", 40).text
        options = {"bundles": [str(chat)], "max_queue": 1, "state_mib": 3, "request_timeout": 200}  # one slot
        sample = import_attr(config["import_path"])(config["args"] | options)._bound_deployment
        faults = tmp_path_factory.mktemp("faults")

        class Faulty(sample.func_or_class):
            async def __init__(self):
                await super().__init__()
                backend = self._registry.workers["chat"].engine.backend

                def step(run, *arguments):
                    while (faults / "hold").exists():
                        time.sleep(0.05)
                    if (faults / self._id).exists():
                        raise RuntimeError("an illegal memory access was encountered")
                    return run(*arguments)

                for method in [method for method in dir(backend) if method.startswith("run")]:
                    setattr(backend, method, functools.partial(step, getattr(backend, method)))

        ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            serve.run(sample.options(func_or_class=Faulty, **config["deployments"][0], health_check_period_s=1).bind())
            url = f"http://127.0.0.1:{port}"
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield SimpleNamespace(client=client, http=http, expected=expected, faults=faults)
        finally:
            serve.shutdown()
            ray.shutdown()


def test_two_replicas_stream_and_each_scrape_has_both(cluster):
    assert [text_of(cluster.client) for _ in range(6)] == [cluster.expected] * 6
    for _ in range(3):
        families = {x.name: x.samples for x in text_string_to_metric_families(cluster.http.get("/metrics").text)}
        tokens = {sample.labels["replica"]: sample.value for sample in families["mdha_generated_tokens"]}
        assert tokens.keys() == replicas().keys() and len(tokens) == 2 and sum(tokens.values()) == 240
    with stream(cluster.client, 500) as dropped:
        next(dropped)
    with pytest.raises(openai.BadRequestError):
        cluster.client.completions.create(model="chat", prompt=[999])


def test_the_queue_is_bounded_and_draining_outlasts_a_request(cluster):
    eventually(lambda: metric(cluster, "slots_in_use") == 0)
    (cluster.faults / "hold").touch()
    body = {"model": "chat", "prompt": "new", "max_tokens": 2}
    with ThreadPoolExecutor(12) as threads:
        try:
            asked = [threads.submit(cluster.http.post, "/v1/completions", json=body) for _ in range(12)]
            eventually(lambda: sum(x.done() for x in asked) >= 8, 60)
        finally:
            (cluster.faults / "hold").unlink()
    assert {x.result().status_code for x in asked} == {200, 429}
    config = deployment()["deployment_config"]
    assert config["graceful_shutdown_timeout_s"] > 200
    assert config["max_queued_requests"] > 0 and config["backpressure_config"]["status_code"] == 429


@pytest.mark.slow
def test_a_replica_with_a_dead_back_end_is_replaced(cluster):
    victim = next(iter(replicas()))
    (cluster.faults / victim).touch()
    body = {"model": "chat", "prompt": "other", "max_tokens": 2}
    eventually(lambda: cluster.http.post("/v1/completions", json=body).status_code == 500, 60)
    eventually(lambda: victim not in replicas(), 60)
    eventually(lambda: len(replicas()) == 2, 90)
    assert [text_of(cluster.client) for _ in range(6)] == [cluster.expected] * 6


def test_the_loss_of_a_replica_is_survived(cluster):
    import ray

    victim, actor = next(iter(replicas().items()))
    ray.kill(ray.get_actor(actor, namespace="serve"))
    eventually(lambda: victim not in replicas(), 60)
    assert [text_of(cluster.client) for _ in range(6)] == [cluster.expected] * 6
