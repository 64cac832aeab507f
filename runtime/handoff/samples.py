"""Sample calls, with what the canonical graph gives for them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime as ort

from mdha.errors import BackendError, ParityError, brief

from ..backends.base import Backend
from ..backends.onnx import STOCK_SETTINGS, CanonicalBackend
from ..bundle.files import Bundle
from ..bundle.manifest import REFUSED
from ..inputs.sources import encoder_inputs
from ..lowering.gpu.shortlist import SIZE
from ..parity.bans import set_apart
from ..parity.cases import Case, load_cases
from ..parity.tolerances import tolerances_of
from ..state.pool import Pool
from .description import Array, Expected, Graph, Sample

_PROMPT, _DECODED, _STATELESS = 8, 2, 2
_MARGIN = 4  # Over the error seen here, for a processor whose kernels round activations in other groups.
Arrays = dict[str, np.ndarray]


@dataclass
class _Call:
    graph: str
    inputs: Arrays
    outputs: Arrays
    errors: dict[str, float] = field(default_factory=dict)
    """Of the written graph, where it has run."""


def write_samples(bundle: Bundle, graphs: dict[str, Graph], folder: Path, integer_products: bool) -> list[Sample]:
    """Graphs for onnxruntime are run on them, from `folder`, and must agree."""
    manifest, cases = bundle.manifest, load_cases(bundle)
    with closing(CanonicalBackend(bundle)) as backend:
        calls = list(_steps(backend, cases) if manifest.generates else _stateless(backend, cases))
    for call in calls:
        graph = graphs[call.graph]
        call.inputs = {x.name: call.inputs[x.name].astype(x.dtype) for x in graph.inputs}
        call.outputs = {x.name: call.outputs[x.name].astype(x.dtype) for x in graph.outputs if x.name in call.outputs}
    limits = tolerances_of(manifest, {})
    share = limits.error if manifest.precision == "fp32" else limits.lowering
    if graphs["model"].runtime == "onnxruntime":
        _replay(calls, graphs, folder, share)
    for call in calls if manifest.precision != "fp32" else ():  # Rounding may change a choice, such as an argmax.
        call.outputs = {name: x for name, x in call.outputs.items() if not (_is_exact(x) and call.errors.get(name))}
    (folder / "samples").mkdir()
    shares = share, max(share, limits.activations) if integer_products else share
    return [_written(index, call, graphs[call.graph], folder, *shares) for index, call in enumerate(calls)]


def _stateless(backend: Backend, cases: list[Case]) -> Iterator[_Call]:
    """The smallest cases that are not trivial, as far as there are any."""
    sizes = sorted((sum(x.size for x in case.inputs.values()), index) for index, case in enumerate(cases))
    chosen = [cases[index].inputs for _, index in sizes[len(sizes) // 2 :] + sizes[: len(sizes) // 2]]
    calls = (_Call("model", inputs, backend.run("model", inputs)) for inputs in chosen)
    return islice((call for call in calls if not np.any(call.outputs.get(REFUSED, 0))), _STATELESS)


def _steps(backend: Backend, cases: list[Case]) -> Iterator[_Call]:
    """One sequence: its source, its prompt, and decode steps that show whether the state was carried."""
    rows = [row for case in cases for row in case.rows]
    row = max(rows, key=lambda row: min(len(row.tokens) - 1, _PROMPT + _DECODED))
    with closing(Pool(backend, slots=1)) as pool:
        length = min(len(row.tokens) - 1, min(_PROMPT, pool.max_chunk) + _DECODED)
        slot, start = pool.acquire(row.source), 0
        if row.source:
            encoded = encoder_inputs(row.source)
            yield _Call("encoder", encoded, backend.run("encoder", encoded))
        for end in range(max(length - _DECODED, 1), length + 1):
            tokens, target = row.tokens[start:end], min(row.tokens[end], backend.manifest.vocab_size - 1)
            outputs = pool.step([slot], [tokens])[0]
            inputs = {
                "tokens": [tokens],
                "positions": [start],
                "counts": [len(tokens)],
                "select": [[len(tokens) - 1]],
                "targets": [[target]],
                "window": range(end),
                "source_counts": [slot.source_length],
                "source_window": range(slot.source_length),
            }
            yield _Call(
                "model", {x: np.array(inputs[x]) for x in inputs}, _shortlisted(outputs["logits"][None], target)
            )
            start = end


def _shortlisted(logits: np.ndarray, target: int) -> Arrays:
    """Without `top_ids`, whose order turns on the last bit."""
    return {
        "logits": logits,
        "top_logits": -np.sort(-logits)[..., :SIZE],
        "totals": np.logaddexp.reduce(logits.astype(float), -1),
        "target_logits": logits[..., target],
    }


def _replay(calls: list[_Call], graphs: dict[str, Graph], folder: Path, rtol: float) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for key, value in STOCK_SETTINGS.items():
        options.add_session_config_entry(key, value)
    specs = graphs["model"].state
    state = {x.name: np.full([1, *map(int, x.shape[1:])], x.initial, x.dtype) for x in specs}
    sessions = {}
    for call in calls:
        try:
            if call.graph not in sessions:
                file = folder / graphs[call.graph].file
                sessions[call.graph] = ort.InferenceSession(file, options, ["CPUExecutionProvider"])
            session = sessions[call.graph]
            results = session.run(None, call.inputs | (state if call.graph == "model" else {}))
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise BackendError(f"onnxruntime could not run the lowered {call.graph} graph: {brief(error)}") from None
        found = {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}
        call.errors = {name: _excess(expected, found[name], rtol) for name, expected in call.outputs.items()}
        for spec in specs:
            if spec.output in found:
                state[spec.name] = found[spec.output]
            elif spec.name in found:
                state[spec.name][:, :, : found[spec.name].shape[2]] = found[spec.name]


def _is_exact(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu"


@np.errstate(all="ignore")
def _excess(expected: np.ndarray, actual: np.ndarray, rtol: float) -> float:
    """The least `atol` at which they agree."""
    if _is_exact(expected):
        return float(np.any(expected != actual))
    expected, actual = expected.astype(float), actual.astype(float)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return float(np.where(same, 0, np.abs(actual - expected) - rtol * np.abs(expected)).max(initial=0))


def _written(index: int, call: _Call, graph: Graph, folder: Path, share: float, most: float) -> Sample:
    """Each tolerance is a `share` of the largest value. Where activations are rounded, it is measured, up to `most`."""
    inputs, outputs = {}, {}

    def stored(name: str, array: np.ndarray) -> Array:
        array.tofile(folder / (file := f"samples/{index}.{name}.bin"))
        return Array(file=file, dtype=array.dtype.name, shape=list(array.shape))

    for number, (name, array) in enumerate(call.inputs.items()):  # A tensor's name need not be a file's.
        inputs[name] = stored(f"input{number}", array)
    for number, (name, array) in enumerate(call.outputs.items()):
        # What a step derives from its logits is as exact as they are, however small it comes out.
        scale = call.outputs["logits"] if "select" in call.inputs and graph.state else array
        values, error = scale.reshape(-1).astype(float), call.errors.get(name, 0)
        largest = float(np.abs(values[np.isfinite(values) & ~set_apart(values)]).max(initial=0))
        if not error <= (limit := 0 if _is_exact(array) else most * largest):
            raise ParityError(
                f"the lowered {call.graph} graph's {name} is off by {error:.2g}, over its {limit:.2g}; "
                "see what `MDHA_NATIVE=0 mdha verify` finds"
            )
        atol, rtol = min(max(share * largest, _MARGIN * error), limit), 0 if _is_exact(array) else share
        outputs[name] = Expected(**dict(stored(f"output{number}", array)), atol=atol, rtol=rtol)
    return Sample(graph=call.graph, profile=_profile(call, graph), inputs=inputs, outputs=outputs)


def _profile(call: _Call, graph: Graph) -> int:
    """A decode step takes the second, which is made for it."""
    return int(call.graph == "model" and len(graph.profiles) > 1 and call.inputs["tokens"].shape[1] == 1)
