"""The ids of a large vocabulary whose activations stand out. Rounding treats them worst, and prose may lack them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from ..capture.nodes import descendants, name_of
from ..capture.program import Program

_MOST_WORK, _COUNT = 2**36, 32  # Multiplications, and ids.


@torch.no_grad()
def outlying_ids(program: Program, size: int, rows: list[Tensor]) -> list[int]:
    """Every id goes through as many of the first layers as that work allows, after the first token of `rows`."""
    from_ids, wanted, work = descendants(program.nodes, program.inputs[:1]), [], 0
    for node in (x for x in program.needed([program.logits]) if x in from_ids):
        if name_of(node) in ("linear", "addmm", "mm", "matmul"):
            work += size * max(
                x.numel() if (x := y.meta["val"]).dim() == 2 and y not in from_ids else 0 for y in node.all_input_nodes
            )
        if work > _MOST_WORK:
            break
        wanted += [node] * (name_of(node) in ("embedding", "linear", "addmm", "mm", "matmul"))
    length, peaks = rows[0].shape[1], {node: torch.zeros(size) for node in wanted}
    for start in range(0, size, length - 1):
        ids = torch.arange(start, start + length - 1) % size

        def see(node: fx.Node, x: Any, ids: Tensor = ids) -> None:
            if x.is_floating_point() and x.numel() == length * x.shape[-1]:
                peaks[node][ids] = x.reshape(length, -1)[1:].abs().amax(1).float()

        with suppress(RuntimeError, IndexError):  # Ids that the model refuses.
            given = [torch.cat([rows[0][:, :1], ids[None]], 1), *rows[1:]]
            program.run(set(wanted), dict(zip(program.inputs, given, strict=True)), see)
    ratios = [(x / x.median()).log().abs().nan_to_num(0, 0, 0) for x in peaks.values()]
    return torch.stack(ratios).amax(0).topk(min(_COUNT, size)).indices.tolist() if ratios else []
