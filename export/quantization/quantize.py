"""Weight-only Q/DQ: choosing each matrix's format by measurement, and writing it into the graph."""

from collections import Counter
from contextlib import closing

import ml_dtypes
import numpy as np
import torch

from mdha._progress import Progress
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.graph.editing import Builder, add_weight, array_of
from mdha.runtime.parity.cases import Case

from .calibration import Key, Moments, Trial
from .gptq import BYTES, Rounded, block_size, round_matrix
from .smoothing import Matrix

_WIDER = {"int4": "int8", "int8": "float", "fp8": "float"}


def quantize(
    bundle: Bundle,
    matrices: list[Matrix],
    moments: dict[Key, Moments],
    held_out: list[Case],
    budget: float,
    progress: Progress,
) -> list[str]:
    """Widens the matrices that cost the most quality per byte until the loss is within `budget`."""
    precision, chosen = bundle.manifest.precision, {}
    for done, matrix in enumerate(matrices):
        progress("Rounding weights", done, len(matrices))
        chosen[matrix] = _rounded(matrix, _narrowest(matrix, precision), moments)

    def replaced(*which: Matrix) -> dict[Key, np.ndarray]:
        return {(m.graph, m.name): m.stored(r.restored()) for m in which if (r := chosen[m])}

    originals = {(matrix.graph, matrix.name): array_of(matrix.value) for matrix in matrices}
    costs: dict[Matrix, float] = {}
    widened: list[Matrix] = []
    with closing(Trial(bundle, held_out, originals)) as trial:
        while (loss := trial.loss(replaced(*matrices))) > budget and any(chosen.values()):
            unmeasured = [matrix for matrix in matrices if chosen[matrix] and matrix not in costs]
            for done, matrix in enumerate(unmeasured):
                progress("Measuring which weights are sensitive", done, len(unmeasured))
                costs[matrix] = max(trial.loss(replaced(matrix), cases=1), 1e-12)
            left, allowed = sum(costs.values()), sum(costs.values()) * budget / loss
            for matrix in sorted(costs, key=lambda m: -costs[m] / _extra_bytes(chosen[m])):
                if left <= allowed:
                    break
                left -= costs.pop(matrix)
                chosen[matrix] = _rounded(matrix, _WIDER[_format(chosen[matrix])], moments)
                widened.append(matrix)

    for matrix, rounded in chosen.items():
        if rounded is not None:
            _write(matrix, rounded)
    counts = Counter(_format(rounded) for rounded in chosen.values())
    formats = ", ".join(f"{count} in {name}" for name, count in counts.items()) or "none found"
    notes = [f"weight matrices: {formats}; loss on held-out calibration data {loss:.2g}, budget {budget:.2g}"]
    if widened:
        names = [matrix.name.removesuffix(".weight") for matrix in matrices if matrix in widened]
        notes.append(f"kept wider, by measurement: {', '.join(names)}")
    return notes


def _format(rounded: Rounded | None) -> str:
    return rounded.format if rounded else "float"


def _extra_bytes(rounded: Rounded | None) -> float:
    assert rounded is not None
    return rounded.codes.numel() * (BYTES[_WIDER[rounded.format]] - BYTES[rounded.format])


def _narrowest(matrix: Matrix, precision: str) -> str:
    """onnxruntime's Gather takes neither int4 nor fp8, and int4 needs whole blocks."""
    if precision == "fp8":
        return "float" if matrix.lookups else "fp8"
    inputs = array_of(matrix.value).shape[matrix.by_row]
    return "int8" if matrix.lookups or not block_size(inputs) else precision


def _rounded(matrix: Matrix, format: str, moments: dict[Key, Moments]) -> Rounded | None:
    if format == "float":
        return None
    known = moments.get(matrix.input) if format == "int4" and matrix.input else None
    return round_matrix(matrix.weight(), format, known.products if known else None)


def _write(matrix: Matrix, rounded: Rounded) -> None:
    """W -> DequantizeLinear(codes, scales), once for each use, as TensorRT fuses it into its one reader."""
    graph, inputs = matrix.value.graph, rounded.codes.shape[1]
    assert graph is not None
    block = None if rounded.format == "fp8" else block_size(inputs)
    codes = add_weight(graph, f"{matrix.name}.codes", _stored_codes(matrix, rounded))
    factors = matrix.stored(rounded.scales) if block else rounded.scales[:, 0].numpy()
    scales = add_weight(graph, f"{matrix.name}.scales", factors)
    layout = {"axis": int(matrix.by_row), "block_size": block} if block else {"axis": 1 - matrix.by_row}
    for node, index in matrix.value.uses():
        op = Builder()
        node.replace_input_with(index, op("DequantizeLinear", codes, scales, **layout))
        op.insert_before(node, f"{node.name}/weight")


def _stored_codes(matrix: Matrix, rounded: Rounded) -> np.ndarray:
    if rounded.format == "fp8":
        return matrix.stored(rounded.codes.view(torch.uint8)).view(ml_dtypes.float8_e4m3fn)
    codes = matrix.stored(rounded.codes)
    return codes.astype(ml_dtypes.int4) if rounded.format == "int4" else codes
