"""Packed sequences, traced as padded rows with their lengths, which is what ONNX's recurrent operators take."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils import rnn

from mdha.errors import InputError

Require = Callable[[Tensor, str], None]
"""Notes that the original raises unless all of a tensor is true, and why."""

# ONNX's operator for each of torch's modes, and torch's gates in ONNX's order.
_KINDS = {"LSTM": ("LSTM", [0, 3, 1, 2]), "GRU": ("GRU", [1, 0, 2]), "RNN_TANH": ("RNN", [0]), "RNN_RELU": ("RNN", [0])}


class _Padded:
    def __init__(self, steps: Tensor, lengths: Tensor) -> None:
        self.steps, self.lengths = steps, lengths
        """[length, batch, ...] and [batch]."""

    def __getattr__(self, name: str) -> Any:
        if name in rnn.PackedSequence._fields:
            raise InputError(
                f"the module reads the {name} of a packed sequence, whose size depends on the lengths; "
                "do that work before pack_padded_sequence or after pad_packed_sequence"
            )
        raise AttributeError(name)


@contextmanager
def padded_in_place_of_packed(module: nn.Module, require: Require) -> Iterator[None]:
    with ExitStack() as stack:
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            for kind in (nn.LSTM, nn.GRU, nn.RNN):
                stack.enter_context(patch.object(kind, "forward", _forward(kind.forward)))
            # Code imports these two by name, so each file has its own reference.
            swaps = {
                id(rnn.pack_padded_sequence): partial(_pack, require),
                id(rnn.pad_packed_sequence): partial(_pad, require),
            }
            scopes = [getattr(type(part).forward, "__globals__", {}) for part in module.modules()]
            scopes += [vars(file) for file in list(sys.modules.values()) if type(file) is type(sys)]
            for scope in scopes:
                for name in [name for name, x in scope.items() if id(x) in swaps]:
                    stack.callback(scope.__setitem__, name, scope[name])
                    scope[name] = swaps[id(scope[name])]
        yield


def _pack(
    require: Require, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Padded:
    steps = input.transpose(0, 1) if batch_first else input
    lengths = lengths.long() if isinstance(lengths, Tensor) else torch.stack([torch.tensor(x) for x in lengths])
    size = torch.full((), steps.shape[0], dtype=torch.int64)  # As a number, a length of 1 would give another trace.
    fits = (lengths >= 1) & (lengths <= size)
    require(fits, "each length must be from 1 to that of the padded rows")
    if enforce_sorted:
        before = lengths[(torch.arange(lengths.shape[0]) - 1).clamp(min=0)]
        require(lengths <= before, "the rows must be sorted by length, with the longest first")
    return _Padded(steps, torch.where(fits, lengths, size))


def _pad(
    require: Require,
    sequence: _Padded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    steps, lengths = sequence.steps, sequence.lengths
    if total_length is None:
        steps = steps.index_select(0, (torch.arange(steps.shape[0]) < lengths.max()).nonzero()[:, 0])
    elif not statically_known_true(total_length == steps.shape[0]):
        require(lengths <= total_length, "a row is longer than pad_packed_sequence's total_length")
        steps = steps.index_select(0, torch.arange(total_length).clamp(max=steps.shape[0] - 1))
    padding = torch.arange(steps.shape[0])[:, None] >= lengths
    steps = steps.masked_fill(padding[(..., *[None] * (steps.dim() - 2))], padding_value)
    return steps.transpose(0, 1) if batch_first else steps, lengths


def _forward(original: Any) -> Any:
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        if isinstance(input, _Padded):
            steps, state = _recur(self, input.steps, input.lengths.int(), hx)
            return _Padded(steps, input.lengths), state
        if isinstance(self, nn.RNN) and input.dim() == 3:  # torch's exporter would unroll it.
            steps, state = _recur(self, input.transpose(0, 1) if self.batch_first else input, None, hx)
            return steps.transpose(0, 1) if self.batch_first else steps, state
        return original(self, input, hx)

    return forward


def _recur(layers: nn.RNNBase, x: Tensor, lengths: Tensor | None, hx: Any) -> tuple[Tensor, Any]:
    if layers.proj_size:
        raise InputError("ONNX has no LSTM with a proj_size; project its output with a Linear layer instead")
    (kind, gates), size = _KINDS[layers.mode], layers.hidden_size
    sides = ["", "_reverse"][: 1 + layers.bidirectional]
    settings: dict[str, Any] = {"hidden_size": size, "direction": "bidirectional" if sides[1:] else "forward"}
    if kind == "GRU":
        settings["linear_before_reset"] = 1
    elif layers.mode == "RNN_RELU":
        settings["activations"] = ["Relu"] * len(sides)
    first = [] if hx is None else list(hx) if kind == "LSTM" else [hx]
    shapes = [[x.shape[0], len(sides), x.shape[1], size]] + [[len(sides), x.shape[1], size]] * (1 + (kind == "LSTM"))
    last = []
    for layer in range(layers.num_layers):

        def stacked(name: str, layer: int = layer) -> Tensor:
            parts = [getattr(layers, f"{name}_l{layer}{side}").split(size) for side in sides]
            return torch.stack([torch.cat([part[gate] for gate in gates]) for part in parts])

        bias = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if layers.bias else None
        initial = [state[layer * len(sides) : (layer + 1) * len(sides)] for state in first]
        operands = [x, stacked("weight_ih"), stacked("weight_hh"), bias, lengths, *initial]
        x, *states = torch.onnx.ops.symbolic_multi_out(
            kind, operands, settings, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
        x = torch.cat(x.unbind(1), -1)
        last.append(states)
    final = tuple(torch.cat(states) for states in zip(*last, strict=True))
    return x, final if kind == "LSTM" else final[0]
