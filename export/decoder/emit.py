"""Writing terms as nodes: each term's value once, and the slices and gathers that bring cells into place."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha.runtime.graph.composites import DOMAIN
from mdha.runtime.graph.editing import Builder, add_weight

from ..capture.places import PLACE, Place
from ..capture.refusals import Refusal, line_of, module_of
from .ir import Cells, Term, content
from .key_reads import REDUCTIONS, made_of_flags
from .onnx_ops import along_rows, elementwise, onnx_type
from .state import RECURRING, Plan

_MOST_RUNS = 3
Domain = Literal[
    "tokens", "selected", "keys", "pairs", "swapped pairs", "source keys", "source pairs", "swapped source pairs"
]
"""The leading axes: [B, T], [B, selected], [1 or B, W], and for pairs any that broadcast to [B, T, W]."""


class Writer:
    """`graph` gets the weights. `given` has the step's inputs, and `places` each token's position."""

    length: int | str = "length"

    def __init__(self, plan: Plan, graph: ir.Graph, given: dict[str, ir.Value], places: ir.Value | None = None) -> None:
        self.plan, self.terms, self.graph, self.op, self.given = plan, plan.terms, graph, Builder(), given
        self.places = places or self.composite(
            "Positions", given["tokens"], given["positions"], last=self.terms.limit - 1
        )
        self.slices: dict[ir.Node, tuple[int, int, int]] = {}
        """Each Slice of channels, with its start, its stop and the width that it is taken from."""
        self._homes: dict[tuple[Term, Domain], tuple[ir.Value, int, int]] = {}
        self._made: dict[Any, ir.Value] = {}
        self._named = 0
        self.name_nodes("")

    def composite(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.op(f"{DOMAIN}::{kind}", *inputs, **attributes)

    def stateful(self, term: Term) -> ir.Value:
        raise NotImplementedError

    def over_keys(self, term: Term, domain: Domain) -> ir.Value:
        """Query-key products, their softmax, or a reduction over the keys."""
        raise NotImplementedError

    def cached(self, cells: Cells, domain: Domain) -> ir.Value:
        """Each key's token's values, [B, W, cells]."""
        raise NotImplementedError

    def window(self, domain: Domain) -> ir.Value:
        return self.given["source_window" if "source" in domain else "window"]

    def name_nodes(self, module: str, place: Place | None = None) -> None:
        for index, node in enumerate(self.op.nodes[self._named :], self._named):
            node.name, node.meta[PLACE] = f"{module}/{node.op_type}_{index}".removeprefix("/"), place
            for position, value in enumerate(node.outputs):
                value.name = value.name or f"{node.name}:{position}"
        self._named = len(self.op.nodes)

    def once(self, key: Any, make: Any) -> ir.Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def weight(self, tensor: Tensor, name: str) -> ir.Value:
        """Small ones are shared where they are equal."""
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        name = self.plan.derived.program.names.get(tensor.untyped_storage().data_ptr(), name)
        key = content(tensor) if tensor.numel() <= 2**20 else _identity(tensor)
        return self.once(key, lambda: add_weight(self.graph, name, _lazy([tensor], 0)))

    def value(self, cells: Cells, domain: Domain = "tokens") -> ir.Value:
        """[leading axes, *cells.shape]."""
        flat = self.once((content(cells.flatten()), domain), lambda: self._arranged(cells.flatten(), domain))
        return flat if cells.dim() == 1 else self._reshaped(flat, cells.shape, domain)

    def _reshaped(self, x: ir.Value, shape: Sequence[int], domain: Domain) -> ir.Value:
        return self.op("Reshape", x, [0] * (2 + domain.endswith("pairs")) + list(shape))

    def _operand(self, cells: Cells, domain: Domain, name: str) -> ir.Value:
        """Like `value`, but it may be anything that broadcasts to that."""
        same = cells.dim() == 1 and bool((cells == cells[0]).all())
        if (values := self.terms.fixed(cells[0] if same else cells)) is not None:
            return self.weight(values, f"{name}.constant")
        return self.value(cells[:1] if same else cells, domain)

    def _arranged(self, cells: Cells, domain: Domain) -> ir.Value:
        """A few runs of neighbouring channels are sliced and joined. Any other order is gathered."""
        homes: dict[ir.Value, tuple[int, int]] = {}
        order, total = torch.empty_like(cells), 0
        for term, at, local in self.terms.split(cells):
            if "values" in term.data:
                used, local = local.unique(return_inverse=True)
                home = self.once((term, content(used), domain), partial(self._stored, term, used, domain)), 0, len(used)
            elif domain.endswith("keys") and term.dynamic and not made_of_flags(self.terms, term):
                used, local = local.unique(return_inverse=True)
                home = (
                    self.once((term, content(used), domain), partial(self.cached, term.base + used, domain)),
                    0,
                    len(used),
                )
            else:
                home = self.home(term, domain)
            if home[0] not in homes:
                homes[home[0]], total = (total, home[2]), total + home[2]
            order[at] = homes[home[0]][0] + home[1] + local
        starts = torch.tensor([start for start, _ in homes.values()])
        breaks = (order[1:] != order[:-1] + 1) | torch.isin(order[1:], starts)
        edges = [0, *(breaks.nonzero()[:, 0] + 1).tolist(), len(order)]
        in_runs, pieces = len(edges) - 1 <= max(_MOST_RUNS, len(homes)), list(homes)
        if in_runs:
            runs = [(int(order[first]), last - first) for first, last in pairwise(edges)]
            pieces = [
                self._sliced(x, first - start, first - start + count, width, domain)
                for first, count in runs
                for x, (start, width) in homes.items()
                if start <= first < start + width
            ]
        if len(pieces) > 1 and domain.endswith("pairs"):
            pieces = [self.op("Expand", x, self.full_shape(domain)) for x in pieces]
        elif len(pieces) > 1 and domain.endswith("keys") and self.terms.is_dynamic(cells):
            rows = self.op("Concat", self.op("Shape", self.given["positions"]), [1, 1], axis=0)
            pieces = [self.op("Expand", x, rows) for x in pieces]
        whole = pieces[0] if len(pieces) == 1 else self.op("Concat", *pieces, axis=-1)
        return whole if in_runs else self.op("Gather", whole, self.weight(order, "channels"), axis=-1)

    def _sliced(self, x: ir.Value, start: int, stop: int, width: int, domain: Domain) -> ir.Value:
        if stop - start == width:
            return x
        result = self.once((x, start, stop), lambda: self.op("Slice", x, [start], [stop], [-1]))
        if domain == "tokens" and (node := result.producer()):
            self.slices[node] = start, stop, width
        return result

    def full_shape(self, domain: Domain) -> ir.Value:
        keys, given = domain.endswith("keys"), self.given
        sized = [given["select" if domain == "selected" else "tokens"]] * (not keys)
        sized += [] if domain in ("tokens", "selected") else [self.window(domain)]
        return self.once(
            domain, lambda: self.op("Concat", *[[1]] * keys, *(self.op("Shape", x) for x in sized), [1], axis=0)
        )

    def _positions(self, domain: Domain) -> ir.Value:
        if domain.endswith("keys"):
            return self.once(
                ("places", domain),
                lambda: self.op("Unsqueeze", self.op("Min", self.window(domain), self.terms.limit - 1), [0]),
            )
        return (
            self.places if domain == "tokens" else self.op("GatherElements", self.places, self.given["select"], axis=1)
        )

    def _stored(self, term: Term, columns: Tensor, domain: Domain) -> ir.Value:
        """Some channels of a constant, of a table of positions, or of a grid of pairs."""
        values, op = term.data["values"], self.op
        values = values if len(columns) == term.width else values[..., columns]
        if (
            term.kind == "table"
            and torch.equal(values, torch.arange(self.terms.limit)[:, None])
            and values.dtype == torch.int64
        ):
            return op("Unsqueeze", self._positions(domain), [2])
        table = self.weight(
            values.flatten(0, term.axes - 1) if term.axes else values, f"{module_of(term.node)}.{term.kind}".lstrip(".")
        )
        if term.kind != "grid":
            return (
                op("Gather", table, self._positions(domain))
                if term.axes
                else op("Expand", table, self.full_shape(domain))
            )
        places = [op("Unsqueeze", self.places, [2]), op("Unsqueeze", self._positions(_keys(domain)), [1])]
        first, second = places[::-1] if _is_swapped(domain) else places
        return op("Gather", table, op("Add", op("Mul", first, self.terms.limit), second))

    def home(self, term: Term, domain: Domain) -> tuple[ir.Value, int, int]:
        """The value that holds the term's channels, where they start in it, and its width."""
        if (term, domain) not in self._homes:
            members = self.plan.group(term)
            if domain == "selected" and term not in self.plan.head:
                value = self.composite("SelectRows", self.home(term, "tokens")[0], self.given["select"])
            else:
                value = self._computed(term, domain)
                if domain == "tokens" and members[0] in self.plan.stage_of:
                    value.name = self.plan.stage_of[members[0]]
            self.name_nodes(module_of(term.node), line_of(term.node))
            widths = [member.width for member in members]
            if domain in ("tokens", "selected"):  # Shape inference would lose the axes' names in a composite op.
                value.type = ir.TensorType(onnx_type(term.dtype))
                value.shape = ir.Shape(["batch", self.length if domain == "tokens" else domain, sum(widths)])
            for index, member in enumerate(members):
                self._homes[member, domain] = value, sum(widths[:index]), sum(widths)
        return self._homes[term, domain]

    def _computed(self, term: Term, domain: Domain) -> ir.Value:
        op, kind, data, module = self.op, term.kind, term.data, module_of(term.node) or "model"
        if kind == "tokens":
            ids = self.given["tokens"]
            ids = op("GatherElements", ids, self.given["select"], axis=1) if domain == "selected" else ids
            return op("Unsqueeze", ids, [2])
        if kind in ("window", "attention", "cross_attention", *RECURRING):
            return self.stateful(term)
        if kind in ("scores", "weights", *REDUCTIONS):
            return self.over_keys(term, domain)
        if kind == "swapped":
            other = domain.removeprefix("swapped ") if _is_swapped(domain) else f"swapped {domain}"
            return self.value(term.args[0], cast(Domain, other))
        if kind == "along":
            by_key = data["axis"] != _is_swapped(domain)
            return op(
                "Unsqueeze", self.value(term.args[0], _keys(domain) if by_key else "tokens"), [1 if by_key else 2]
            )
        if "elementwise" in data or kind == "cast":
            operands = [self._operand(x, domain, module) for x in term.args]
            return elementwise(op, term, operands, self.terms.owners(term.args[-1])[0].dtype)
        if kind == "lookup":
            table, index = data["table"], term.args[0]
            table = self.weight(table if table.dim() <= 2 else table.flatten(1), f"{module}.table")
            if len(index) == 1 and data["table"].dim() > 1 and domain == "tokens":
                plain = self.terms.owners(index)[0].kind == "tokens"
                return op("Gather", table, self.given["tokens"] if plain else op("Squeeze", self.value(index), [2]))
            return self._reshaped(op("Gather", table, self.value(index, domain)), [term.width], domain)
        if kind == "gather" and domain.endswith("pairs"):
            return self._picked_by_key(term, domain)
        if kind == "experts":
            return self._experts(term, domain, module)
        if kind == "source":
            raise Refusal("uses the source other than in cross-attention, which has no rule", term.node)
        flat = term.args[0].dim() == 2 and len(term.args[0]) == 1
        read = self._operand if kind == "matmul" else lambda cells, domain, _: self.value(cells, domain)
        x = [read(cells[0] if flat else cells, domain, module) for cells in term.args]
        if kind == "linear" and term.scored:
            # Heads are mixed as a batch of one matrix, which is never quantised: a mask's values would set the scale.
            result = op("MatMul", x[0], self.weight(data["weight"].T[None], f"{module}.weight"))
            result = result if data["bias"] is None else op("Add", result, self.weight(data["bias"], f"{module}.bias"))
        elif kind == "linear":
            result = self._product(self.plan.group(term), x[0], module)
        elif kind in ("layer_norm", "rms_norm"):
            scale = torch.ones(term.args[0].shape[1]) if data["weight"] is None else data["weight"]
            x += [
                self.weight(w, f"{module}.{n}") for n, w in (("weight", scale), ("bias", data["bias"])) if w is not None
            ]
            name = "LayerNormalization" if kind == "layer_norm" else "RMSNormalization"
            result = op(name, *x, axis=-1, epsilon=float(data["epsilon"]))
        else:
            result = along_rows(op, term, x)
        return result if flat else self._reshaped(result, [term.width], domain)

    def _picked_by_key(self, term: Term, domain: Domain) -> ir.Value:
        """Each query's row of biases, read at each key's distance, without repeating the row for every key."""
        rows, index = term.args
        if index.shape[1] != 1 or any(x.axes == 2 and x.kind != "along" for x in self.terms.owners(rows)):
            raise Refusal("gathers across token pairs in a way that has no rule", term.node)
        at = self.op("Expand", self.value(index[:, 0], domain), self.full_shape(domain))
        along = self.terms.only(rows)
        if along is not None and along.kind == "along" and along.data["axis"] == _is_swapped(domain):
            data = self.op("Transpose", self.value(along.args[0][rows - along.base]), perm=[0, 1, 3, 2])
            return self.op("GatherElements", data, at, axis=2)
        raise Refusal("gathers across token pairs in a way that has no rule", term.node)

    def _product(self, members: list[Term], x: ir.Value, module: str) -> ir.Value:
        weights, names = [term.data["weight"].float() for term in members], self.plan.derived.program.names
        name = names.get(weights[0].untyped_storage().data_ptr(), f"{module}.weight")
        name = name if len(members) == 1 else f"{module.rpartition('.')[0]}.qkv.weight".lstrip(".")
        tables = (_identity(term.data["table"]) for term in self.plan.order if term.kind == "lookup")
        if len(members) == 1 and _identity(weights[0]) in tables:  # A tied weight stays one tensor.
            matrix = self.op("Transpose", self.weight(weights[0], name), perm=[1, 0])
        else:
            key = tuple(map(_identity, weights))
            matrix = self.once(key, lambda: add_weight(self.graph, name, _lazy([weight.T for weight in weights], 1)))
        result = self.op("MatMul", x, matrix)
        if all(term.data["bias"] is None for term in members):
            return result
        biases = [
            torch.zeros(len(w)) if x.data["bias"] is None else x.data["bias"]
            for x, w in zip(members, weights, strict=True)
        ]
        return self.op("Add", result, self.weight(torch.cat(biases), name.removesuffix("weight") + "bias"))

    def _experts(self, term: Term, domain: Domain, module: str) -> ir.Value:
        (x, ids), stack = term.args, term.data["weight"].float()
        (count, outputs, inputs), names = stack.shape, self.plan.derived.program.names
        rows = ir.LazyTensor(
            lambda: ir.tensor(stack.flatten(0, 1).numpy()), ir.DataType.FLOAT, ir.Shape([count * outputs, inputs])
        )
        name = names.get(stack.untyped_storage().data_ptr(), f"{module}.weight")
        weight = self.once(_identity(stack), lambda: add_weight(self.graph, name, rows))
        sizes = {"count": count, "slots": len(ids), "inputs": inputs, "outputs": outputs, "shared": int(len(x) == 1)}
        return self.composite("Experts", self.value(x.flatten(), domain), self.value(ids, domain), weight, **sizes)

    def as_float(self, cells: Cells, domain: Domain = "tokens") -> ir.Value:
        floats, value = (
            all(term.dtype.is_floating_point for term in self.terms.owners(cells)),
            self.value(cells, domain),
        )
        return value if floats else self.op("Cast", value, to=ir.DataType.FLOAT)


def _is_swapped(domain: Domain) -> bool:
    return domain.startswith("swapped")


def _keys(pairs: Domain) -> Domain:
    return "source keys" if "source" in pairs else "keys"


def _identity(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride()


def _lazy(parts: list[Tensor], dim: int) -> ir.TensorProtocol:
    """Joined and laid out only when it is written, so that export never holds a second copy of the model."""

    def make() -> ir.TensorProtocol:
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return ir.tensor(np.asarray(whole.detach().contiguous().numpy()))

    shape = list(parts[0].shape)
    shape[dim : dim + 1] = [sum(part.shape[dim] for part in parts)] if shape else []
    if parts[0].numel() <= 256:
        return make()
    return ir.LazyTensor(make, onnx_type(parts[0].dtype), ir.Shape(shape))
