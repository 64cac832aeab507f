"""Every causal family of the installed transformers, shrunk: from a saved folder to cached decoding.

The oracle is the family's own full pass. Results are kept in build/bench/census.json, so that named families can be run
again. docs/models.md is taken from build/bench/census.md.
"""

import argparse
import gc
import json
import multiprocessing
import re
import tempfile
import textwrap
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.common import FOLDER, show_goals
from benchmarks.shrinking import shrunk
from mdha import InputError, ParityError
from mdha.errors import brief
from mdha.export import export
from mdha.runtime import load

_LENGTH, _CHUNKS, _TOLERANCE = 48, (1, 7, 1, 1, 13, 2, 1, 1, 16, 1), 1e-3
_RESULTS = FOLDER / "census.json"


def _decoding_error(module: Any, path: Path) -> tuple[float, bool]:
    """Relative to the largest logit, and whether it ran on the tuned kernels."""
    with load(path, "cpu", threads=1) as model, model.sequence() as sequence, torch.no_grad():
        ends = [end for end in np.cumsum(_CHUNKS) if end <= model.engine.manifest.limits.max_length]
        ids = torch.randint(3, 100, [ends[-1]], generator=torch.Generator().manual_seed(0))
        expected = module(ids[None], use_cache=False).logits[0, np.subtract(ends, 1)].numpy()
        found = np.stack([sequence.feed(ids[sequence.length : end].tolist()) for end in ends])
        allowed = expected > -1e4
        return float(
            np.abs(found - expected)[allowed].max() / np.abs(expected[allowed]).max()
        ), model.engine.backend.packed


def survey(family: str) -> tuple[str, dict[str, Any]]:
    try:
        module = shrunk(family)
    except Exception as error:  # transformers' own, on a config that does not fit the family
        return family, {"outcome": "not shrunk", "cause": brief(error)}
    layers = [x for name, x in module.named_modules() if not re.search("vision|visual|audio|whisper", name)]
    found, start = {"convolutions": any(isinstance(x, torch.nn.Conv1d) for x in layers)}, time.process_time()
    with tempfile.TemporaryDirectory() as work:
        try:
            module.save_pretrained(Path(work, "folder"))
            export(Path(work, "folder"), Path(work, "bundle"), max_length=_LENGTH, max_batch=4)
            error, tuned = _decoding_error(module, Path(work, "bundle"))
            found |= {"outcome": "decodes" if error <= _TOLERANCE else "wrong", "error": error, "tuned": tuned}
        except (InputError, ParityError) as error:
            found |= {"outcome": "refused" if isinstance(error, InputError) else "failed the gate", "cause": str(error)}
        except Exception as error:
            found |= {"outcome": "crashed", "cause": f"{type(error).__name__}: {brief(error)}"}
    return family, found | {"seconds": round(time.process_time() - start, 1)}


def table(results: dict[str, dict[str, Any]]) -> str:
    def names(convolutions: bool) -> str:
        chosen = [
            (name, x) for name, x in results.items() if x["outcome"] == "decodes" and x["convolutions"] == convolutions
        ]
        return textwrap.fill(
            ", ".join(f"`{name}`{'' if x['tuned'] else '*'}" for name, x in chosen), 120, break_on_hyphens=False
        )

    def cause(text: str) -> str:
        text = re.sub(r"^cannot derive a cache: .*?\(\S+:\d+: .*?\) (?=[a-z]+s\b)", "It ", text)
        return re.sub(r"\S*/", "", text).partition(";")[0].replace("|", "\\|")

    rest = [
        f"| `{name}` | {x['outcome']} | {cause(x.get('cause', ''))} |"
        for name, x in results.items()
        if x["outcome"] != "decodes"
    ]
    return "\n".join(
        [
            f"With convolutions:\n\n{names(True)}\n\nWithout:\n\n{names(False)}\n",
            "| Family | | Cause |",
            "|---|---|---|",
            *rest,
            "",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="default: all")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    gc.set_threshold(50_000, 20, 100)
    results = json.loads(_RESULTS.read_text()) if options.families and _RESULTS.exists() else {}
    with multiprocessing.get_context("fork").Pool(options.processes, maxtasksperchild=25) as pool:
        for family, found in pool.imap_unordered(survey, options.families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            print(family, *found.values(), flush=True)
            results = dict(sorted((results | {family: found}).items()))
            _RESULTS.write_text(json.dumps(results, indent=1))
    (FOLDER / "census.md").write_text(table(results))
    goals = [("wrong or crashed", float(sum(x["outcome"] in ("wrong", "crashed") for x in results.values())), "<=", 0)]
    for name, wanted in (("with convolutions", True), ("without", False)):
        outcomes = [x["outcome"] == "decodes" for x in results.values() if x.get("convolutions") == wanted]
        goals += [(f"% that decode, of {len(outcomes)} {name}", 100 * np.mean(outcomes), ">=", 90)] if outcomes else []
    show_goals(goals)


if __name__ == "__main__":
    main()
