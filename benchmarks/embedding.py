"""all-MiniLM-L6-v2 on texts of mixed lengths, beside its published int8 ONNX on onnxruntime and on OpenVINO, in turns.

Tokenising counts. The peers get batches that are sorted by length, of whichever size suits each best.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.common import FOLDER, THREADS, Rounds, bundle, save, seconds, show, show_goals
from mdha.runtime import load

_MODEL, _PUBLISHED = "hf:sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int, file: Path | None) -> list[str]:
    """From 3 to 200 words, most of them short, as queries and passages are."""
    from mdha.export.data.corpus import manual

    words, random = (file.read_text() if file else manual("gate")).split(), np.random.default_rng(0)
    sizes = np.exp(random.normal(3.2, 0.9, count)).clip(3, 200).astype(int)
    return [" ".join(words[(at := random.integers(len(words) - size)) : at + size]) for size in sizes]


def peer(run: Callable[[dict[str, np.ndarray]], Any], size: int) -> Embed:
    tokenizer = Tokenizer.from_file(hf_hub_download(_PUBLISHED, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def embed(texts: list[str]) -> np.ndarray:
        encoded, vectors = tokenizer.encode_batch_fast(texts), np.empty((len(texts), 384), np.float32)
        order = np.argsort(list(map(len, encoded)))
        for rows in np.split(order, range(size, len(order), size)):
            for row in rows:
                encoded[row].pad(len(encoded[rows[-1]]))
            inputs = {name: np.array([getattr(encoded[row], field) for row in rows]) for name, field in _INPUTS.items()}
            vectors[rows] = np.einsum("blc,bl->bc", run(inputs)[0], inputs["attention_mask"].astype(np.float32))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def on_onnxruntime(file: str) -> Callable[[dict[str, np.ndarray]], Any]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    return partial(ort.InferenceSession(hf_hub_download(_PUBLISHED, file), options, ["CPUExecutionProvider"]).run, None)


def on_openvino(file: str) -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It would report usage.
    import openvino

    return openvino.Core().compile_model(hf_hub_download(_PUBLISHED, file), "CPU", {"INFERENCE_NUM_THREADS": THREADS})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's own manual")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.environ["RAYON_NUM_THREADS"] = str(THREADS)
    texts, model = mixed_texts(options.texts, options.text), load(bundle(_MODEL, "int8"), "cpu", threads=THREADS)
    exact, embedders = (
        peer(on_onnxruntime("onnx/model.onnx"), 8)(texts),
        {"mdha int8": lambda x: model.run(text=x)["embedding"]},
    )
    runs = {
        "onnxruntime int8": on_onnxruntime("onnx/model_quantized.onnx"),
        "OpenVINO int8": on_openvino("onnx/model_quantized.onnx"),
        "OpenVINO fp32": on_openvino("onnx/model.onnx"),
    }
    for name, run in runs.items():
        embedders[name] = min((peer(run, size) for size in (4, 8, 16)), key=lambda x: seconds(partial(x, texts)))
    timers = {name: lambda x=x: {"texts/s": len(texts) / seconds(partial(x, texts))} for name, x in embedders.items()}
    rounds = Rounds(timers, options.rounds)
    table = {
        name: row | {"1 - cosine": float(1 - (embedders[name](texts) * exact).sum(1).mean())}
        for name, row in rounds.medians().items()
    }
    over = {name: rounds.ratio("mdha int8", name, "texts/s") for name in runs}
    goals = [
        ("over onnxruntime", over["onnxruntime int8"], ">=", 1.5),
        ("over OpenVINO's best", min(over["OpenVINO int8"], over["OpenVINO fp32"]), ">=", 1.1),
        ("1 - mean cosine to fp32", table["mdha int8"]["1 - cosine"], "<=", 0.005),
    ]
    show(table)
    show_goals(goals)
    save("embedding", {"table": table, "goals": goals})


if __name__ == "__main__":
    main()
