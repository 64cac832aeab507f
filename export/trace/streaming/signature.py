"""How a user's forward takes one row of ids, learnt from the example."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief

from ..arguments import Arguments, named_outputs
from ..caches import shared_caches_opened
from ..preparing import fresh_copy
from ..tracing import evaluating

_SOURCE, _TARGET = re.compile(r"src|source|enc|mem"), re.compile(r"tgt|trg|target|dec")
_ROUNDING, _CLEAR = 1e-4, 1e-2
_LABELS = re.compile(r"targets?|labels?|y|tgt_?(out|y)")


class Signature:
    """Masks and positions in the example are made anew for each length, as those of a row without padding."""

    def __init__(self, module: nn.Module, example: Mapping[str, Any]) -> None:
        self._arguments = Arguments(module, example)
        tensors = self._arguments.tensors
        ids = [name for name, x in tensors.items() if _holds_ids(name, x)]
        if len(ids) > 1:  # Labels only feed a loss, though some models give all their logits only with them.
            paired = any(map(_SOURCE.search, ids)) and len(ids) == 2
            ids = ids if paired else [name for name in ids if not _LABELS.fullmatch(name)] or ids[:1]
        if not 1 <= len(ids) <= 2:
            raise InputError(
                "to generate, example_inputs must hold token ids [batch, length], and for an encoder-decoder "
                f"source ids too, but it has {', '.join(ids) or 'no whole-number tensor'}"
            )
        ids.sort(key=lambda name: bool(_SOURCE.search(name)) - bool(_TARGET.search(name)))
        named = len(ids) == 1 or any(_SOURCE.search(name) or _TARGET.search(name) for name in ids)
        self._ids = ids if named else ids[::-1]
        """The target's name, then the source's."""
        self.paired, self._time = len(ids) == 2, -1
        self._makers = {name: self._maker(name, x) for name, x in tensors.items()}
        self._output, self._transposed = self._logits_name(module, tensors)
        if tensors[self._ids[0]].dim() == 2 and (along_rows := self._context_effect(module)) < _CLEAR:
            self._time = 0
            self._time = 0 if self._context_effect(module) > max(along_rows, _ROUNDING) else -1
        self.first_id = int(tensors[self._ids[0]].flatten()[0])
        self.length = tensors[self._ids[0]].shape[self._time]

    def logits(self, module: nn.Module, rows: list[Tensor]) -> Tensor:
        """`rows` has the target's ids and any source's, each [1, length]. The vocabulary is the result's last axis."""
        tensors = {name: make(rows) for name, make in self._makers.items()}
        logits = named_outputs(self._arguments.call(module, tensors), ())[0][self._output]
        return logits.mT if self._transposed else logits

    def run(self, module: nn.Module, rows: list[Tensor]) -> Tensor:
        """The same, eagerly and on a new copy, as some modules keep a mask from their last call."""
        with evaluating(copy := fresh_copy(module)), shared_caches_opened(copy):
            return self.logits(copy, rows)

    def _shaped(self, row: Tensor, like: Tensor) -> Tensor:
        return (row[0] if like.dim() == 1 else row.T if self._time == 0 else row).to(like.dtype)

    def _maker(self, name: str, x: Tensor) -> Callable[[list[Tensor]], Tensor]:
        ids = [self._arguments.tensors[own] for own in self._ids]
        if name in self._ids or (x.shape == ids[0].shape and _holds_ids(name, x)):
            which = self._ids.index(name) if name in self._ids else 0
            return lambda rows: self._shaped(rows[which], x)
        which = int(self.paired and not _TARGET.search(name))
        sizes, uniform = ids[which].shape, x.unique().numel() == 1
        if not uniform and x.dim() >= 2 and x.shape[-1] == x.shape[-2] > 1 and x.shape[-1] in sizes:
            seen, hidden = x.flatten()[0].item(), x.flatten()[x.shape[-1] - 1].item()

            def mask(length: int) -> Tensor:
                values = torch.where(torch.ones(length, length, dtype=torch.bool).tril(), seen, hidden)
                return values.to(x.dtype)[(None,) * (x.dim() - 2)]

            if bool((x == mask(x.shape[-1])).all()):
                return lambda rows: mask(rows[which].shape[1])
        counts = x.dim() in (1, 2) and x.shape[-1] in sizes and x.dtype != torch.bool
        if counts and bool((x == torch.arange(x.shape[-1])).all()):
            return lambda rows: torch.arange(rows[which].shape[1], dtype=x.dtype).view(*[1] * (x.dim() - 1), -1)
        if x.dim() == len(sizes) and sorted(x.shape) == sorted(sizes) and re.search("mask|padding|type", name):
            real = x.flatten()[0].item() if uniform else 0 if "pad" in name else 1
            return lambda rows: torch.full_like(rows[which] if x.dim() == 2 else rows[which][0], real, dtype=x.dtype)
        if x.numel() == 1:
            return lambda rows: x
        raise InputError(
            f"a generator takes only token ids, and {name} is no mask or positions that follow from them; "
            "leave it out of example_inputs, or wrap the model in a module that supplies it"
        )

    def _logits_name(self, module: nn.Module, tensors: dict[str, Tensor]) -> tuple[str, bool]:
        """And whether they are [batch, vocabulary, length], as `cross_entropy` takes them."""
        try:
            with evaluating(copy := fresh_copy(module)), shared_caches_opened(copy):
                outputs = named_outputs(self._arguments.call(copy, tensors), ())[0]
        except InputError:
            raise
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"the module fails on its example inputs: {type(error).__name__}: {brief(error)}"
            ) from error
        found = [name for name, x in outputs.items() if x.is_floating_point() and x.dim() >= 2]
        if not found:
            raise InputError("to generate, the module must return logits [batch, length, vocabulary]")
        table = next((x for x in module.modules() if isinstance(x, nn.Embedding)), None)
        size, ids = table and table.num_embeddings, tensors[self._ids[0]]
        name = max(found, key=lambda name: (size in outputs[name].shape[1:], "logits" in name))
        return name, outputs[name].shape == (len(ids), size, ids.shape[-1]) and size != ids.shape[-1]

    def _context_effect(self, module: nn.Module) -> float:
        """How much a token's logits change when others come before it. Along the batch axis that is only rounding."""
        example = self._arguments.tensors[self._ids[0]]
        token = max(int(example.max()), 2)  # Small ids may be padding.
        others, source = [token - 1] * max(example.shape[self._time] - 1, 1), [torch.tensor([[token, token]])]
        with suppress(Exception):  # the user's code can raise anything
            rows = ([torch.tensor([ids]), *source * self.paired] for ids in ([*others, token], [token, *others]))
            late, early = (self.run(module, row).flatten(0, -2).nan_to_num(0, 0, 0) for row in rows)
            return float((late[-1] - early[0]).abs().max() / late.std())
        return -1.0


def _holds_ids(name: str, x: Tensor) -> bool:
    whole = not x.is_floating_point() and x.dtype != torch.bool and x.dim() in (1, 2)
    return whole and not re.search(r"mask|padding|(^|_)pos|position|type|len", name)
