"""Showing from a trace that no row of a batch affects another, by following the batch axis through each operator.

Whatever is not known to keep rows apart counts as mixing them.
"""

import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ..capture.nodes import name_of
from .regions import Region


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view _unsafe_view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
_FILLS = _names("zeros ones full empty new_zeros new_ones new_full new_empty")
_ELEMENTWISE = _names(
    """to _to_copy type_as contiguous clone alias detach copy fill zero dropout feature_dropout alpha_dropout where
    masked_fill zeros_like ones_like full_like empty_like expand expand_as broadcast_to gelu silu mish softplus elu selu
    leaky_relu relu6 hardtanh hardswish hardsigmoid log_sigmoid prelu __and_ __or_ __xor_ __iand_ __ior_ floor_divide
    transpose permute t mT numpy_T movedim swapaxes one_hot layer_norm rms_norm matmul mm bmm baddbmm addmm linear"""
)
_ALONG_DIMS = _names(
    """softmax _softmax log_softmax sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean
    logsumexp cumsum cumprod cummax logcumsumexp linalg_vector_norm linalg_norm norm cat concat slice narrow select
    split split_with_sizes chunk unbind flip roll sort argsort topk glu unfold diff cosine_similarity"""
)
_PER_SAMPLE = _names(
    """conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d group_norm instance_norm batch_norm avg_pool1d
    avg_pool2d max_pool1d max_pool2d
    max_pool1d_with_indices adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
    upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d"""
)
_REDUCTIONS = dict.fromkeys(("any", "max", "amax"), 1) | dict.fromkeys(("all", "min", "amin"), -1)
_SIGNS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_names("ge gt greater greater_equal"), (1, -1)),
    **dict.fromkeys(_names("le lt less less_equal"), (-1, 1)),
    **dict.fromkeys(_names("logical_and logical_or __and_ __or_ bitwise_and bitwise_or"), (1, 1)),
    **dict.fromkeys(_names("logical_not bitwise_not"), (-1,)),
}
_SIZE_ARGUMENTS = ("size", "sizes", "shape", "shapes", "repeats")


class _Rows(NamedTuple):
    """The axis holds `outer` x batch x anything. Each value is computed from its own row alone."""

    axis: int
    outer: Any = 1
    numbers: bool = False
    """It is `arange(batch)`, which is of use only for picking from each row."""


class _Mixed(Exception):
    pass


_MIXED = _Rows(-1)


def mixing(region: Region, axis: str = "batch") -> str | None:
    """The first operator through which one row may reach another's results, or None."""
    assert region.program is not None
    if axis in region.pinned():
        return "a fixed batch size"
    follower = _Follower(region, axis)
    given = region.program.graph_signature.user_inputs
    graph = region.program.graph
    try:
        rows = {x: _Rows(follower.axis(x.meta["val"])) for x in graph.find_nodes(op="placeholder") if x.name in given}
    except _Mixed:
        return "an input that has no batch axis"
    outputs = follower.follow(graph, rows)
    for node, found in outputs:
        if found is _MIXED or follower.spoilt:
            return follower.first or "an operator"
        if found is None or found.numbers or follower.size(node.meta["val"].shape[found.axis]) != follower.batch:
            return "an output that has no batch axis"
    # Requests that are refused together are run again one by one. But none may pass for its neighbours' sake.
    if any(_trend(check.holds, rows) not in (-1, 0) for check in region.checks()):
        return "a check on the whole batch"
    return None


def _trend(node: Any, rows: Mapping[fx.Node, Any]) -> int | None:
    """Whether a single value can only rise (1) or only fall (-1) as rows are added, or stays (0)."""
    if not isinstance(node, fx.Node) or rows.get(node) is None:
        return 0
    name = name_of(node)
    first: Any = node.args[0]
    if isinstance(rows.get(first), _Rows) and rows[first] is not _MIXED:
        counts = name == "sum" and first.meta["val"].dtype == torch.bool
        return 1 if counts else _REDUCTIONS.get(name)
    trends = [_trend(x, rows) for x in node.args[:2]] + [0]
    if name in _RESHAPES | _names("to _to_copy clone detach"):
        return trends[0]
    signs = _SIGNS.get(name)
    if name in ("eq", "ne") and trends[1] == 0:
        signs = _signs_of_equality(node)
    if signs is None or None in trends:
        return None
    found = {sign * (trend or 0) for sign, trend in zip(signs, trends, strict=False)} - {0}
    return found.pop() if len(found) == 1 else None


def _signs_of_equality(node: fx.Node) -> tuple[int] | None:
    """A truth value or a count is at its least at 0, and a truth value at its most at 1."""
    source: Any = node.args[0]
    number = node.args[1].args[0] if isinstance(node.args[1], fx.Node) and node.args[1].args else node.args[1]
    while name_of(source) in _RESHAPES | _names("to _to_copy clone detach") and source.meta["val"].dtype != torch.bool:
        source = source.args[0]
    truth, sign = source.meta["val"].dtype == torch.bool, 1 if name_of(node) == "eq" else -1
    if number == 0 and (truth or name_of(source) == "sum"):
        return (-sign,)
    return (sign,) if number == 1 and truth else None


