"""The one comparer: results against a reference, as numbers beside tolerances."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..backends.base import Backend
from ..bundle.manifest import StageSpec, StateSpec
from .cases import Case, Results
from .metrics import divergence, shifts, sketch_errors, tensor_error
from .recorder import trace_steps
from .report import ON_GIVEN_ROUTES, Departure, Measurement, Report
from .routes import takes_routes
from .tolerances import Tolerances

_METRICS = {"replace": "conv state", "append": "K/V", "constant": "K/V", "recur": "recurrent state"}
_STAGE_OF_ROLE = {"conv": "convolution", "recurrent": "recurrence"} | dict.fromkeys(
    ("cross_key", "cross_value"), "cross-attention"
)


class Comparison:
    """One back end's results for some cases."""

    def __init__(self, backend: Backend, cases: list[Case], results: list[Results], limits: Tolerances) -> None:
        self._name, self._simulated, self._limits = backend.name, backend.simulated, limits
        self._runs = list(zip(cases, results, strict=True))
        manifest = self._manifest = backend.manifest
        self._state = {spec.name: spec for spec in manifest.state if spec.name not in cases[0].excused}
        traces = [case.expected["source"].traces for case in cases]
        declared: dict[str, StateSpec | StageSpec] = {x.name: x for x in manifest.stages} | self._state
        self._declared = {name: declared[name] for name in (*traces[0], *self._state) if name in declared}
        """In the order in which the model computes them."""
        self._typical = {
            name: float(np.median(np.concatenate([found[name][:, -1] for found in traces])))
            for name in self._declared
            if all(name in found for found in traces)
        }
        sketches = [case.expected["source"].arrays["sketch"] for case in cases if case.rows]
        self._logits = float(np.median(np.concatenate(sketches)[:, -1])) if sketches else 0.0
        lowering = limits.activations if backend.quantises_activations else limits.lowering
        self._bounds = {"source": (limits.error, limits.state), "canonical": (lowering, lowering)}
        self._given_routes = takes_routes(manifest)
        self._own_routes = bool(manifest.routes) and not self._given_routes
        if self._given_routes:
            self._name += ON_GIVEN_ROUTES
            del self._bounds["canonical"]

    @np.errstate(all="ignore")
    def add_to(self, report: Report) -> None:
        report.measurements += self._errors()
        if not self._given_routes:
            report.backends[self._name] = "simulated" if self._simulated else "run"
            report.measurements += [*self._quality(), *self._integers()]
        report.departure = report.departure or self.departure()
        layers: dict[int, float] = {}
        for case, actual in self._runs:
            for name, errors in self._trace_errors(case.expected["source"], actual):
                if (layer := self._declared[name].layer) is not None:
                    layers[layer] = float(np.max([layers.get(layer, 0.0), errors.max()]))
        report.by_layer[self._name] = [layers[layer] for layer in sorted(layers)]
        case, actual = max(self._runs, key=lambda run: len(run[0].rows[0].chunks) if run[0].rows else 0)
        if case.rows:
            errors, steps = _output_errors(case, "source", actual, self._logits), _logit_steps(case)
            report.by_step[self._name] = [float(errors[steps == step].max()) for step in np.unique(steps)]

    @np.errstate(all="ignore")
    def add_repeats_to(self, report: Report, runs: list[tuple[Case, Results]]) -> None:
        """Other runs of the same sequences. They are held to the same bounds, and count towards no mean."""
        repeats = copy.copy(self)
        repeats._runs = runs
        report.measurements += repeats._errors()
        report.departure = report.departure or repeats.departure()

    def _trace_errors(self, expected: Results, actual: Results) -> Iterator[tuple[str, np.ndarray]]:
        """Only some back ends show their stages. State that either side lacks is an infinite error."""
        for name in self._declared:
            theirs, ours = expected.traces.get(name), actual.traces.get(name)
            if theirs is not None and ours is not None and theirs.shape == ours.shape and name in self._typical:
                yield name, sketch_errors(theirs, ours, self._typical[name])
            elif name in self._state:
                yield name, np.full(1, math.inf)

    def _errors(self) -> Iterator[Measurement]:
        return self._median_errors() if self._own_routes else self._worst_errors()

    def _median_errors(self) -> Iterator[Measurement]:
        """Over all cases: of the logits, and of the worst state tensor."""
        for origin, (error, state) in self._bounds.items():
            logits, traces = list[np.ndarray](), defaultdict[str, list[np.ndarray]](list)
            for case, actual in (run for run in self._runs if origin in run[0].expected):
                logits.append(_output_errors(case, origin, actual, self._logits))
                for name, errors in self._trace_errors(case.expected[origin], actual):
                    traces[name] += [errors] * (name in self._state)
            for metric, groups, bound in (("logits", [logits], error), ("state", traces.values(), state)):
                if medians := [np.median(np.concatenate(parts)) for parts in groups if parts]:
                    yield Measurement(self._name, origin, "all", f"median {metric}", float(np.max(medians)), bound)

    def _worst_errors(self) -> Iterator[Measurement]:
        for origin, (error, state) in self._bounds.items():
            for case, actual in self._runs:
                if (expected := case.expected.get(origin)) is None:
                    continue
                found = {
                    "logits" if case.rows else "outputs": (_output_errors(case, origin, actual, self._logits), error)
                }
                traces = dict(self._trace_errors(expected, actual))
                for metric in dict.fromkeys(_METRICS.values()):
                    if errors := [traces[name] for name, x in self._state.items() if _METRICS[x.update] == metric]:
                        found[metric] = (np.concatenate(errors), state)
                for metric, (values, tolerance) in found.items():
                    yield Measurement(self._name, origin, case.name, metric, float(values.max()), tolerance)

    def _quality(self) -> Iterator[Measurement]:
        """Over all positions of all cases, since a mean over a few tokens is noise."""
        pairs = [(case.expected["source"].arrays, actual.arrays) for case, actual in self._runs]
        if "logprobs" not in pairs[0][0]:
            return

        def joined(name: str, side: int) -> np.ndarray:
            return np.concatenate([pair[side][name] for pair in pairs]).astype(float)

        theirs = joined("logprobs", 0)
        change = joined("logprobs", 1) - theirs
        kl = divergence(joined("weights", 0), change)
        tied = theirs >= theirs[:, :1] - self._limits.tie
        agrees = ((joined("ids", 0) == joined("best", 1)[:, None]) & tied).any(1)
        found = {
            "KL": (kl.mean(), self._limits.kl),
            "top-1": (agrees.mean(), self._limits.top1),
        }
        if "next" in pairs[0][0]:
            rise = np.expm1((joined("next", 0) - joined("next", 1)).mean())
            found["perplexity"] = (rise, self._limits.perplexity)
        for metric, (value, tolerance) in found.items():
            yield Measurement(self._name, "source", "all", metric, float(value), tolerance)

    def _integers(self) -> Iterator[Measurement]:
        """The share of each integer or boolean output that differs, over all cases. `top1` bounds it, as a near tie
        may flip an argmax. Where that is below 1, one may always differ, and 8 and 16 bits are amounts, as of pixels.
        """
        exact, found = self._limits.top1 >= 1, defaultdict[str, list[np.ndarray]](list)
        for case, actual in self._runs:
            for name, theirs in case.expected["source"].arrays.items():
                ours = actual.arrays.get(name)
                if name.startswith("output:") and _is_whole(theirs) and ours is not None and ours.shape == theirs.shape:
                    differs = theirs != ours
                    if not exact and theirs.dtype != bool and theirs.itemsize <= 2:
                        amounts = theirs.astype(float)
                        differs = np.abs(amounts - ours) > self._limits.error * np.abs(amounts).max(initial=0)
                    found[name.removeprefix("output:")].append(differs)
        for name, parts in found.items():
            count = max(1, sum(map(len, parts)))
            share, bound = sum(map(np.count_nonzero, parts)) / count, max(1 - self._limits.top1, (not exact) / count)
            yield Measurement(self._name, "source", "all", f"differing share of {name}", float(share), bound)

    @np.errstate(all="ignore")
    def departure(self) -> Departure | None:
        """In the first failing case: the earliest step, and in it the first tensor that is computed."""
        failed = next((found for found in self._errors() if not found.passed), None)
        if failed is None or self._own_routes:
            return None
        case, actual = next(run for run in self._runs if run[0].name == failed.case)
        expected, (error, state) = case.expected[failed.reference], self._bounds[failed.reference]
        compared = dict(self._trace_errors(expected, actual))
        updates = {name: spec.update for name, spec in self._state.items()}
        candidates = [(name, x, trace_steps(case, updates.get(name), len(x)), state) for name, x in compared.items()]
        errors, output = (
            _output_errors(case, failed.reference, actual, self._logits),
            "logits" if case.rows else "outputs",
        )
        candidates.append((output, errors, _logit_steps(case) if case.rows else np.zeros(len(errors), int), error))
        found = [
            (int(steps[: len(bad)][bad].min()), order, name, float(errors[bad].max()))
            for order, (name, errors, steps, bound) in enumerate(candidates)
            if (bad := ~(errors <= bound)).any()
        ]
        # K/V are read after the last step, so they blame the step that wrote a row for later damage to it.
        staged = [item for item in found if item[2] != output and updates.get(item[2]) not in ("append", "constant")]
        has_stages = bool(compared.keys() - updates.keys())
        step, _, name, worst = min(staged if staged and has_stages else found)
        if (spec := self._declared.get(name)) is not None:
            stage = spec.stage if isinstance(spec, StageSpec) else _STAGE_OF_ROLE.get(spec.role, "attention")
            return Departure(self._name, case.name, step, spec.layer, stage, name, worst, spec.module)
        # The head is to blame only if all that comes before it was compared with the same reference.
        whole = has_stages and not (self._manifest.reference.logits_only and failed.reference == "source")
        return Departure(self._name, case.name, step, None, "head" if whole and case.rows else "output", name, worst)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def _logit_steps(case: Case) -> np.ndarray:
    return np.concatenate([row.steps_at(row.scored) for row in case.rows])


