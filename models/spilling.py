"""Keeping a module's fp32 weights in mapped files, where they are ordinary tensors that take no memory of their own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn

from mdha import _scratch


def spilled(x: Tensor) -> Tensor:
    return torch.from_numpy(_scratch.spilled(x.detach().numpy())) if _fits(x) else x


def cloner() -> Callable[[Tensor], Tensor]:
    """`Tensor.clone`, but the clone of a spilled tensor shares its pages until it is written to."""
    copy = _scratch.lazy_copier()

    def clone(x: Tensor) -> Tensor:
        array = copy(x.detach().numpy()) if _fits(x) else None
        return x.detach().clone() if array is None else torch.from_numpy(array)

    return clone


@contextmanager
def spilling_parameters() -> Iterator[None]:
    """Spills each parameter as a loader hands it to its module. transformers then reads one tensor at a time."""

    def spill(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if _fits(parameter):
            parameter.data = spilled(parameter.data)

    with (
        nn.modules.module.register_module_parameter_registration_hook(spill),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def _fits(x: Tensor) -> bool:
    plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided and not x.is_nested
    return plain and x.dtype == torch.float32 and x.nbytes >= _scratch.LEAST_BYTES and x.is_contiguous()
