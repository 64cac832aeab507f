"""Two replicas on a local Ray cluster, from the sample config."""

import socket
from pathlib import Path

import openai
import pytest

from mdha.runtime import load
from tests.runtime.server.conftest import eventually


def test_two_replicas_stream_and_survive_the_loss_of_one(chat, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, it keeps Ray on loopback.
    import ray
    import yaml
    from ray import serve
    from ray._common.utils import import_attr

    (config,) = yaml.safe_load((Path(__file__).parents[3] / "deploy" / "ray-serve.yaml").read_text())["applications"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with load(chat, "cpu") as local:
        expected = local.generate("The", 40).text
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=60)

    def stream(count=40):
        return client.completions.create(model="chat", prompt="The", max_tokens=count, temperature=0, stream=True)

    def replicas():
        found = serve.context._get_global_client().get_serve_details()["applications"]["default"]["deployments"]
        return {
            replica["pid"]: replica["actor_name"]
            for replica in found["mdha"]["replicas"]
            if replica["state"] == "RUNNING"
        }

    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        bound = import_attr(config["import_path"])(config["args"] | {"bundles": [str(chat)], "threads": 1})
        serve.run(bound._bound_deployment.options(**config["deployments"][0], health_check_period_s=1).bind())
        first = replicas()
        assert len(first) == 2
        with stream(500) as dropped:
            next(dropped)
        assert ["".join(chunk.choices[0].text for chunk in stream()) for _ in range(6)] == [expected] * 6
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="chat", prompt=[999])

        victim = next(iter(first))
        ray.kill(ray.get_actor(first[victim], namespace="serve"))
        eventually(lambda: victim not in replicas(), 60)
        assert ["".join(chunk.choices[0].text for chunk in stream()) for _ in range(6)] == [expected] * 6
        eventually(lambda: len(replicas()) == 2, 90)
    finally:
        serve.shutdown()
        ray.shutdown()
