"""Running a module at a shape whose tensors may not fit in memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE_BYTES = 2**28
_LOOKUPS = ("embedding", "index", "index_select", "gather")  # Their indices are what marks a module's limit.
_ALONG_AN_AXIS = ("index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")


class DryRun(TorchDispatchMode):
    """A very large result, and all that follows from it, has a shape but no values."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped = False
        self.widest = 1
        """The most channels that a matrix product or a convolution gave."""
        self.lookups: set[int] = set()
        """The size of each axis that was indexed."""
        self.tables: set[int] = set()
        """Those among them that are a weight's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        self._note(name.rstrip("_"), args)
        if any(isinstance(x, Tensor) and x.is_nested for x in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args, kwargs))):
            return _shapes_only(func, args, kwargs)
        if name not in _LOOKUPS and not func.is_view and not func._schema.is_mutable and _may_grow(args):
            try:
                result = _shapes_only(func, args, kwargs)
            except Exception:  # The real operator says what is wrong, or needs values.
                result = None
            if any(isinstance(x, Tensor) and x.nbytes > _LARGE_BYTES for x in tree_leaves(result)):
                self.skipped = True
                return result
        result = func(*args, **kwargs)
        if name in ("mm", "addmm", "bmm", "convolution"):
            self.widest = max(self.widest, result.shape[1 if name == "convolution" else -1])
        return result

    def _note(self, name: str, args: Any) -> None:
        sizes: list[int] = []
        if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
            sizes = [args[0].shape[0]]
        elif name in ("index", "index_put"):
            sizes = [size for size, index in zip(args[0].shape, args[1], strict=False) if index is not None]
        elif name in _ALONG_AN_AXIS and args[0].dim():
            sizes = [args[0].shape[args[1]]]
        self.lookups.update(sizes)
        self.tables.update(sizes if sizes and ("embedding" in name or isinstance(args[0], nn.Parameter)) else ())

    def caused(self, error: Exception) -> bool:
        """Whether the error comes from missing values, and not from the module."""
        return self.skipped and (isinstance(error, NotImplementedError) or "meta" in str(error).lower())


def _may_grow(args: Any) -> bool:
    """No result has more values than the product of its operands' counts and of the sizes asked for."""
    bound = 8
    for x in tree_leaves(args):
        bound *= max(1, x.numel() if isinstance(x, Tensor) else x if isinstance(x, int) else 1)
    return bound > _LARGE_BYTES


def _shapes_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(
        Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), (args, kwargs)
    )
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    return func(*args, **kwargs)
