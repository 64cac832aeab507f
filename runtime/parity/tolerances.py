"""How far each precision may depart. docs/parity.md gives the reasons."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from mdha.errors import InputError

from ..bundle.manifest import Manifest

_ROUNDING_MARGIN = 3  # Two runs that both round differ by more than one does from none, and a worst case varies.


@dataclass(frozen=True)
class Tolerances:
    error: float
    """Scaled error of the logits or outputs, against the source model."""
    state: float
    """Relative error of convolution state, K/V and each stage, against the source model."""
    kl: float
    top1: float
    """The least share of positions that choose the source model's token, or one tied with it."""
    tie: float
    """Tokens within this many nats of the likeliest count as tied."""
    perplexity: float
    """Relative rise."""
    lowering: float
    """Error of logits and state against the canonical graph's recorded results."""
    activations: float
    """Takes the place of `lowering` on a back end that quantises activations."""
    unrounded: float = 2e-4
    """The `error` of the fp32 graph, which an export checks before it rounds it."""


_DEFAULTS = {
    "fp32": Tolerances(2e-4, 5e-4, 1e-6, 1.0, 1e-3, 1e-3, 2e-4, 2e-4),
    "fp16": Tolerances(0.02, 0.03, 5e-4, 0.99, 0.05, 0.01, 0.03, 0.03),
    "bf16": Tolerances(0.1, 0.2, 0.01, 0.97, 0.1, 0.03, 0.2, 0.2),
    "fp8": Tolerances(0.4, 0.6, 0.05, 0.85, 0.2, 0.08, 0.03, 0.03),
    "int8": Tolerances(0.15, 0.25, 0.01, 0.95, 0.1, 0.03, 5e-4, 0.25),
    "int4": Tolerances(0.8, 1.0, 0.15, 0.75, 0.3, 0.25, 5e-4, 0.25),
}


def tolerances_for(precision: str, overrides: Mapping[str, float]) -> Tolerances:
    defaults = _DEFAULTS[precision]
    for name, value in overrides.items():
        if name not in asdict(defaults):
            raise InputError(f"there is no tolerance {name!r}; they are {', '.join(asdict(defaults))}")
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise InputError(f"the tolerance {name} must be a finite number, 0 or more, not {value!r}")
    return replace(defaults, **overrides)


def check_overrides(precision: str, overrides: Mapping[str, float], exporting: bool) -> None:
    """Refuses a user's tolerance that no measurement would be held to."""
    tolerances_for(precision, overrides)
    applies = {
        "lowering": (precision != "fp32", "below fp32"),
        "activations": (precision in ("int8", "int4"), "in int8 and int4"),
        "unrounded": (exporting and precision != "fp32", "to an export below fp32"),
    }
    for name, (does, where) in applies.items():
        if name in overrides and not does:
            raise InputError(f"the tolerance {name} applies only {where}; leave it out")


def before_rounding(limits: Tolerances) -> Tolerances:
    """fp32's own, in proportion to `unrounded`. Other overrides buy room for rounding, and none for a wrong graph."""
    exact = _DEFAULTS["fp32"]
    scale = limits.unrounded / exact.error
    scaled = {name: scale * getattr(exact, name) for name in ("error", "state", "tie", "perplexity")}
    return replace(exact, **scaled, kl=scale**2 * exact.kl, top1=1 - min(limits.unrounded, 1) * (scale > 1))


def tolerances_of(manifest: Manifest, overrides: Mapping[str, float]) -> Tolerances:
    """A bundle's own. Where it has measured its rounding, a back end gets room to round in other places."""
    lowering = max(_DEFAULTS[manifest.precision].lowering, _ROUNDING_MARGIN * (manifest.rounding or 0))
    return tolerances_for(manifest.precision, {"lowering": lowering, **manifest.tolerances, **overrides})
