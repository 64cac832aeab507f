"""Tracing one row of symbolic length, and noting where the model's Python looks at that length."""

import builtins
import inspect
import linecache
import operator
import os
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.fx.experimental.sym_node import SymNode

from mdha.errors import InputError
from mdha.runtime.bundle.manifest import TensorSpec

from ..caches import open_own_caches, shared_caches_opened
from ..conditions import at_sizes
from ..preparing import fresh_copy
from ..tracing import reported, to_program
from . import conversions, selections
from .errors import LENGTH, SCAN, is_library, refused, refused_at
from .signature import Signature

aten = torch.ops.aten
_WHOLE = {"linear", "matmul", "scaled_dot_product_attention", "layer_norm", "rms_norm", "silu", "softplus", "elu"}
_WHOLE |= {"unfold", "roll", "flip", "cumprod", "polar", "complex", "leaky_relu", "hardtanh", "reshape", "nan_to_num"}
_WHOLE |= {f"{kind}_pad{rank}d" for kind in ("replication", "reflection") for rank in (1, 2, 3)}
_RECURRENT = {"lstm": "an LSTM", "gru": "a GRU", "rnn_tanh": "an RNN", "rnn_relu": "an RNN"}
BY_SHAPE = {"empty_like", "full_like"}
_BETWEEN = (__file__, conversions.__file__, selections.__file__)
_SOURCE_LENGTH = 7
_TRACING = os.path.dirname(os.path.dirname(__file__))


@dataclass(frozen=True)
class Test:
    """A place where Python code needed a value that depends on a length."""

    expr: Any
    module: str
    line: str
    scope: dict[str, Any]
    """The global names of that code's file."""

    def refusal(self, cause: str = LENGTH) -> InputError:
        return refused_at(cause, self.module, self.line)


class Program:
    """A functional ATen graph. `inputs` are the target's ids and any source's."""

    def __init__(self, exported: ExportedProgram, tests: list[Test], length: int) -> None:
        self.nodes, self.tests, self.length = list(exported.graph.nodes), tests, length
        self.picks = [node for node in self.nodes if name_of(node) == "picked"]
        stored = {**exported.state_dict, **exported.constants}
        self.constants: dict[fx.Node, Tensor] = {}
        self.names: dict[int, str] = {}
        """The name of the weight in each storage."""
        self.inputs: list[fx.Node] = []
        for node, spec in zip(self.nodes, exported.graph_signature.input_specs, strict=False):
            if spec.target is None:
                self.inputs.append(node)
            else:
                tensor = self.constants[node] = stored[spec.target].detach()
                self.names.setdefault(tensor.untyped_storage().data_ptr(), spec.target.removeprefix("model."))
        self.logits: fx.Node = self.nodes[-1].args[0][-1]
        self.reads = [
            node for node in self.nodes if is_scalar(node) and name_of(node) in ("item", "_local_scalar_dense")
        ]
        """Where Python took a value out of a tensor."""
        sizes = [node.meta["val"].shape[1] for node in self.inputs]
        self.pinned = any(not isinstance(size, torch.SymInt) or size.node.expr.is_number for size in sizes)
        self.symbols = {} if self.pinned else {size.node.expr: bool(index) for index, size in enumerate(sizes)}

    def needed(self, wanted: Collection[fx.Node], stop: Collection[fx.Node] = ()) -> list[fx.Node]:
        found = set(wanted)
        for node in reversed(self.nodes):
            if node in found and node not in stop:
                found.update(node.all_input_nodes)
        return [node for node in self.nodes if node in found]

    def run(self, wanted: Collection[fx.Node], given: Mapping[fx.Node, Any]) -> Iterator[tuple[fx.Node, Any]]:
        """Yields each wanted node's value as it is computed, and holds none longer than it is needed."""
        nodes, values = self.needed(wanted), {**self.constants, **given}
        last = {used: node for node in nodes for used in node.all_input_nodes}
        for node in nodes:
            if node.op == "call_function":
                values[node] = call(node, values)
            if node in wanted:
                yield node, values[node]
            for used in node.all_input_nodes:
                if last[used] is node:
                    del values[used]

    def holds(self, test: Test, lengths: np.ndarray) -> np.ndarray:
        """The test's value where every sequence has each of these lengths."""
        sizes = {str(symbol): lengths.astype(np.float64) for symbol in test.expr.free_symbols}
        return np.broadcast_to(at_sizes(test.expr, sizes), lengths.shape)


