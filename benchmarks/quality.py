"""Quality and size of real models at the default settings, and speculative decoding."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import (
    DISTILGPT2,
    SMOLLM2,
    THREADS,
    Figures,
    Rounds,
    bundle,
    save,
    show,
    show_goals,
    weight_bytes,
)
from mdha._files import read_text
from mdha.models import Decoder, load_model
from mdha.runtime import Model, load
from mdha.runtime.engine.speculation import Drafter

_WINDOWS, _LENGTH = 8, 512
_PRECISIONS = {"cpu": ("int8", "int4"), "tensorrt": ("fp16", "fp8", "int8", "int4")}
_MOST_KL = {"int8": 0.01, "int4": 0.1}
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


def round_as_q4_0(model: Decoder) -> int:
    """Rounds the matrices in place as llama.cpp's Q4_0 does, with the tied table in Q8_0. Returns their bytes."""
    table, total = model.embedding.weight, 0
    for weight in [table, *(module.weight for module in model.modules() if isinstance(module, torch.nn.Linear))]:
        groups, wide = weight.unflatten(1, (-1, 32)), weight is table
        peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        steps = peaks.abs() / 127 if wide else peaks / -8
        ratios = (groups / steps).nan_to_num()
        codes = ratios.round() if wide else (ratios + 0.5).floor().clamp(max=7)
        weight.copy_((codes * steps.half().float()).flatten(1))
        total += steps.numel() * (34 if wide else 18)
    return total


def compare(source: str, target: str, text: str) -> dict[str, Figures]:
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

    table, folder = {}, None if target == "cpu" else f"{source.rpartition('/')[2]}-{target}"
    for precision in _PRECISIONS[target]:
        path = bundle(source, precision, folder, ["--target", target])
        with load(path, "cpu", threads=THREADS) as model:
            table[precision] = quality(model.logits) | {"weights MB": weight_bytes(path) / 1e6}
    size = round_as_q4_0(reference)
    return table | {"Q4_0": quality(lambda window: reference(window[None])[0]) | {"weights MB": size / 1e6}}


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
    parser.add_argument("--target", choices=list(_PRECISIONS), default="cpu")
    options = parser.parse_args()
    text, on_cpu = read_text(options.text), options.target == "cpu"
    tables = {source: compare(source, options.target, text) for source in (DISTILGPT2, SMOLLM2)}
    tables |= {"speculation": {"int8": speculation("int8")}} if on_cpu else {}
    for name, table in tables.items():
        print(name)
        show(table)
    save(f"quality-{options.target}", tables)
    if on_cpu:
        goals = [(f"distilgpt2 {x} KL", tables[DISTILGPT2][x]["KL"], "<=", most) for x, most in _MOST_KL.items()]
        ours, q4_0 = tables[SMOLLM2]["int4"], tables[SMOLLM2]["Q4_0"]
        for what, most in (("KL", 0.65), ("weights MB", 1.1)):
            goals.append((f"SmolLM2 int4 {what} over Q4_0's", ours[what] / q4_0[what], "<=", most))
        for task, ratio in tables["speculation"]["int8"].items():
            goals.append((f"speculation, {task}", ratio, ">=", 1.5 if task == "copy" else 0.97))
        show_goals(goals)


if __name__ == "__main__":
    main()
