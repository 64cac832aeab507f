"""`mdha serve` at ten times the usual prompts, choices and vocabulary, and its first tokens under a mixed load."""

import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import FOLDER, Figures, bundle, save, show, show_goals
from benchmarks.server import Server, served

_IDLE_SECONDS, _MIXED_SECONDS, _SHORT_CLIENTS = 1, 10, 2
_MOST_GROWTH = 12
_LEAST_MB = 2  # Less than this is the allocator's noise.


def _with_vocabulary(size: int) -> Path:
    """So small a model that the server's own work shows."""
    path = FOLDER / f"vocabulary-{size}"
    if not path.exists():
        from mdha.export import export
        from mdha.models import Decoder, DecoderConfig

        export(Decoder(DecoderConfig(width=16, heads=1, layers=1, vocab_size=size, max_length=64)).eval(), path)
    return path


def _cost(path: Path, **fields: Any) -> Figures:
    """Of one request to a new server: the quickest of three, which share no cache entry."""
    with served(path, threads=1) as server:
        server.arrivals([1], 2)
        idle, times, peaks = server.reset_peak(), [server.cpu_seconds()], []
        for user in "abc":
            with server.ask(user=user, **fields) as answer:
                assert answer.status == 200 and answer.read()
            times.append(server.cpu_seconds())
            peaks.append(server.peak_megabytes())
        return {"CPU s": float(np.diff(times).min()), "MB": peaks[0] - idle}


def growth() -> dict[str, tuple[Figures, Figures]]:
    draw, usual = random.Random(0), _with_vocabulary(12_800)
    sampled = {"prompt": [1] * 8, "max_tokens": 32, "temperature": 1, "logprobs": 5}
    sizes: dict[str, Callable[[int], Figures]] = {
        "200 prompts": lambda x: _cost(usual, prompt=[draw.choices(range(99), k=8) for _ in range(200 * x)]),
        "12 choices": lambda x: _cost(usual, n=12 * x, **sampled),
        "12,800 ids": lambda x: _cost(_with_vocabulary(12_800 * x), n=12, **sampled),
    }
    return {name: (cost(1), cost(10)) for name, cost in sizes.items()}


def first_tokens(server: Server, seconds: float, mixed: bool) -> Figures:
    """Of short requests, beside a client for each kind that could keep them waiting."""
    draw, end = random.Random(0), time.monotonic() + seconds
    others = [
        (480, {"max_tokens": 1}),
        (480, {"max_tokens": 0, "echo": True, "logprobs": 1}),
        (8, {"max_tokens": 8, "n": 128, "temperature": 1, "logprobs": 5}),
        (8, {"max_tokens": 8, "num_beams": 16}),
        (8, {"max_tokens": 32, "json_schema": {"type": "object"}}),
    ]

    def turns() -> Iterator[int]:
        return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())

    def heavy(length: int, fields: dict[str, Any]) -> int:
        statuses = Counter[int]()
        for _ in turns():
            with server.ask(prompt=draw.choices(range(97, 123), k=length), **fields) as answer:
                statuses[answer.status] += bool(json.load(answer))
        assert statuses.keys() == {200}
        return statuses[200]

    def short() -> list[float]:
        return [1000 * server.arrivals(draw.choices(range(97, 123), k=8), 1)[0] for _ in turns()]

    with ThreadPoolExecutor(len(others) + _SHORT_CLIENTS) as threads:
        finished = [threads.submit(heavy, *kind) for kind in others if mixed]
        waits = np.concatenate([x.result() for x in [threads.submit(short) for _ in range(_SHORT_CLIENTS)]])
    median, worst = np.percentile(waits, [50, 99]).tolist()
    fewest = {"fewest of another kind": min(x.result() for x in finished)} if mixed else {}
    return {"requests": len(waits), "median ms": median, "99th percentile ms": worst, **fewest}


def at_scale() -> None:
    costs = growth()
    table = {f"{name}{x}": y for name, pair in costs.items() for x, y in zip(("", " x 10"), pair, strict=True)}
    with served(bundle("demo")) as server:
        waits = {"alone": first_tokens(server, _IDLE_SECONDS, False)}
        waits["mixed load"] = first_tokens(server, _MIXED_SECONDS, True)
    show(table)
    show(waits)
    goals = [
        (f"{unit}, ten times {name}", large[unit] / max(usual[unit], least), "<=", _MOST_GROWTH)
        for name, (usual, large) in costs.items()
        for unit, least in {"CPU s": 0.01, "MB": _LEAST_MB}.items()
    ]
    show_goals(goals)
    save("scaling", {"costs": table, "first tokens": waits, "goals": goals})
