"""Speed beside quality for real models at the default settings, and speculative decoding."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import DISTILGPT2, SMOLLM2, THREADS, Figures, Rounds, bundle, ours, save, show, show_goals
from mdha._files import read_text
from mdha.models import load_model
from mdha.runtime import Model, load
from mdha.runtime.engine.speculation import Drafter

_WINDOWS, _LENGTH = 8, 512
_PASSAGE = (
    "The harbour office opens at seven in the morning and closes when the last ferry has been tied up. "
    "Captains report their cargo to the clerk, who writes it in a large green book and hands them a numbered "
    "token. Without a token no boat may use the crane, buy fuel, or stay at the quay for more than one night. "
    "In winter the office also keeps a list of the boats that are out, so that nobody is forgotten in a storm."
)
_TASKS = {
    "copy": f"Repeat this text exactly, word for word:\n\n{_PASSAGE}",
    "story": "Write a story about a robot who learns to paint.",
}


def bundle_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.iterdir() if file.is_file())


def round_as_q4_0(model: torch.nn.Module) -> int:
    """Rounds the matrices in place as llama.cpp's Q4_0 does, with a tied table in Q8_0. Returns their bytes."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    total = 0
    for weight in {module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)}:
        groups, wide = weight.unflatten(1, (-1, 32)), weight in tables
        peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        steps = peaks.abs() / 127 if wide else peaks / -8
        ratios = (groups / steps).nan_to_num()
        codes = ratios.round() if wide else (ratios + 0.5).floor().clamp(max=7)
        weight.copy_((codes * steps.half().float()).flatten(1))
        total += steps.numel() * (34 if wide else 18)
    return total


def compare(source: str, precisions: list[str], text: str) -> dict[str, Figures]:
    """KL over the whole vocabulary, from the PyTorch model to the cpu back end. Weights are as the bundle has them."""
    reference = load_model(source).requires_grad_(False)
    tokens = torch.tensor(reference.tokenizer.encode(text[: 16 * _WINDOWS * _LENGTH]).ids)
    windows = tokens.unfold(0, _LENGTH, _LENGTH)[:_WINDOWS]
    expected = [reference(window[None])[0].log_softmax(1) for window in windows]

    def quality(logits: Callable[[torch.Tensor], Any]) -> Figures:
        pairs = [(p, torch.as_tensor(logits(x)).log_softmax(1)) for p, x in zip(expected, windows, strict=True)]
        return {
            "KL": torch.cat([(p.exp() * (p - q)).sum(1) for p, q in pairs]).mean().item(),
            "top-1 %": 100 * torch.cat([p.argmax(1) == q.argmax(1) for p, q in pairs]).float().mean().item(),
        }

    paths = {precision: bundle(source, precision) for precision in precisions}
    for precision in ("fp8", "int8", "int4"):
        name = f"{source.rpartition('/')[2]}-tensorrt"
        paths[f"{precision} for tensorrt"] = bundle(source, precision, name, ["--target", "tensorrt"])
    table = {}
    for name, path in paths.items():
        with load(path, "cpu", threads=THREADS) as model:
            table[name] = quality(model.logits) | {
                "size": bundle_bytes(path) / bundle_bytes(bundle(source)),
                "weights MB": (path / "model.onnx.data").stat().st_size / 1e6,
            }
    size = round_as_q4_0(reference)
    table["Q4_0"] = quality(lambda window: reference(window[None])[0]) | {"weights MB": size / 1e6}
    timed = {
        name: ours(bundle(source, name), contexts=[128]) for name in precisions if name in ("fp32", "int8", "int4")
    }
    for name, figures in Rounds(timed, 5).medians().items():
        table[name] |= figures
    return table


def speculation(precision: str) -> dict[str, float]:
    """Decode speed with drafts over that without."""
    models = {flag: load(bundle(SMOLLM2, precision), "cpu", threads=THREADS, speculate=flag) for flag in (False, True)}
    outputs: dict[str, set[str]] = {task: set() for task in _TASKS}

    def contender(model: Model) -> Callable[[], Figures]:
        def measure() -> Figures:
            figures = {}
            for task, text in _TASKS.items():
                pieces = model.stream(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", 128)
                first, start = next(pieces), time.perf_counter()
                outputs[task].add(first + "".join(pieces))
                figures[task] = 1 / (time.perf_counter() - start)
            return figures

        return measure

    def wrong(
        self: Drafter, tokens: list[int], most: int, draft: Callable[..., list[int]] = Drafter.draft
    ) -> list[int]:
        return [token + 1 for token in draft(self, tokens, most)]

    contenders = {"plain": contender(models[False]), "drafts": contender(models[True])}
    contenders["wrong"] = mock.patch.object(Drafter, "draft", wrong)(contenders["drafts"])
    rounds = Rounds(contenders, 7)
    if any(len(texts) > 1 for texts in outputs.values()):
        raise SystemExit(f"speculation changed the output: {outputs}")
    ratios = {task: rounds.ratio("drafts", "plain", task) for task in _TASKS}
    return ratios | {"copy, every draft wrong": rounds.ratio("wrong", "plain", "copy")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="English text to measure on, which calibration has not seen")
    text = read_text(parser.parse_args().text)
    tables = {
        "distilgpt2": compare(DISTILGPT2, ["fp32", "fp16", "bf16", "fp8", "int8", "int4"], text),
        "SmolLM2": compare(SMOLLM2, ["fp32", "int8", "int4"], text),
        "speculation": {precision: speculation(precision) for precision in ("fp32", "int8")},
    }
    for name, table in tables.items():
        print(name)
        show(table)
    bounds = [("int8", "KL", 0.01), ("int8", "size", 0.33), ("int4", "KL", 0.1), ("int4", "size", 0.27)]
    goals = [(f"distilgpt2 {name} {what}", tables["distilgpt2"][name][what], "<=", most) for name, what, most in bounds]
    ours_int4, q4_0 = tables["SmolLM2"]["int4"], tables["SmolLM2"]["Q4_0"]
    for what, most in (("KL", 0.65), ("weights MB", 1.1)):
        goals.append((f"SmolLM2 int4 {what} over Q4_0's", ours_int4[what] / q4_0[what], "<=", most))
    for name, ratios in tables["speculation"].items():
        goals += [
            (f"speculation, {name}, {task}", x, ">=", 1.5 if task == "copy" else 0.97) for task, x in ratios.items()
        ]
    show_goals(goals)
    save("quality", tables)


if __name__ == "__main__":
    main()
