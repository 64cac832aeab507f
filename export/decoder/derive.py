"""Reading a traced forward pass node by node, into what it computes for one token."""

import hashlib
import operator
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from mdha.errors import MdhaError, brief

from ..capture.nodes import BY_SHAPE, arguments, call, descendants, is_scalar, name_of
from ..capture.program import Program
from ..capture.refusals import AHEAD, LENGTH, Refusal, TooLong, module_of, refused
from .causality import prove_causal
from .ir import Cells, Term, Terms, content
from .length_tables import Tabulator
from .rules import elementwise, experts, indexing, layout, matmul, recurrence, reductions, time_axis
from .rules.operands import check_operands
from .time_tensor import MIXES, Axis, Context, TimeTensor

_RULES: dict[str, Any] = layout.RULES | time_axis.RULES | elementwise.RULES | reductions.RULES | matmul.RULES
_RULES |= indexing.RULES | recurrence.RULES | experts.RULES
_TAKE_SIZES = {*layout.RULES, "index_select", "native_group_norm", "loop"}
_FLEX = "uses flex_attention, which has no rule (give scaled_dot_product_attention the same mask instead)"
_SHAPES = {"sym_size", *BY_SHAPE}


class _Fault(Refusal):
    """A rule failed on what it should have read or refused. A table of the value may still stand in for it."""


@dataclass
class Derivation:
    program: Program
    terms: Terms
    tensors: dict[fx.Node, TimeTensor]
    logits: Cells
    last_only: bool
    """Whether the forward pass gives the last position's logits alone."""
    padding: list[Cells]
    """Each is true for a token that attention in standard operators hides, and that must not be the first."""

    def digest(self) -> bytes:
        """Equal for two derivations that compute the same."""
        known: dict[Term, Any] = {}

        def of(x: Any) -> Any:
            return content(x) if isinstance(x, Tensor) else list(map(of, x)) if isinstance(x, list | tuple) else x

        def of_cells(cells: Cells) -> Any:
            return sorted((known[term], content(at), content(local)) for term, at, local in self.terms.split(cells))

        loops = [term.data for term in self.terms.ancestors([self.logits]) if term.kind == "loop"]
        carried = {term: at for loop in loops for at, term in enumerate(self.terms.owners(loop["carried"]))}
        for term in self.terms.ancestors([self.logits, *(loop[x] for loop in loops for x in ("next", "result"))]):
            if term.kind == "loop":  # The terms of its body lead to its arguments.
                data, args = {"initial": term.data["initial"]}, [term.data["next"], term.data["result"]]
            else:
                data, args = {x: y for x, y in term.data.items() if x not in ("keys", "written")}, term.args
            parts = term.kind, carried.get(term), of(list(data.items())), list(map(of_cells, args))
            known[term] = hashlib.blake2b(repr(parts).encode()).digest()
        return hashlib.blake2b(repr(of_cells(self.logits)).encode()).digest()


def derive(program: Program, limit: int) -> Derivation:
    """Raises `InputError` for a node that is not causal, and `TooLong` where a table ends before `limit`."""
    context, values = Context(limit, program.symbols), dict[fx.Node, Any](program.constants)
    encoder, following = _encoder(context, program), descendants(program.nodes, program.inputs)
    context.read = _read
    tabulator, unread = Tabulator(context, values), dict[fx.Node, Refusal]()
    if picks := [node for node in program.picks if node in encoder]:
        raise refused("picks tokens of the source by their values, which has no rule", picks[0])
    try:
        with torch.no_grad():
            for node in program.needed([program.logits], stop=encoder):
                context.node = context.terms.node = node
                if node in encoder or node in program.inputs:
                    values[node] = _given(context, "source" if node in encoder else "tokens")
                elif node not in values:
                    waiting = [x for x in node.all_input_nodes if x in unread and name_of(node) not in _SHAPES]
                    if node in following or is_scalar(node):
                        values |= {x: tabulator.value(x, unread[x]) for x in waiting}
                        values[node] = _read(context, node, values)
                    elif waiting:
                        values[node], unread[node] = None, unread[waiting[0]]
                    else:
                        try:
                            values[node] = _read(context, node, values)
                        except Refusal as refusal:
                            values[node], unread[node] = None, type(refusal)(str(refusal), refusal.node or node)
            context.node = context.terms.node = program.logits
            logits = values[program.logits]
            if (
                not isinstance(logits, TimeTensor)
                or len(logits.axes) > 1
                or logits.cells.numel() != logits.cells.shape[-1]
            ):
                raise Refusal("gives no logits [batch, length, vocabulary] that follow the tokens")
            logits = logits if logits.rows == "last" and not logits.axes else context.exact(logits)
            used = context.terms.ancestors([logits.cells])
            for term in used:
                if term.refusal:
                    raise Refusal(term.refusal, term.node)
            padding = prove_causal(context.terms, used)
    except _Fault as fault:
        place = module_of(fault.node or context.node) or "forward"
        raise MdhaError(f"a bug in mdha stopped it at the model's {place}: {fault}; please report it") from fault
    except Refusal as refusal:
        raise refused(str(refusal), refusal.node or context.node) from None
    tensors = {node: x for node, x in values.items() if isinstance(x, TimeTensor)}
    return Derivation(program, context.terms, tensors, logits.cells.flatten(), logits.rows == "last", padding)


