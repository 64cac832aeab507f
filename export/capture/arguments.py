"""Between a module's nested arguments and results, and a graph's flat lists of named tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Container, Mapping, MutableMapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha.errors import InputError

_SETTINGS = (type(None), int, float, str, Enum, np.generic, torch.dtype, torch.device, slice)


def _fields(x: Any) -> dict[Any, Any] | None:
    """What a container holds, by name or by number."""
    if isinstance(x, Mapping):
        return dict(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)} | getattr(x, "__dict__", {})
    if isinstance(x, SimpleNamespace):
        return dict(vars(x))
    if isinstance(x, tuple | list):
        return dict(zip(getattr(x, "_fields", range(len(x))), x, strict=True))
    return None


def _mapped(x: Any, name: str, leaf: Callable[[str, Any], Any]) -> Any:
    """The same containers around other contents."""
    if (fields := _fields(x)) is None:
        return leaf(name, x)
    fields = {key: _mapped(value, f"{name}_{key}", leaf) for key, value in fields.items()}
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))(fields.values())
    if isinstance(x, Mapping) and not isinstance(x, MutableMapping):
        return fields
    x = copy.copy(x)
    for key, value in fields.items():
        if isinstance(x, MutableMapping):
            x[key] = value
        else:
            object.__setattr__(x, key, value)
    return x


class Arguments:
    """The example's tensors become the graph's inputs. Whatever else it holds is fixed."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        if not isinstance(example, Mapping) or not all(isinstance(name, str) for name in example):
            raise InputError("example_inputs must be a dict of tensors by argument name")
        self._example = dict(example)
        self._parameters = inspect.signature(module.forward).parameters
        self.tensors: dict[str, Tensor] = {}
        self.fixed: list[str] = []
        for name, value in self._example.items():
            _mapped(value, name, self._take)
        if not self.tensors:
            raise InputError("example_inputs must be a dict of tensors by argument name, and holds no tensor")

    def _take(self, name: str, x: Any) -> Any:
        if name in self.tensors:
            raise InputError(f"two of example_inputs would both be named {name}; rename one")
        if isinstance(x, Tensor | np.ndarray):
            tensor = torch.as_tensor(x).detach().cpu()
            self.tensors[name] = tensor.float() if tensor.is_floating_point() else tensor
        elif isinstance(x, _SETTINGS):
            self.fixed.append(f"{name}={x!r:.40}")
        elif inspect.isroutine(x):
            self.fixed.append(name)
        else:
            raise InputError(
                f"example_inputs[{name!r}] is of type {type(x).__name__}; pass tensors, plain settings, "
                "or tuples, lists, dicts and dataclasses of them"
            )
        return x

    def call(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> Any:
        given = {name: _mapped(value, name, tensors.get) for name, value in self._example.items()}
        kinds = {parameter.kind for parameter in self._parameters.values()}
        positional = []
        for name, parameter in self._parameters.items():
            if parameter.kind == parameter.VAR_POSITIONAL:
                if isinstance(given.get(name), tuple | list):
                    positional += given.pop(name)
                elif parameter.VAR_KEYWORD not in kinds:
                    positional += [given.pop(key) for key in list(given) if key not in self._parameters]
            elif parameter.kind < parameter.KEYWORD_ONLY:
                if name not in given:
                    break
                positional.append(given.pop(name))  # Hooks see only what is passed by position.
        return module(*positional, **given)


def named_outputs(result: Any, inputs: Container[str]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors, and a description of each other thing but None.

    A tensor is "output", a tuple's are "output_0" and on, and a dict's keep their keys.
    """
    tensors: dict[str, Tensor] = {}
    others: list[str] = []

    def visit(x: Any, name: str) -> None:
        if isinstance(x, Tensor):
            while name in tensors or name in inputs:
                name += "_out"
            tensors[name] = x.float() if x.dtype == torch.bfloat16 else x
        elif (fields := _fields(x)) is not None:
            for key, value in fields.items():
                bare = hasattr(x, "_fields") or (name == "output" and not isinstance(x, tuple | list))
                visit(value, str(key) if bare else f"{name}_{key}")
        elif x is not None:
            others.append(f"{name} ({type(x).__name__})")

    visit(result, "output")
    return tensors, others
