"""transformers' sparse attention, in which an indexer picks a budget of keys for each query.

Up to that many tokens it picks them all, so a trace has plain causal attention, and the bundle ends there. The gate's
reference runs the indexer itself.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .places import scopes_of
from .signature import Signature

_SELECTORS = ("select_indexer_tokens", "select_compression_indices")


def indexer_budget(signature: Signature) -> int | None:
    """The fewest keys that any of its indexers picks."""
    if not _selectors(signature.module):
        return None
    with as_dense_attention(signature.module) as budgets:
        signature.run(signature.rows())
    return min(budgets, default=None)


@contextmanager
def as_dense_attention(module: nn.Module) -> Iterator[list[int]]:
    """Gives the budgets that it meets. The results hold only for sequences within them."""
    budgets, every_key = list[int](), list[Tensor]()

    def select(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if not given.get("include_tail", True) or given["scores"].dim() != 3:
            return original(*args, **kwargs)
        budgets.append(given["budget"] - given["budget"] % given.get("group_size", 1))
        seen = _causal(given["scores"].shape[1])
        every_key.append(torch.where(seen, torch.arange(seen.shape[2]), -1))
        return every_key[-1]

    def mask(original: Callable[..., Tensor], indices: Tensor, length: int) -> Tensor:
        return _causal(length) if any(indices is x for x in every_key) else original(indices, length)

    with ExitStack() as stack:
        for scope, name in (found := _selectors(module)):
            stack.callback(scope.__setitem__, name, scope[name])
            scope[name] = partial(select, scope[name])
        if found:
            masks = sys.modules["transformers.masking_utils"]
            stack.enter_context(patch.object(masks, "build_selection_mask", partial(mask, masks.build_selection_mask)))
        yield budgets


def _selectors(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    scopes = (scope for scope in scopes_of(module) if "build_attention_mask_from_topk" in scope)
    return [(scope, name) for scope in scopes for name in _SELECTORS if name in scope]


def _causal(length: int) -> Tensor:
    places = torch.arange(length)
    return places[None, None, :] <= places[None, :, None]
