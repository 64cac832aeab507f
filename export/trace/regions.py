"""A trace of a user's module, and the shapes that torch.export's guards say it stands for."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from mdha.errors import InputError

from .caches import open_own_caches, shared_caches_opened
from .conditions import Condition, Sizes, symbol
from .examples import Examples
from .preparing import fresh_copy
from .tracing import to_program

# Guards from these functions of torch decide strides, which ONNX does not have, or whether an operator raises.
_STRIDES = ("contiguous", "strides", "_view_helper", "infer_size", "non_overlapping")
_MOVES = frozenset(
    """view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as contiguous
    clone alias detach detach_ to type_as lift_fresh_copy transpose permute t mT slice narrow select pad constant_pad_nd
    cat concat zeros ones full empty new_zeros new_ones new_full new_empty dropout sym_size sym_numel
    _assert_tensor_metadata _assert_scalar""".split()  # noqa: SIM905
)
_SMOOTH = frozenset(
    """add sub rsub mul div neg matmul mm bmm baddbmm addmm linear einsum conv1d conv2d sum mean cumsum softmax
    log_softmax exp sin cos tanh sigmoid gelu silu layer_norm rms_norm scaled_dot_product_attention masked_fill where
    tril triu stack split split_with_sizes chunk unbind repeat flip roll copy zeros_like ones_like""".split()  # noqa: SIM905
)


def name_of(node: fx.Node) -> str:
    """An operator's name, the same for its overloads and its in-place form."""
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")).removesuffix("_")


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[nn.Module, list[Tensor]], list[Tensor]]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.call(self.model, tensors)


@dataclass(eq=False)
class Region:
    sizes: Sizes
    """The shape that was traced."""
    program: ExportedProgram | None = None
    error: InputError | None = None
    symbols: dict[sympy.Symbol, str] = field(default_factory=dict)
    """The axis of each of torch's symbols."""
    conditions: list[Condition] = field(default_factory=list)
    _env: Any = None

    @classmethod
    def around(cls, examples: Examples, sizes: Sizes) -> "Region":
        region, inputs = cls(sizes), examples.resized(sizes, 0)

        def call(module: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
            for spec, x in zip(examples.specs, tensors, strict=True):
                for axis, size in zip(spec.shape, x.shape, strict=True):
                    if isinstance(size, torch.SymInt):
                        region.symbols[size.node.expr], region._env = str(axis), size.node.shape_env
            if by_equality:
                open_own_caches(module)
            outputs = examples.outputs_of(module, dict(zip(inputs, tensors, strict=True)))
            if outputs.keys() != examples.outputs.keys():
                raise ValueError(f"it returns {', '.join(outputs)}, and for the example {', '.join(examples.outputs)}")
            return [outputs[name] for name in examples.outputs]

        for by_equality in (False, True):  # noqa: B007
            region.symbols, region.error = {}, None
            try:
                flat = _Flat(fresh_copy(examples.traceable), call)
                with shared_caches_opened(flat):
                    region.program = to_program(flat, [*inputs.values()], examples.specs)
            except InputError as error:
                region.error = error
            if "unhashable" not in str(region.error):
                break
        return region

    def pinned(self) -> list[str]:
        """The axes that the trace took for constants."""
        free = {axis for x, axis in self.symbols.items() if not self._env.replace(x).is_number}
        return [axis for axis in self.sizes if axis not in free]

    def guards(self) -> Iterator[Condition]:
        """torch takes a size of 1 for a constant and any other for 2 or more, with no guard to say so."""
        for axis, size in self.sizes.items():
            yield Condition(symbol(axis) >= 2 if axis in self.symbols.values() else sympy.Eq(symbol(axis), size))
        if self._env is None:
            return
        found = []
        for guard in self._env.guards:
            frame = guard.sloc.framework_loc
            path, name = Path(getattr(frame, "filename", torch.__file__)), getattr(frame, "name", "")
            inner = path.is_relative_to(Path(torch.__file__).parent) and "nn" not in path.parts[-3:]
            if not (inner and self.program is not None and any(word in name for word in _STRIDES)):
                found.append((guard.expr, "" if inner else f"{path.name}:{frame.lineno} in {name}"))
        found += [(check.expr, "") for checks in self._env.deferred_runtime_asserts.values() for check in checks]
        found += [(sympy.Eq(x, value), "") for x, value in self._env.replacements.items()]
        for x in self.symbols:
            bounds = self._env.var_to_range[x]
            found += [(x >= bounds.lower, "")] + ([(x <= bounds.upper, "")] if bounds.upper.is_Integer else [])
        axes = {x: symbol(axis) for x, axis in self.symbols.items()}
        for expr, where in found:
            if expr.free_symbols <= axes.keys() and (named := expr.xreplace(axes)) != sympy.true:
                yield Condition(named, where)

    def operators(self) -> Counter[tuple[bool, str]]:
        """What the trace computes, apart from moving values, and whether that is smooth in the inputs' values."""
        assert self.program is not None
        counts: Counter[tuple[bool, str]] = Counter()
        inputs = self.program.graph_signature.user_inputs
        data: set[fx.Node] = set()
        for node in self.program.graph.nodes:
            name = name_of(node)
            if name != "sym_size" and (node.name in inputs or data.intersection(node.all_input_nodes)):
                data.add(node)
            scalar = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
            if node.op != "call_function" or name in _MOVES or scalar or node.target is operator.getitem:
                continue
            if node in data and name not in _SMOOTH:
                numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, float | int)]
                counts[False, f"{name} {numbers}"] += 1
            else:
                counts[True, name] += 1
        return counts
