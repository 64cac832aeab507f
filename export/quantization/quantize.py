"""Q/DQ: choosing each matrix's format by measurement, and writing it into the graph."""

import copy
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from mdha._progress import Progress
from mdha._scratch import spilled
from mdha.runtime.bundle.files import Draft
from mdha.runtime.bundle.manifest import StageSpec
from mdha.runtime.graph.editing import Builder, add_weight, array_of, inputs_of, values_of
from mdha.runtime.graph.tables import dequantise_last
from mdha.runtime.parity.bans import FP16_MAX
from mdha.runtime.parity.cases import Case

from ..canonical import finish_graph
from .activations import InputRounding, input_scale, round_as_the_cpu, searched_smoothing
from .calibration import Key, Loss, Trial, Weights
from .formats import Scheme
from .gptq import Format, round_matrix
from .matrices import Matrix, before
from .moments import Moments

_LEAST, _LEAST_PEAK_IN_FP16 = 1e-12, 2**-10
_CODE_TYPES = {"int4": np.int8, "int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
_MOST_SPARED, _CAREFUL_LAYERS = 1 / 16, 1 / 8  # Of the weights, and of the layers.
# A worst case does not shrink in proportion, so it is measured again often. Least of all where inputs are clipped.
_STRIDE, _CLIPPED_STRIDE = Loss(math.inf, 2, 2), Loss(math.inf, 1.3, 2)
_AIM = 0.95  # Of the budget. Falling just short of it would cost another pass.
_LOOKED_UP = 1 / 4  # What a byte counts for in a table that is only looked up in. It takes room, but no time.
_OVERSHOT, _HALVINGS = 0.5, 3  # Below this share of the budget, the last matrices to be widened may not all need it.


@dataclass
class _Choice:
    format: Format
    codes: np.ndarray
    scales: np.ndarray
    """Both as the graph stores them."""
    input: InputRounding | None
    wider: list[Format]


class Quantizer:
    """Rounds the matrices of `models`, lifted copies of the graphs of `draft`, as calibration reaches them."""

    def __init__(self, draft: Draft, models: dict[str, ir.Model], matrices: list[Matrix], scheme: Scheme) -> None:
        self._draft, self._models, self._matrices, self._scheme = draft, models, matrices, scheme
        self._chosen, self._waiting = dict[Matrix, _Choice](), list(matrices)
        self._rows: dict[Matrix, Matrix] = {}
        """For a tied table, its lookups. They can be widened apart from the head, which every token reads whole."""
        self._spared, self._spared_layers = _spared(matrices, draft.manifest.stages, scheme)

    def round(self, moments: dict[Key, Moments] | None = None) -> None:
        """The matrices whose inputs these are. Without any, all that are left."""
        for matrix in [x for x in self._waiting if moments is None or x.input in moments]:
            self._waiting.remove(matrix)
            spared = self._scheme.precision if matrix in self._spared else None
            formats = [x for x in self._scheme.formats(matrix) if x.kind != spared]
            self._choose(matrix, formats, moments[matrix.input] if moments and matrix.input else None)

    def _choose(self, matrix: Matrix, formats: list[Format], moments: Moments | None = None) -> None:
        """Only the narrowest format needs the moments."""
        self._chosen.pop(matrix, None)
        if formats:
            self._chosen[matrix] = _choice(matrix, formats, moments, self._scheme)

    def widen(self, held_out: list[Case], budget: Loss, progress: Progress) -> list[str]:
        """Widens the matrices that cost the most quality per byte until the loss is within `budget`. Returns notes."""
        self._rows = {x: x.lookups_alone() for x in self._chosen if x.lookups and x.products}
        self._chosen |= {rows: self._chosen[tied] for tied, rows in self._rows.items()}
        loss, widened = self._fit(self._trial(held_out, progress), budget)

        chosen = self._chosen
        notes = _notes(self._matrices, chosen, widened, self._scheme)
        finer = [x.name.removesuffix(".weight") for x, rows in self._rows.items() if x in chosen and rows not in chosen]
        notes += [f"a second table holds what rounding takes from the rows of {name}" for name in finer]
        notes[0] += f"; loss on held-out calibration data {loss.mean:.2g}, budget {budget.mean:.2g}"
        notes[0] += f"; other choices {loss.misses:.1%}, budget {budget.misses:.1%}" * bool(loss.misses)
        if self._spared:
            first = f"{self._spared_layers} layers are" if self._spared_layers > 1 else "layer is"
            notes.append(f"the first {first} kept wider than {self._scheme.precision}")
        if math.isfinite(budget.worst):
            notes[0] += f"; at its worst positions {loss.worst**0.5:.2g}, budget {budget.worst**0.5:.2g}"
        return notes

    def _fit(self, trial: Trial, budget: Loss) -> tuple[Loss, list[Matrix]]:
        """The loss that is left, and the matrices that were widened for it."""

        def used(loss: Loss) -> np.ndarray:
            return np.asarray(np.divide(loss, np.maximum(budget, _LEAST)))

        stride = _CLIPPED_STRIDE if self._scheme.rounds_activations else _STRIDE
        costs, widened, loss = dict[Matrix, np.ndarray](), list[Matrix](), trial.loss(self._replaced(self._chosen))
        while used(loss).max() > 1 and self._chosen:
            unmeasured = [matrix for matrix in self._chosen if matrix not in costs]
            found = trial.costs([self._replaced([matrix]) for matrix in unmeasured])
            costs |= {matrix: np.maximum(cost, _LEAST) for matrix, cost in zip(unmeasured, found, strict=True)}
            sizes, narrow = {matrix: self._extra_bytes(matrix) for matrix in costs}, dict(self._chosen)
            wanted = _costliest(costs, np.minimum(used(loss) / _AIM, stride), sizes)
            changed, loss = self._widen(wanted), trial.loss(self._replaced(self._chosen))
            for _ in range(_HALVINGS):
                if used(loss).max() > _OVERSHOT or len(wanted) == 1:
                    break
                wide, self._chosen, wanted = self._chosen, dict(narrow), wanted[: len(wanted) // 2]
                fewer, with_fewer = self._widen(wanted), trial.loss(self._replaced(self._chosen))
                if used(with_fewer).max() > 1:
                    self._chosen = wide
                    break
                changed, loss = fewer, with_fewer
            widened += changed
            costs = {x: cost for x, cost in costs.items() if x not in changed}
        return loss, widened

    def _widen(self, matrices: list[Matrix]) -> list[Matrix]:
        """Returns all that it changed."""
        changed = [x for matrix in matrices for x in (matrix, self._rows.get(matrix)) if x and x in self._chosen]
        for each in dict.fromkeys(changed):
            self._choose(each, self._chosen[each].wider)
        return changed

    def write(self) -> None:
        for matrix in self._matrices:
            if matrix in self._chosen:
                if matrix in self._rows and self._rows[matrix] not in self._chosen:
                    rest = matrix.add_table(array_of(matrix.value) - _restored(matrix, self._chosen[matrix]))
                    _write(rest, _choice(rest, [self._chosen[matrix].format], None, self._scheme))
                _write(matrix, self._chosen[matrix])
            elif self._chosen and self._scheme.on_integer_kernels and not matrix.of_experts:
                _write_in_fp16(matrix)  # Unless nothing could be rounded within the budget.

    def _extra_bytes(self, matrix: Matrix) -> float:
        choice = self._chosen[matrix]
        floats = 4 if matrix.of_experts and self._scheme.on_integer_kernels else 2
        extra = matrix.size * ((choice.wider[0].bytes if choice.wider else floats) - choice.format.bytes)
        return extra if matrix.products else extra * _LOOKED_UP

    def _replaced(self, matrices: Collection[Matrix]) -> Weights:
        weights = {(x.graph, x.name): partial(_restored, x, self._chosen[x]) for x in matrices}
        return weights | {_switch(x): partial(np.array, True) for x in matrices if self._rounds_input(x)}

    def _rounds_input(self, matrix: Matrix) -> bool:
        return bool(self._chosen[matrix].input or (self._scheme.on_integer_kernels and matrix.products))

    def _trial(self, data: list[Case], progress: Progress) -> Trial:
        """In its graph, each product that may round its input has a switch for that."""
        models = {name: model.clone() for name, model in self._models.items()}
        values = {name: values_of(model) for name, model in models.items()}
        for rows in self._rows.values():
            assert rows.value.const_value is not None
            table = add_weight(models[rows.graph].graph, rows.name, rows.value.const_value)
            for lookup in rows.lookups:
                _twin(lookup, values[rows.graph]).replace_input_with(0, table)
        for matrix in filter(self._rounds_input, self._chosen):
            choice, graph = self._chosen[matrix], models[matrix.graph].graph
            switch = add_weight(graph, _switch(matrix)[1], np.array(False))
            for product in (_twin(node, values[matrix.graph]) for node in matrix.products):
                op, x = Builder(), inputs_of(product)[0]
                if choice.input:
                    rounded = choice.input.write(op, graph, x, matrix.name)
                else:
                    rounded = round_as_the_cpu(op, x, choice.format.group or matrix.inputs)
                product.replace_input_with(0, op("Where", switch, rounded, x))
                op.insert_before(product, f"{product.name}/input")
        for model in models.values():
            finish_graph(model)
        return Trial(replace(self._draft, models=models), data, self._replaced(self._chosen).keys(), progress)


def _twin(node: ir.Node, values: dict[str, ir.Value]) -> ir.Node:
    """In the copy of its graph that has these values."""
    twin = values[node.outputs[0].name or ""].producer()
    assert twin is not None
    return twin


def _spared(matrices: list[Matrix], stages: list[StageSpec], scheme: Scheme) -> tuple[list[Matrix], int]:
    """The first layers' matrices, and how many layers those are.

    Every later layer amplifies their error, above all after an unusual first token, which a mean hardly shows.
    """
    depth = 1 + max((stage.layer or 0 for stage in stages), default=0)
    layers = math.ceil(_CAREFUL_LAYERS * depth) if scheme.careful else 1
    found = before(matrices, [stage for stage in stages if stage.layer is not None and stage.layer < layers])
    small = sum(x.size for x in found) <= _MOST_SPARED * sum(x.size for x in matrices if not x.lookups)
    if scheme.on_integer_kernels and scheme.precision == "int8":  # Experts would take four times the room.
        found = [x for x in found if not x.of_experts]
    return found if scheme.careful or (small and (scheme.compensates or scheme.on_integer_kernels)) else [], layers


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
    if scheme.rounds_activations and not matrix.of_experts:
        assert moments is not None
        normed = moments.divisors is not None
        divisors = None if normed else searched_smoothing(weight, moments, format, normed)
        if divisors is not None:
            moments, weight = copy.deepcopy(moments), weight * divisors
            moments.divide(divisors)
        rounding = InputRounding(format, float(input_scale(moments.peaks, format, normed)), divisors)
    compensated = format.kind == "int4" or scheme.rounds_activations
    rounded = round_matrix(weight, format, moments.hessians() if moments and compensated else ())
    del weight
    codes = matrix.stored(rounded.codes.view(torch.uint8)).view(_CODE_TYPES[format.kind])
    scales = matrix.stored(rounded.scales) if format.group else rounded.scales[:, 0].contiguous().numpy()
    if scheme.precision == "int4" and scheme.target == "cpu":  # In fp32, its many scales would be a fifth of its bytes.
        scales = scales.astype(np.float16)
    codes = codes.astype(ml_dtypes.int4) if format.kind == "int4" else codes
    return _Choice(format, spilled(codes), spilled(scales), rounding, formats[1:])


def _restored(matrix: Matrix, choice: _Choice) -> np.ndarray:
    """As the graph stores the weight."""
    values, axis = choice.codes.astype(np.float32), int(matrix.by_row)
    scales = choice.scales if choice.format.group else np.expand_dims(choice.scales, axis)
    groups = values.reshape(*values.shape[:axis], scales.shape[axis], -1, *values.shape[axis + 1 :])
    groups *= np.expand_dims(scales.astype(np.float32), axis + 1)
    return values


def _switch(matrix: Matrix) -> Key:
    return matrix.graph, f"{matrix.name}.rounds_input"


def _notes(matrices: list[Matrix], chosen: dict[Matrix, _Choice], widened: list[Matrix], scheme: Scheme) -> list[str]:
    def names(which: list[Matrix]) -> str:
        return _by_layer([matrix.name.removesuffix(".weight") for matrix in matrices if matrix in which])

    counts = Counter(chosen[matrix].format.kind if matrix in chosen else "float" for matrix in matrices)
    notes = ["weight matrices: " + (", ".join(f"{count} in {name}" for name, count in counts.items()) or "none found")]
    if total := sum(matrix.size for matrix in matrices if not matrix.lookups):
        narrow = [x for x, choice in chosen.items() if choice.format.kind == scheme.precision and not x.lookups]
        share = sum(matrix.size for matrix in narrow) / total
        inputs = ", and so are their inputs" * scheme.rounds_activations
        notes.append(f"{share:.0%} of the weights outside lookup tables are in {scheme.precision}{inputs}")
    if unfit := [matrix for matrix in matrices if not scheme.formats(matrix)]:
        notes.append(f"kept in fp16, as TensorRT has no {scheme.precision} form for their use or width: {names(unfit)}")
    if listed := names(widened):
        notes.append(f"kept wider, by measurement: {listed}")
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


def _write(matrix: Matrix, choice: _Choice) -> None:
    """W -> DequantizeLinear(codes, scales), once for each use, as TensorRT fuses it into its one reader.

    Scales in fp16 stand behind a Cast.
    """
    graph, group, half_scales = matrix.value.graph, choice.format.group, choice.scales.dtype == np.float16
    assert graph is not None
    codes = add_weight(graph, f"{matrix.name}.codes", choice.codes)
    scales = add_weight(graph, f"{matrix.name}.scales", choice.scales)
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


def _write_in_fp16(matrix: Matrix) -> None:
    """W -> Cast(W in fp16), if its values lie where fp16 has all its bits, or are too small beside those to count."""
    weight, graph = array_of(matrix.value), matrix.value.graph
    assert graph is not None
    if not _LEAST_PEAK_IN_FP16 <= max(weight.max(), -weight.min()) <= FP16_MAX:
        return
    half = add_weight(graph, f"{matrix.name}.half", spilled(weight.astype(np.float16)))
    for node, index in matrix.value.uses():
        op = Builder()
        node.replace_input_with(index, op("Cast", half, to=ir.DataType.FLOAT))
        op.insert_before(node, f"{node.name}/weight")
