"""Bundles that the benchmarks share, and timing that takes turns."""

import json
import platform
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdha.cli.terminal import print_table, say

FOLDER = Path("build/bench")
BASE, DISTILGPT2, SMOLLM2 = (
    "random:primer-base",
    "hf:distilbert/distilgpt2",
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
)
THREADS, CONTEXTS, STEPS = 2, (128, 1024), 32
Figures = dict[str, float]
Feed = Callable[[list[int]], Any]


def bundle_path(source: str, precision: str, name: str | None = None) -> Path:
    return FOLDER / f"{name or source.replace(':', '/').rpartition('/')[2]}-{precision}"


def bundle(source: str, precision: str = "fp32", name: str | None = None, flags: Sequence[str] = ()) -> Path:
    """Exported once with the default settings. Delete build/bench to export again."""
    path = bundle_path(source, precision, name)
    if not path.exists():
        arguments = [source, "-o", str(path), "--precision", precision, *flags]
        subprocess.run([sys.executable, "-m", "mdha.cli", "export", *arguments], check=True, stdout=sys.stderr)
    return path


def weight_bytes(path: Path) -> int:
    return (path / "model.onnx.data").stat().st_size


def seconds(call: Callable[[], object], times: int = 1) -> float:
    return timeit.timeit(call, number=times) / times


def bandwidth() -> Callable[[], Figures]:
    """The faster of two ways to read 512 MiB with all threads. numpy asks for huge pages, which are faster."""
    import torch

    torch.set_num_threads(THREADS)
    data, vector = torch.from_numpy(np.ones((2**15, 2**12), np.float32)), torch.ones(2**12)

    return lambda: {"GB/s": data.nbytes / min(seconds(data.sum, 16), seconds(lambda: data @ vector, 16)) / 1e9}


def decoding(
    start: Callable[[], Feed], contexts: Sequence[int] = CONTEXTS, steps: int = STEPS
) -> Callable[[], Figures]:
    """Tokens per second. `start` begins an empty sequence, and returns what feeds it."""
    ids = np.random.default_rng(0).integers(32000, size=max(contexts) + steps).tolist()

    def measure() -> Figures:
        figures, feed = {}, start()
        for token in ids[: steps // 4]:  # The cores have slept since the last turn.
            feed([token])
        for context in contexts:
            feed = start()
            began = time.perf_counter()
            feed(ids[:context])
            prefilled = time.perf_counter()
            for token in ids[context : context + steps]:
                feed([token])
            figures[f"decode {context}"] = steps / (time.perf_counter() - prefilled)
            figures[f"prefill {context}"] = context / (prefilled - began)
        return figures

    return measure


def ours(path: Path, backend: str = "cpu", **options: Any) -> Callable[[], Figures]:
    from mdha.runtime import load

    model = load(path, backend, threads=THREADS)
    return decoding(lambda: model.sequence().feed, **options)


class Rounds:
    """Each contender's figures from each round, in turns, after one round to warm up. Another starts each round."""

    def __init__(self, contenders: Mapping[str, Callable[[], Figures]], count: int, warm_up: bool = True) -> None:
        self.figures: dict[str, list[Figures]] = {name: [] for name in contenders}
        for number in range(not warm_up, count + 1):
            say(f"round {number} of {count}")
            turns = list(contenders.items())
            for name, measure in turns[number % len(turns) :] + turns[: number % len(turns)]:
                time.sleep(0.25)  # The last contender's threads spin for a while before they sleep.
                self.figures[name] += [measure()][:number]

    def median(self, name: str, figure: str) -> float:
        return statistics.median(found[figure] for found in self.figures[name])

    def ratio(self, name: str, other: str, figure: str, other_figure: str | None = None) -> float:
        """The median of the ratios within each round, which drift less than either side."""
        pairs = zip(self.figures[name], self.figures[other], strict=True)
        return statistics.median(a[figure] / b[other_figure or figure] for a, b in pairs)

    def medians(self) -> dict[str, Figures]:
        return {name: {key: self.median(name, key) for key in found[0]} for name, found in self.figures.items()}


def show(table: Mapping[str, Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in table.values() for key in row))

    def cell(value: Any) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    print_table(
        [
            ("", *columns),
            *((name, *(cell(row.get(key, "")) for key in columns)) for name, row in table.items()),
        ]
    )
    print()


def show_goals(goals: Iterable[tuple[str, float, str, float]]) -> None:
    """Each is a name, the measured value, ">=" or "<=", and the goal."""
    show(
        {
            name: {
                "measured": value,
                "goal": f"{sign} {goal}",
                "": "met" if (value >= goal if sign == ">=" else value <= goal) else "MISSED",
            }
            for name, value, sign, goal in goals
        }
    )


def save(name: str, results: Any) -> None:
    from mdha.runtime.parity.check import versions

    tools = versions("torch", "onnxruntime", "onnxruntime-gpu", "openvino")
    print(f"{platform.platform()}, {THREADS} threads, {tools}")
    (FOLDER / f"{name}.json").write_text(json.dumps({"versions": tools, "results": results}, indent=1))