class _Follower:
    def __init__(self, region: Region, axis: str) -> None:
        self.batch = sympy.Symbol("batch", integer=True, positive=True)
        first = {name: x for x, name in region.symbols.items()} | {axis: self.batch}
        self._symbols = {x: first[name] for x, name in region.symbols.items()}
        self.first, self.spoilt = "", False

    def size(self, x: Any) -> Any:
        symbolic = isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)
        return x.node.expr.xreplace(self._symbols) if symbolic else sympy.Integer(x)

    def axis(self, x: Tensor) -> int:
        found = [index for index, size in enumerate(x.shape) if self.size(size).has(self.batch)]
        if len(found) != 1 or sympy.cancel(self.size(x.shape[found[0]]) / self.batch).has(self.batch):
            raise _Mixed
        return found[0]

    def follow(self, graph: fx.Graph, rows: dict[fx.Node, Any]) -> list[tuple[fx.Node, Any]]:
        """A tensor that has nothing to do with the batch has no entry in `rows`."""
        for node in (node for node in graph.nodes if node.op == "call_function"):
            if node.target is operator.getitem:
                found = rows.get(node.args[0])
                rows[node] = found[node.args[1]] if isinstance(found, list) else found
            elif name_of(node) == "wrap_with_set_grad_enabled":
                inner = getattr(graph.owning_module, node.args[1].target).graph
                given = zip(inner.find_nodes(op="placeholder"), node.args[2:], strict=True)
                rows[node] = [found for _, found in self.follow(inner, {x: rows.get(y) for x, y in given})]
            elif name_of(node) not in ("sym_size", "sym_numel", "_assert_tensor_metadata", "_assert_scalar"):
                try:
                    rows[node] = self._through(node, rows)
                except _Mixed:
                    rows[node], self.first = _MIXED, self.first or name_of(node)
                if rows[node] is not None and getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                    # Views of what it writes to keep their own entries.
                    self.spoilt |= rows[node] is _MIXED or rows[node] != rows.get(tree_leaves(node.args)[0])
        return [(x, rows.get(x)) for x in tree_leaves(graph.output_node().args)]

    def _counts_rows(self, argument: Any) -> bool:
        values = [x.meta.get("val") for x in tree_leaves(argument) if isinstance(x, fx.Node)]
        return any(hasattr(x, "node") and self.size(x).has(self.batch) for x in values)

    def _through(self, node: fx.Node, rows: Mapping[fx.Node, Any]) -> Any:
        name = name_of(node)
        result: Any = node.meta.get("val")
        operands = {x: rows[x] for x in node.all_input_nodes if rows.get(x) is not None}
        if any(x is _MIXED or isinstance(x, list) for x in operands.values()):
            raise _Mixed
        if not isinstance(node.target, torch._ops.OpOverload):
            if operands or (self._counts_rows(node.args) and not hasattr(result, "node")):
                raise _Mixed
            return None
        schema = node.target._schema.arguments
        args: dict[str, Any] = {x.name: x.default_value for x in schema}
        args |= dict(zip(args, node.args, strict=False)) | dict(node.kwargs)
        counted = {key for key, x in args.items() if key not in _SIZE_ARGUMENTS and self._counts_rows(x)}
        if name == "arange" and counted == {"end"} and not args.get("start") and args.get("step", 1) == 1:
            return _Rows(self.axis(result), numbers=True) if self._is_batch(args["end"]) else _MIXED
        if name == "slice" and counted == {"end"} and self._is_batch(args["end"]) and operands:
            found = operands[args["self"]]
            if found.axis == args["dim"] and self._is_batch(args["self"].meta["val"].shape[found.axis]):
                counted, args["end"] = set(), None
        if counted:
            raise _Mixed
        if name in _FILLS or not operands:
            if not self._counts_rows([args.get(key) for key in _SIZE_ARGUMENTS]):
                return None
            if name in _FILLS or name in ("expand", "broadcast_to", "repeat"):
                return _Rows(self.axis(result))
            raise _Mixed
        first, found = next(iter(operands.items()))
        if name == "slice" and not args["start"] and args["step"] == 1 and args["end"] in (None, sys.maxsize):
            return found
        if name in _RESHAPES and first is args["self"]:
            return self._reshaped(first.meta["val"], found, result)
        if name == "index":
            operands = self._indexed(args, operands)
        elif any(x.numbers for x in operands.values()):
            raise _Mixed
        elif (
            name in ("repeat", "repeat_interleave")
            and [*operands] == [args.get("self")]
            and args.get("dim", 0) is not None
        ):
            times = self.size(result.shape[self.axis(result)]) / self.size(first.meta["val"].shape[found.axis])
            if self._counts_rows(args["repeats"]) or node.target is torch.ops.aten.repeat_interleave.self_Tensor:
                raise _Mixed
            return _Rows(self.axis(result), found.outer * (times if name == "repeat" else 1))
        elif not _keeps_apart(node, args, operands):
            raise _Mixed
        layouts = {(self.size(x.meta["val"].shape[y.axis]), y.outer) for x, y in operands.items()}
        results = [x for x in tree_leaves(result) if x is not None]
        if not all(isinstance(x, Tensor) for x in results):
            raise _Mixed
        places = [_Rows(self.axis(x), next(iter(layouts))[1]) for x in results]
        if len(layouts | {(self.size(x.shape[y.axis]), y.outer) for x, y in zip(results, places, strict=True)}) > 1:
            raise _Mixed
        return places[0] if isinstance(result, Tensor) else places

    def _is_batch(self, x: Any) -> bool:
        return bool(self.size(x.meta["val"] if isinstance(x, fx.Node) else x) == self.batch)

    def _reshaped(self, x: Tensor, found: _Rows, result: Tensor) -> _Rows:
        """The number of values before and after the batch, in memory order, stays the same."""
        axis = self.axis(result)
        old, new = ([self.size(size) for size in y.shape] for y in (x, result))
        outer = found.outer * math.prod(old[: found.axis]) / sympy.prod(new[:axis], sympy.Integer(1))
        inner = old[found.axis] / found.outer * math.prod(old[found.axis + 1 :]) / math.prod(new[axis + 1 :])
        for candidate in map(sympy.cancel, (outer, new[axis] / inner)):
            if all(sympy.denom(sympy.cancel(y)) == 1 for y in (candidate, new[axis] / self.batch / candidate)):
                return _Rows(axis, candidate, found.numbers)
        raise _Mixed

    def _indexed(self, args: dict[str, Any], operands: dict[fx.Node, _Rows]) -> dict[fx.Node, _Rows]:
        """`table[ids]`, `x[:, places]` and `x[arange(batch), places]`."""
        indices = list(args["indices"])
        if any(x is not None and x.meta["val"].dtype == torch.bool for x in indices):
            raise _Mixed
        if (found := operands.get(args["self"])) is not None:
            own = indices.pop(found.axis) if found.axis < len(indices) else None
            if found.numbers or (own is not None and not (own in operands and operands[own].numbers)):
                raise _Mixed
        if any(x in operands and operands[x].numbers for x in indices):
            raise _Mixed
        return operands


