"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as the Python loops that they stand for."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .places import own_place
from .refusals import AHEAD, refused_by

Carried = tuple[Tensor, ...]


def _lstm(x: Tensor, recurrent: Tensor, carried: Carried) -> Carried:
    write, keep, value, read = (x + recurrent).chunk(4, -1)
    cell = keep.sigmoid() * carried[1] + write.sigmoid() * value.tanh()
    return read.sigmoid() * cell.tanh(), cell


def _gru(x: Tensor, recurrent: Tensor, carried: Carried) -> Carried:
    (reset, keep, new), (old_reset, old_keep, old) = x.chunk(3, -1), recurrent.chunk(3, -1)
    new = (new + (reset + old_reset).sigmoid() * old).tanh()
    return (new + (keep + old_keep).sigmoid() * (carried[0] - new),)


LAYERS: dict[str, Callable[[Tensor, Tensor, Carried], Carried]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, recurrent, _: ((x + recurrent).tanh(),),
    "rnn_relu": lambda x, recurrent, _: ((x + recurrent).relu(),),
}


def run_layers(
    tokens: Callable[[], Iterable[Any]], name: str, x: Tensor, initial: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """Takes and gives what torch's function of that name does. `tokens` starts a loop over them."""
    has_biases, layers, _, _, both_ways, batch_first = settings
    if both_ways:
        raise refused_by(f"{AHEAD}: it is bidirectional", own_place())
    x, count, last = x.transpose(0, 1) if batch_first else x, len(weights) // layers, []
    for layer in range(layers):
        weight, recurrent, *rest = weights[layer * count : (layer + 1) * count]
        biases, projections = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
        carried = tuple(part[layer] for part in ([initial] if isinstance(initial, Tensor) else initial))
        projected, rows = F.linear(x, weight, biases[0]), []
        for token in tokens():
            hidden, *cell = LAYERS[name](projected[token], F.linear(carried[0], recurrent, biases[1]), carried)
            carried = (F.linear(hidden, projections[0]) if projections else hidden, *cell)
            rows.append(carried[0])
        x = torch.stack(rows)
        last.append(carried)
    return x.transpose(0, 1) if batch_first else x, *(
        torch.cat([y[None] for y in parts]) for parts in zip(*last, strict=True)
    )
