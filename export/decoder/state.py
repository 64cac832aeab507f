"""What a derivation keeps as state, which of its terms share a node, and what the gate compares in each layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from mdha.runtime.backends.memory import aligned
from mdha.runtime.bundle.manifest import Role, Stage, StageSpec, StateSpec, TensorSpec, Update

from ..capture.refusals import module_of, refused
from .derive import Derivation
from .ir import Cells, Term, Terms, content
from .key_reads import REDUCTIONS, as_one_head, grouped, key_reads
from .time_tensor import TimeTensor

_ATTENDING = ("attention", "cross_attention", *REDUCTIONS)
RECURRING = ("recurrence", "loop")
_MIXING = (*_ATTENDING, *RECURRING)
_STATEFUL = ("window", *_MIXING)
_NORMS = ("layer_norm", "rms_norm")
_UPDATES: dict[Role, Update] = {"conv": "replace", "recurrent": "recur"}
_LONGEST_CHUNKS = {"head": 128, "key": 64, "value": 64}  # The work and the memory of one grow faster than its length.


@dataclass
class Witness:
    """A node of the uncut program whose value holds some of a probe's channels."""

    node: fx.Node
    held: TimeTensor
    columns: list[int]
    """Among one token's values in that node."""
    at: list[int]
    """Among the probe's channels."""
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    """Conversions that the graph makes and the program does not, such as of a mask to floats."""

    def rows(self, value: Tensor) -> Tensor:
        """[length, channels]."""
        (axis,), held = self.held.axes, self.held
        value = value.unflatten(axis.dim, (held.cells.shape[axis.dim] // axis.inner, -1, axis.inner))
        value = value.movedim(axis.dim + 1, 0).flatten(1)
        value = _columns(value[held.lead : -held.tail or None], self.columns)
        return reduce(lambda x, step: step(x), self.steps, value).float()


def joined(parts: list[tuple[Witness, Tensor]]) -> Tensor:
    """A probe's rows, from those of its witnesses."""
    rows = parts[0][1] if len(parts) == 1 else torch.cat([rows for _, rows in parts], 1)
    return _columns(rows, np.argsort([at for witness, _ in parts for at in witness.at]).tolist())


def _is_cross(term: Term) -> bool:
    return term.kind == "cross_attention" or term.data.get("cross", False)


def _caches(terms: Terms, term: Term) -> list[tuple[Role, Cells]]:
    """The KV caches that an attention reads, each as [heads, size]."""
    key: Role
    value: Role
    key, value = ("cross_key", "cross_value") if _is_cross(term) else ("key", "value")
    if term.kind not in REDUCTIONS:
        return [(key, term.data["keys"]), (value, term.args[2])]
    reads = key_reads(terms, term)
    found: list[tuple[Role, Cells]] = [(key, x) for x in (*reads.keys, *(as_one_head(terms, x) for x in reads.values))]
    return found + [(value, v[grouped(v)[0]]) for v in term.args[1:] if term.kind == "mixture"]


def _first_row(rows: Tensor) -> Tensor:
    return F.pad(rows[:1], (0, 0, 0, len(rows) - 1))


def _columns(rows: Tensor, columns: list[int]) -> Tensor:
    return rows if columns == list(range(rows.shape[1])) else rows[:, columns]


class Plan:
    def __init__(self, derived: Derivation, max_chunk: int, source_limit: int | None = None) -> None:
        self.derived, self.terms = derived, derived.terms
        self.source_limit = source_limit or self.terms.limit
        used = self.terms.ancestors([derived.logits])
        self._caches = {term: _caches(self.terms, term) for term in used if term.kind in _ATTENDING}
        cached = (cells for term in used if term.kind in REDUCTIONS for _, cells in self._caches[term])
        self.order = self.terms.ancestors([derived.logits, *cached])
        self.groups: dict[Term, list[Term]] = {}
        """Separate Q, K and V projections become one MatMul, and their convolutions one Conv."""
        self.state: list[StateSpec] = []
        self.state_of: dict[Hashable, StateSpec] = {}
        self.stages: list[StageSpec] = []
        self.stage_of: dict[Term, str] = {}
        self.probes: dict[str, list[Witness]] = {}
        """For each state and stage, in the order of computation."""
        self.routes: dict[Term, TensorSpec] = {}
        """Each token's discrete choices, which `route_probes` finds in the program."""
        self.route_probes: dict[str, list[Witness]] = {}
        decays = (term.data["decay"] for term in self.order if term.kind == "recurrence")
        self.max_chunk = max_chunk = min([max_chunk, *(_LONGEST_CHUNKS.get(decay, max_chunk) for decay in decays)])
        # A padded chunk is written whole. Rounding to 128 rows keeps every slot 256-byte aligned.
        self._capacity, self._names = aligned(self.terms.limit + max_chunk, 128), Counter[str]()
        self._tensors = list(derived.tensors.items())
        self._places: dict[fx.Node | None, int] = {node: index for index, (node, _) in enumerate(self._tensors)}
        self._stateful = [term for term in self.order if term.kind in _STATEFUL]
        self._projections = self._merge()
        self.head = self._head()
        """The terms that are computed only for the rows whose logits are wanted."""
        self.encoded: set[Term] = set()
        """The terms that follow from the source alone."""
        for term in self.order:
            given = [x for cells in term.args for x in self.terms.owners(cells) if x.dynamic]
            if term.kind == "source" or (
                given and self.encoded.issuperset(given) and term.kind not in ("weights", *REDUCTIONS)
            ):
                self.encoded.add(term)
        self._declare()
        self._declare_routes()
        padded = (term.data["keys"][0, -1:] for term in self._stateful if term.data.get("padded"))
        self.padding = [witness for cell in (*padded, *derived.padding) for witness in self._witnesses(cell) or ()]
        """Each is 1 for a token that a padding mask hides."""

    def group(self, term: Term) -> list[Term]:
        return self.groups.get(term, [term])

    def window(self, term: Term) -> tuple[Cells, Tensor, Tensor | None, Tensor]:
        """The input, taps, bias and initial state of the convolution that `term` is part of."""
        members = self.group(term)
        size = max(x.data["weight"].shape[2] for x in members)
        biases = [torch.zeros(x.width) if x.data["bias"] is None else x.data["bias"] for x in members]
        initial = [F.pad(x.data["initial"], (0, 0, size - 1 - len(x.data["initial"]), 0)) for x in members]
        return (
            torch.cat([x.args[0] for x in members]),
            torch.cat([F.pad(x.data["weight"], (size - x.data["weight"].shape[2], 0)) for x in members]),
            torch.cat(biases) if any(x.data["bias"] is not None for x in members) else None,
            torch.cat(initial, 1).nan_to_num(0),
        )

    def _merge(self) -> dict[Term, Term]:
        """Returns each projection with the window or attention that first reads it."""
        projections: dict[Term, Term] = {}
        siblings: dict[Hashable, dict[Term, None]] = defaultdict(dict)
        for reader in self._stateful:
            for term in (term for cells in reader.args[: 3 * (reader.kind != "loop")] for term in self._near(cells)):
                projections.setdefault(term, reader)
                if reader.kind != "window" and not _is_cross(reader) and len(term.args[0]) == 1:
                    siblings[content(term.args[0])][term] = None
        self.groups |= {term: list(group) for group in siblings.values() for term in group}
        windows: dict[Term, list[Term]] = defaultdict(list)
        for term in (x for x in self._stateful if x.kind == "window"):
            owner = self.terms.only(term.args[0])
            if owner in self.groups and owner and term.data["groups"] == term.width == len(term.args[0]):
                windows[self.groups[owner][0]].append(term)
        for first, group in windows.items():
            group.sort(key=lambda x: (self.groups[first].index(self.terms.owners(x.args[0])[0]), int(x.args[0][0])))
            self.groups |= dict.fromkeys(group, group)
        return projections

    def _near(self, cells: Cells) -> list[Term]:
        """The products that `cells` come from, without going back into the residual stream."""

        def passes(term: Term) -> bool:
            sums = term.kind == "add" and any(
                x.kind in ("add", "lookup", *_MIXING) and x.dynamic for arg in term.args for x in self.terms.owners(arg)
            )
            return term.scored or (term.kind not in ("linear", "experts", *_MIXING) and not sums)

        return [term for term in self.terms.ancestors([cells], passes) if term.kind == "linear" and not term.scored]

    def _head(self) -> set[Term]:
        head = self.terms.ancestors([self.derived.logits], lambda term: term.kind not in ("linear", *_STATEFUL))
        products = [term for term in head if term.kind == "linear"]
        if len(products) != 1 or any(term.kind in _STATEFUL for term in head) or len(self.group(products[0])) > 1:
            return set()
        return {*head, *(term for term in self.terms.owners(products[0].args[0]) if term.kind in _NORMS)}

    def _layers(self) -> dict[Term, int]:
        """By the numbered module in which the paths first differ, or else with a new layer after each attention."""
        paths = [module_of(term.node).split(".") for term in self._stateful]
        keys: list[Hashable] = []
        for depth in range(1, max(map(len, paths), default=0) + 1):
            prefixes = [tuple(path[:depth]) for path in paths]
            if len({x for x in prefixes if len(x) == depth and re.search(r"\d", x[-1])}) > 1:
                keys = list(prefixes)
                break
        if not keys:
            attentions = [
                term.kind in ("attention", "mixture", *RECURRING) and not _is_cross(term) for term in self._stateful
            ]
            keys = [max(sum(attentions[:i]) - _is_cross(term), 0) for i, term in enumerate(self._stateful)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return {term: numbers[key] for term, key in zip(self._stateful, keys, strict=True)}

    def _declare(self) -> None:
        layers, layer, attended = self._layers(), 0, None
        products = [
            x for x in self.order if x.kind in ("linear", "experts", *_STATEFUL) and x not in self.head and not x.scored
        ]
        if (
            products
            and products[0].kind not in (*REDUCTIONS, *RECURRING)
            and (first := self.terms.only(products[0].args[0]))
        ):
            first = self.terms.only(first.args[0]) if first.kind in _NORMS else first
            if first and first.dynamic and first.dtype.is_floating_point:
                self._stage(first, "embedding_sum", "embedding", None)
        done: set[Term] = set()
        for term, following in zip_longest(products, products[1:]):
            if term in done:
                continue
            done.update(self.group(term))
            layer = layers.get(self._projections.get(term, term), layer)
            if term.kind == "window":
                cells, _, _, initial = self.window(term)
                self._state(self.group(term)[0], term, "conv", layer, cells, list(initial.shape), initial)
                self._stage(term, "convolution", "convolution", layer)
            elif term.kind == "experts":
                attended = None
                if len(term.args[0]) > 1 or following is None or following.kind != "experts":
                    self._stage(term, "experts", "feed-forward", layer)
            elif term.kind in RECURRING:
                self._recurrent_state(term, layer)
                self._stage(term, "recurrence", "recurrence", layer)
                attended = (
                    term if following and following.kind == "linear" and following not in self._projections else None
                )
            elif term.kind != "linear":
                rows = aligned(self.source_limit, 128) if _is_cross(term) else self._capacity
                for role, cells in self._caches[term]:
                    self._state((role, content(cells)), term, role, layer, cells, [len(cells), rows, cells.shape[1]])
                if term.kind.endswith("of keys"):
                    continue
                attended = term
                if following is None or following.kind != "linear" or following in self._projections:
                    self._attention_stage(term, term, layer)
            elif term in self._projections and not (attended and attended.base > self.group(term)[0].base):
                if _is_cross(self._projections[term]):
                    self._stage(term, "cross_query", "cross-attention", layer)
                else:
                    self._stage(term, "projection", "projection", layer)
                attended = None
            elif attended is not None:
                self._attention_stage(term, attended, layer)
                attended = None
            elif following is None or following.kind != "linear" or following in self._projections:
                self._stage(term, "feed_forward", "feed-forward", layer)

    def _recurrent_state(self, term: Term, layer: int) -> None:
        """Its probe is a traced loop's result, as that shows what it carries, and else the term's varying operands."""
        initial = term.data["initial"]
        shape = (
            list(initial.shape)
            if term.kind == "loop"
            else [len(term.args[2]) * term.args[0].shape[1], term.args[2].shape[1]]
        )
        self._state(
            term, term, "recurrent", layer, term.cells if term.kind == "loop" else self.varying(term), shape, initial
        )

    def varying(self, term: Term) -> Cells:
        """Those of its operands' cells that depend on the tokens, in order and each once."""
        cells = torch.cat([x.flatten() for x in term.args]).unique()
        return torch.cat([cells[at] for owner, at, _ in self.terms.split(cells) if owner.dynamic] or [term.cells])

    def _declare_routes(self) -> None:
        for term in self.order:
            chooses = term.kind in ("argmax", "argmin") or (term.kind == "top" and term.data["output"])
            by_token = term.dynamic and term.axes == 1 and term not in self.head and term not in self.encoded
            if (
                chooses
                and by_token
                and self.terms.owners(term.args[0])[0].dtype.is_floating_point
                and (witnesses := self._witnesses(term.cells))
            ):
                name = self.stage_of[term] = f"routes.{len(self.routes)}"
                self.routes[term] = TensorSpec(name=name, dtype="int64", shape=["batch", "length", term.width])
                self.route_probes[name] = witnesses

    def _attention_stage(self, term: Term, attention: Term, layer: int) -> None:
        if attention.kind in RECURRING:
            self._stage(term, "mixer", "recurrence", layer)
        elif _is_cross(attention):
            self._stage(term, "cross_attention", "cross-attention", layer)
        else:
            self._stage(term, "attention", "attention", layer)

    def _name(self, part: str, layer: int | None) -> str:
        name = part if layer is None else f"layers.{layer}.{part}"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def _state(
        self,
        key: Hashable,
        term: Term,
        role: Role,
        layer: int,
        cells: Cells,
        shape: list[int],
        initial: Tensor | None = None,
    ) -> None:
        if key in self.state_of:
            return
        witnesses = self._witnesses(cells)
        if witnesses is None or (role.startswith("cross") and not self.encoded.issuperset(self.terms.owners(cells))):
            raise refused(
                "keeps rows that the forward pass never holds whole, so the gate could not check them", term.node
            )
        name, constant = self._name(role, layer), role.startswith("cross")
        spec = self.state_of[key] = StateSpec(
            name=name,
            output=None if constant else f"{name}.next",
            dtype="float32",
            shape=shape,
            update="constant" if constant else _UPDATES.get(role, "append"),
            role=role,
            layer=layer,
            module=module_of(term.node),
            initial=initial.tolist() if initial is not None and initial.any() else 0.0,
        )
        self.state.append(spec)
        self.probes[name] = witnesses

    def _stage(self, term: Term, part: str, stage: Stage, layer: int | None) -> None:
        members = self.group(term)
        witnesses = self._witnesses(torch.cat([x.cells for x in members]))
        if (
            witnesses is not None
            and members[0] not in self.stage_of
            and term.dtype.is_floating_point
            and (term.kind != "linear" or len(term.args[0]) == 1)
        ):
            name = self.stage_of[members[0]] = self._name(part, layer)
            self.stages.append(StageSpec(name=name, stage=stage, layer=layer, module=module_of(term.node)))
            self.probes[name] = witnesses

    def _witnesses(self, cells: Cells) -> list[Witness] | None:
        found = []
        for term, at, local in self.terms.split(cells):
            witness = self._witness(term, local, at.tolist())
            if witness is None:
                return None
            found.append(witness)
        return found

    def _witness(self, term: Term, local: Tensor, at: list[int]) -> Witness | None:
        wanted, start = term.base + local, self._places.get(term.node, 0)
        for node, x in self._tensors[start:] + self._tensors[:start]:
            whole = len(x.axes) == 1 and x.rows == "all" and min(x.lead, x.tail) >= 0
            if whole and not x.cells.is_complex() and bool(torch.isin(wanted, x.cells.contiguous()).all()):
                ordered, places = x.cells.flatten().sort()
                return Witness(node, x, places[torch.searchsorted(ordered, wanted)].tolist(), at)
        converts = term.kind in ("cast", "logical_not", "byte")
        step = _first_row if "first" in term.data else term.compute if converts else None
        if step is None:
            return None
        cells = term.args[0][local]
        owner = self.terms.only(cells)
        inner = None if owner is None else self._witness(owner, cells - owner.base, at)
        return inner and replace(inner, steps=(*inner.steps, step))
