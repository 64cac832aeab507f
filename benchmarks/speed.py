"""`primer-base` in each of our precisions beside PyTorch, its stock export and OpenVINO, in turns."""

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch

from benchmarks import peers
from benchmarks.common import (
    BASE,
    CONTEXTS,
    FOLDER,
    THREADS,
    Figures,
    Rounds,
    bandwidth,
    bundle,
    decoding,
    ours,
    save,
    seconds,
    show,
    show_goals,
)
from mdha.errors import BackendError
from mdha.export import build
from mdha.models import Decoder, load_model
from mdha.models.sources import random_decoder
from mdha.runtime import load
from mdha.runtime.backends.gpu import describe_gpu
from mdha.runtime.backends.onnx import session_options

Contenders = dict[str, Callable[[], Figures]]
# Bytes per weight with its scales, and per K/V value.
_BYTES = {
    "int8, stock": (1 + 4 / 64, 4),
    "int4, stock": (0.5 + 4 / 32, 4),
    "int8": (1 + 2 / 64, 2),
    "int4": (0.5 + 2 / 32, 2),
}


def step_bytes(model: Decoder, name: str, context: int) -> float:
    """What one decode step must read: every matrix but the lookup tables, and the cache."""
    weights = sum(
        x.numel() for key, x in model.named_parameters() if x.dim() == 2 and key.startswith(("layers", "head"))
    )
    weight, cache = next(
        (sizes for key, sizes in _BYTES.items() if key in name), (2, 4) if "OpenVINO" in name else (4, 4)
    )
    return weights * weight + 2 * model.config.layers * model.config.width * context * cache


def python_share() -> float:
    """Of `generate`'s time per token in int8, all that is not inside onnxruntime's run call."""
    model, inside, shares = load(bundle(BASE, "int8"), "cpu", threads=THREADS), [0.0], []

    def timed(session: object, binding: object, execute: Callable[..., None] = model.engine.backend._execute) -> None:
        start = time.perf_counter()
        execute(session, binding)
        inside[0] += time.perf_counter() - start

    with mock.patch.object(model.engine.backend, "_execute", timed):
        for _ in range(25):
            tokens = model.stream([1] * 96, 80)
            next(tokens)
            inside[0], start = 0.0, time.perf_counter()
            list(islice(tokens, 64))
            shares.append(1 - inside[0] / (time.perf_counter() - start))
    return statistics.median(shares)


def convolution_cost(model: Decoder) -> float:
    """In int8 around context 128, against the same model without convolutions.

    The machine's drift moves a step by more than this, so the two models take turns token by token.
    """
    if not (FOLDER / "plain").exists():
        random_decoder(model.config.model_copy(update={"conv": "none"})).save(FOLDER / "plain")

    def resting(*arguments: Any) -> Any:
        options = session_options(*arguments)  # Threads that spin after a step would slow the other model's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    paths, ratios = (bundle(BASE, "int8"), bundle(str(FOLDER / "plain"), "int8")), []
    with mock.patch("mdha.runtime.backends.onnx.session_options", resting):
        models = [load(path, "cpu", threads=THREADS) for path in paths]
    for _ in range(15):
        with models[0].sequence() as convolved, models[1].sequence() as plain:
            feeds = [partial(sequence.feed, [1]) for sequence in (convolved, plain)]
            convolved.feed([1] * 64)
            plain.feed([1] * 64)
            ratios += [seconds(feeds[0]) / seconds(feeds[1]) for _ in range(128)]
    return statistics.median(ratios) - 1


def on_cpu(model: Decoder, quick: bool) -> Contenders:
    contenders = {f"mdha {name}": ours(bundle(BASE, name)) for name in ("fp32", "int8", "int4")}
    contenders["PyTorch eager"] = decoding(peers.pytorch(model))
    contenders["stock export"] = decoding(peers.onnxruntime(model))
    if quick:
        return contenders
    with mock.patch.dict(os.environ, MDHA_NATIVE="0"):
        contenders |= {f"mdha {x}, stock kernels": ours(bundle(BASE, x)) for x in ("fp32", "int8", "int4")}
    contenders["mdha fp16, simulated"] = ours(bundle(BASE, "fp16"))
    contenders["torch.compile"] = decoding(peers.pytorch(model, compiled=True))
    return contenders | {"OpenVINO": decoding(peers.openvino(model))}


def on_gpu(model: Decoder) -> Contenders:
    """In fp16. The runtime takes the newest engine, so each variant is built just before it is loaded."""
    path, contenders = bundle(BASE, "fp16"), {}
    for plugin in (False, True) if importlib.util.find_spec("tensorrt") else (False,):
        name = build(path, plugin=plugin).paths[0].name.partition(".")[0]
        (path / "engines" / f"{name}.json").touch()
        for graphs in "10":
            with mock.patch.dict(os.environ, MDHA_CUDA_GRAPHS=graphs):
                contenders[f"mdha {name}" + ", CUDA graphs" * int(graphs)] = ours(path, "tensorrt")
    contenders["mdha cuda"] = ours(path, "cuda")
    contenders["torch.compile"] = decoding(peers.pytorch(model.half(), compiled=True, device="cuda"))
    return contenders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the peers that need no install")
    parser.add_argument("--gpu", action="store_true", help="the GPU back ends instead")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(THREADS)
    model = load_model(BASE).requires_grad_(False)
    if options.gpu:
        try:
            print(describe_gpu(0))
        except BackendError as error:
            parser.exit(2, f"error: {error}\n")
        show(table := Rounds(on_gpu(model), options.rounds).medians())
        save("gpu", table)
        return

    rounds = Rounds({"memory": bandwidth()} | on_cpu(model, options.quick), options.rounds)
    table = rounds.medians()
    print(f"memory: {table.pop('memory')['GB/s']:.1f} GB/s")
    for name, row in table.items():
        for context in CONTEXTS:
            share = rounds.ratio(name, "memory", f"decode {context}", "GB/s") * step_bytes(model, name, context) / 1e9
            row[f"% of limit {context}"] = 100 * share
    show(table)

    def against(name: str, other: str, figure: str, goal: float) -> tuple[str, float, str, float]:
        return f"{name} / {other}, {figure}", rounds.ratio(f"mdha {name}", other, figure), ">=", goal

    goals = [
        against("fp32", "PyTorch eager", "decode 128", 3),
        against("fp32", "stock export", "decode 128", 1.2),
        against("fp32", "stock export", "decode 1024", 1.35),
        against("int8", "stock export", "decode 128", 3),
        ("fp32, % of the memory limit at 128", table["mdha fp32"]["% of limit 128"], ">=", 85),
    ]
    if not options.quick:
        best = max((name for name in table if "mdha" not in name), key=lambda name: table[name]["prefill 1024"])
        goals += [
            against("int8", best, "prefill 1024", 1.3),
            ("% of an int8 step in our Python", 100 * python_share(), "<=", 5),
            ("% that the convolution adds, int8", 100 * convolution_cost(model), "<=", 3),
        ]
    show_goals(goals)
    save("speed", {"table": table, "goals": goals})


if __name__ == "__main__":
    main()
