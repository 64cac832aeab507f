"""Tracing a Python loop over the tokens, at any length.

The loop runs three rounds, and the list or the tensor that it fills then stands for one with a row for every token.
`loop_folding` finds the body and what it carries, from how the third round repeats the second.
"""

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mdha.errors import InputError

from .operators import looped, round_end
from .places import own_place
from .refusals import AHEAD, refused_by
from .rnn import LAYERS, run_layers

ROUNDS = 3
_BRANCHES = "branches on the token's place in a loop; use torch.where with the positions instead"
_BACKWARDS = f"{AHEAD}: it loops from the last token to the first"
_CATS = ("cat", "concat", "concatenate")


def _refusal(cause: str) -> InputError:
    return refused_by(cause, own_place())


class Step:
    """The index of the loop's token, plus `offset`. In arithmetic it becomes a tensor."""

    def __init__(self, loops: "Loops", token: int, offset: int = 0) -> None:
        self.loops, self.token, self.offset = loops, token, offset

    def __index__(self) -> int:
        return self.token + self.offset

    def __add__(self, other: Any) -> Any:
        return Step(self.loops, self.token, self.offset + other) if type(other) is int else self.tensor() + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    __radd__ = __add__

    def __bool__(self) -> bool:
        return self.compared(operator.ne, 0)

    def tensor(self) -> Tensor:
        length: Any = self.loops.length
        place = torch.arange(length)[self.token] + self.offset
        self.loops.places[id(place)] = place
        return place

    def compared(self, test: Callable[[Any, Any], bool], other: Any) -> bool:
        """Only the first token may take another path than the rest."""
        plain = isinstance(other, int | float) and other < 2 + self.offset
        if not plain or test(1 + self.offset, other) != test(math.inf, other):
            raise _refusal(_BRANCHES)
        return test(self.token + self.offset, other)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Step, Step.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Step, f"__{_name}__", lambda self, other, name=_name: self.compared(getattr(operator, name), other))
for _name in ("mul", "rmul", "truediv", "rtruediv", "pow", "rpow", "rsub", "neg", "mod", "floordiv"):
    setattr(Step, f"__{_name}__", lambda self, *other, name=f"__{_name}__": getattr(self.tensor(), name)(*other))


@dataclass(eq=False)
class _Loop:
    token: int
    made: list[Tensor] = field(default_factory=list)
    """By the round that is running."""
    ends: list[Tensor] = field(default_factory=list)
    rows: dict[tuple[int, int], tuple[Tensor, dict[int, Tensor]]] = field(default_factory=dict)
    """By a tensor's id and its time axis: the tensor, and a copy of each row that a round has read or written."""
    grown: dict[int, tuple[Tensor, list[Tensor], int]] = field(default_factory=dict)
    """By its id: a tensor to which each round since the first has joined a row, its parts, and the axis."""


class _Tokens:
    """What `range(length)` and `x.unbind(time)` give. Those that are zipped follow the first one's rounds."""

    def __init__(self, loops: "Loops", start: int, item: Callable[[Step], Any]) -> None:
        self._loops, self._start, self._item = loops, start, item

    def __iter__(self) -> Iterator[Any]:
        leader = self._loops.running
        for step in self._loops.rounds(self._start) if leader is None else self._loops.following(leader, self._start):
            yield self._item(step)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.start in (0, 1, None) and index.stop is index.step is None:
            return _Tokens(self._loops, self._start + (index.start or 0), self._item)
        if isinstance(index, slice):
            raise _refusal("loops over a slice of the tokens, which has no rule; loop over all of them, in order")
        return self._item(index + self._start)

    @property
    def count(self) -> Any:
        return self._loops.length - self._start

    def __reversed__(self) -> Iterator[Any]:
        raise _refusal(_BACKWARDS)


def _len(x: Any) -> Any:
    return x.count if isinstance(x, _Tokens) else x.shape[0] if isinstance(x, Tensor) and x.dim() else builtins.len(x)


