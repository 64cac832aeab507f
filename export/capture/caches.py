"""Letting a module's caches be traced, whose keys are sizes, and keeping our runs' tensors out of them."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .module_copy import fresh_copy


class _ByEquality(dict[Any, Any]):
    """A cache that can be asked for a symbolic size, which has no hash. Each comparison becomes a guard."""

    def _key(self, key: Any) -> Any:
        if not any(isinstance(x, torch.SymInt) for x in tree_leaves(tuple(key) if isinstance(key, tuple) else key)):
            return key
        return next((known for known in self if not isinstance(known, _Symbolic) and known == key), _Symbolic(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._key(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._key(key), default)


class _Symbolic(str):
    """The key of a cache entry that was made while tracing."""


def with_empty_caches(module: nn.Module, run: Callable[[nn.Module], Any]) -> tuple[nn.Module, set[int]]:
    """Each size that training left in a cache would be a branch. A cache is a dict by size that a run fills again.

    Also returns the sizes that were dropped, where the caller has to see that results stay the same.
    """

    def by_size(copy: nn.Module) -> list[dict[Any, Any]]:
        standard = vars(nn.Module())
        values = [x for part in copy.modules() for name, x in vars(part).items() if name not in standard]
        tables = [x for x in values if type(x) in (dict, OrderedDict) and x]
        return [x for x in tables if all(any(type(part) is int for part in tree_leaves(key)) for key in x)]

    if not by_size(module):
        return module, set()
    trial, emptied, sizes = fresh_copy(module), fresh_copy(module), set[int]()
    for table, kept in zip(by_size(trial), by_size(emptied), strict=True):
        entries = dict(table)
        table.clear()
        with suppress(Exception):  # a table that the code needs
            run(trial)
        if table:
            sizes |= {part for part in tree_leaves(list(kept)) if type(part) is int}
            kept.clear()
        table.update(entries)
    return emptied, sizes


def open_own_caches(module: nn.Module) -> None:
    """For a copy, and only where needed: whatever else refers to one of its dicts keeps the old one."""
    standard = vars(nn.Module())
    for part in module.modules():
        for name, value in vars(part).items():
            if type(value) in (dict, OrderedDict) and name not in standard:
                vars(part)[name] = _ByEquality(value)


@contextmanager
def shared_caches_opened(module: nn.Module) -> Iterator[None]:
    """Those in the modules' classes and files, which copies share. Afterwards they are as they were."""
    classes = {kind for part in module.modules() for kind in type(part).__mro__}
    libraries = ("builtins", "mdha", "torch", "transformers", "typing", "abc")
    classes = {kind for kind in classes if kind.__module__.partition(".")[0] not in libraries}
    files = {sys.modules[kind.__module__] for kind in classes if kind.__module__ in sys.modules}
    with ExitStack() as stack:
        for owner in (*classes, *files):
            for name, value in [item for item in vars(owner).items() if not item[0].startswith("__")]:
                function: Any = value.__func__ if isinstance(value, staticmethod | classmethod) else value
                if hasattr(type(function), "cache_info"):
                    uncached = function.__wrapped__ if function is value else type(value)(function.__wrapped__)
                    stack.enter_context(patch.object(owner, name, uncached))
                elif type(value) is dict and all(isinstance(x, Tensor) for x in tree_leaves(list(value.values()))):
                    stack.enter_context(patch.object(owner, name, _ByEquality(value)))
                elif value is None or isinstance(value, Tensor):
                    stack.enter_context(patch.object(owner, name, value))
        yield
