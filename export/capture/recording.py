"""torch's own guards, each with the line of the model's code that it came from."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .guards import Condition, Sizes, symbol
from .places import frames, is_library, own_place

# Guards from these functions of torch decide strides, which ONNX does not have, or whether an operator raises.
_STRIDES = ("contiguous", "strides", "_view_helper", "infer_size", "non_overlapping")
_TORCH = Path(torch.__file__).parent


class GuardRecord:
    def __init__(self) -> None:
        self.symbols: dict[sympy.Symbol, str] = {}
        self.decisions: list[Condition] = []
        """What Python decided or required of a tensor's values, in torch's symbols for them."""
        self.spells_sizes = False
        """Whether the model's code turned a size into text. No guard says what it then did with that."""
        self._shapes: Any = None
        self._origins: dict[sympy.Basic, Condition] = {}

    @contextmanager
    def of(self, shapes: Any, paths: Mapping[int, str]) -> Iterator[None]:
        """While the model runs under the `ShapeEnv` `shapes`. `paths` has its modules' names."""
        self._shapes, log, defer = shapes, shapes._log_guard, shapes.guard_or_defer_runtime_assert

        def logged(prefix: str, expr: Any, *args: Any, **kwargs: Any) -> None:
            self._origins.setdefault(expr, _origin(expr, paths))
            log(prefix, expr, *args, **kwargs)

        def deferred(expr: Any, message: str, *args: Any, **kwargs: Any) -> Any:
            found = _origin(expr, paths)
            if free_unbacked_symbols(expr) and (found.own or message.startswith("propagate_real_tensors")):
                self.decisions.append(found)
            return defer(expr, message, *args, **kwargs)

        def spelled(size: torch.SymInt, plain: Any = torch.SymInt.__repr__) -> Any:
            self.spells_sizes |= not is_library(sys._getframe(1).f_code.co_filename)
            return plain(size)

        with (
            patch.multiple(shapes, _log_guard=logged, guard_or_defer_runtime_assert=deferred),
            patch.object(torch.SymInt, "__repr__", spelled),
        ):
            yield

    def free_axes(self) -> set[str]:
        return {axis for x, axis in self.symbols.items() if not self._shapes.replace(x).is_number}

    def guards(self, sizes: Sizes, failed: bool) -> Iterator[Condition]:
        """torch takes a size of 1 for a constant and any other for 2 or more, with no guard to say so."""
        for axis, size in sizes.items():
            yield Condition(symbol(axis) >= 2 if axis in self.symbols.values() else sympy.Eq(symbol(axis), size))
        if (shapes := self._shapes) is None:
            return
        found = []
        for guard in shapes.guards:
            frame = guard.sloc.framework_loc
            path, name = Path(getattr(frame, "filename", torch.__file__)), getattr(frame, "name", "")
            inner = path.is_relative_to(_TORCH) and "nn" not in path.parts[-3:]
            if failed or not (inner and any(word in name for word in _STRIDES)):
                where = "" if inner else f"{path.name}:{frame.lineno} in {name}"
                found.append(replace(self._origins.get(guard.expr, Condition(guard.expr)), where=where))
        required = [x.expr for checks in shapes.deferred_runtime_asserts.values() for x in checks]
        found += [self._origins.get(expr, Condition(expr)) for expr in required]
        found += [Condition(sympy.Eq(x, value)) for x, value in shapes.replacements.items()]
        for x in self.symbols:
            bounds = shapes.var_to_range[x]
            found += [Condition(x >= bounds.lower), *[Condition(x <= bounds.upper)] * bool(bounds.upper.is_Integer)]
        axes = {x: symbol(axis) for x, axis in self.symbols.items()}
        for guard in found:
            if guard.expr.free_symbols <= axes.keys() and (named := guard.expr.xreplace(axes)) != sympy.true:
                yield replace(guard, expr=named)


def _origin(expr: Any, paths: Mapping[int, str]) -> Condition:
    """The model's own tests reach torch through its top file, where `SymBool.__bool__` and `torch._check` are."""
    inside = [x.f_code for x in takewhile(lambda x: is_library(x.f_code.co_filename), frames())]
    counts = any(code.co_name in ("guard_int", "guard_float") for code in inside)
    theirs = [code for code in inside if os.path.dirname(code.co_filename) != os.path.dirname(__file__)]
    # A function mode stands between the model and each tensor method.
    entry = next((x for x in reversed(theirs) if x.co_name not in ("__torch_function__", "__contains__")), None)
    direct = entry is not None and entry.co_filename == torch.__file__
    place = own_place(paths)
    return Condition(expr, place=place, own=place is not None and (counts or direct), counts=counts)
