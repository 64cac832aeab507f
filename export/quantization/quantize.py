"""Q/DQ: choosing each matrix's format by measurement, and writing it into the graph."""

import copy
import math
import re
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from mdha._progress import Progress
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.graph.editing import Builder, add_weight, array_of, inputs_of, values_of
from mdha.runtime.graph.tables import dequantise_last
from mdha.runtime.parity.cases import Case

from .activations import InputRounding, input_scale, searched_smoothing
from .calibration import Key, Loss, Moments, Trial
from .formats import Scheme
from .gptq import Format, Rounded, round_matrix
from .matrices import Matrix, first_layer

_LEAST = 1e-12
# Every later layer amplifies the first one's error, above all after an unusual first token, which a mean hardly shows.
# So int4 and rounded inputs spare it, where it holds no more than this share of the weights.
_MOST_SPARED = 1 / 16
_LONGEST_STRIDE = Loss(math.inf, 1.3)  # A worst case does not shrink in proportion, so it is measured again often.


@dataclass
class _Choice:
    weights: Rounded
    input: InputRounding | None
    wider: list[Format]


def quantize(
    bundle: Bundle,
    matrices: list[Matrix],
    moments: dict[Key, Moments],
    held_out: list[Case],
    budget: Loss,
    progress: Progress,
) -> list[str]:
    """Widens the matrices that cost the most quality per byte until the loss is within `budget`."""
    scheme, chosen = Scheme(bundle.manifest.precision, bundle.manifest.target), dict[Matrix, _Choice]()

    def choose(matrix: Matrix, formats: list[Format]) -> None:
        chosen.pop(matrix, None)
        if formats:
            chosen[matrix] = _choice(matrix, formats, moments.get(matrix.input) if matrix.input else None, scheme)

    def extra_bytes(matrix: Matrix) -> float:
        choice = chosen[matrix]
        return matrix.size * (
            (choice.wider[0].bytes if choice.wider else scheme.float_bytes) - choice.weights.format.bytes
        )

    spared = first_layer(matrices, bundle.manifest.stages) if scheme.compensates else []
    if sum(x.size for x in spared) > _MOST_SPARED * sum(x.size for x in matrices if not x.lookups):
        spared = []
    for done, matrix in enumerate(matrices):
        progress("Rounding weights", done, len(matrices))
        choose(matrix, [x for x in scheme.formats(matrix) if x.kind != scheme.precision or matrix not in spared])
    costs: dict[Matrix, np.ndarray] = {}
    widened: list[Matrix] = []
    with closing(_trial(bundle, held_out, chosen)) as trial:
        while True:
            loss = trial.loss(_replaced(chosen))
            used = np.divide(loss, np.maximum(budget, _LEAST))
            if used.max() <= 1 or not chosen:
                break
            unmeasured = [matrix for matrix in chosen if matrix not in costs]
            for done, matrix in enumerate(unmeasured):
                progress("Measuring which weights are sensitive", done, len(unmeasured))
                costs[matrix] = np.maximum(trial.loss(_replaced({matrix: chosen[matrix]}), brief=True), _LEAST)
            sizes = {matrix: extra_bytes(matrix) for matrix in costs}
            for matrix in _costliest(costs, np.minimum(used, _LONGEST_STRIDE), sizes):
                del costs[matrix]
                choose(matrix, chosen[matrix].wider)
                widened.append(matrix)

    notes = _notes(matrices, chosen, widened, scheme)
    notes[0] += f"; loss on held-out calibration data {loss.mean:.2g}, budget {budget.mean:.2g}"
    if spared:
        notes.append(f"the first layer is kept wider than {scheme.precision}")
    if math.isfinite(budget.worst):
        notes[0] += f"; at its worst positions {loss.worst**0.5:.2g}, budget {budget.worst**0.5:.2g}"
    for matrix, choice in chosen.items():
        _write(matrix, choice, half_scales=scheme.precision == "int4" and scheme.float_bytes == 4)
    return notes


def _costliest(costs: dict[Matrix, np.ndarray], used: np.ndarray, extra_bytes: dict[Matrix, float]) -> list[Matrix]:
    """Those to widen so that each part of the loss fits, if it is the sum of their costs. `used` is of its budget."""
    total = np.sum(list(costs.values()), 0)
    shares, found = {matrix: cost * used / total for matrix, cost in costs.items()}, []
    while used.max() > 1 and shares:
        part = used.argmax()
        per_byte = {matrix: share[part] / extra_bytes[matrix] for matrix, share in shares.items()}
        found.append(max(per_byte, key=per_byte.__getitem__))
        used = used - shares.pop(found[-1])
    return found


def _choice(matrix: Matrix, formats: list[Format], moments: Moments | None, scheme: Scheme) -> _Choice:
    format, weight, rounding = formats[0], matrix.weight(), None
    if scheme.rounds_activations:
        assert moments is not None
        normed = moments.divisors is not None
        divisors = None if normed else searched_smoothing(weight, moments, format, normed)
        if divisors is not None:
            moments, weight = copy.deepcopy(moments), weight * divisors
            moments.divide(divisors)
        rounding = InputRounding(format, float(input_scale(moments.peaks, format, normed)), divisors)
    compensated = moments is not None and (format.kind == "int4" or scheme.rounds_activations)
    return _Choice(
        round_matrix(weight, format, moments.hessian if moments and compensated else None), rounding, formats[1:]
    )