class Loops(TorchFunctionMode):
    """`scopes` gets the global names of each file that takes a tensor apart by tokens."""

    def __init__(self, length: torch.SymInt, scopes: list[dict[str, Any]]) -> None:
        super().__init__()
        self.length, self._scopes = length, scopes
        self.running: _Loop | None = None
        self._rounds: dict[int, tuple[Tensor, _Loop, int]] = {}
        """By a tensor's id: the tensor, and the round that it comes from."""
        self.places: dict[int, Tensor] = {}
        """By their ids, the tensors that follow from a loop's index alone."""
        self._whole: dict[int, tuple[Tensor, Tensor]] = {}
        """By its id: a tensor that a loop has grown, and what stands for it from there on."""

    @contextmanager
    def within(self, scopes: Iterable[dict[str, Any]]) -> Iterator[None]:
        """`scopes` are the global names of the files whose `range`, `enumerate` and `len` it takes."""
        with ExitStack() as stack, self:
            for scope in scopes:
                for name, function in (("range", self._range), ("enumerate", self._enumerate), ("len", _len)):
                    if scope.setdefault(name, function) is function:
                        stack.callback(scope.pop, name)
            yield

    def rounds(self, start: int = 0) -> Iterator[Step]:
        loop = self.running = _Loop(start)
        try:
            for loop.token in range(start, ROUNDS):
                loop.made = []
                yield Step(self, loop.token)
                loop.ends += [round_end(loop.made.copy())] if loop.token else []
        finally:
            self.running = None
        for (_, dim), (x, rows) in loop.rows.items():
            if any(row._version for row in rows.values()):
                if not {1, 2} <= rows.keys():
                    raise _refusal("writes to a view that the loop makes anew for each token; index the tensor itself")
                x.copy_(looped([rows.get(0, x.select(dim, 0)), rows[1], rows[2]], loop.ends, self.length, dim))
        for x, (first, *later), dim in loop.grown.values():
            if len(later) == ROUNDS - 1:
                self._whole[id(x)] = x, self._stacked([*first.unbind(dim), *(y.squeeze(dim) for y in later)], loop, dim)

    def following(self, loop: _Loop, start: int) -> Iterator[Step]:
        if loop.token != start or loop.ends:
            raise _refusal("has a loop over the tokens inside another, which has no rule")
        for token in range(start, ROUNDS):
            if loop.token != token:
                raise _refusal("has a loop over the tokens inside another, which has no rule")
            yield Step(self, token)

    def _is_length(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and size.node.expr == self.length.node.expr

    def _range(self, *bounds: Any) -> Any:
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if self._is_length(stop) and type(start) is type(step) is int and start in (0, 1) and step == 1:
            return _Tokens(self, start, lambda step: step)
        if type(step) is int and step == -1 and self._is_length(start + 1):
            raise _refusal(_BACKWARDS)
        return builtins.range(*bounds)

    def _enumerate(self, items: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, Any]]:
        outer = self.running
        for index, item in builtins.enumerate(items, start):
            loop = self.running
            yield index if loop is None or loop is outer else Step(self, loop.token, index - loop.token), item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._whole:
            args, kwargs = tree_map_only(Tensor, lambda x: self._whole.get(id(x), (x, x))[1], (args, kwargs))
        if name in ("__bool__", "__index__") and id(args[0]) in self.places:
            raise _refusal(_BRANCHES)
        if name == "_pack_padded_sequence":
            raise _refusal("packs its sequences, which has no rule; give the recurrent layer the rows as they are")
        if (
            name in LAYERS
            and isinstance(args[1], Tensor | tuple | list)
            and self._is_length(args[0].shape[int(bool(args[-1]))])
        ):
            with self:
                return run_layers(self.rounds, name, *args)
        named = {"dim" if key == "axis" else key: x for key, x in kwargs.items()}
        if name == "chunk" and args[1:] and self._is_length(args[1]):
            if tokens := self._pieces("split", args[0], 1, *args[2:], **named):
                return tokens
        elif name in ("unbind", "split", "__iter__") and (tokens := self._pieces(name, *args, **named)):
            return tokens
        if name in ("stack", *_CATS) and (joined := self._joined(name, *args, **named)) is not None:
            return joined
        if name in ("select", "narrow") and any(isinstance(x, Step) for x in args) and args[3:] in ((), (1,)):
            index = args[2] if name == "select" else slice(args[2], args[2] + 1)
            func, name, args = (
                Tensor.__getitem__,
                "__getitem__",
                (args[0], (*[slice(None)] * (args[1] % args[0].dim()), index)),
            )
        if name in ("__getitem__", "__setitem__") and self.running is not None:
            args = (*self._in_row(self.running, *args[:2]), *args[2:])
        if Step in types:
            with self:
                args, kwargs = tree_map_only(Step, Step.tensor, (args, kwargs))
        result = func(*args, **kwargs)
        self._note(result, args)
        if name in _CATS and self.running is not None:
            self._note_growth(self.running, result, *args, **named)
        return result

    def _note_growth(self, loop: _Loop, result: Tensor, tensors: Sequence[Tensor], dim: int = 0, **_: Any) -> None:
        dim %= result.dim()
        sizes = [x.shape[dim] for x in tensors if x.dim() == result.dim()]
        if len(tensors) == len(sizes) == 2 and all(type(size) is int for size in sizes) and sizes[0] >= sizes[1] == 1:
            parts, axis = loop.grown.get(id(tensors[0]), (result, [tensors[0]], dim))[1:]
            if axis == dim and len(parts) == loop.token:
                loop.grown[id(result)] = result, [*parts, tensors[1]], dim

    def _note(self, result: Any, args: Any) -> None:
        """After its loop, what is made of rounds' tensors belongs to the latest of them."""
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        given = [x for x in tree_leaves(args) if isinstance(x, Tensor)] if self.places else []
        if given and all(id(x) in self.places for x in given):
            self.places |= {id(x): x for x in made}
        if (loop := self.running) is not None:
            loop.made += made
            self._rounds |= {id(x): (x, loop, loop.token) for x in made}
        elif found := [self._rounds[id(x)] for x in args if id(x) in self._rounds]:
            self._rounds |= {id(x): (x, *max(found, key=lambda entry: entry[2])[1:]) for x in made}

    def _pieces(self, name: str, x: Tensor, *args: Any, **kwargs: Any) -> _Tokens | None:
        sizes: Sequence[Any] = (args[:1] or [kwargs.get("split_size")]) if name == "split" else [1]
        size, dim, *_ = *sizes, *args[name == "split" :], kwargs.get("dim", 0)
        if type(size) is not int or size != 1 or not x.dim() or not self._is_length(x.shape[dim]):
            return None
        before = [slice(None)] * (dim % x.dim())
        self._scopes += [place.scope] if (place := own_place()) else []
        return _Tokens(self, 0, lambda step: x[(*before, slice(step, step + 1) if name == "split" else step)])

    def _joined(self, name: str, tensors: Sequence[Tensor], dim: int = 0, **_: Any) -> Tensor | None:
        """The last three are those of a finished loop's rounds, or of the round before each."""
        if isinstance(tensors, _Tokens):
            raise _refusal("splits the tokens and joins them again; transpose them instead")
        if [self._rounds.get(id(x), ())[2:] for x in tensors] == [(2,), (1,), (0,)]:
            raise _refusal(f"{AHEAD}: it joins its loop's results from the last to the first")
        found = [self._rounds.get(id(x)) for x in tensors[-2:]] if len(tensors) >= ROUNDS else [None]
        if found[-1] is None or found[-1][1] is self.running or not found[-1][2] or len(found[-1][1].ends) < 2:
            return None
        loop, token = found[-1][1:]
        if token > 1 and (found[0] is None or found[0][1:] != (loop, 1)):
            return None
        dim %= tensors[-1].dim() + (name == "stack")
        if name != "stack" and tensors[-1].shape[dim] != 1:
            return None
        return self._stacked([x if name == "stack" else x.squeeze(dim) for x in tensors], loop, dim)

    def _stacked(self, rows: list[Tensor], loop: _Loop, dim: int) -> Tensor:
        result: Tensor = looped(rows[-ROUNDS:], loop.ends, self.length, dim)
        return torch.cat([torch.stack(rows[:-ROUNDS], dim), result], dim) if rows[:-ROUNDS] else result

    def _in_row(self, loop: _Loop, x: Tensor, index: Any) -> tuple[Tensor, Any]:
        """An index that has the loop's token in it, as one into the copy of that token's row."""
        items = list(index) if isinstance(index, tuple) else [index]
        bounds = [(y.start, y.stop) if isinstance(y, slice) else (y,) for y in items]
        places = [at for at, found in enumerate(bounds) if any(isinstance(y, Step) for y in found)]
        if not places:
            return x, index
        at, (step, *stop) = places[0], bounds[places[0]]
        one = isinstance(step, Step) and all(isinstance(y, Step) and y.offset == step.offset + 1 for y in stop)
        if places[1:] or not one or step.offset < -1:
            raise _refusal(
                "reads or writes several tokens in each round of a loop, which has no rule; "
                "carry what it needs of earlier ones, or use a mask or a convolution"
            )
        counted = [y is not None and y is not Ellipsis for y in items]
        dim = x.dim() - sum(counted[at:]) if any(y is Ellipsis for y in items[:at]) else sum(counted[:at])
        if step.offset > 0 and not self._is_length(x.shape[dim]):
            raise _refusal("keeps a row more than there are tokens, which has no rule; carry the state in a variable")
        if step.offset > 0 or int(step) < 0:
            raise _refusal(f"{AHEAD}: its loop reads a later token")
        _, rows = loop.rows.setdefault((id(x), dim), (x, {}))
        for token in dict.fromkeys((int(step), loop.token)):
            if token not in rows:
                rows[token] = x.select(dim, token).clone()
                self._note(rows[token] if token == loop.token else None, ())
        return rows[int(step)], (*items[:at], *[None] * len(stop), *items[at + 1 :])
