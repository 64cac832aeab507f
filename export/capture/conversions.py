"""Keeping the length symbolic where code hands it to `int` or to NumPy, as older code does to make its masks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import _numpy as traced_numpy
from torch.utils._pytree import tree_leaves


class _AsInt(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int)

    def __call__(cls, *args: Any) -> Any:
        return torch.sym_int(*args) if len(args) == 1 and isinstance(args[0], torch.SymInt) else int(*args)


class _Numpy:
    """NumPy, but torch's copy of it wherever an argument depends on the length."""

    def __getattr__(self, name: str) -> Any:
        plain = getattr(np, name)
        if isinstance(plain, type) or not callable(plain):
            return plain

        def call(*args: Any, **kwargs: Any) -> Any:
            symbolic = any(isinstance(x, torch.SymInt | traced_numpy.ndarray) for x in tree_leaves((args, kwargs)))
            return (getattr(traced_numpy, name) if symbolic else plain)(*args, **kwargs)

        return call


@contextmanager
def symbolic_in(scopes: Iterable[dict[str, Any]]) -> Iterator[None]:
    """`scopes` are the global names of the files whose code did so."""
    plain = torch.from_numpy

    def from_numpy(x: Any) -> torch.Tensor:
        return x.tensor if isinstance(x, traced_numpy.ndarray) else plain(x)

    with ExitStack() as stack:
        for scope in scopes:
            names = {name: _Numpy() for name, value in scope.items() if value is np}
            stack.enter_context(patch.dict(scope, {"int": _AsInt("int", (), {}), **names}))
            stack.enter_context(patch("torch.from_numpy", from_numpy))
        yield
