"""What a parity check found."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from mdha.errors import ParityError

BEFORE_ROUNDING = "canonical before rounding"
"""In a back end's place: the fp32 graph from which a reduced precision is made."""
ON_GIVEN_ROUTES = ", on the source's routes"
"""After a back end's name, where each token was sent to the experts that the source model chose."""


@dataclass(frozen=True)
class Measurement:
    backend: str
    reference: str
    case: str
    metric: str
    value: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Never for NaN."""
        return self.value >= self.tolerance if self.metric == "top-1" else self.value <= self.tolerance

    @property
    def near(self) -> bool:
        """Whether it is within twice its tolerance."""
        return (
            1 - self.value <= 2 * (1 - self.tolerance) if self.metric == "top-1" else self.value <= 2 * self.tolerance
        )

    def __str__(self) -> str:
        if self.metric == "top-1":
            return f"{self.value:.1%} / at least {self.tolerance:.0%}"
        return f"{self.value:.1e} / {self.tolerance:.1e}"


@dataclass(frozen=True)
class Departure:
    """The first place where a run left its reference."""

    backend: str
    case: str
    step: int
    layer: int | None
    stage: str
    tensor: str
    error: float
    module: str = ""
    """The source model's own name for the place."""

    def __str__(self) -> str:
        place = self.stage if self.layer is None else f"layer {self.layer}, {self.stage}"
        within = f", from the module {self.module}" if self.module else ""
        if self.stage == "output":
            place = "the output, and nothing before it that was compared"
        return f"{place} ({self.tensor}{within}), at step {self.step} of case '{self.case}' on {self.backend}"


@dataclass
class Report:
    precision: str
    tolerances: dict[str, float]
    measurements: list[Measurement] = field(default_factory=list)
    departure: Departure | None = None
    backends: dict[str, str] = field(default_factory=dict)
    """For each back end checked: "run", or "simulated" where narrow floats were emulated."""
    by_layer: dict[str, list[float]] = field(default_factory=dict)
    """Per back end, each layer's worst error against the source model."""
    by_step: dict[str, list[float]] = field(default_factory=dict)
    """Per back end, the error of the logits at each step of the case with the most steps."""
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    reference: str = ""
    """What computed the results that the back ends were held to."""
    label: str | None = None
    fingerprint: str | None = None
    """None where an export failed, and so made no bundle."""

    @property
    def release(self) -> str:
        """The bundle's label and fingerprint, as far as it has them."""
        return ", ".join(f"{name} {value}" for name in ("label", "fingerprint") if (value := getattr(self, name)))

    @property
    def passed(self) -> bool:
        return bool(self.measurements) and all(measurement.passed for measurement in self.measurements)

    def grouped(self) -> dict[tuple[str, str, str], list[Measurement]]:
        """By back end, reference and case."""
        groups: dict[tuple[str, str, str], list[Measurement]] = {}
        for found in self.measurements:
            groups.setdefault((found.backend, found.reference, found.case), []).append(found)
        return groups

    def verdict(self) -> str:
        if self.passed:
            places = ", ".join(name + " (simulated)" * (how == "simulated") for name, how in self.backends.items())
            exact = any(found.backend == BEFORE_ROUNDING for found in self.measurements)
            return (
                f"parity passed in {self.precision} on {places}"
                + " (and in fp32 before rounding)" * exact
                + f", against {self.reference}" * bool(self.reference)
            )
        first = next(measurement for measurement in self.measurements if not measurement.passed)
        found = (
            f"parity failed on {first.backend}: {first.metric} is {first.value:.3g} against a tolerance of "
            f"{first.tolerance:.3g} in case '{first.case}'"
        )
        return f"{found}; the first departure is in {self.departure}" if self.departure else found

    def require(self, consequence: str = "") -> "Report":
        if not self.passed:
            raise ParityError(self.verdict() + consequence, self)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: a value that is not finite becomes None."""
        fields = asdict(self)
        for entry, measurement in zip(fields["measurements"], self.measurements, strict=True):
            entry["passed"] = measurement.passed
        return dict(_finite({"passed": self.passed, "verdict": self.verdict()} | fields))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
