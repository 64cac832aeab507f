"""The field's named scans, as the one recurrence op. Their chunked code would pin the length of a trace.

transformers, flash-linear-attention and mamba_ssm share these functions' arguments. The gate's reference runs the
originals, and so checks each swap. Only flash-linear-attention's need a GPU, and its plain functions stand for them.
"""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdha.errors import InputError

from .operators import last_state, recurrence
from .places import own_place, scopes_of
from .refusals import refused_by

Function = Callable[..., Any]
_NAMES = {"query": "q", "key": "k", "value": "v", "hidden_states": "x", "u": "x", "delta": "dt"}
_NAMES |= {"delta_bias": "dt_bias", "delta_softplus": "dt_softplus", "initial_states": "initial_state"}
_NAMES |= dict.fromkeys(("output_final_state", "return_final_states", "return_last_state"), "gives_state")
_NO_EFFECT = {"chunk_size", "disable_recompute", "safe_gate", "use_mambapy", "use_associative_scan", "use_graph"}
_NO_EFFECT |= {"max_num_seqs"}
_LIBRARIES = {"torch", "transformers", "numpy", *sys.stdlib_module_names}


class _Delta(NamedTuple):
    """The delta rule's operands, [B, T, heads, ...] in fp32. `q` is scaled, and `g` is by head or by key."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None


def _delta_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> _Delta:
    q, k, v = q.float(), k.float(), v.float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = torch.zeros_like(v[..., 0]) if g is None else g.float()
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + dt_bias.view(g.shape[2:])
        rates = 1 if A_log is None else A_log.exp().view(-1, *[1] * (g.dim() - 3))
        g = -rates * F.softplus(g) if lower_bound is None else lower_bound * (rates * g).sigmoid()
    if beta is not None and beta.dim() > 3:
        raise refused_by(
            "gives the delta rule a beta for each value, which has no rule; give one for each head", own_place()
        )
    beta = torch.ones_like(v[..., 0]) if beta is None else beta.float()
    beta = beta.sigmoid() * (1 + allow_neg_eigval) if use_beta_sigmoid_in_kernel else beta
    return _Delta(q, k, v, g, beta, initial_state)


def _delta_rule(gives_state: bool = False, **arguments: Any) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta, initial = _delta_operands(**arguments)
    results = recurrence(q, k, v, g[..., None] if g.dim() == 4 else g[..., None, None], beta, initial)
    state = last_state(results, [v.shape[0], *k.shape[2:], v.shape[3]]) if gives_state else None
    return results.to(arguments["v"].dtype), state


def _plain_delta_rule(gives_state: bool = False, **arguments: Any) -> tuple[Tensor, Tensor | None]:
    """By flash-linear-attention's own plain functions."""
    q, k, v, g, beta, initial = _delta_operands(**arguments)
    rule = "kda" if g.dim() == 4 else "gated_delta_rule"
    plain = getattr(importlib.import_module(f"fla.ops.{rule}.naive"), f"naive_recurrent_{rule}")
    results, state = plain(q, k, v, g=g, beta=beta, scale=1.0, initial_state=initial, output_final_state=gives_state)
    return results.to(arguments["v"].dtype), state


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    gives_state: bool = False,
) -> Any:
    """x is [B, T, heads, size], and B and C are [B, T, groups, N]."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], None if dt_limit[1] == math.inf else dt_limit[1])
    q, k = (y.float().repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (C, B))
    initial = None if initial_state is None else initial_state.mT
    results = recurrence(q, k, (x * dt[..., None]).float(), (A * dt).float()[..., None, None], None, initial)
    y = results if D is None else results + D.view(len(D), -1) * x
    return (y, last_state(results, [x.shape[0], *x.shape[2:], B.shape[3]])) if gives_state else y


def _mamba1(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    gives_state: bool = False,
) -> Any:
    """x is [B, channels, T], and B and C are [B, N, T]. The channels are the values of one head."""
    dt = dt if dt_bias is None else dt + dt_bias[:, None]
    dt = F.softplus(dt) if dt_softplus else dt
    q, k, v, steps = (y.float().mT[:, :, None] for y in (C, B, dt * x, dt))
    results = recurrence(q, k, v, steps[..., None, :] * A.T, None, None)
    y = results[:, :, 0].mT if D is None else results[:, :, 0].mT + x * D[:, None]
    y = y if z is None else y * F.silu(z)
    return (y, last_state(results, [x.shape[0], *A.shape])) if gives_state else y


_KERNELS = [
    f"{way}_{rule}" for way in ("chunk", "fused_recurrent") for rule in ("delta_rule", "gated_delta_rule", "kda")
]
_STAND_INS: dict[str, Function] = {
    **dict.fromkeys(_KERNELS, _delta_rule),
    **dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), _delta_rule),
    **dict.fromkeys(("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"), _delta_rule),
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}


def _in_place_of(original: Function, stand_in: Function) -> Function:
    """Takes the original's arguments. What that drops into its `**kwargs` is read only by the GPU kernels."""
    signature, known = inspect.signature(original), set(inspect.signature(stand_in).parameters)
    known |= inspect.signature(_delta_operands).parameters.keys() if "arguments" in known else set()

    @wraps(original)
    def swapped(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        rest = bound.arguments.pop("kwargs", {})
        given = {
            _NAMES.get(name, name): x for name, x in (bound.arguments | (rest if _is_kernel(original) else {})).items()
        }
        if given.get("initial_state") is None and not given.get("gives_state"):  # Then the state's layout is moot.
            given |= dict.fromkeys(given.keys() & {"state_v_first", "transpose_state_layout"})
        for name in sorted(given.keys() - known - _NO_EFFECT):
            if given[name] is not None and given[name] is not False:
                raise refused_by(f"calls {original.__name__} with {name}, which has no rule; leave it out", own_place())
        return stand_in(**{name: x for name, x in given.items() if name in known})

    return swapped


def _is_kernel(function: Function) -> bool:
    """A copy of a module has copies of its functions, which know only what they wrap."""
    return inspect.unwrap(function).__module__.startswith("fla.")


def _scans_of(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Function]]:
    """Wherever its code may find one: among its attributes, the names of its files and their helpers, or in `fla`."""
    scopes = [*scopes_of(module), *map(vars, module.modules())]
    named = [x for scope in scopes for x in scope.values()]
    helpers = [
        x.__globals__ for x in named if inspect.isfunction(x) and str(x.__module__).split(".")[0] not in _LIBRARIES
    ]
    helpers += [vars(x) for x in named if inspect.ismodule(x) and x.__name__.split(".")[0] not in _LIBRARIES]
    packages = [vars(x) for name, x in list(sys.modules.items()) if x and name.split(".")[:2] == ["fla", "ops"]]
    for scope in {id(x): x for x in [*scopes, *helpers, *packages]}.values():
        for name, x in list(scope.items()):
            if isinstance(x, nn.Module) and hasattr(
                x, "kernel_layer_name"
            ):  # The `kernels` package wraps functions so.
                x = inspect.getclosurevars(type(x).forward).nonlocals.get("func")
            if inspect.isfunction(x) and inspect.unwrap(x).__name__ in _STAND_INS:
                yield scope, name, x


@contextmanager
def _swapping(module: nn.Module, choose: Callable[[Function], Function | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for scope, name, function in _scans_of(module):
            if stand_in := choose(function):
                stack.callback(scope.__setitem__, name, scope[name])
                scope[name] = _in_place_of(function, stand_in)
        yield


def as_recurrences(module: nn.Module) -> Any:
    """For tracing. A function of the user's that is named like a kernel may be anything, so it is read as it stands."""

    def choose(function: Function) -> Function | None:
        name = inspect.unwrap(function).__name__
        return None if name in _KERNELS and not _is_kernel(function) else _STAND_INS[name]

    return _swapping(module, choose)


def on_the_cpu(module: nn.Module) -> Any:
    """For running it."""
    for path, part in module.named_modules():
        if type(part).__module__.startswith("fla.modules."):
            raise InputError(
                f"{path} is fla's {type(part).__name__}, which needs a GPU; use torch's own layers in its place"
            )
    return _swapping(module, lambda function: _plain_delta_rule if _is_kernel(function) else None)


def needs_a_gpu(module: nn.Module) -> bool:
    return any(_is_kernel(function) for _, _, function in _scans_of(module))
