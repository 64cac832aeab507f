"""A parity report as one self-contained HTML page."""

import math
from importlib import resources
from typing import Any

import jinja2

from mdha.runtime.parity.report import Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 508, 12, 200
_FLOOR = 1e-9


def render_page(report: Report) -> str:
    template = resources.files("mdha.export.verification").joinpath("report.html").read_text("utf-8")
    charts = [
        _chart("Worst error by layer", "layer", report.by_layer, report.tolerances["state"]),
        _chart("Error of the logits by decode step", "step", report.by_step, report.tolerances["error"]),
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    frame = {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM}
    return environment.from_string(template).render(report=report, charts=filter(None, charts), **frame)


def _chart(title: str, unit: str, series: dict[str, list[float]], tolerance: float) -> dict[str, Any] | None:
    """On a logarithmic scale. A value that is not finite stands at the top."""
    count = max(map(len, series.values()), default=0)
    if not count:
        return None
    finite = [max(x, _FLOOR) for values in (*series.values(), [tolerance]) for x in values if math.isfinite(x)]
    low, high = math.floor(math.log10(min(finite))), math.floor(math.log10(max(finite))) + 1

    def x(index: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (index + 0.5) / count, 1)

    def y(value: float) -> float:
        share = (math.log10(max(value, _FLOOR)) - low) / (high - low) if math.isfinite(value) else 1
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    return {
        "title": title,
        "unit": unit,
        "tolerance": y(tolerance),
        "rows": [(y(10.0**power), f"1e{power}") for power in range(low, high + 1, 1 + (high - low) // 10)],
        "columns": [(x(index), index) for index in range(0, count, 1 + count // 13)],
        "series": {
            name: [(x(i), y(value), value) for i, value in enumerate(values)] for name, values in series.items()
        },
    }
