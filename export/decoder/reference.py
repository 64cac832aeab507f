"""The gate's reference: logits from the user's own module, and state and stages from its uncut trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .state import Plan, joined

_MOST_LOGITS = 2**25
_PRODUCTS = {torch.ops.aten.mm.default: 0, torch.ops.aten.addmm.default: 1, torch.ops.aten.bmm.default: 0}


def probe(plan: Plan, rows: list[Tensor], see: Callable[[str, Tensor], None]) -> None:
    """Shows each state and stage as [length, channels], as soon as it is complete."""
    program, waiting = plan.derived.program, {name: dict[int, Tensor]() for name in plan.probes}
    readers: dict[Any, list[tuple[str, int]]] = {}
    for name, witnesses in plan.probes.items():
        for index, witness in enumerate(witnesses):
            readers.setdefault(witness.node, []).append((name, index))

    def read(node: Any, value: Tensor) -> None:
        for name, index in readers[node]:
            witnesses, parts = plan.probes[name], waiting[name]
            parts[index] = witnesses[index].rows(value)
            if len(parts) == len(witnesses):
                see(name, joined([(witnesses[index], part) for index, part in waiting.pop(name).items()]))

    program.run(readers, dict(zip(program.inputs, rows, strict=True)), read)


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
