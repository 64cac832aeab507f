"""Recorded cases as files that `polygraphy run` repeats on `model.onnx`.

Polygraphy runs single calls and compares whole tensors, while the bundle keeps sketches of many
steps. So these are the canonical graph's own calls, taken down as it runs the recorded cases.
"""

import ctypes
import os
import shlex
from contextlib import closing
from pathlib import Path

import numpy as np

from mdha._folders import check_overwritable, write_file
from mdha.errors import InputError
from mdha.runtime.backends.base import Arrays, Bindings, Bound
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.bundle.files import Bundle, open_bundle
from mdha.runtime.parity.bans import set_apart
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.parity.check import check, new_report

_MOST_BYTES = 2**26  # Each call holds the whole K/V buffers.


class _Recording(CanonicalBackend):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.calls: list[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]] = []
        self._bytes = 0

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        if graph != "model" or (self._bytes > _MOST_BYTES and len(self.calls) > 1):
            return super().run(graph, arrays, state)
        inputs = {name: array.copy() for name, array in arrays.items()}
        inputs |= {bound.name: _copy(bound) for bound in (state.inputs if state else ())}
        outputs = super().run(graph, arrays, state)
        results = {name: array.copy() for name, array in outputs.items()}  # The next call reuses their buffers.
        results |= {bound.name: _copy(bound) for bound in (state.outputs if state else ())}
        self.calls.append((inputs, results))
        self._bytes += sum(array.nbytes for array in (*inputs.values(), *results.values()))
        return outputs


def _copy(bound: Bound) -> np.ndarray:
    size = int(np.prod(bound.shape)) * bound.dtype.itemsize
    return np.frombuffer(ctypes.string_at(bound.address, size), bound.dtype).reshape(bound.shape)


def _holds_our_cases(folder: Path) -> bool:
    """Polygraphy's results begin with their runner's name."""
    if not (folder / "outputs.json").is_file():
        return False
    with (folder / "outputs.json").open("rb") as stream:
        return stream.read(256).translate(None, b" \r\n").startswith(b'{"lst":[["mdha",')


def check_polygraphy(path: str | os.PathLike[str], folder: Path) -> None:
    """Refuses, before any work, what `write_polygraphy_cases` could not do."""
    manifest = open_bundle(path).manifest
    if manifest.precision != "fp32" and (manifest.precision not in ("int8", "int4") or manifest.target != "cpu"):
        raise InputError(
            "this bundle's half precision is only simulated here, so Polygraphy cannot repeat it; "
            "use an fp32 bundle, or int8 or int4 for the cpu target"
        )
    for name in ("inputs.json", "outputs.json") if folder.exists() else ():
        check_overwritable(folder / name, lambda _: _holds_our_cases(folder), "a recorded case")


def write_polygraphy_cases(path: str | os.PathLike[str], folder: Path) -> str:
    """Returns the command that repeats them."""
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import to_json

    check_polygraphy(path, folder)
    bundle = open_bundle(path)
    report = new_report(bundle.manifest)
    with closing(_Recording(bundle)) as backend:
        check(backend, load_cases(bundle), report)
    report.require()
    folder.mkdir(parents=True, exist_ok=True)
    results = RunResults()
    results.append(("mdha", [IterationResult(outputs, runner_name="mdha") for _, outputs in backend.calls]))
    write_file(folder / "outputs.json", to_json(results).encode())
    write_file(folder / "inputs.json", to_json([inputs for inputs, _ in backend.calls]).encode())

    # Polygraphy's onnxruntime fuses Q/DQ weights with activation quantisation, as the cpu back end does.
    share = report.tolerances["activations"]
    outputs = [x.reshape(-1) for _, found in backend.calls for x in found.values()]
    largest = max(float(np.abs(x[np.isfinite(x) & ~set_apart(x)]).max(initial=0)) for x in outputs)
    files = ["--load-inputs", str(folder / "inputs.json"), "--load-outputs", str(folder / "outputs.json")]
    limits = ["--atol", f"{share * largest:.2g}", "--rtol", "0"]
    limits += ["--infinities-compare-equal"] * any(np.isinf(x).any() for x in outputs)
    model = str(Path(path) / "model.onnx")
    return shlex.join(["polygraphy", "run", model, "--onnxrt", *files, *limits])
