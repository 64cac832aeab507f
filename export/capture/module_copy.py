"""Copies of a user's module to run and trace, which leave theirs as it is."""

import copy
import types
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from mdha.errors import InputError
from mdha.models.spilling import cloner, spilled

Module = TypeVar("Module", bound=nn.Module)

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.MultiheadAttention)


def prepared(module: nn.Module, ours: bool = False) -> nn.Module:
    """The module as training left it, as a copy in fp32 on the CPU, in evaluation mode.

    Wrappers for parallelism and compilation are gone. The copy shares no memory with the module, since even `eval`
    may write to weights, unless the module is `ours`: one that the export loaded, and that nobody else holds.
    """
    if any(nn.parameter.is_lazy(x) or x.is_meta for x in module.parameters()):
        raise InputError("the module has parameters without values; load its weights, or run it once if it is lazy")
    weights = {x.dtype for x in module.parameters() if x.is_floating_point()}
    ready = _Copier(partial(_in_fp32_on_cpu, shared=ours), weights).module(module)
    while isinstance(ready, _Unwrapped) and not (ready._forward_hooks or ready._forward_pre_hooks):
        ready = ready.module
    for part in ready.modules() if weights - {torch.float32} else ():
        if isinstance(part, _WEIGHTED):
            part.register_forward_pre_hook(_widened)
    _renormalise(ready)
    return ready


@torch.no_grad()
def _renormalise(module: nn.Module) -> None:
    """An embedding with `max_norm` shortens each row when it is first read. All can be now."""
    uses = Counter(id(x) for _, x in module.named_parameters(remove_duplicate=False))
    for part in module.modules():
        if isinstance(part, nn.Embedding) and part.max_norm is not None:
            if uses[id(part.weight)] > 1 and part.weight.norm(part.norm_type, 1).max() > part.max_norm * (1 + 1e-5):
                raise InputError(
                    "an embedding with max_norm shortens the rows that it reads, in a table that another layer shares, "
                    "so results depend on earlier calls; run it once on every id, as embedding(torch.arange(size))"
                )
            part(torch.arange(part.num_embeddings))
            part.max_norm = None


def with_fixed_weights(copy: Module) -> Module:
    """For tracing: the weights that a copy computed on each call become plain parameters."""
    with torch.no_grad():
        for part in list(copy.modules()):
            _fix_weights(part)
    return copy


