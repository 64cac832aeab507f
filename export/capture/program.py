"""A generator's forward pass as a functional graph, for one row of symbolic length."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

from mdha.errors import InputError
from mdha.runtime.bundle.manifest import TensorSpec

from .checks import decisions
from .experts import as_indexed_experts
from .guards import Condition, at_sizes
from .indexers import as_dense_attention
from .loop_folding import fold_loops
from .loops import ROUNDS, Loops
from .masked_index import Picks, Selections
from .nodes import Partial, ancestors, descendants, name_of
from .places import scopes_of
from .refusals import refused_by
from .scans import as_recurrences
from .signature import LEAST_PROBABILITY, Signature
from .tracing import Trace, capture, reported

aten = torch.ops.aten
_WHOLE = {"linear", "matmul", "scaled_dot_product_attention", "layer_norm", "rms_norm", "silu", "softplus", "elu"}
_WHOLE |= {"unfold", "roll", "flip", "cumprod", "polar", "complex", "leaky_relu", "hardtanh", "reshape", "nan_to_num"}
_WHOLE |= {f"{kind}_pad{rank}d" for kind in ("replication", "reflection") for rank in (1, 2, 3)}
_SOURCE_LENGTH = 7


class Program:
    """`inputs` are the target's ids and any source's."""

    def __init__(self, trace: Trace, exported: ExportedProgram) -> None:
        self.trace, self.graph, self.length = trace, exported.graph, trace.sizes["length"]
        self.guards = [guard for guard in trace.guards() if guard.own]
        """The tests that the model's own code made of a length."""
        self.nodes = list(self.graph.nodes)
        self.picks = [node for node in self.nodes if name_of(node) == "picked"]
        self.decisions = decisions(self.graph, trace.places)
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
        sizes = [node.meta["val"].shape[1] for node in self.inputs]
        self.pinned = any(not isinstance(size, torch.SymInt) or size.node.expr.is_number for size in sizes)
        self.symbols = {} if self.pinned else {size.node.expr: bool(index) for index, size in enumerate(sizes)}

    def needed(self, wanted: Collection[fx.Node], stop: Collection[fx.Node] = ()) -> list[fx.Node]:
        return ancestors(self.nodes, wanted, stop)

    def run(
        self,
        wanted: Collection[fx.Node],
        given: Mapping[fx.Node, Any],
        see: Callable[[fx.Node, Any], None] | None = None,
    ) -> dict[fx.Node, Any]:
        """The wanted nodes' values. With `see`, each is shown to it as it is computed, and none is kept."""
        found: dict[fx.Node, Any] = {}

        def keep(node: fx.Node, value: Any) -> None:
            if node in wanted:
                (see or found.__setitem__)(node, value)

        # Rows that a mask would not have picked are computed too.
        Partial(self.graph, self.needed(wanted), keep, harmless=bool(self.picks))({**self.constants, **given})
        return found

    def holds(self, guard: Condition, lengths: np.ndarray) -> np.ndarray:
        """Whether it does where every sequence has each of these lengths."""
        return np.broadcast_to(at_sizes(guard.expr, dict.fromkeys(guard.axes, lengths * 1.0)), lengths.shape)


def program_of(signature: Signature, length: int) -> Program:
    """Code that picks tokens by their values is traced again, as if it picked them all."""
    try:
        plain = traced(signature, length, None)
        following = descendants(plain.nodes, plain.inputs[:1]).intersection(plain.needed([plain.logits]))
        if not any(map(_picks_rows, following)):
            return plain
        result: Program | InputError = plain
    except InputError as error:
        if "tensor's values" not in str(error) and "depends on the tokens" not in str(error):
            raise
        result = error
    with suppress(InputError):
        if (dense := traced(signature, length, "every row")).picks:
            return dense
    if isinstance(result, InputError):
        raise result
    return result


def _picks_rows(node: fx.Node) -> bool:
    masks = (x for x in node.all_input_nodes[1:] if getattr(x.meta.get("val"), "dtype", None) == torch.bool)
    return name_of(node) == "nonzero" or (name_of(node) == "index" and any(masks))


def traced(signature: Signature, length: int, picks: Picks | None, scopes: Sequence[dict[str, Any]] = ()) -> Program:
    """`scopes` are the global names of more files with a loop over the tokens, beside those of the module's classes."""
    rows = signature.rows(length, _SOURCE_LENGTH + (length == _SOURCE_LENGTH))
    specs = [TensorSpec(name=axis, dtype="int64", shape=[1, axis]) for axis in ("length", "source_length")[: len(rows)]]
    asked: set[Any] = set()
    loops = list(scopes)
    call = partial(with_known_operators, signature, loops)
    trace = capture(signature.module, call, rows, specs, partial(Selections, picks, asked) if picks else nullcontext)
    loops += [x.place.scope for x in trace.guards() if x.counts and x.place and "range(" in x.place.code]
    if new := [
        scope for scope in loops if not any(scope is known for known in [*scopes, *scopes_of(signature.module)])
    ]:
        return traced(signature, length, picks, [*scopes, *new])
    if trace.program is None:
        assert trace.error is not None
        raise trace.error
    trace.reads |= asked
    with reported():
        exported = trace.program.run_decompositions(dict(_decompositions()))
    fold_loops(exported.graph, signature.paired)
    if signature.probabilities:
        _take_off_softmax(exported.graph)
    program = Program(trace, exported)
    _refuse_branches(program)
    return program


def _refuse_branches(program: Program) -> None:
    """One on the weights alone is settled, and one on the positions is left to `decoder.lengths`."""
    following = descendants(program.nodes, program.inputs)
    places = [x.place for x in program.decisions if not x.is_check and x.holds in following]
    for place in [*places, *(x.place for x in program.trace.lost if x.own)]:
        raise refused_by("reads a value that depends on the tokens into Python, and decides by it", place)


def with_known_operators(
    signature: Signature, scopes: list[dict[str, Any]], module: nn.Module, rows: list[Tensor]
) -> Tensor:
    """The logits, with scans, experts and loops over the tokens as our own operators, which an encoder lacks."""
    with ExitStack() as stack:
        if not signature.paired:
            stack.enter_context(as_recurrences(module))
            stack.enter_context(as_indexed_experts())
            stack.enter_context(as_dense_attention(module))
        if isinstance(length := rows[0].shape[1], torch.SymInt) and length.node.hint >= ROUNDS:
            stack.enter_context(Loops(length, scopes).within([*scopes_of(module), *scopes]))
        return signature.logits(module, rows)


def _take_off_softmax(graph: fx.Graph) -> None:
    """log(clamp(softmax(x))) -> clamp(log_softmax(x)), which half precision can hold too."""
    log: Any = graph.output_node().args[0][-1]  # type: ignore[index]
    node = clamp = log.args[0]
    while len((node := node.args[0]).users) == 1 and name_of(node) in ("view", "reshape", "permute", "clone", "alias"):
        pass
    if name_of(node) == "_softmax" and len(node.users) == 1:
        node.target, log.target = aten._log_softmax.default, aten.alias.default
        clamp.update_arg(1, math.log(LEAST_PROBABILITY))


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
