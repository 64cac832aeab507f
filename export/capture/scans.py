"""The field's named scans, as the one recurrence op. Their chunked code would pin the length of a trace.

transformers, flash-linear-attention and mamba_ssm share these functions' arguments. The gate's reference runs the
originals, and so checks each swap. Only flash-linear-attention's need a GPU, and `fla_reference` stands for them.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdha.errors import InputError

from .fla_reference import plain_delta_rule
from .operators import last_state, recurrence
from .places import own_place, scopes_of
from .refusals import refused_by

Function = Callable[..., Any]
_NAMES = {"query": "q", "key": "k", "value": "v", "hidden_states": "x", "u": "x", "delta": "dt"}
_NAMES |= {"delta_bias": "dt_bias", "delta_softplus": "dt_softplus", "initial_states": "initial_state"}
_NAMES |= dict.fromkeys(("output_final_state", "return_final_states", "return_last_state"), "gives_state")
_NO_EFFECT = {"chunk_size", "disable_recompute", "safe_gate", "use_mambapy", "use_associative_scan", "use_graph"}
_NO_EFFECT |= {"max_num_seqs"}
_GATE = {"use_gate_in_kernel", "A_log", "dt_bias"}
_LIBRARIES = {"torch", "transformers", "numpy", *sys.stdlib_module_names}


def _delta_rule(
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
    gives_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The tensors are [B, T, heads, ...], and `g` is by head or by key."""
    q, k, v, dtype = q.float(), k.float(), v.float(), v.dtype
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = torch.zeros_like(v[..., 0]) if g is None else g.float()
    if use_gate_in_kernel:
        g = g if dt_bias is None else g + dt_bias.view(g.shape[2:])
        rates = 1 if A_log is None else A_log.exp().view(-1, *[1] * (g.dim() - 3))
        g = -rates * F.softplus(g) if lower_bound is None else lower_bound * (rates * g).sigmoid()
    beta = torch.ones_like(v[..., 0]) if beta is None else beta.float()
    beta = beta.sigmoid() * (1 + allow_neg_eigval) if use_beta_sigmoid_in_kernel else beta
    results = recurrence(q, k, v, g[..., None] if g.dim() == 4 else g[..., None, None], beta, initial_state)
    return results.to(dtype), last_state(results, [v.shape[0], *k.shape[2:], v.shape[3]]) if gives_state else None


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
    """Takes the original's arguments. Of its `**kwargs` a plain function reads none, and a kernel only the gate's."""
    signature, known = inspect.signature(original), inspect.signature(stand_in).parameters.keys()

    @wraps(original)
    def swapped(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        rest = bound.arguments.pop("kwargs", {})
        rest = rest if _is_kernel(original) else {}
        given = {_NAMES.get(name, name): x for name, x in (bound.arguments | rest).items()}
        read = known - (rest.keys() - _GATE)
        if given.get("initial_state") is None and not given.get("gives_state"):  # Then the state's layout is moot.
            given |= dict.fromkeys(given.keys() & {"state_v_first", "transpose_state_layout"})
        for name in sorted(given.keys() - read - _NO_EFFECT):
            if given[name] is not None and given[name] is not False:
                raise refused_by(f"calls {_name(original)} with {name}, which has no rule; leave it out", own_place())
        if given.get("beta") is not None and given["beta"].dim() > 3:
            cause = "gives the delta rule a beta for each value, which has no rule; give one for each head"
            raise refused_by(cause, own_place())
        return stand_in(**{name: x for name, x in given.items() if name in read})

    return swapped


def _name(function: Function) -> str:
    """A copy of a module has copies of its functions, which know only what they wrap."""
    return str(inspect.unwrap(function).__name__)


def _is_kernel(function: Function) -> bool:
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
            if isinstance(x, nn.Module) and hasattr(x, "kernel_layer_name"):  # As the `kernels` package wraps one.
                x = inspect.getclosurevars(type(x).forward).nonlocals.get("func")
            if inspect.isfunction(x) and _name(x) in _STAND_INS:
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
        name = _name(function)
        return None if name in _KERNELS and not _is_kernel(function) else _STAND_INS[name]

    return _swapping(module, choose)


def on_the_cpu(module: nn.Module) -> Any:
    """For running it."""
    for path, part in module.named_modules():
        if type(part).__module__.startswith("fla.modules."):
            raise InputError(
                f"{path} is fla's {type(part).__name__}, which needs a GPU; use torch's own layers in its place"
            )
    return _swapping(module, lambda x: partial(plain_delta_rule, _name(x)) if _is_kernel(x) else None)


def needs_a_gpu(module: nn.Module) -> bool:
    return any(_is_kernel(function) for _, _, function in _scans_of(module))