def _keeps_apart(node: fx.Node, args: dict[str, Any], operands: dict[fx.Node, _Rows]) -> bool:
    """Given that each result has one batch axis, laid out as the operands' are."""
    name, first = name_of(node), tree_leaves(node.args)[0]
    from_end = {x: found.axis - x.meta["val"].dim() for x, found in operands.items()}
    if name in _ALONG_DIMS or name in ("gather", "scatter", "scatter_add", "take_along_dim", "index_select"):
        dims = next((args[key] for key in ("dim", "dims", "dimension") if key in args), None)
        if dims is None and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return True
        if name == "index_select" and len(operands) == 1 and first not in operands:
            return True
        tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]
        if name not in _ALONG_DIMS and len(operands) != (1 if name == "index_select" else len(tensors)):
            return False
        dims = [dims] if isinstance(dims, int) else dims
        return bool(dims) and not any(dim in (operands[x].axis, from_end[x]) for x in operands for dim in dims or ())
    if name in _PER_SAMPLE:
        return [*operands] == [first] and operands[first].axis == 0 and not args.get("training")
    match name:
        case "scaled_dot_product_attention" | "tril" | "triu":
            return max(from_end.values()) < -2
        case "pad" | "constant_pad_nd":
            return not any(args["pad"][-2 * from_end[first] - 2 : -2 * from_end[first]])
        case "embedding":
            return first not in operands
        case "_symbolic_multi_out" if args["op_type"] in ("LSTM", "GRU", "RNN"):
            return all(found.axis == min(1, x.meta["val"].dim() - 1) for x, found in operands.items())
        case "stack":
            return True
        case "einsum":
            terms = args["equation"].replace(" ", "").partition("->")[0].split(",")
            pairs = [(term, x) for term, x in zip(terms, args["tensors"], strict=True) if x in operands]
            return len({_letter(term, operands[x].axis, from_end[x]) for term, x in pairs}) == 1
        case "lstm" | "gru" | "rnn_tanh" | "rnn_relu":
            wanted = dict.fromkeys(tree_leaves(args["hx"]), 1) | {first: 0 if args.get("batch_first") else 1}
            return "batch_first" in args and {x: found.axis for x, found in operands.items()} == wanted
        case "baddbmm" | "addmm" | "linear" if (
            from_end.get(args.get("mat1", args.get("batch1", args.get("input", first)))) == -1
        ):
            return False  # The batch is summed over, although the bias may bring it back.
    return name in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _letter(term: str, axis: int, from_end: int) -> str:
    before, _, after = term.partition("...")
    return before[axis] if axis < len(before) else after[from_end] if -from_end <= len(after) else "..."
