"""Holding an operator's arguments to its rule's signature, so that a rule gets only what it says it takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...capture.refusals import LENGTH, Refusal
from ..time_tensor import TimeTensor

_NUMBERS = (int, float, int | None, float | None, Sequence[int], list[int])
_signature = cache(inspect.signature)


def check_operands(name: str, rule: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    signature = _signature(rule)
    try:
        given = signature.bind(None, *args, **kwargs).arguments
    except TypeError:
        raise Refusal(f"uses a form of {name} that has no rule (write it with its usual arguments)") from None
    for parameter, value in given.items():
        wanted = signature.parameters[parameter].annotation
        if wanted is TimeTensor and not isinstance(value, TimeTensor):
            raise Refusal(
                f"applies {name} to a constant, with tokens or the length as its other arguments, which has no rule"
            )
        for item in (value if isinstance(value, list | tuple) else [value]) if wanted in _NUMBERS else ():
            if isinstance(item, torch.SymInt | torch.SymFloat):
                raise Refusal(LENGTH)
            if isinstance(item, TimeTensor | Tensor):
                raise Refusal(f"gives {name} a tensor as its {parameter}, where its rule takes a number")
