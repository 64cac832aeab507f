"""A published model or shape beside the fastest peer, ik_llama.cpp, in turns, and as shares of the memory limit."""

import argparse
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.chart import draw_chart
from benchmarks.common import (
    FOLDER,
    SMOLLM2,
    THREADS,
    Figures,
    Rounds,
    bandwidth,
    bundle,
    decoding,
    save,
    show,
    show_goals,
)
from benchmarks.llama_peer import gguf_of, llama_peer
from benchmarks.shapes import source_of
from mdha.runtime import Model, load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.bundle.manifest import StateSpec

STREAMS, PROMPT = 16, 32
_PEER_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}


class Subject(NamedTuple):
    source: str
    contexts: tuple[int, ...]
    steps: int
    """Enough to last most of a second. A shorter time measures the machine's mood."""
    streams: bool
    goals: dict[tuple[str, str], float]
    """By precision and figure: the least ratio to the peer, or the least share of the limit."""
    peer_streams: bool = True
    """The peer crashes with several streams of a recurrent model."""


SUBJECTS = {
    "SmolLM2": Subject(
        SMOLLM2,
        (128, 1024, 3900),
        128,
        True,
        {
            ("int8", "decode 128"): 1.4,
            ("int4", "decode 128"): 1.6,
            ("int8", "prefill 1024"): 2.2,
            ("int8", "16 streams"): 3,
        },
    ),
    "0.5B": Subject("Qwen2.5-0.5B", (128,), 64, False, {}),
    "3B": Subject("Llama-3.2-3B", (128,), 16, False, {("int8", "% of limit 128"): 88}),
    "hybrid": Subject(
        "Qwen3.5-0.8B",
        (128, 1024, 3900),
        32,
        True,
        {
            ("int8", "decode 128"): 1.2,
            ("int8", "decode 3900"): 1.3,
            ("int8", "% of limit 128"): 85,
            ("int8", "prefill 1024"): 1.8,
            ("int8", "16 streams over 1"): 5,
        },
        peer_streams=False,
    ),
}


def contender(model: Model, subject: Subject) -> Callable[[], Figures]:
    alone = decoding(lambda: model.sequence().feed, subject.contexts, subject.steps)
    prompts, steps = np.random.default_rng(0).integers(32000, size=(STREAMS, PROMPT)).tolist(), subject.steps // 4

    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        model.generate_batch(prompts, tokens, ignore_eos=True)
        return time.perf_counter() - began

    if not subject.streams:
        return alone
    seconds(2)
    return lambda: alone() | {f"{STREAMS} streams": STREAMS * steps / (seconds(1 + steps) - seconds(1))}


def streamed_bytes(path: Path) -> int:
    """Of the weights that every token reads whole, which a table that is only looked up in is not."""
    weights = open_bundle(path).stored_graph("model").graph.initializers.values()
    return sum(x.const_value.nbytes for x in weights if any(node.op_type != "Gather" for node in x.consumers()))


def state_bytes(state: list[StateSpec], context: int) -> int:
    """What a step reads of K and V in fp16, and reads and writes of the rest in fp32."""
    return sum(math.prod(x.shape) * 8 if x.whole else 2 * math.prod(x.shape) // x.shape[1] * context for x in state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder with the peer's llama-batched-bench")
    parser.add_argument("--model", choices=SUBJECTS, default="SmolLM2")
    parser.add_argument("--precision", choices=_PEER_KINDS, action="append", help="default: both")
    parser.add_argument("--kernels", action="append", default=[], help="also int8 with this MDHA_NATIVE")
    parser.add_argument("--peer-flags", default="-rtr -thp")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    subject, precisions = SUBJECTS[options.model], options.precision or list(_PEER_KINDS)
    source, flags = source_of(subject.source), ["--max-length", "1024"] * (max(subject.contexts) < 1024)
    contenders, sizes = {"memory": bandwidth()}, {}
    for precision in precisions:
        path, kind = bundle(source, precision, flags=flags), _PEER_KINDS[precision]
        file, together = (
            gguf_of(source, kind),
            (STREAMS, PROMPT, subject.steps // 4) if subject.streams and subject.peer_streams else None,
        )
        contenders[f"mdha {precision}"] = contender(model := load(path, "cpu", threads=THREADS), subject)
        contenders[f"peer {kind}"] = llama_peer(
            options.peer, file, options.peer_flags.split(), subject.contexts, subject.steps, together
        )
        sizes |= {precision: streamed_bytes(path), kind: file.stat().st_size}
    for kernels in options.kernels:
        with mock.patch.dict(os.environ, MDHA_NATIVE=kernels):
            contenders[f"mdha int8, {kernels}"] = contender(
                load(bundle(source, "int8", flags=flags), "cpu", threads=THREADS), subject
            )

    rounds = Rounds(contenders, options.rounds, warm_up=False)
    table = rounds.medians()
    print(f"memory: {table.pop('memory')['GB/s']:.1f} GB/s")
    for name, row in table.items():
        if (streams := f"{STREAMS} streams") in row:
            row[f"{streams} over 1"] = rounds.ratio(name, name, streams, "decode 128")
        for context in subject.contexts:
            read = sizes[name.split()[1].rstrip(",")] + state_bytes(
                model.engine.manifest.state, context + subject.steps // 2
            )
            row[f"% of limit {context}"] = 100 * read / 1e9 * rounds.ratio(name, "memory", f"decode {context}", "GB/s")
    ratios = {
        x: {
            key: rounds.ratio(f"mdha {x}", f"peer {_PEER_KINDS[x]}", key)
            for key in rounds.figures[f"peer {_PEER_KINDS[x]}"][0]
        }
        for x in precisions
    }
    show(table | {f"{x} over the peer": row for x, row in ratios.items()})
    goals = [
        (f"{x}, {figure}", (table[f"mdha {x}"] | ratios[x])[figure], ">=", goal)
        for (x, figure), goal in subject.goals.items()
        if x in ratios
    ]
    show_goals(goals)
    save(f"real_model-{options.model}", {"table": table, "ratios": ratios, "goals": goals})
    if options.model == "SmolLM2":
        (FOLDER / "speed.svg").write_text(draw_chart({name: row for name, row in table.items() if "," not in name}))


if __name__ == "__main__":
    main()
