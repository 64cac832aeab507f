"""`primer-base` in int8: the memory limit, packed steps, slots that stay put, and a model derived from plain code."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import BASE, THREADS, Figures, Rounds, bandwidth, bundle, ours, save, seconds, show, show_goals
from mdha.models.config import PRESETS
from mdha.runtime import Model, load

CONFIG = PRESETS["primer-base"]
WIDTH, LONG = CONFIG.width, 1900


class Block(nn.Module):
    """As in nanoGPT, with a convolution after each of Q, K and V."""

    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dconv = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 3, padding=2, groups=WIDTH) for _ in "qkv")
        self.c_fc, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            conv(y.mT)[..., :length].mT.reshape(batch, length, CONFIG.heads, -1).transpose(1, 2)
            for conv, y in zip(self.dconv, self.c_attn(self.ln_1(x)).split(width, dim=2), strict=True)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.down(F.relu(self.c_fc(self.ln_2(x))) ** 2)


class Plain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(CONFIG.vocab_size, WIDTH), nn.Embedding(CONFIG.max_length, WIDTH)
        self.h = nn.Sequential(*(Block() for _ in range(CONFIG.layers)))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CONFIG.vocab_size)

    def forward(self, idx: Tensor) -> Tensor:
        return self.lm_head(self.ln_f(self.h(self.wte(idx) + self.wpe(torch.arange(idx.shape[1])))))


def plain() -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(0)
    return Plain(), {"idx": torch.zeros(1, 8, dtype=torch.long)}


def packing(model: Model) -> Callable[[], Figures]:
    ids = np.random.default_rng(0).integers(CONFIG.vocab_size, size=128)
    prompts = {"16 prompts of 8": ids.reshape(16, 8).tolist(), "one of 128": [ids.tolist()]}
    return lambda: {name: seconds(partial(model.generate_batch, given, 1)) for name, given in prompts.items()}


def neighbours(model: Model) -> Callable[[], Figures]:
    """The sequence in the lower slot ends, and the one above it goes on."""
    parent = model.sequence()
    parent.feed([1] * LONG)

    def measure() -> Figures:
        with parent.fork() as first, parent.fork() as second:
            usual = statistics.median(seconds(partial(second.feed, [1])) for _ in range(9))
            return {"usual step": usual, "after an end": seconds(lambda: (first.close(), second.feed([1])))}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    path = bundle(BASE, "int8")
    derived = bundle("benchmarks.steps:plain", "int8", flags=["--task", "generate"])
    model = load(path, "cpu", threads=THREADS)
    contenders = {"memory": bandwidth(), "our class": ours(path), "plain module": ours(derived)}
    rounds = Rounds(contenders | {"packing": packing(model), "slots": neighbours(model)}, parser.parse_args().rounds)
    show(table := rounds.medians())
    # Each matrix but the lookup tables, with a half-precision scale for each 64 weights, and the fp16 KV cache.
    read = (12 * CONFIG.layers * WIDTH + CONFIG.vocab_size) * WIDTH * (1 + 2 / 64) + 4 * CONFIG.layers * WIDTH * 128
    goals = [
        (
            "% of the memory limit at 128",
            rounds.ratio("our class", "memory", "decode 128", "GB/s") * read / 1e7,
            ">=",
            85,
        ),
        ("plain module / our class, decode 1024", rounds.ratio("plain module", "our class", "decode 1024"), ">=", 0.9),
        (
            "16 prompts of 8 / one of 128",
            rounds.ratio("packing", "packing", "16 prompts of 8", "one of 128"),
            "<=",
            1.4,
        ),
        (
            "the step after an end / a usual one",
            rounds.ratio("slots", "slots", "after an end", "usual step"),
            "<=",
            1.5,
        ),
    ]
    show_goals(goals)
    save("steps", {"table": table, "goals": goals})


if __name__ == "__main__":
    main()
