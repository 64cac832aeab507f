"""Time and peak memory as the model and the context grow, each measured in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import FOLDER, THREADS, Figures, Rounds, bundle, ours, save, show, show_goals

_SIZES = {"primer-base": {}, "ten times": {"width": 2048, "heads": 16, "layers": 24}}
_SAVE = """
import json, sys
from mdha.models.sources import preset, random_decoder
random_decoder(preset("primer-base").model_copy(update=json.loads(sys.argv[2]))).save(sys.argv[1])
"""
_RUN = f"""
import sys, time
start = time.perf_counter()
from mdha.runtime import load
model = load(sys.argv[1], "cpu", threads={THREADS})
print(time.perf_counter() - start)
model.generate([1] * 1024, 32)
"""


def child(*arguments: object) -> tuple[str, float, float]:
    """Its output, its seconds and its peak resident MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def checkpoint(name: str, changes: dict[str, int]) -> Path:
    path = FOLDER / name.replace(" ", "-")
    if not path.exists():
        child("-c", _SAVE, path, json.dumps(changes))
    return path


def cost(name: str) -> Figures:
    source, path = checkpoint(name, _SIZES[name]), FOLDER / "cost"
    _, seconds, export_peak = child("-m", "mdha.cli", "export", source, "-o", path)
    output, _, run_peak = min((child("-c", _RUN, path) for _ in range(2)), key=lambda run: float(run[0]))
    config = json.loads((source / "config.json").read_text())
    weights, cache = (
        (path / "model.onnx.data").stat().st_size / 1e6,
        8 * config["layers"] * config["width"] * 1056 / 1e6,
    )
    return {
        "weights MB": weights,
        "export s": seconds,
        "export peak MB": export_peak,
        "load s": float(output),
        "run peak MB": run_peak,
        "run peak / (weights + cache)": run_peak / (weights + cache),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="without the large model, which needs 17 GB")
    table = {name: cost(name) for name in list(_SIZES)[: 1 if parser.parse_args().quick else 2]}
    long = bundle(str(checkpoint("long", {"max_length": 4096})))
    rates = Rounds({"fp32": ours(long, contexts=[400, 4000])}, 3).medians()
    show(table)
    show(rates)
    base = table["primer-base"]
    bounds = {"export s": 90, "load s": 2, "run peak / (weights + cache)": 1.5}
    show_goals((name, base[name], "<=", most) for name, most in bounds.items())
    save("cost", table | rates)


if __name__ == "__main__":
    main()