def _trial(bundle: Bundle, data: list[Case], chosen: dict[Matrix, _Choice]) -> Trial:
    """In its graph, each product that may round its input has a switch for that."""
    fed = {(matrix.graph, matrix.name): array_of(matrix.value) for matrix in chosen}
    roundings = {matrix: choice.input for matrix, choice in chosen.items() if choice.input}

    def add_switches(graph: str, model: ir.Model) -> None:
        values = values_of(model)
        for matrix in (matrix for matrix in roundings if matrix.graph == graph):
            op, product = Builder(), values[matrix.products[0].outputs[0].name or ""].producer()
            assert product is not None
            x, switch = inputs_of(product)[0], add_weight(model.graph, _switch(matrix)[1], np.array(False))
            product.replace_input_with(
                0, op("Where", switch, roundings[matrix].write(op, model.graph, x, matrix.name), x)
            )
            op.insert_before(product, f"{product.name}/input")

    return Trial(bundle, data, fed | {_switch(matrix): np.array(False) for matrix in roundings}, add_switches)


def _switch(matrix: Matrix) -> Key:
    return matrix.graph, f"{matrix.name}.rounds_input"


def _replaced(chosen: dict[Matrix, _Choice]) -> dict[Key, np.ndarray]:
    weights = {
        (matrix.graph, matrix.name): matrix.stored(choice.weights.restored()) for matrix, choice in chosen.items()
    }
    return weights | {_switch(matrix): np.array(True) for matrix, choice in chosen.items() if choice.input}


def _notes(matrices: list[Matrix], chosen: dict[Matrix, _Choice], widened: list[Matrix], scheme: Scheme) -> list[str]:
    def names(which: list[Matrix]) -> str:
        return _by_layer([matrix.name.removesuffix(".weight") for matrix in matrices if matrix in which])

    counts = Counter(chosen[matrix].weights.format.kind if matrix in chosen else "float" for matrix in matrices)
    notes = ["weight matrices: " + (", ".join(f"{count} in {name}" for name, count in counts.items()) or "none found")]
    if total := sum(matrix.size for matrix in matrices if not matrix.lookups):
        narrow = [x for x, choice in chosen.items() if choice.weights.format.kind == scheme.precision and not x.lookups]
        share = sum(matrix.size for matrix in narrow) / total
        inputs = ", and so are their inputs" * scheme.rounds_activations
        notes.append(f"{share:.0%} of the weights outside lookup tables are in {scheme.precision}{inputs}")
    if unfit := [matrix for matrix in matrices if not scheme.formats(matrix)]:
        notes.append(f"kept in fp16, as TensorRT has no {scheme.precision} form for their use or width: {names(unfit)}")
    if widened:
        notes.append(f"kept wider, by measurement: {names(widened)}")
    return notes


def _by_layer(names: list[str]) -> str:
    """h.0.down and h.2.down -> h.{0,2}.down."""
    layers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        start, number, end = [*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", ""][:3]
        layers[start, end].append(number)
    return ", ".join(
        start + (numbers[0] if len(numbers) == 1 else "{" + ",".join(numbers) + "}") + end
        for (start, end), numbers in layers.items()
    )


def _write(matrix: Matrix, choice: _Choice, half_scales: bool) -> None:
    """W -> DequantizeLinear(codes, scales), once for each use, as TensorRT fuses it into its one reader.

    In fp32, int4's many scales would be a fifth of its bytes. `half_scales` stores them in fp16, behind a Cast.
    """
    graph, rounded = matrix.value.graph, choice.weights
    assert graph is not None
    group = rounded.format.group
    codes = add_weight(graph, f"{matrix.name}.codes", _stored_codes(matrix, rounded))
    factors = matrix.stored(rounded.scales) if group else rounded.scales[:, 0].contiguous().numpy()
    scales = add_weight(graph, f"{matrix.name}.scales", factors.astype(np.float16) if half_scales else factors)
    layout = {"axis": int(matrix.by_row), "block_size": group} if group else {"axis": 1 - matrix.by_row}
    for node, index in matrix.value.uses():
        op = Builder()
        wide = op("Cast", scales, to=ir.DataType.FLOAT) if half_scales else scales
        node.replace_input_with(index, op("DequantizeLinear", codes, wide, **layout))
        op.insert_before(node, f"{node.name}/weight")
        if matrix.lookups:
            dequantise_last(node)
    if choice.input:
        op, (product,) = Builder(), matrix.products
        product.replace_input_with(0, choice.input.write(op, graph, inputs_of(product)[0], matrix.name))
        op.insert_before(product, f"{product.name}/input")


def _stored_codes(matrix: Matrix, rounded: Rounded) -> np.ndarray:
    if rounded.format.kind == "fp8":
        return matrix.stored(rounded.codes.view(torch.uint8)).view(ml_dtypes.float8_e4m3fn)
    codes = matrix.stored(rounded.codes)
    return codes.astype(ml_dtypes.int4) if rounded.format.kind == "int4" else codes
