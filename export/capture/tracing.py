"""From a PyTorch module to an ATen program and its guards, through `torch.export`. Both front ends start here."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from mdha.errors import InputError, MdhaError, brief
from mdha.runtime.bundle.manifest import TensorSpec

from . import conversions
from .caches import open_own_caches, shared_caches_opened
from .checks import Reads
from .guards import Condition, Sizes
from .module_copy import fresh_copy, with_fixed_weights
from .patches import ANY_LEN, REAL_VALUES, TracedData, traceable, without_autocast
from .places import Place, module_paths, place_of
from .recording import GuardRecord
from .scans import on_the_cpu

Call = Callable[[nn.Module, list[Tensor]], Any]
_OPEN_CACHES = "unhashable"


@contextmanager
def as_the_user_calls() -> Iterator[None]:
    """Inference in full precision. Nothing else of torch is changed, so its fused paths run as they do for the user."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), without_autocast():
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """The same for a copy of the user's module, whose files' caches then keep none of our tensors."""
    with as_the_user_calls(), shared_caches_opened(module), on_the_cpu(module):
        yield


@dataclass(eq=False)
class Trace:
    sizes: Sizes
    """The shape that was traced."""
    program: ExportedProgram | None = None
    error: InputError | None = None
    record: GuardRecord = field(default_factory=GuardRecord)
    places: dict[str, Place] = field(default_factory=dict)
    """Where each decision on a tensor's values was made, by its text. See `checks.decisions`."""
    lost: list[Condition] = field(default_factory=list)
    """The decisions on values that the program does not hold."""
    reads: set[Place] = field(default_factory=set)
    """Where Python asked for a tensor's values."""

    @property
    def symbols(self) -> dict[sympy.Symbol, str]:
        """The axis of each of torch's symbols."""
        return self.record.symbols

    def pinned(self) -> list[str]:
        """The axes that the trace took for constants."""
        return [axis for axis in self.sizes if axis not in self.record.free_axes()]

    def guards(self) -> Iterator[Condition]:
        """All hold at the shapes that the trace stands for. Converting the program may add more."""
        return self.record.guards(self.sizes, failed=self.program is None)


class _Flat(nn.Module):
    """Takes its inputs as one list."""

    def __init__(self, model: nn.Module, forward: Call) -> None:
        super().__init__()
        self.model, self.call = model, forward

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.call(self.model, tensors)


def capture(
    module: nn.Module,
    call: Call,
    inputs: Sequence[Tensor],
    specs: Sequence[TensorSpec],
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Trace:
    """Traces `call(a copy of module, inputs)` in `mode()`, with the named axes of `specs` dynamic.

    A failure is kept in the result, whose guards then say where else it would happen. Each remedy is used only after
    a trace without it has failed, or has pinned a size.
    """
    remedies, scopes, pinned = set[str](), list[dict[str, Any]](), None
    while True:
        with conversions.symbolic_in(scopes):
            trace = _attempt(module, call, inputs, specs, mode, remedies)
        if trace.error is not None:
            cause = f"{type(trace.error.__cause__).__name__} {trace.error.__cause__}"
            if sign := next((x for x in (REAL_VALUES, _OPEN_CACHES) if x in cause and x not in remedies), None):
                remedies.add(sign)
                continue
            return pinned or trace
        pins = [guard.place for guard in trace.guards() if guard.counts and guard.place]
        files = {id(x.scope): x.scope for x in pins if re.search(r"\b(int\(|np\.|numpy\.)", x.code)}
        if ANY_LEN not in remedies and any(ANY_LEN in place.code for place in pins):
            remedies.add(ANY_LEN)
        elif files and not pinned:
            scopes, pinned = list(files.values()), trace
        else:
            return trace


def _attempt(
    module: nn.Module,
    call: Call,
    inputs: Sequence[Tensor],
    specs: Sequence[TensorSpec],
    mode: Callable[[], AbstractContextManager[Any]],
    remedies: set[str],
) -> Trace:
    def axes_of(tensors: Sequence[Tensor]) -> list[tuple[str, Any]]:
        pairs = (pair for spec, x in zip(specs, tensors, strict=True) for pair in zip(spec.shape, x.shape, strict=True))
        return [(axis, size) for axis, size in pairs if isinstance(axis, str)]

    def forward(model: nn.Module, tensors: list[Tensor]) -> Any:
        sizes = [(axis, size) for axis, size in axes_of(tensors) if isinstance(size, torch.SymInt)]
        trace.symbols.update({size.node.expr: axis for axis, size in sizes})
        by_symbol = {size.node.expr: size for _, size in sizes}
        if _OPEN_CACHES in remedies:
            open_own_caches(model)
        modes.append(tensors[0].fake_mode)  # type: ignore[attr-defined]
        with (
            trace.record.of(modes[0].shape_env, module_paths(model)),
            TracedData(),
            Reads(trace.reads) as reads,
            mode(),
        ):
            result = call(model, tensors)
        for decision in trace.record.decisions:
            if (place := decision.place) is not None and place.only_reports and not place.only_checks:
                continue
            if place is not None and reads.keep(decision, by_symbol, place.short):
                trace.places[place.short] = place
            else:
                trace.lost.append(decision)
        return result

    trace, modes = Trace(dict(axes_of(inputs))), list[Any]()
    try:
        trace.program = to_program(_Flat(with_fixed_weights(fresh_copy(module)), forward), inputs, specs, remedies)
    except InputError as error:
        trace.error = error
    for fake in modes:  # The real values, if any went along, have served their end.
        fake.propagate_real_tensors = False
    return trace


def to_program(
    module: nn.Module, inputs: Sequence[Tensor], specs: Sequence[TensorSpec], remedies: set[str] | None = None
) -> ExportedProgram:
    """For code of our own, which needs no guards. `module.forward` takes the inputs as one list."""
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)} for spec in specs
    ]
    with reported(), evaluating(module), traceable(module, remedies or ()):
        return torch.export.export(module, (list(inputs),), dynamic_shapes=(dynamic,), strict=False)


@contextmanager
def reported() -> Iterator[None]:
    """A failure as an `InputError`. torch's exporter logs about itself, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except MdhaError:
        raise
    except Exception as error:  # tracing runs the user's code
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
        place = place_of(cause)
        raise InputError(f"cannot trace this model{f' ({place})' if place else ''}: {_why(cause)}") from error
    finally:
        logging.disable(before)


_CAUSES = {
    "setStorage: sizes": "it indexes by a tensor that the tokens decide, as a loop over the chosen experts alone does; "
    "loop over range(experts)",
    r"\.numpy\(\)|__array__": "it hands a tensor to NumPy, where no trace can follow; compute that with torch",
    "DataDependent|[Uu]nbacked|DynamicOutputShape": (
        "a size or a branch depends on a tensor's values; compute that with a mask or torch.where instead"
    ),
    "unhashable type: .*Sym": "it uses a size as the key of a dict or a set; compare the size with == instead",
    "data pointer|data_ptr": "it calls compiled code that no trace can see into; use torch's operators in eval mode",
    "mutate|[Ff]unctionaliz": "it writes to a weight or an input while it runs; compute a new tensor instead",
}


def _why(error: BaseException) -> str:
    text = f"{type(error).__name__}: {brief(error)}"
    return next((cause for sign, cause in _CAUSES.items() if re.search(sign, text)), text)
