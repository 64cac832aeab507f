"""A mixture of 4 in 32 experts beside a dense model of its active size, in int8 and in turns."""

import numpy as np

from benchmarks.common import FOLDER, THREADS, Rounds, bundle, decoding, save, show, show_goals
from benchmarks.shapes import source_of
from mdha.runtime import Model, load


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)

    def contender(model: Model):
        def start():
            feed, size = model.sequence().feed, model.engine.manifest.vocab_size
            return lambda ids: feed(np.mod(ids, size))

        return decoding(start, (128,), 120)

    paths = {name: bundle(source_of(name), "int8", flags=["--max-length", "256"]) for name in ("mixture", "dense")}
    rounds = Rounds({name: contender(load(path, "cpu", threads=THREADS)) for name, path in paths.items()}, 5)
    goals = [("decode, over the dense model", rounds.ratio("mixture", "dense", "decode 128"), ">=", 0.8)]
    show(rounds.medians())
    show_goals(goals)
    save("experts", {"table": rounds.medians(), "goals": goals})


if __name__ == "__main__":
    main()
