"""The manual's decode loop on a folder of `mdha lower`, beside the cpu back end on onnxruntime's kernels."""

import argparse
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import FOLDER, SMOLLM2, THREADS, Rounds, bundle, decoding, ours, save, show, show_goals
from mdha.runtime.handoff.folder import lower

CONTEXT = 128


def manual() -> dict[str, Any]:
    """What the first Python example of docs/handoff.md defines."""
    page, names = Path(__file__).parents[1] / "docs" / "handoff.md", dict[str, Any]()
    exec(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)[0], names)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", help="a decoder of 32,000 ids or more [SmolLM2 in int8]")
    parser.add_argument("--rounds", type=int, default=5)
    options, loop = parser.parse_args(), manual()
    path, os.environ["MDHA_NATIVE"] = options.bundle or bundle(SMOLLM2, "int8"), "0"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as work:
        lower(path, "onnxruntime", folder := Path(work, "lowered"))
        model = loop["Model"](folder, THREADS)
        contenders = {
            "MDHA_NATIVE=0": ours(path, contexts=[CONTEXT]),
            "the folder alone": decoding(lambda: loop["Sequence"](model).feed, [CONTEXT]),
        }
        rounds = Rounds(contenders, options.rounds)
    show(table := rounds.medians())
    goals = [("a token's time, the folder / MDHA_NATIVE=0", rounds.ratio(*contenders, f"decode {CONTEXT}"), "<=", 1.2)]
    show_goals(goals)
    save("handoff", {"table": table, "goals": goals})


if __name__ == "__main__":
    main()
