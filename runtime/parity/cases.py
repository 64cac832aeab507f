"""The recorded cases: what to feed, and what came out."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..bundle.files import Bundle, open_bundle
from ..bundle.manifest import Manifest
from ..inputs.arrays import checked
from ..inputs.sources import Features, Source

FILES = ("cases.json", "cases.npz")


@dataclass
class Results:
    """What one run of a case gave, in a form small enough to keep."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    traces: dict[str, np.ndarray] = field(default_factory=dict)
    """Sketches of each stage and state tensor, in the order in which the model computes them."""


@dataclass
class Row:
    """One teacher-forced sequence."""

    tokens: list[int]
    """With one more at the end, which is only predicted."""
    chunks: list[int]
    """How many tokens each step feeds. At 0 the row idles."""
    scored: list[int]
    """The positions whose logits are kept."""
    traced: list[int]
    """The positions whose stages and K/V are kept."""
    source: Source | None = None

    def steps_at(self, positions: list[int]) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.chunks), positions, side="right")


@dataclass
class Case:
    name: str
    rows: list[Row] = field(default_factory=list)
    """For models that decode."""
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    """For stateless models."""
    expected: dict[str, Results] = field(default_factory=dict)
    """From the "source" model and, below fp32, from the "canonical" graph too."""
    excused: frozenset[str] = frozenset()
    """State that a source given to `verify` does not have. Any other that lacks a reference fails the check."""
    private: bool = False
    """It is checked at export, and left out of the bundle."""


def shares_done(cases: list[Case]) -> list[float]:
    """Before each case, the share of all their work that is done. A step's read of the weights costs some tokens."""
    work = np.array([1 + sum(len(x.tokens) + 8 * len(x.chunks) / len(case.rows) for x in case.rows) for case in cases])
    return list((work.cumsum() - work) / work.sum())


def array_cases(arrays: dict[str, np.ndarray], manifest: Manifest) -> list[Case]:
    """The user's arrays, in batches that the bundle takes."""
    specs, size = manifest.graphs["model"].inputs, manifest.limits.max_batch
    batched = {x.name: x.shape.index("batch") for x in specs if "batch" in x.shape and x.name in arrays}
    batched = {name: axis for name, axis in batched.items() if axis < arrays[name].ndim}
    rows = max((arrays[name].shape[axis] for name, axis in batched.items()), default=1)
    cases: list[Case] = []
    for start in range(0, max(rows, 1), size):
        parts = {name: np.split(arrays[name], [start, start + size], axis)[1] for name, axis in batched.items()}
        cases.append(Case(f"input {len(cases) + 1}", inputs=checked(manifest, arrays | parts)))
    return cases


def save_cases(folder: Path, cases: list[Case]) -> None:
    """A row names its features by a number, as many share them."""
    plans, arrays, features = [], dict[str, np.ndarray](), dict[Features, int]()

    def stored(row: Row) -> dict[str, object]:
        if not isinstance(row.source, Features):
            return vars(row)
        number = features.setdefault(row.source, len(features))
        arrays.update({f"features/{number}/{name}": array for name, array in row.source.arrays.items()})
        return vars(row) | {"source": number}

    for index, case in enumerate(case for case in cases if not case.private):
        arrays |= {f"{index}/inputs/{name}": array for name, array in case.inputs.items()}
        sizes = {}
        for origin, results in case.expected.items():
            arrays |= {f"{index}/{origin}/{name}": array for name, array in results.arrays.items()}
            sizes[origin] = {name: len(trace) for name, trace in results.traces.items()}
            if results.traces:
                arrays[f"{index}/traces/{origin}"] = np.concatenate(list(results.traces.values()))
        plans.append({"name": case.name, "rows": list(map(stored, case.rows)), "traces": sizes})
    (folder / FILES[0]).write_text(json.dumps(plans, separators=(",", ":")), "utf-8")
    np.savez_compressed(folder / FILES[1], allow_pickle=False, **arrays)


def load_cases(bundle: Bundle | Path) -> list[Case]:
    bundle = bundle if isinstance(bundle, Bundle) else open_bundle(bundle)
    groups: dict[str, dict[str, np.ndarray]] = {}
    with np.load(io.BytesIO(bundle.read(FILES[1])), allow_pickle=False) as archive:
        for key in archive.files:
            index, group, name = key.split("/", 2)
            groups.setdefault(f"{index}/{group}", {})[name] = archive[key]
    cases, features = [], {name: Features(x) for name, x in groups.items() if name.startswith("features/")}
    for number, plan in enumerate(json.loads(bundle.read(FILES[0]))):
        case = Case(plan["name"], [Row(**row) for row in plan["rows"]], groups.get(f"{number}/inputs", {}))
        for row in (row for row in case.rows if isinstance(row.source, int)):
            row.source = features[f"features/{row.source}"]
        for origin, sizes in plan["traces"].items():
            results = case.expected[origin] = Results(groups[f"{number}/{origin}"])
            if sizes:
                parts = np.split(groups[f"{number}/traces"][origin], np.cumsum(list(sizes.values()))[:-1])
                results.traces = dict(zip(sizes, parts, strict=True))
        cases.append(case)
    return cases
