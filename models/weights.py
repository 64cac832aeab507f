"""Loading a checkpoint, as training scripts save it, into the user's module."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief

from .constants import agree, is_computed, is_constant, unsaved_tensors
from .tensor_files import Tensors, bare, read_state_dicts, some, unwrapped

_AVERAGED = re.compile(r"(?<![a-zA-Z])(ema|EMA|swa|SWA|avg|averaged?|shadow)(?![a-z])")
_USUAL_KEYS = {"", "state_dict", "model", "model_state_dict", "model_state", "module", "net"}


@dataclass(frozen=True)
class _Copy:
    """One set of a model's weights in a checkpoint, under the module's names."""

    key: str
    prefix: str
    tensors: Tensors
    beside: list[str]
    """The other tensors of the same state dict, which belong to what wrapped the model."""

    @property
    def label(self) -> str:
        return f"{self.key}.{self.prefix}".strip(".")


def load_weights(module: nn.Module, path: str | os.PathLike[str]) -> list[str]:
    """Fills `module` from `FILE` or `FILE:KEY`, and returns notes on what it took.

    Where several copies fit, plain weights go before averaged ones (EMA), unless KEY chooses.
    A missing or unused tensor is an error, and leaves the module as it was. Constants, such as a causal mask, may be
    saved by only one of the two.
    """
    file, key = _file_and_key(os.fspath(path))
    own = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    if not own or any(value.is_meta or nn.parameter.is_lazy(value) for value in own.values()):
        raise InputError(f"the {type(module).__name__} has no weights in memory to load into; build it on the CPU")
    wanted = unwrapped(own)
    state_dicts = read_state_dicts(file, skip_objects=True)
    copies = _copies(state_dicts, wanted)
    if not copies:
        largest = max(state_dicts.values(), key=len)
        raise InputError(f"{file} has none of the module's tensors: it has {some([*largest])}, not {some([*wanted])}")
    chosen = _choose(_under(key, copies, file) if key else copies, wanted, file)
    origin = f"{file}:{chosen.label}" if chosen.label else str(file)
    notes = [f"weights from {file.name}{f':{chosen.label}' if chosen.label else ''}"]

    tensors, others = dict(chosen.tensors), [x for x in copies if x is not chosen and not _missing(x.tensors, wanted)]
    # An average is often kept of the parameters alone.
    lacking = _missing(tensors, wanted)
    if lacking and others and not any(isinstance(wanted[name], nn.Parameter) for name in lacking):
        tensors |= {name: value for name, value in others[0].tensors.items() if name in lacking}
        notes.append(f"buffers from {others[0].label or 'the plain weights'}: {some(lacking)}")
    notes += _settle_constants(tensors, wanted, module, origin)
    values = _checked(tensors, wanted, origin)
    try:
        module.load_state_dict({name: values[id(value)] for name, value in own.items()}, strict=False)
    except RuntimeError as error:
        raise InputError(f"the module does not take the weights of {origin}: {brief(error)}") from error

    rivals = [x.label for x in copies if x.label and x is not chosen and _has_parameters(x, wanted)]
    if rivals and not key:
        notes.append(
            f"the file also holds {some(rivals)}; plain weights go before averaged ones, "
            f"and {file.name}:{rivals[0]} chooses that copy"
        )
    if beside := [name for name in chosen.beside if not _AVERAGED.search(name)]:
        notes.append(f"left out, as they are outside {chosen.prefix.rstrip('.')}: {some(beside)}")
    return notes


def _settle_constants(tensors: Tensors, wanted: Tensors, module: nn.Module, origin: str) -> list[str]:
    """Takes from `tensors` those that the module makes for itself, and adds its own that they lack. Returns notes."""
    unsaved, spare = unsaved_tensors(module), []
    for name in [name for name in tensors if name not in wanted]:
        if name in unsaved and not agree(tensors[name], unsaved[name]):
            raise InputError(
                f"{origin}: {name} differs from the module's own, which it does not load; "
                "build the module as it was trained, or make that a persistent buffer"
            )
        if name in unsaved or is_computed(tensors[name], module, unsaved):
            spare.append(name)
            del tensors[name]
    buffers = [name for name in _missing(tensors, wanted) if not isinstance(wanted[name], nn.Parameter)]
    kept = [name for name in buffers if is_constant(wanted[name])]
    tensors |= {name: wanted[name] for name in kept}
    found = {"constants that the module makes itself": spare, "constants that the file lacks, and the module has": kept}
    return [f"{title}: {some(names)}" for title, names in found.items() if names]


def _file_and_key(text: str) -> tuple[Path, str]:
    file, _, key = text.rpartition(":")
    return (Path(file), key) if os.path.isfile(file) and not os.path.exists(text) else (Path(text), "")


def _copies(state_dicts: dict[str, Tensors], wanted: Tensors) -> list[_Copy]:
    """One for each prefix under which a state dict has some of the module's names."""
    # The module may itself be a wrapper, whose prefix the checkpoint lacks.
    levels = zip(*(name.split(".")[:-1] for name in wanted), strict=False)
    wrapper = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    copies = []
    for key, stored in state_dicts.items():
        tensors = unwrapped(stored)
        if len(tensors) < len(stored):
            twice = next(name for name, count in Counter(map(bare, stored)).items() if count > 1)
            raise InputError(f"the checkpoint holds {twice} both with and without a wrapper's prefix; keep one")
        prefixes = dict.fromkeys(
            name[:start]
            for name in tensors
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
            if wrapper + name[start:] in wanted
        )
        for prefix in prefixes:
            outer = prefix.removesuffix(wrapper) if wrapper and f".{prefix}".endswith(f".{wrapper}") else prefix
            added = "" if outer != prefix else wrapper
            inside = {name.removeprefix(outer): value for name, value in tensors.items() if name.startswith(outer)}
            own = {
                added + name: value
                for name, value in inside.items()
                if added + name in wanted or not _AVERAGED.search(name.partition(".")[0])
            }
            copies.append(_Copy(key, outer, own, [name for name in tensors if not name.startswith(outer)]))
    return copies