def name_of(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target))


def descendants(nodes: Iterable[fx.Node], inputs: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes that depend on these inputs' values, and not only on their shapes."""
    found = set(inputs)
    for node in nodes:
        if name_of(node) not in ("sym_size", *BY_SHAPE) and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg((node.args, node.kwargs), values.__getitem__)


def call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = arguments(node, values)
    # Strides at other lengths may not allow the view that the trace could take.
    target: Any = aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
    return target(*args, **kwargs)


class _Row(nn.Module):
    def __init__(
        self, model: nn.Module, signature: Signature, open_caches: bool, picks: selections.Picks | None
    ) -> None:
        super().__init__()
        self.model, self._signature, self._open_caches, self._picks = model, signature, open_caches, picks

    def forward(self, rows: list[Tensor]) -> Tensor:
        if self._open_caches:
            open_own_caches(self.model)
        with selections.Selections(self._picks) if self._picks else nullcontext():
            return self._signature.logits(self.model, rows)


def capture(module: nn.Module, signature: Signature, length: int) -> Program:
    """Code that picks tokens by their values is traced again, as if it picked them all."""
    plain: Program | InputError
    try:
        plain = traced(module, signature, length, None)
        following = descendants(plain.nodes, plain.inputs[:1]).intersection(plain.needed([plain.logits, *plain.reads]))
        if not any(map(_picks_rows, following)) and following.isdisjoint(plain.reads):
            return plain
    except InputError as error:
        if not re.search("Unbacked|DataDependent", str(error)):
            raise
        plain = error
    with suppress(InputError):
        if (dense := traced(module, signature, length, "every row")).picks:
            return dense
    if isinstance(plain, InputError):
        raise plain
    return plain


def _picks_rows(node: fx.Node) -> bool:
    masks = (x for x in node.all_input_nodes[1:] if getattr(x.meta.get("val"), "dtype", None) == torch.bool)
    return name_of(node) == "nonzero" or (name_of(node) == "index" and any(masks))


def traced(module: nn.Module, signature: Signature, length: int, picks: selections.Picks | None) -> Program:
    """Each remedy slows the trace or changes more of torch, so it is used only after a trace without it has failed."""
    sizes = {"length": length, "source_length": _SOURCE_LENGTH + (length == _SOURCE_LENGTH)}
    sizes = dict(list(sizes.items())[: 1 + signature.paired])
    specs = [TensorSpec(name=axis, dtype="int64", shape=[1, axis]) for axis in sizes]
    rows = [torch.ones(1, size, dtype=torch.int64) for size in sizes.values()]
    remedies, scopes, pinned = set[str](), list[dict[str, Any]](), None
    while True:
        row = _Row(fresh_copy(module), signature, "unhashable" in remedies, picks)
        try:
            with _remedied(remedies, scopes), shared_caches_opened(row), _watching(row) as tests, _own_lines():
                exported = to_program(row, rows, specs)
        except InputError as error:
            sign = next((x for x in ("DataDependent", "unhashable") if x in str(error)), None)
            if pinned and (sign is None or sign in remedies):
                exported, tests = pinned
                break
            if sign is None or sign in remedies:
                raise _at_its_line(error) from error
            remedies.add(sign)
            continue
        pins = [test for test in tests if not test.expr.is_Boolean and not test.expr.is_Relational]
        files = {id(x.scope): x.scope for x in pins if re.search(r"\b(int\(|np\.|numpy\.)", x.line)}
        if "len(" not in remedies and any("len(" in test.line for test in pins):
            remedies.add("len(")
        elif files and not pinned:
            scopes, pinned = list(files.values()), (exported, tests)
        else:
            break
    _refuse_recurrence(exported, signature.paired)
    with reported():
        return Program(exported.run_decompositions(dict(_decompositions())), tests, length)


def _refuse_recurrence(exported: ExportedProgram, paired: bool) -> None:
    """By name, before torch unrolls it."""
    target = exported.graph.find_nodes(op="placeholder")[-1 - paired]
    following = descendants(exported.graph.nodes, [target])
    for node in exported.graph.nodes:
        if name_of(node) in _RECURRENT and node in following:
            raise refused(SCAN.format(_RECURRENT[name_of(node)]), node)


@contextmanager
def _remedied(remedies: set[str], scopes: list[dict[str, Any]]) -> Iterator[None]:
    """With real values beside the traced ones, code can read a weight with `.item()`. Python's `len` fixes a size."""
    plain = builtins.len

    def symbolic_len(x: Any) -> Any:
        return x.shape[0] if isinstance(x, Tensor) and x.dim() else plain(x)

    real = patch("torch._functorch.config.fake_tensor_propagate_real_tensors", "DataDependent" in remedies)
    # torch leaves a Parameter's real values uninitialised.
    copied = patch("torch._subclasses.meta_utils._safe_copy", lambda target, source: target.copy_(source.detach()))
    with (
        real,
        copied,
        patch("builtins.len", symbolic_len if "len(" in remedies else plain),
        conversions.symbolic_in(scopes),
    ):
        yield


def _own_lines() -> Any:
    """By default a node remembers only lines of `forward` methods, and none of the functions that they call."""
    return patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, frames: _innermost(frames))


