"""The named tensors in a safetensors or torch file. No code in a file is ever run."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mdha.errors import InputError, brief

Tensors = dict[str, Tensor]

# DistributedDataParallel, torch.compile, activation checkpointing, FSDP and Lightning
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(tensors: Mapping[str, Tensor]) -> Tensors:
    return {bare(name): value for name, value in tensors.items()}


def read_tensors(path: Path) -> Tensors:
    """The file's largest state dict."""
    found = read_state_dicts(path)
    most = max(map(len, found.values()))
    keys = [key for key, tensors in found.items() if len(tensors) == most]
    if len(keys) > 1:
        raise InputError(f"{path} holds several state dicts ({some(keys)}); save the one you want alone")
    return unwrapped(found[keys[0]])


def read_state_dicts(path: Path, *, skip_objects: bool = False) -> dict[str, Tensors]:
    """Each group of named tensors, by the keys that it is nested under. `skip_objects` passes over Python objects."""
    if not path.is_file():
        raise InputError(
            f"{path} is a folder; name the file of weights in it" if path.is_dir() else f"{path} does not exist"
        )
    try:
        if path.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(_stand_ins(path) if skip_objects else []):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds Python objects that are unsafe to load; "
            "save only tensors, with torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # each format fails in its own way on a damaged file
        raise InputError(f"{path} is damaged or is no checkpoint; copy it again ({brief(error)})") from None
    found = _state_dicts(content, (), set())
    if not found:
        raise InputError(f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)")
    return found


def _state_dicts(content: Any, keys: tuple[str, ...], seen: set[int]) -> dict[str, Tensors]:
    if not isinstance(content, Mapping | list | tuple) or len(keys) > 4 or id(content) in seen:
        return {}
    seen.add(id(content))
    items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    tensors = {name: value for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}
    found = {".".join(keys): tensors} if tensors else {}
    for name, value in items:
        found |= _state_dicts(value, (*keys, str(name)), seen)
    return found


class _EqualToDict(type):
    """torch 2.13 fills in the items of an object only if its type equals `dict`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict

    __hash__ = type.__hash__


class _Skipped(dict[Any, Any], metaclass=_EqualToDict):
    """What torch's restricted unpickler makes in the place of an object. It keeps only a mapping's items."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def _stand_ins(path: Path) -> list[Any]:
    """For each class and function that the file names and torch does not allow. None of those is imported."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    return [((lambda *_: []) if name == "collections.deque" else _Skipped, name) for name in names]
