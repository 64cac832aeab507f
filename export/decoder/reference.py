"""The gate's reference: logits from the user's own module, and state and stages from its uncut trace."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..capture.operators import plain_recurrence
from .following import following
from .ir import Term
from .state import Plan, joined

_MOST_LOGITS = 2**25
_PRODUCTS = {torch.ops.aten.mm.default: 0, torch.ops.aten.addmm.default: 1, torch.ops.aten.bmm.default: 0}


def probing(
    plan: Plan, rows: list[Tensor], ends: Collection[int], see: Callable[[str, Tensor], None], shares: bool
) -> AbstractContextManager[None]:
    """Shows each state, stage and route as [length, channels], as soon as it is complete.

    Recurrent state has a row for each of `ends` instead: all of it, after so many tokens. If the trace `shares` the
    work of the module's own pass on `rows`, that is what the block runs.
    """
    program, probes = plan.derived.program, plan.probes | plan.route_probes
    waiting = {name: dict[int, Tensor]() for name in probes}
    recurrent = {
        spec.name: term for term, spec in plan.state_of.items() if isinstance(term, Term) and spec.update == "recur"
    }
    states = {name: dict[int, Tensor]() for name in recurrent}
    readers: dict[Any, list[tuple[str, int]]] = {}
    for name, witnesses in probes.items():
        for index, witness in enumerate(witnesses):
            readers.setdefault(witness.node, []).append((name, index))

    def keep(name: str, token: int, state: Tensor | list[Tensor]) -> None:
        if token + 1 in ends and name in states:  # A loop may run again, for what follows it.
            states[name][token] = torch.cat([x.flatten().float() for x in tree_leaves(state)])

    def read(node: Any, value: Tensor) -> None:
        for name, index in readers[node]:
            witnesses, parts = probes[name], waiting[name]
            parts[index] = witnesses[index].rows(value)
            if len(parts) < len(witnesses):
                continue
            found = joined([(witnesses[index], part) for index, part in waiting.pop(name).items()])
            if term := recurrent.get(name):
                if term.kind == "recurrence":
                    operands: list[Any] = [*_operands(plan, term, found), partial(keep, name)]
                    plain_recurrence(*operands)
                # What `cummax` and its like carry is their result.
                kept = list(states.pop(name).values())
                found = torch.stack(kept) if kept else found[[end - 1 for end in ends]]
            see(name, found)

    for name, term in recurrent.items():
        if loop := term.data.get("loop"):
            loop.see = partial(keep, name)
    if shares:
        return following(program, readers, rows, read)
    program.run(readers, dict(zip(program.inputs, rows, strict=True)), read)
    return nullcontext()


def _operands(plan: Plan, term: Term, varying: Tensor) -> list[Any]:
    """Of `plain_recurrence`, given the rows of the term's operands that depend on the tokens."""
    known, places, found = plan.varying(term), (torch.arange(len(varying)),), []
    for cells in term.args:
        rows = torch.empty(len(varying), cells.numel())
        for owner, at, local in plan.terms.split(cells):
            own = owner.base + local
            rows[:, at] = (
                varying[:, torch.searchsorted(known, own)] if owner.dynamic else plan.terms.values(own, places).float()
            )
        found.append(rows.reshape(1, -1, *cells.shape))
    (q, k, v, decay, beta, *_), initial = [*found, None, None], term.data["initial"]
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return [q, k, v, decay, beta, None if initial is None else initial.view(v.shape[2], k.shape[3], -1)]


class _Reached(BaseException):
    """Ends a forward pass at the head. The user's own `except Exception` must not catch it."""


class _Head(TorchDispatchMode):
    """Counts the products that give a row of logits. At the one numbered `at`, `act` may replace the input."""

    def __init__(self, vocabulary: int, at: int = -1, act: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self.count, self._vocabulary, self._at, self._act = 0, vocabulary, at, act

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args[_PRODUCTS[func] + 1].shape[-1] == self._vocabulary:
            self.count += 1
            if self.count == self._at:
                args = [self._act(x) if index == _PRODUCTS[func] else x for index, x in enumerate(args)]
        return func(*args, **kwargs or {})


def logits_at(
    forward: Callable[[list[int]], Tensor], tokens: list[int], positions: list[int], vocabulary: int
) -> Tensor:
    """[positions, vocabulary], from a `forward` that gives [length, vocabulary].

    Where all the logits would not fit in memory, the pass stops at the head's input. A second pass, as long as
    `positions`, gets those rows there instead of its own, so the head and what follows are still the user's code.
    """
    if len(tokens) * vocabulary <= _MOST_LOGITS or len(positions) == len(tokens):
        return forward(tokens)[positions]
    short, kept = tokens[: len(positions)], []
    with _Head(vocabulary) as counter:
        forward(short)

    def keep(x: Tensor) -> Tensor:
        if x.shape[-2] != len(tokens):
            return x
        kept.append(x[..., positions, :])
        raise _Reached

    try:
        with _Head(vocabulary, counter.count, keep):
            return forward(tokens)[positions]
    except _Reached:
        with _Head(vocabulary, counter.count, lambda _: kept[0]):
            return forward(short)
