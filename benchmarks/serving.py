"""`mdha serve` on loopback: a bounded load on `primer-base`, growth and fairness, and the cost of large bodies."""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.bodies import BODIES
from benchmarks.common import BASE, THREADS, Figures, Rounds, bundle, save, show, show_goals
from benchmarks.scaling import at_scale
from benchmarks.server import Server, served
from mdha.export import export
from mdha.models import load_model
from mdha.runtime import load

_PROMPT, _TOKENS = 32, 128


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
    figures, idle = {}, server.reset_peak()
    for name, (route, make) in BODIES.items():
        body, used, start = make(), server.cpu_seconds(), time.perf_counter()
        with server.ask(route, body) as answer:
            answer.read()
        seconds, used = time.perf_counter() - start, server.cpu_seconds() - used
        figures[f"{name} ({answer.status})"] = {"seconds": seconds, "CPU s": used, "MB": server.peak_megabytes() - idle}
    show(figures)
    limits = {"seconds": 1, "MB": 200}
    show_goals([(f"most {unit}", max(x[unit] for x in figures.values()), "<=", most) for unit, most in limits.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bodies", dest="parts", action="append_const", const=bodies, help="only large bodies")
    parser.add_argument("--scale", dest="parts", action="append_const", const=at_scale, help="only growth and fairness")
    for part in parser.parse_args().parts or [under_load, at_scale]:
        part()
