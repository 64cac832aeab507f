"""Refusing a module whose result depends on more than its arguments. A graph would freeze that silently."""

import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mdha.errors import InputError

from .module_copy import fresh_copy
from .tracing import evaluating

Call = Callable[[nn.Module], Mapping[str, Tensor]]

_DRAWS, _DEPTH, _KEPT_VALUES = 32, 4, 2**18
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


class _Slot(NamedTuple):
    value: Any
    put: Callable[[Any], None] | None


def refuse_hidden_state(module: nn.Module, calls: Sequence[Call]) -> None:
    """Raises `InputError` if a call's result is random, or depends on the calls before it. Caches may stay.

    Each of `calls` runs the module that it is given. The first two have one shape and different data, and any others
    have other shapes.
    """
    with evaluating(module), _seeded(0):
        used = fresh_copy(module, own_weights=True)
        random_state, expected = _random_state(), _kept(calls[0](used))
        drew = _random_state() != random_state
        written = _changed(module, used)
        own = writes_weights(module, used)
        del used
        fresh = functools.partial(fresh_copy, module, own)
        for seed in range(1, 1 + (_DRAWS if drew else 1)):
            with _seeded(seed):
                if not _same(expected, calls[0](fresh())):
                    raise _unrepeatable(fresh, calls[0], seed, drew)
        if written or _changed(module, _after(fresh(), calls[2:])):
            _check_history(fresh, calls, own)
            _check_accumulators(fresh, calls, expected)


def writes_weights(module: nn.Module, used: nn.Module) -> bool:
    """Whether a call changed the parameters of `used`, a copy of the module that has its own."""
    weights = dict(used.named_parameters())
    return not all(_equal(x, weights.get(name)) for name, x in module.named_parameters())


def _check_history(fresh: Callable[[], nn.Module], calls: Sequence[Call], own: bool) -> None:
    used = fresh()
    for call in (calls[0], calls[0], calls[1], *calls[2:], calls[0]):
        before = fresh_copy(used, own_weights=own)
        try:
            expected, found = _kept(call(fresh())), call(used)
        except Exception:  # A mask cached for another length fails loudly. It gives no wrong result.
            used = before
            continue
        if not _same(expected, found):
            raise _stateful(_changed(fresh(), before))


def _check_accumulators(fresh: Callable[[], nn.Module], calls: Sequence[Call], expected: Mapping[str, Tensor]) -> None:
    """What counts calls, or follows the data, may matter only much later. So it is set to what it might become."""
    once = _after(fresh(), calls[:1])
    twice = _after(fresh(), [calls[0], calls[0]])
    counting = _changed(once, twice)
    following = [name for name in _changed(once, _after(fresh(), calls[1:2])) if name not in counting]
    slots = _slots(twice)
    counts = {name for name in counting if name in slots and _is_count(slots[name].value)}
    trials: list[tuple[list[str], float]] = [([*counting, *following], size) for size in (-1e3, 1e3)]
    trials += [([name], count) for name in sorted(counts) for count in _thresholds(twice, name)]
    for names, amount in trials:
        slots = _slots(
            trial := fresh_copy(
                twice, own_weights=any(isinstance(slots[n].value, nn.Parameter) for n in names if n in slots)
            )
        )
        changed = [name for name in names if name in slots and _set(slots[name], amount, name in counts)]
        try:
            found = calls[0](trial) if changed else expected
        except Exception:  # No run would have reached that value.
            continue
        if not _same(expected, found):
            raise _stateful(changed)


def _is_count(x: Any) -> bool:
    return x.numel() == 1 if isinstance(x, Tensor) else isinstance(x, int | float | list | deque)


def _set(slot: _Slot, amount: float, is_count: bool) -> bool:
    x = slot.value
    if isinstance(x, Tensor) and (is_count or x.is_floating_point()):
        x.data = (
            torch.full_like(x, abs(amount) if is_count else amount) if is_count else x + amount * torch.rand(x.shape)
        )
    elif isinstance(x, list | deque) and x and is_count and 0 < amount <= 10_000:
        x.extend([x[-1]] * (int(amount) - len(x)))
    elif isinstance(x, int | float) and slot.put is not None:
        slot.put(type(x)(abs(amount) if is_count else amount))
    else:
        return False
    return True


def _thresholds(module: nn.Module, name: str) -> list[int]:
    """Where a counter might start to matter: around the numbers in the code and settings of the modules above it."""
    numbers = {10**9}
    for path, part in module.named_modules():
        if not path or name.startswith(f"{path}."):
            kinds = [kind for kind in type(part).__mro__ if not kind.__module__.startswith(("torch.", "transformers."))]
            codes = [x.__code__ for kind in kinds for x in vars(kind).values() if inspect.isfunction(x)]
            found = [*vars(part).values(), *(x for code in codes for x in code.co_consts)]
            numbers |= {int(x) for x in found if isinstance(x, int | float) and 2 < x < 10**9}
    return sorted({number + step for number in numbers for step in (-1, 0, 1)})


