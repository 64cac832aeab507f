"""Tensors that code makes and training never changes, which one version of a module saves and another does not."""

import math

import torch
from torch import Tensor, nn

from .tensor_files import Tensors, unwrapped

_BAN = -1e3


def unsaved_tensors(module: nn.Module) -> Tensors:
    """The buffers and tensor attributes that its state dict leaves out."""
    saved, found = module.state_dict().keys(), dict[str, Tensor]()
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, value in (vars(owner) | dict(owner.named_buffers(recurse=False, remove_duplicate=False))).items():
            if isinstance(value, Tensor) and not value.is_meta and (full := f"{path}.{name}".lstrip(".")) not in saved:
                found[full] = value
    return unwrapped(found)


def agree(stored: Tensor, own: Tensor) -> bool:
    """Within the coarser type's rounding. A mask or a table of positions may be longer in one than in the other."""
    a, b = (x.detach().cpu().squeeze() for x in (stored, own))
    if a.dim() != b.dim() or not a.numel() or not b.numel() or a.is_complex() != b.is_complex():
        return False
    shared = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
    step = max((torch.finfo(x.dtype).eps for x in (a, b) if x.is_floating_point() or x.is_complex()), default=0.0)
    a, b = (x[shared].to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
    close = torch.isclose(a, b, rtol=4 * step, atol=1e-7)
    return bool((close | ((a.real <= _BAN) & (b.real <= _BAN))).all())


def is_computed(stored: Tensor, module: nn.Module, unsaved: Tensors) -> bool:
    """Whether a tensor that the module has no place for says nothing that its code does not."""
    x = stored.squeeze()
    if _is_plain(x):
        return True
    if _is_frequencies(x):  # They depend on a base, which the module must show.
        bases = {n for owner in module.modules() for n in vars(owner).values() if type(n) in (int, float) and n > 1}
        tables = [torch.tensor(float(base)) ** -(torch.arange(len(x)) / len(x)) for base in bases]
        return any(own.numel() == len(x) and agree(x, own) for own in [*unsaved.values(), *tables])
    return (_is_band(x) or _is_sinusoids(x)) and any(agree(x, own) for own in unsaved.values())


def is_constant(own: Tensor) -> bool:
    """Whether a buffer has a form that no training gives, so that a checkpoint need not hold it."""
    x = own.detach().cpu().squeeze()
    return _is_plain(x) or _is_band(x) or _is_frequencies(x) or _is_sinusoids(x)


def _is_plain(x: Tensor) -> bool:
    """The value that masks a score, the positions 0, 1, 2..., or a causal mask."""
    if x.is_complex() or not x.numel():
        return False
    if x.dim() < 2:
        counts = x.dim() == 1 and len(x) > 2 and torch.equal(x.double(), torch.arange(len(x)).double())
        return counts or (x.dim() == 0 and x.item() <= _BAN)
    return _is_band(x) and bool(x[-1, 0] == x[0, 0])


def _is_band(x: Tensor) -> bool:
    """A causal mask, perhaps with a window: of 0 and 1 either way round, or of 0 and a ban."""
    if x.dim() != 2 or not 1 < len(x) == x.shape[1] or x.is_complex():
        return False
    seen, (low, high) = x == x[0, 0], sorted([x[0, 0].item(), x[0, 1].item()])
    band = torch.ones_like(seen).tril().triu(1 - int(seen[:, 0].sum()))
    two_values = (low, high) == (0, 1) or (low <= _BAN and x[0, 0].item() == 0)
    return two_values and bool(seen[1, 0]) and torch.equal(seen, band) and bool((seen | (x == x[0, 1])).all())


def _is_frequencies(x: Tensor) -> bool:
    """RoPE's: falling from 1 by a fixed ratio."""
    if x.dim() != 1 or len(x) < 2 or not x.is_floating_point() or not 0 < x[-1].item() < 1:
        return False
    return torch.allclose(x.double().log(), torch.linspace(0, math.log(x[-1].item()), len(x)).double(), atol=0.02)


def _is_sinusoids(x: Tensor) -> bool:
    """Each column is the sine or cosine of a multiple of the row's number."""
    if x.dim() != 2 or len(x) < 4 or not x.is_floating_point() or bool((x == x[0]).all()):
        return False
    kept = x[1:-1].double() ** 2 - x[2:].double() * x[:-2]
    return bool(((x[0] == 0) | (x[0] == 1)).all() and x.abs().max() <= 1 and (kept - kept[0]).abs().max() < 0.02)
