"""Single-site variants of one sequence: `score` against one `logits` call each."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from benchmarks.common import BASE, THREADS, Figures, Rounds, bundle, save, show, show_goals
from mdha.runtime import load

LENGTH, VARIANTS, GOAL = 200, 50, 1.6


def variants(vocab_size: int) -> list[list[int]]:
    """Their sites are spread evenly over the sequence, and come in no order."""
    random = np.random.default_rng(0)
    sequences = np.tile(random.integers(vocab_size, size=LENGTH), (VARIANTS, 1))
    sites = range(VARIANTS), random.permutation((np.arange(VARIANTS) + 0.5) * LENGTH / VARIANTS).astype(int)
    sequences[sites] = (sequences[sites] + random.integers(1, vocab_size, VARIANTS)) % vocab_size
    return sequences.tolist()


def rate(work: Callable[[], object]) -> Callable[[], Figures]:
    def measure() -> Figures:
        began = time.perf_counter()
        work()
        return {"variants/s": VARIANTS / (time.perf_counter() - began)}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=BASE)
    parser.add_argument("--precision", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, table, goals = parser.parse_args(), {}, []
    for precision in arguments.precision:
        with load(bundle(arguments.source, precision), "cpu", threads=THREADS) as model:
            sequences, worst = variants(model.engine.vocabulary.size), 0.0
            for ids, scores in zip(sequences, model.score(sequences), strict=True):
                logits = model.logits(ids)[:-1].astype(np.float64)
                logits -= logits.max(-1, keepdims=True)
                wanted = logits[range(LENGTH - 1), ids[1:]] - np.log(np.exp(logits).sum(-1))
                worst = max(worst, float(np.abs(scores - wanted).max()))
            contenders = {
                "score": rate(lambda: model.score(sequences)),  # noqa: B023
                "logits": rate(lambda: [len(model.logits(ids)) for ids in sequences]),  # noqa: B023
            }
            rounds = Rounds(contenders, arguments.rounds)
        table |= {f"{precision} {name}": figures for name, figures in rounds.medians().items()}
        goals.append((f"{precision}: score over logits", rounds.ratio("score", "logits", "variants/s"), ">=", GOAL))
        goals.append((f"{precision}: largest difference", worst, "<=", 1e-4))
    show(table)
    show_goals(goals)
    save("scoring", {"rates": table, "goals": goals})


if __name__ == "__main__":
    main()
