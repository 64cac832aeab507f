"""The CPU time and the peak memory of exporting, verifying and serving, each in a process of its own. Linux only.

Memory is what is not a file's mapped pages, sampled 50 times a second.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import FOLDER, SMOLLM2, Figures, bundle_path, save, show, show_goals, weight_bytes
from benchmarks.server import served
from benchmarks.shapes import SHAPES, source_of
from mdha.cli.terminal import say

_EXPORTS = {
    "SmolLM2 int8": (SMOLLM2, "int8", "passes", 4),
    "SmolLM2 int4": (SMOLLM2, "int4", "passes", 6),
    "0.5B int8": ("Qwen2.5-0.5B", "int8", "export GB", 3),
    "3B int8": ("Llama-3.2-3B", "int8", "export GB", 9),
    "3B int4": ("Llama-3.2-3B", "int4", "export GB", 9),
    "3B fp16": ("Llama-3.2-3B", "fp16", "export GB", 9),
}
_PASS = """
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1].removeprefix("hf:"), dtype=torch.float32)
with torch.no_grad():
    model(torch.arange(256)[None], use_cache=False)
    start = time.process_time()
    model(torch.arange(4096)[None], use_cache=False)
print(time.process_time() - start)
"""


def _own_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem", "VmSwap")))


def child(*arguments: object) -> tuple[str, float, float]:
    """Its output, its CPU seconds and its peak GB."""
    with tempfile.TemporaryFile("w+") as output:
        process, peak = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _own_bytes(process.pid))
            time.sleep(0.02)
        output.seek(0)
        if ended[1]:
            raise SystemExit(f"{output.read()}{arguments} failed")
        return output.read(), ended[2].ru_utime + ended[2].ru_stime, peak / 1e9


def serving_gb(path: Path) -> float:
    """The peak of `mdha serve` over its start and one request, less the weights. It counts mapped libraries too."""
    with served(path) as server:
        server.arrivals([5] * 300, 8)
        return server.peak_megabytes() / 1e3 - weight_bytes(path) / 1e9


def cost(source: str, precision: str, verify: bool) -> Figures:
    path, flags = bundle_path(source, precision), ["--target", "tensorrt"] * (precision == "fp16")
    flags += ["--max-length", "1024"] * (source in SHAPES)
    report, seconds, peak = child(
        "-m", "mdha.cli", "export", source_of(source), "-o", path, "--precision", precision, *flags
    )
    say(report)
    figures = {"weights GB": weight_bytes(path) / 1e9, "export CPU s": seconds, "export GB": peak}
    if source not in SHAPES:
        figures["passes"] = seconds / float(child("-c", _PASS, source)[0])
    if precision != "fp16":
        figures["serving GB, less weights"] = serving_gb(path)
    if verify:
        _, figures["verify CPU s"], figures["verify GB"] = child("-m", "mdha.cli", "verify", path, "--backend", "cpu")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(map(repr, _EXPORTS))}")
    parser.add_argument("--verify", action="store_true", help="verify each bundle too")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    table = {name: cost(*_EXPORTS[name][:2], options.verify) for name in options.names or _EXPORTS}
    show(table)
    goals = [(name, *_EXPORTS[name][2:]) for name in table] + [(x, "serving GB, less weights", 0.3) for x in table]
    show_goals((f"{name}, {key}", table[name][key], "<=", most) for name, key, most in goals if key in table[name])
    save("cost", table)


if __name__ == "__main__":
    main()