def _output_errors(case: Case, origin: str, actual: Results, typical: float) -> np.ndarray:
    """Per position for logits, and per tensor for a stateless model's outputs."""
    theirs, ours = case.expected[origin].arrays, actual.arrays
    if "sketch" in theirs:
        likely = np.abs(theirs["logprobs"] - ours["logprobs"]).max(1) / np.maximum(theirs["spread"], 1.0)
        worst = np.maximum(shifts(theirs["mean"], ours["mean"], theirs["spread"]), likely)
        return np.asarray(np.maximum(worst, sketch_errors(theirs["sketch"], ours["sketch"], typical)))
    errors = []
    for name in (name for name in theirs | ours if name.startswith("output:")):
        shape = name.replace("output:", "shape:", 1)
        if name not in ours or name not in theirs or not np.array_equal(theirs[shape], ours[shape]):
            errors.append(math.inf)
        elif _is_whole(theirs[name]):  # They have a measurement of their own.
            errors.append(0.0)
        else:
            bits = case.expected["source"].arrays.get(f"bans:{name}", np.zeros(1, np.uint8))
            apart = np.unpackbits(bits, count=theirs[name].size).view(bool)
            errors.append(tensor_error(theirs[name], ours[name].astype(np.float32), apart))
    return np.array(errors, float)
