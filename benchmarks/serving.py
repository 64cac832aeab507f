"""`mdha serve` on loopback: a bounded load on `primer-base`, a soak on `demo`, and the cost of large bodies."""

import argparse
import http.client
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.bodies import BODIES
from benchmarks.common import BASE, THREADS, Figures, Rounds, bundle, save, show, show_goals
from mdha.export import export
from mdha.models import load_model
from mdha.runtime import load

_PROMPT, _TOKENS, _SOAK = 32, 128, 10_000


class Server:
    def __init__(self, port: int, name: str, pid: int) -> None:
        self.port, self.name, self.process = port, name, psutil.Process(pid)

    @contextmanager
    def ask(self, path: str = "/v1/completions", body: str | bytes | None = None, **fields: Any) -> Iterator[Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            body = body or json.dumps({"model": self.name, "temperature": 0} | fields)
            connection.request(*(("POST", path, body) if path.startswith("/v") else ("GET", path)))
            with connection.getresponse() as response:
                yield response

    def arrivals(self, prompt: list[int], count: int) -> list[float]:
        """When each token came, in seconds after the request."""
        start = time.perf_counter()
        with self.ask(prompt=prompt, max_tokens=count, stream=True) as response:
            times = [time.perf_counter() - start for line in response if line.startswith(b"data: {")]
        assert len(times) == count
        return times


@contextmanager
def served(path: Path, *others: Path) -> Iterator[Server]:
    command = [sys.executable, "-m", "mdha.cli", "serve", path, *others, "--port", "0", "--backend", "cpu"]
    with subprocess.Popen([*command, "--threads", str(THREADS)], stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(json.loads(process.stderr.readline())["url"].rpartition(":")[2])
            next(line for line in process.stderr if '"ready"' in line)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Server(port, path.name, process.pid)
        finally:
            process.terminate()


def under_load() -> None:
    """Rates are of whole requests: new prompts of 32 tokens, and 128 generated."""
    path, draw = bundle(BASE), random.Random(0)

    def prompt(length: int = _PROMPT) -> list[int]:
        return draw.choices(range(32000), k=length)

    with served(path) as server, load(path, "cpu", threads=THREADS) as model, ThreadPoolExecutor(8) as threads:

        def streams(count: int) -> Figures:
            start = time.perf_counter()
            list(threads.map(server.arrivals, [prompt() for _ in range(count)], [_TOKENS] * count))
            return {"tokens/s": count * _TOKENS / (time.perf_counter() - start)}

        def in_process() -> Figures:
            start = time.perf_counter()
            model.generate(prompt(), _TOKENS)
            return {"tokens/s": _TOKENS / (time.perf_counter() - start)}

        def repeated() -> Figures:
            long = prompt(1024)
            return {name: 1000 * server.arrivals(long, 2)[0] for name in ("cold ms", "repeated ms")}

        contenders = {"in process": in_process, "1 stream": lambda: streams(1), "8 streams": lambda: streams(8)}
        rounds = Rounds(contenders | {"first token": repeated}, 7)
    show(rounds.medians())
    goals = [
        ("8 streams / 1 stream", rounds.ratio("8 streams", "1 stream", "tokens/s"), ">=", 3),
        ("1 stream / in process", rounds.ratio("1 stream", "in process", "tokens/s"), ">=", 0.9),
        ("cold / repeated prompt", rounds.ratio("first token", "first token", "cold ms", "repeated ms"), ">=", 10),
    ]
    show_goals(goals)
    save("serving", goals)


def soak() -> None:
    """Every good request is compared with its result in process."""
    path = bundle("demo")
    prompts = [f"{number}. The function returns " * (1 + number % 7) for number in range(500)]
    with load(path, "cpu") as model:
        expected = [model.generate(prompt, 12).text for prompt in prompts]

    with served(path) as server, ThreadPoolExecutor(16) as threads:

        def request(number: int) -> str:
            which = number * 7919 % len(prompts)
            if number % 20 == 0:
                with server.ask(
                    body=['{"model": ', '{"model": "demo-fp32", "prompt": [999]}'][number % 40 // 20]
                ) as answer:
                    return "refused" if answer.status == 400 else "LOST"
            if number % 20 == 10:
                with server.ask(prompt=prompts[which], max_tokens=300, stream=True) as answer:
                    return "dropped" if answer.readline() else "LOST"
            with server.ask(prompt=prompts[which], max_tokens=12, stream=number % 2 == 1) as answer:
                lines = [line.removeprefix(b"data: ") for line in answer if b'"choices"' in line]
            text = "".join(json.loads(line)["choices"][0]["text"] for line in lines)
            return "good" if text == expected[which] else "LOST"

        outcomes, megabytes = Counter[str](), []
        for start in range(0, _SOAK, _SOAK // 10):
            outcomes.update(threads.map(request, range(start, start + _SOAK // 10)))
            megabytes.append(round(server.process.memory_info().rss / 1e6))
        time.sleep(1)
        with server.ask("/metrics") as answer:
            slots = next(float(line.split()[1]) for line in answer if line.startswith(b"mdha_slots_in_use"))
    print(dict(outcomes), f"resident MB after each tenth: {megabytes}")
    growth = 100 * (megabytes[-1] / megabytes[1] - 1)
    show_goals(
        [("lost", outcomes["LOST"], "<=", 0), ("slots held", slots, "<=", 0), ("% memory growth", growth, "<=", 5)]
    )


class _Largest(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.amax(1)


def bodies() -> None:
    with tempfile.TemporaryDirectory() as folder:
        text, stateless, source = (Path(folder, name) for name in ("text", "x", "source"))
        load_model("demo").save(source)
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
        (source / "chat.json").write_text(json.dumps({"template": template}))
        export(source, text)
        axes = {"x": {0: "batch", 1: "length"}}
        export(
            _Largest(),
            stateless,
            example_inputs={"x": torch.ones(2, 3)},
            dynamic_axes=axes,
            max_length=2**22,
            max_batch=2,
        )
        with served(text, stateless) as server:
            send_bodies(server)


def send_bodies(server: Server) -> None:
    """MB is how far the server's peak memory, as Linux reports it, has risen since it was idle."""

    def peak() -> int:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) // 1000

    figures, idle = {}, server.process.memory_info().rss // 1024_000
    for name, (route, make) in BODIES.items():
        body, used, start = make(), sum(server.process.cpu_times()[:2]), time.perf_counter()
        with server.ask(route, body) as answer:
            answer.read()
        seconds, used = time.perf_counter() - start, sum(server.process.cpu_times()[:2]) - used
        figures[f"{name} ({answer.status})"] = {"seconds": seconds, "CPU s": used, "MB": peak() - idle}
    show(figures)
    limits = {"seconds": 1, "MB": 200}
    show_goals([(f"most {unit}", max(x[unit] for x in figures.values()), "<=", most) for unit, most in limits.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak", dest="run", action="store_const", const=soak, default=under_load)
    parser.add_argument("--bodies", dest="run", action="store_const", const=bodies)
    parser.parse_args().run()