def _widened(part: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """For code that casts to the type that the weights had, as in `self.linear(x.half())`."""
    former = (torch.float16, torch.bfloat16, torch.float64)
    return tuple(x.float() if isinstance(x, Tensor) and x.dtype in former else x for x in arguments)


def fresh_copy(module: Module, own_weights: bool = False) -> Module:
    """A copy for one call, since some modules cache masks on their first. It shares the parameters unless told."""
    clone = cloner()

    def tensor(x: Tensor) -> Tensor:
        return x if isinstance(x, nn.Parameter) and not own_weights else _like(x, clone(x))

    copied: Module = _Copier(tensor, set()).module(module)
    return copied


def _like(old: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _in_fp32_on_cpu(x: Tensor, shared: bool) -> Tensor:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    if shared and isinstance(x, nn.Parameter) and x.is_cpu and x.dtype == dtype and not x.is_inference():
        x.data = spilled(x.data)
        return x
    return _like(x, spilled(x.detach().to("cpu", dtype, copy=True)))


class _Unwrapped(nn.Module):
    """Stands where a parallel wrapper stood, since the code around it may say `.module`."""

    module: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _Copier(TorchFunctionMode):
    """`copy.deepcopy`, but for what that gets wrong about modules.

    It refuses tensors that have a history, and things like locks, which are shared here. And it leaves a hook's
    closure pointing at the original module.
    """

    def __init__(self, tensor: Callable[[Tensor], Tensor], widened: set[torch.dtype]) -> None:
        super().__init__()
        self._tensor = tensor
        self._memo: dict[int, Any] = {id(dtype): torch.float32 for dtype in widened}

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})

    def module(self, root: nn.Module) -> Any:
        self._memo |= {id(x): self._tensor(x) for x in root.parameters() if id(x) not in self._memo}
        parts = [part for part in root.modules() if id(part) not in self._memo]
        plain = [part for part in parts if not isinstance(part, OptimizedModule | torch.jit.ScriptModule)]
        for part in plain:
            parallel = isinstance(part, nn.DataParallel | DistributedDataParallel)
            self._memo[id(part)] = object.__new__(_Unwrapped if parallel else type(part))
        for part in reversed(parts):
            if isinstance(part, torch.jit.ScriptModule):
                self._memo[id(part)] = copy.deepcopy(part)
            elif isinstance(part, OptimizedModule):
                self._memo[id(part)] = self._memo[id(part._orig_mod)]
        for part in plain:
            new = self._memo[id(part)]
            names = vars(nn.Module()) if isinstance(new, _Unwrapped) else vars(part)
            vars(new).update({name: self._value(vars(part)[name]) for name in names if name != "_compiled_call_impl"})
        for part in (part for part in parts if isinstance(part, OptimizedModule)):
            for hooks in (name for name in vars(nn.Module()) if name.startswith("_forward_")):
                getattr(self._memo[id(part)], hooks).update(self._value(getattr(part, hooks)))
        copied = self._memo[id(root)]
        if any(part.training for part in copied.modules()):  # Some modules merge weights in `eval`, each time.
            copied.eval()
        return copied

    def _value(self, x: Any) -> Any:
        if id(x) in self._memo:
            return self._memo[id(x)]
        if x is None or isinstance(x, int | float | str):
            return x
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if isinstance(x, Tensor):
            return self._memo.setdefault(id(x), self._tensor(x))
        if isinstance(x, nn.Module):
            return self.module(x)
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if isinstance(x, types.MethodType):
            return types.MethodType(self._value(x.__func__), self._value(x.__self__))
        if type(x) in (dict, OrderedDict):
            entries = self._memo[id(x)] = type(x)()
            entries.update({self._memo.get(id(key), key): self._value(value) for key, value in x.items()})
            return entries
        if type(x) is list:
            items = self._memo[id(x)] = []
            items.extend(map(self._value, x))
            return items
        known = len(self._memo)
        try:
            with self:
                return copy.deepcopy(x, self._memo)
        except Exception:  # copying runs the user's code
            for key in list(self._memo)[known:]:
                del self._memo[key]
            return x

    def _function(self, old: types.FunctionType) -> Any:
        if hasattr(old, "_torchdynamo_orig_callable"):
            return self._value(old._torchdynamo_orig_callable)
        if not old.__closure__ and not old.__defaults__:
            return old
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        new = self._memo[id(old)] = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
        vars(new).update(vars(old))

        def captured(x: Any) -> Any:
            ours = isinstance(x, nn.Module | Tensor | dict | list | types.FunctionType | types.MethodType)
            return self._value(x) if ours else self._memo.get(id(x), x)

        new.__defaults__, new.__kwdefaults__ = tuple(map(captured, old.__defaults__ or ())), old.__kwdefaults__
        for cell, source in zip(cells, old.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                cell.cell_contents = captured(source.cell_contents)
        return new


def _fix_weights(part: nn.Module) -> None:
    """Computes parametrised, normalised and pruned weights once. torch's own removers write into shared objects."""
    weights = {}
    if parametrize.is_parametrized(part):
        weights = {name: getattr(part, name) for name in part.get_submodule("parametrizations")._modules}
        part.__class__ = parametrize.type_before_parametrizations(part)
        del part.parametrizations
    for key, hook in list(part._forward_pre_hooks.items()):
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            hook(part, ())
            name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
            weights[name] = vars(part).pop(name)
            del part._forward_pre_hooks[key]
    for name, weight in weights.items():
        part.register_parameter(name, nn.Parameter(weight.detach().contiguous(), requires_grad=False))