def _innermost(frames: traceback.StackSummary) -> traceback.StackSummary:
    """The last frame of the model's own code, if any is."""
    inward = (x for x in frames[::-1] if x.filename not in _BETWEEN)
    called = takewhile(lambda x: not x.filename.startswith(_TRACING), inward)
    own = (x for x in called if not is_library(x.filename) and not x.filename.startswith("<"))
    return traceback.StackSummary.from_list(list(islice(own, 1)))


def _at_its_line(error: InputError) -> InputError:
    own = _innermost(traceback.extract_tb((error.__cause__ or error).__traceback__))
    return InputError(f"{error} (at {own[-1].filename}:{own[-1].lineno}: {own[-1].line})") if own else error


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """To core ATen, but for the operators that have rules of their own."""
    table: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
    table |= get_decompositions(
        [aten.var_mean, aten.rsub, aten.lerp, aten.addcmul, aten.addcdiv, aten.xlogy, aten.logaddexp]
    )
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    return {op: rule for op, rule in table.items() if op.overloadpacket.__name__ not in _WHOLE}


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, epsilon: float) -> Any:
    """torch's own decomposition leaves an operator that writes to its inputs."""
    shape, scale = [-1] + [1] * (x.dim() - 2), (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    result = (x - mean.view(shape)) * scale.view(shape)
    return result if bias is None else result + bias.view(shape), x.new_zeros(0), x.new_zeros(0)


@contextmanager
def _watching(root: nn.Module) -> Iterator[list[Test]]:
    """Notes the model's own branches and conversions. Those inside torch's operators choose only strides or kernels."""
    tests: list[Test] = []
    paths = {id(part): path.partition(".")[2] for path, part in root.named_modules()}

    def watched(name: str) -> Callable[..., Any]:
        original = getattr(SymNode, name)

        def method(node: SymNode, *args: Any, **kwargs: Any) -> Any:
            frame, module = inspect.currentframe(), ""
            while frame and (frame.f_code.co_filename in _BETWEEN or is_library(frame.f_code.co_filename)):
                if name == "bool_" and frame.f_code.co_filename not in (__file__, torch.__file__):
                    return original(node, *args, **kwargs)
                frame = frame.f_back
            if frame and node.expr.free_symbols:
                file, number, owner = frame.f_code.co_filename, frame.f_lineno, frame
                while owner and id(owner.f_locals.get("self")) not in paths:
                    owner = owner.f_back  # type: ignore[assignment]
                module = paths[id(owner.f_locals["self"])] if owner else ""
                line = f"{file}:{number}: {linecache.getline(file, number).strip():.120}"
                tests.append(Test(node.expr, module, line, frame.f_globals))
            return original(node, *args, **kwargs)

        return method

    methods: dict[str, Any] = {name: watched(name) for name in ("bool_", "guard_int", "guard_float")}
    with patch.multiple(SymNode, **methods):
        yield tests


def is_scalar(node: fx.Node) -> bool:
    return (
        isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        and node.target is not operator.getitem
    )