def _encoder(context: Context, program: Program) -> set[fx.Node]:
    """What follows from the source alone, but for masks that are made of its ids, which the rules must see into."""
    target, source = (descendants(program.nodes, program.inputs[index : index + 1]) for index in (0, 1))
    alone = {node for node in source - target if not _has_target_axis(context, node)}
    masks: set[fx.Node] = set()
    for node in (node for node in program.nodes if node in alone):
        reads = alone.intersection(node.all_input_nodes)
        if reads and reads <= masks | set(program.inputs) and name_of(node) not in matmul.RULES | indexing.RULES:
            masks.add(node)
    return {node for node in alone - masks if not _has_fixed_rows(context, node)}


def _has_fixed_rows(context: Context, node: fx.Node) -> bool:
    """As where learned keys are joined to the source's."""
    sizes = (size for size in getattr(node.meta.get("val"), "shape", ()) if isinstance(size, torch.SymInt))
    return any(
        (extra := size.node.expr - symbol).is_Integer and extra > 0 for size in sizes for symbol in context.symbols
    )


def _has_target_axis(context: Context, node: fx.Node) -> bool:
    sizes = [size for x in tree_leaves(node.meta.get("val")) for size in getattr(x, "shape", ())]
    symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
    return any(context.symbols.get(symbol) is False for symbol in symbols)


def _given(context: Context, kind: str) -> TimeTensor | None:
    """The ids, or something that the encoder computes. None for one that is not a row for each source token."""
    try:
        shape, times = context.shape()
    except (Refusal, AttributeError):
        return None
    if list(times.values()) != [(1, 0, kind == "source")]:
        return None
    cells = context.terms.add(Term(kind, [], context.result.dtype, axes=1, dynamic=True), shape)
    return TimeTensor(cells, (Axis(next(iter(times)), 1, kind == "source"),))


def _read(context: Context, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = arguments(node, values)
    name, given = name_of(node), [values[x] for x in node.all_input_nodes]
    if node.target is operator.getitem:
        if (item := args[0][args[1]]) is None:
            raise Refusal("uses a result that has no rule")
        return item
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        raise Refusal(
            _FLEX if "flex" in str(node.users) + name else "has control flow or a scan that depends on the data"
        )
    symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in given)
    if is_scalar(node) and (symbolic or name == "sym_size"):
        return node.meta["val"]
    if any(x is None for x in given) and name not in BY_SHAPE:
        raise Refusal("uses the source other than as the keys and values of cross-attention, which has no rule")
    if not symbolic and all(not isinstance(x, TimeTensor | None) for x in given):
        return call(node, values)
    if is_scalar(node):
        dynamic = context.terms.is_dynamic(args[0].cells)
        raise Refusal("reads a value that depends on the tokens into Python" if dynamic else LENGTH)
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    rule: Callable[..., Any] | None = _RULES.get(name, elementwise.elementwise if pointwise else None)
    if symbolic and name not in _TAKE_SIZES:
        raise Refusal(LENGTH)
    if rule is None:
        raise Refusal(_no_rule(name))
    check_operands(name, rule, args, kwargs)
    try:
        return rule(context, *args, **kwargs)
    except Refusal as refusal:
        first = [x.rows for x in given if isinstance(x, TimeTensor) and isinstance(x.rows, int) and x.rows > 1]
        if first and str(refusal) == MIXES:
            remedy = f"use torch.where with arange(length) < {first[0]}"
            raise Refusal(f"works on the first {first[0]} tokens alone, which has no rule; {remedy}") from None
        raise
    except (TooLong, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [x for x in frames if Path(x.filename).is_relative_to(Path(__file__).parent)][-1]
        place = f"{Path(last.filename).name}:{last.lineno}"
        raise _Fault(f"the rule for {name} failed in {place} ({brief(error)})") from error


def _no_rule(name: str) -> str:
    if "cum" in name or "scan" in name:
        return f"is a scan ({name}) along time that has no rule; write it as a Python loop over the tokens"
    if name.startswith("reflection_pad"):
        return f"{AHEAD}: it pads with a reflection of the sequence"
    if "batch_norm" in name:
        return "normalises over time, so each result depends on later tokens"
    if name in ("nonzero", "masked_select") or "unique" in name:
        return "picks tokens by their values in a way that has no rule (index with a boolean mask instead)"
    if "fft" in name:
        return "is a Fourier transform, which mixes all tokens"
    return f"uses the operator {name}, for which no rule shows that it is causal"