def _after(module: nn.Module, calls: Sequence[Call]) -> nn.Module:
    for call in calls:
        with suppress(Exception):  # The gate reports a shape that the module does not take.
            call(module)
    return module


def _slots(module: nn.Module) -> dict[str, _Slot]:
    """Everything that the module holds, by its path."""
    found: dict[str, _Slot] = {}
    seen: set[int] = set()

    def visit(name: str, x: Any, put: Callable[[Any], None] | None, depth: int) -> None:
        if isinstance(x, Tensor | np.ndarray | np.generic | int | float | str | None):
            found[name] = _Slot(x, put)
        elif isinstance(x, torch.Generator | random.Random):
            found[name] = _Slot(x.get_state() if isinstance(x, torch.Generator) else hash(x.getstate()), None)
        elif depth and id(x) not in seen and not isinstance(x, nn.Module | type | types.ModuleType):
            seen.add(id(x))
            if isinstance(x, list | tuple | deque | set):
                found[name] = _Slot(x, None)
                for index, value in enumerate(() if isinstance(x, set) else x):
                    setter = functools.partial(x.__setitem__, index) if isinstance(x, list) else None
                    visit(f"{name}[{index}]", value, setter, depth - 1)
            elif isinstance(x, dict) or hasattr(x, "__dict__"):
                entries(name + ".", x if isinstance(x, dict) else vars(x), depth - 1)
            else:
                found[name] = _Slot(repr(x) if type(x).__module__ == "itertools" else type(x).__name__, None)

    def entries(prefix: str, values: Any, depth: int) -> None:
        for key, value in list(values.items()):
            if key not in _BOOKKEEPING and key not in ("_parameters", "_buffers"):
                visit(f"{prefix}{key}", value, lambda new, key=key: values.__setitem__(key, new), depth)  # type: ignore[misc]

    for path, part in module.named_modules():
        for values in (part._parameters, part._buffers, vars(part)):
            entries(f"{path}." if path else "", values, _DEPTH)
    return found


def _changed(before: nn.Module, after: nn.Module) -> list[str]:
    old, new = _slots(before), _slots(after)
    return [name for name in new | old if name not in old or name not in new or not _equal(old[name][0], new[name][0])]


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return (
            a.shape == b.shape
            and a.dtype == b.dtype
            and (a.is_sparse or torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
        )
    if isinstance(a, list | tuple | deque | set):
        return len(a) == len(b)
    return bool(np.array_equal(a, b))


def _kept(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy, since a module may reuse its output's memory. Of a large one, every n-th value."""
    return {name: x.flatten()[:: x.numel() // _KEPT_VALUES | 1].double().clone() for name, x in outputs.items()}


def _same(kept: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bool:
    """Up to rounding: a table that was cached for another length may differ in its last bits."""

    def close(a: Tensor, b: Tensor) -> bool:
        scale = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0.0
        return a.shape == b.shape and torch.allclose(a, b, 0, 1e-5 * scale, equal_nan=True)

    found = _kept(outputs)
    return kept.keys() == found.keys() and all(close(kept[name], found[name]) for name in kept)


def _stateful(names: list[str]) -> InputError:
    listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return InputError(
        f"the module keeps state between calls{f' in {listed}' if names else ''}, which changes later results; "
        "a bundle would lose it, so take it as an argument and return its new value, or stop updating it in eval mode"
    )


def _unrepeatable(fresh: Callable[[], nn.Module], call: Call, seed: int, drew: bool) -> InputError:
    """Names the first submodule whose result differs between two runs."""
    runs: list[list[tuple[str, list[float]]]] = []

    def note(name: str, part: nn.Module, _: Any, result: Any) -> None:
        tensors = [x.double().nan_to_num(0, 0, 0).flatten() for x in tree_leaves(result) if isinstance(x, Tensor)]
        runs[-1].append(
            (f"{name} ({type(part).__name__})", [float(x @ torch.arange(len(x)).double().cos()) for x in tensors])
        )

    for chosen in (0, seed):
        runs.append([])
        for path, part in (module := fresh()).named_modules():
            if path and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_hook(functools.partial(note, path))
        with _seeded(chosen):
            call(module)
    where = next((a[0] for a, b in zip(*runs, strict=False) if a != b), f"{type(module).__name__}.forward")
    if drew:
        return InputError(
            f"{where} draws random numbers in eval mode, so there is no one result to export; make that depend on "
            "self.training (F.dropout needs training=self.training), or take the noise as an argument"
        )
    return InputError(
        f"{where} gives another result each time for the same inputs, from state outside the module, such as a global "
        "or a class attribute; take that as an argument"
    )


def _random_state() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), position


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The user's generators are left as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
