"""SmolLM2-135M beside the fastest peer, ik_llama.cpp, in turns, and as shares of the memory limit."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.chart import draw_chart
from benchmarks.common import (
    FOLDER,
    SMOLLM2,
    STEPS,
    THREADS,
    Figures,
    Rounds,
    bandwidth,
    bundle,
    ours,
    save,
    show,
    show_goals,
    weight_bytes,
)
from benchmarks.llama_peer import gguf_of, llama_peer
from mdha.runtime import load

CONTEXTS, STREAMS, PROMPT = (128, 1024, 3900), 16, 32
_KV_VALUES = 30 * 2 * 3 * 64  # for each token: layers, K and V, heads, channels
_PAIRS = {"int8": "Q8_0", "int4": "Q4_0"}


def with_streams(path: Path) -> Callable[[], Figures]:
    model, alone = load(path, "cpu", threads=THREADS), ours(path, contexts=CONTEXTS)
    prompts = np.random.default_rng(0).integers(32000, size=(STREAMS, PROMPT)).tolist()

    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        model.generate_batch(prompts, tokens, ignore_eos=True)
        return time.perf_counter() - began

    return lambda: alone() | {f"{STREAMS} streams": STREAMS * STEPS / (seconds(1 + STEPS) - seconds(1))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder with the peer's llama-batched-bench")
    parser.add_argument("--avx2-peer", type=Path, help="the same of a build for AVX2 alone, if that is another")
    parser.add_argument("--peer-flags", default="-rtr -thp")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    flags, paths = options.peer_flags.split(), {name: bundle(SMOLLM2, name) for name in _PAIRS}
    contenders, sizes = {"memory": bandwidth()}, {}
    for name, kind in _PAIRS.items():
        file = gguf_of(SMOLLM2, kind)
        contenders[f"mdha {name}"] = with_streams(paths[name])
        contenders[f"peer {kind}"] = llama_peer(options.peer, file, flags, CONTEXTS, (STREAMS, PROMPT))
        sizes |= {name: weight_bytes(paths[name]), kind: file.stat().st_size}
    for name, kernels in (("AVX2", "avx2"), ("onnxruntime's kernels", "0")):
        with mock.patch.dict(os.environ, MDHA_NATIVE=kernels):
            contenders[f"mdha int8, {name}"] = ours(paths["int8"], contexts=CONTEXTS[:1])
    avx2 = "peer Q8_0, AVX2" if options.avx2_peer else "peer Q8_0"
    if options.avx2_peer:
        contenders[avx2] = llama_peer(options.avx2_peer, gguf_of(SMOLLM2, "Q8_0"), flags, CONTEXTS[:1], None)

    rounds = Rounds(contenders, options.rounds)
    table = rounds.medians()
    print(f"memory: {table.pop('memory')['GB/s']:.1f} GB/s")
    for name, row in table.items():
        weights = row["MB"] = sizes[name.split()[1].rstrip(",")] / 1e6
        for context in (context for context in CONTEXTS if f"decode {context}" in row):
            read = weights / 1e3 + context * _KV_VALUES * (4 if "onnxruntime" in name else 2) / 1e9
            row[f"% of limit {context}"] = 100 * read * rounds.ratio(name, "memory", f"decode {context}", "GB/s")
    show(table)

    wanted = [("int8", "peer Q8_0", f"decode {n}", goal) for n, goal in zip(CONTEXTS, (1.35, 1.45, 1.7), strict=True)]
    wanted += [("int4", "peer Q4_0", f"decode {n}", goal) for n, goal in zip(CONTEXTS, (1.5, 1.5, 1.8), strict=True)]
    wanted += [("int8", "peer Q8_0", "prefill 1024", 2.1), ("int8", "peer Q8_0", f"{STREAMS} streams", 3.0)]
    wanted += [
        ("int8, AVX2", x, "decode 128", goal) for x, goal in (("mdha int8, onnxruntime's kernels", 1.25), (avx2, 1.15))
    ]
    goals = [
        (f"{a} / {b}, {figure}", rounds.ratio(f"mdha {a}", b, figure), ">=", goal) for a, b, figure, goal in wanted
    ]
    show_goals(goals)
    save("real_model", {"table": table, "goals": goals})
    (FOLDER / "speed.svg").write_text(draw_chart({name: row for name, row in table.items() if "," not in name}))


if __name__ == "__main__":
    main()
