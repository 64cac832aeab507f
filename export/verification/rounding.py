"""How far half precision's rounding alone moves a graph's results."""

import math

import onnx_ir as ir

from mdha._progress import Progress
from mdha.runtime.backends.base import Arrays
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.lowering.emulation import emulate_narrow_floats
from mdha.runtime.parity.cases import Case
from mdha.runtime.parity.check import check_in_parts, new_report
from mdha.runtime.parity.parts import CanonicalPart

_LONGEST_ROW = 512  # A longer one costs much, and has few scored positions.


class _Unrounded(CanonicalPart):
    """As an engine might compute if it fused every operator."""

    name = "canonical without rounding"
    simulated = True

    def _lower(self, model: ir.Model) -> Arrays:
        emulate_narrow_floats(model, rounds=False)
        return {}


def measure_rounding(bundle: Bundle, cases: list[Case], progress: Progress) -> float:
    """The worst error against the canonical results that `cases` hold, scaled as the gate scales it."""
    report = new_report(bundle.manifest)
    short = [case for case in cases if all(len(row.tokens) <= _LONGEST_ROW for row in case.rows)]
    check_in_parts(_Unrounded, bundle, short, report, progress)
    errors = [found.value for found in report.measurements if found.reference == "canonical"]
    # An overflow is a fault for the gate to report, and buys no room.
    return float(f"{max(errors):.3g}") if all(map(math.isfinite, errors)) else 0.0
