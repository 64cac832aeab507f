"""Finding what a trace cannot see, by running the module eagerly at other lengths and on other values."""

import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from .dataflow import Call, Dataflow, observe
from .loops import ROUNDS
from .nodes import name_of
from .places import Place, is_library
from .refusals import Refusal, line_of
from .tracing import Trace

# transformers has other code for traces on purpose, and keeps the two alike. The gate compares them.
_KNOWS_OF_TRACES = f"{os.sep}transformers{os.sep}"
_UNSEEN = "a trace cannot see it, so compute it with a mask or torch.where for every input"


class Hidden(Refusal):
    """The eager run did something at `place` that no trace holds."""

    def __init__(self, cause: str, place: Place | None) -> None:
        super().__init__(cause)
        self.place = place


class Audit:
    """Each line that an eager run computes with, and each weight that it reads, must be in one of the `traces`.

    The run on the traced `inputs` may differ from them, as the gate compares those two. But in no run may a value
    that depends on the inputs steer Python where the traces did not ask for it too.
    """

    def __init__(self, module: nn.Module, call: Call, inputs: Mapping[str, Tensor], traces: Iterable[Trace]) -> None:
        self._module, self._call = module, call
        self._steps, self._reads = set[Place | str | None](), set[Place]()
        self.constants: set[int] = set()
        """The whole numbers that met the inputs' in any run so far."""
        loops = False
        for trace in traces:
            if trace.program is not None:
                self._reads |= trace.reads
                self._steps |= _steps_of(trace)
                loops |= any(name_of(node) == "looped" for node in trace.program.graph.nodes)
        if loops:  # The trace saw its first rounds alone, and a later one may do more.
            name = next(iter(inputs))
            with suppress(_Raised):
                self._steps |= self._run({**inputs, name: inputs[name][:, :ROUNDS]}).steps.keys()
                self.check(inputs, "in a later round of its loop")
        with suppress(_Raised):
            self._steps |= self._run(inputs).steps.keys()

    def check(self, inputs: Mapping[str, Tensor], what: str) -> None:
        """Raises `Hidden`. `what` describes the inputs. Where the module raises, there is nothing to compare."""
        with suppress(_Raised):
            for step, place in self._run(inputs).steps.items():
                if step not in self._steps and not (place and place.only_reports):
                    raise Hidden(f"computes something {what} that it did not when it was traced; {_UNSEEN}", place)

    def _run(self, inputs: Mapping[str, Tensor]) -> Dataflow:
        try:
            run = observe(self._module, self._call, inputs)
        except Exception:  # the user's code can raise anything
            raise _Raised from None
        self.constants |= run.constants
        for place, how, whole in run.reads:
            if how == "data":
                raise Hidden("replaces a tensor's `.data`, which a trace cannot see; assign the tensor itself", place)
            harmless = place.only_checks or place.only_reports or _KNOWS_OF_TRACES in place.file
            if place not in self._reads and whole and not harmless:
                raise Hidden(f"decides by a value that depends on the tokens or inputs; {_UNSEEN}", place)
        return run


class _Raised(Exception):
    pass


def _steps_of(trace: Trace) -> set[Place | str | None]:
    assert trace.program is not None
    nodes, specs = list(trace.program.graph.nodes), trace.program.graph_signature.input_specs
    inner = [node for part in trace.program.graph_module.modules() for node in getattr(part, "graph").nodes]  # noqa: B009
    weights = {
        x.target.removeprefix("model.") for node, x in zip(nodes, specs, strict=False) if x.target and node.users
    }
    return {*map(line_of, inner), *(name.rpartition(".")[0] for name in weights)}


def spelled_numbers(module: nn.Module) -> set[int]:
    """The numbers in the text that the module's own code holds. A size that was turned into text could match them."""
    texts = [x for x in _held(module) if isinstance(x, str) and len(x) < 40]
    texts += [name for part in module.modules() if _is_own(type(part)) or _is_dict(part) for name in _names(part)]
    return {int(digits) for text in texts for digits in re.findall(r"\d{1,9}", text)}


def own_numbers(module: nn.Module) -> set[int]:
    """The whole numbers in the module's own code and settings, also on branches that no run has taken."""
    return {x for x in _held(module) if type(x) is int}


def _is_dict(part: nn.Module) -> bool:
    return isinstance(part, nn.ModuleDict | nn.ParameterDict)


def _names(part: nn.Module) -> list[str]:
    return [*part._modules, *part._parameters, *part._buffers, *vars(part)]


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("builtins", "mdha", "torch", "transformers", "typing", "abc")


def _held(module: nn.Module) -> Iterator[Any]:
    def inside(x: Any, depth: int) -> Iterator[Any]:
        if isinstance(x, int | str):
            yield x
        elif inspect.isfunction(x) and not is_library(x.__code__.co_filename) and depth:
            named = [x.__globals__.get(name) for name in x.__code__.co_names]
            yield from inside([x.__code__, *(y for y in named if not inspect.isfunction(y))], depth)
        elif depth and (inspect.iscode(x) or isinstance(x, dict | list | tuple | set | frozenset)):
            items = x.co_consts if inspect.iscode(x) else [*x, *x.values()] if isinstance(x, dict) else x
            yield from (found for item in list(items)[:256] for found in inside(item, depth - 1))

    standard = vars(nn.Module())
    for part in (part for part in module.modules() if _is_own(type(part))):
        yield from inside([x for name, x in vars(part).items() if name not in standard], 5)
    for kind in {kind for part in module.modules() for kind in type(part).__mro__ if _is_own(kind)}:
        yield from inside([x for name, x in vars(kind).items() if not name.startswith("__")], 5)