def _missing(tensors: Tensors, wanted: Tensors) -> list[str]:
    """Of tied weights, any one will do."""
    present = {id(value) for name, value in wanted.items() if name in tensors}
    return [name for name, value in wanted.items() if id(value) not in present]


def _has_parameters(copy: _Copy, wanted: Tensors) -> bool:
    return not any(isinstance(wanted[name], nn.Parameter) for name in _missing(copy.tensors, wanted))


def _under(key: str, copies: list[_Copy], file: Path) -> list[_Copy]:
    parts = f".{key.replace('/', '.').strip('.')}."
    found = [x for x in copies if parts == f".{x.label}."] or [x for x in copies if parts in f".{x.label}."]
    if not found:
        labels = [x.label for x in copies if x.label]
        remedy = f"choose from {some(labels)}" if labels else "it has one copy, so leave the key out"
        raise InputError(f"{file} has none of the module's weights under {key!r}; {remedy}")
    return found


def _choose(copies: list[_Copy], wanted: Tensors, file: Path) -> _Copy:
    def rank(copy: _Copy) -> tuple[bool, bool, int, bool]:
        missing = len(_missing(copy.tensors, wanted))
        # A plain copy with a fault is reported, and not passed over for an averaged one.
        return 2 * missing > len(wanted), bool(_AVERAGED.search(copy.label)), missing, copy.key not in _USUAL_KEYS

    best = min(map(rank, copies))
    first, *rest = (copy for copy in copies if rank(copy) == best)
    if _has_parameters(first, wanted) and not all(_same(first.tensors, other.tensors) for other in rest):
        labels = [copy.label for copy in (first, *rest)]
        raise InputError(
            f"{file} holds several sets of weights ({some(labels)}); choose one, as in {file}:{labels[-1]}"
        )
    return first


def _same(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(torch.equal(value, other[name]) for name, value in one.items())


def _checked(tensors: Tensors, wanted: Tensors, origin: str) -> dict[int, Tensor]:
    """The new value for each of the module's tensors, by its identity."""
    faults = []
    if missing := _missing(tensors, wanted):
        faults.append(f"has nothing for {some(missing)}")
    if unused := [name for name in tensors if name not in wanted]:
        faults.append(f"has tensors that the module does not use: {some(unused)}")
    if faults:
        raise InputError(f"{origin} {', and '.join(faults)}; build the module as it was trained")
    names: dict[int, str] = {}
    for name, value in tensors.items():
        if value.shape != wanted[name].shape:
            raise InputError(
                f"{origin}: {name} has shape {list(value.shape)}, but the module's has {list(wanted[name].shape)}; "
                "build the module as it was trained"
            )
        # A buffer may be a mask of infinities.
        if (~value.isfinite() if isinstance(wanted[name], nn.Parameter) else value.isnan()).any():
            raise InputError(f"{origin}: {name} holds NaN or infinity; use an earlier checkpoint")
        tied = names.setdefault(id(wanted[name]), name)
        if tied != name and not torch.equal(value, tensors[tied]):
            raise InputError(f"{origin}: {tied} and {name} differ, but the module ties them; untie them")
    return {identity: tensors[name] for identity, name in names.items()}
