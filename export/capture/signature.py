"""How a user's forward takes one row of ids and gives logits. The roles come from dataflow, and doubt is an error."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief
from mdha.runtime.parity.compare import tensor_error

from .arguments import Arguments, named_outputs
from .dataflow import Dataflow, observe
from .module_copy import fresh_copy
from .recipes import Recipe, filler, recipes
from .tracing import evaluating

LEAST_PROBABILITY = 1e-30
"""A model that returns probabilities has their logarithms for logits, from here up."""
_ROUNDING, _CLEAR, _MOST_TRIALS = 1e-4, 1e-2, 32


class Signature:
    """`rows` are always the target's ids and then any source's, each [1, length]."""

    def __init__(self, module: nn.Module, example: Mapping[str, Any], output: str | None = None) -> None:
        self._arguments = Arguments(module, example)
        self._example = self._arguments.tensors
        if all(x.is_floating_point() for x in self._example.values()):
            raise _no_ids([])
        try:
            run = observe(module, self._outputs, self._example)
        except InputError:
            raise
        except Exception as error:  # the user's code can raise anything
            raise InputError(f"the module fails on its example inputs: {_named(error)}") from error
        self.module = run.module if run.wrote_weights else module
        """Where a call writes to the weights, as one that masks them does, it is the module after that call."""
        self._output = _logits_name(run, output)
        logits = run.result[self._output]
        self._ids = self._find_ids(run, logits)
        self.paired, self.constants = len(self._ids) == 2, run.constants
        self._live = {tag for tag in run.tags(logits) if isinstance(tag, str)}
        self.tables = [[x for x in run.lookups(logits) if x.input == name] for name in self._ids]
        self._looked_up = run.looked_up
        self.probabilities = self._transposed = False
        self._time, self._recipes, self._trial_length = -1, dict[str, Recipe](), 0
        self._find_time_axis()
        first, longer = (self.run(self.rows(length)) for length in (self.length, self._trial_length))
        self._transposed = first.dim() == 3 and first.shape[1] == longer.shape[1] and first.shape[2] != longer.shape[2]
        first = first.mT if self._transposed else first
        self.probabilities = bool((first >= 0).all() and (first.sum(-1) - 1).abs().max() < 1e-3)
        self.size = first.shape[-1]
        if output is None and any(x.direct and 2 * self.size <= x.rows for x in self.tables[0]):
            raise InputError(
                f"the result {self._output!r} has {self.size} values for each token, far fewer than there are ids, so "
                f"it may not be the logits; return them, or pass output={self._output!r} if it is"
            )

    @property
    def length(self) -> int:
        return self._by_row(self._ids[0]).shape[1]

    @property
    def notes(self) -> list[str]:
        made = [f"{name} is {x.name}" for name, x in self._recipes.items() if name in self._live]
        notes = [f"beside the ids, {', '.join(made)}"] * bool(made)
        return notes + ["the model returns probabilities, so the logits are their logarithms"] * self.probabilities

    def rows(self, length: int | None = None, source_length: int | None = None) -> list[Tensor]:
        """The example's first row, cut or repeated. The module's own checks take it, as they may not take dummy ids."""
        given = [self._by_row(name)[0].long() for name in self._ids]
        return [
            torch.cat([x[:1], x[min(1, len(x) - 1) :].repeat(size or 1)])[None, : size or len(x)]
            for x, size in zip(given, (length, source_length), strict=False)
        ]

    def logits(self, module: nn.Module, rows: list[Tensor]) -> Tensor:
        """The vocabulary is the result's last axis."""
        lengths = dict(zip(("length", "source"), (row.shape[1] for row in rows), strict=False))
        tensors = {name: recipe.make(lengths) for name, recipe in self._recipes.items()}
        for name, row in zip(self._ids, rows, strict=True):
            like = self._example[name]
            tensors[name] = (row[0] if like.dim() == 1 else row.T if self._time == 0 else row).to(like.dtype, copy=True)
        return self._as_logits(self._outputs(module, tensors)[self._output])

    def run(self, rows: list[Tensor]) -> Tensor:
        """The same, eagerly and on a new copy, as some modules keep a mask from their last call."""
        with evaluating(copy := fresh_copy(self.module)):
            return self.logits(copy, rows)

    def own_call(self) -> tuple[list[Tensor], Tensor] | None:
        """The example's row that the recipes reproduce, and the logits [positions, vocabulary] that it gets when the
        module is called with the whole example, just as it was given. None if every row is padded."""
        ids = [self._by_row(name).long() for name in self._ids]
        with evaluating(copy := fresh_copy(self.module)):
            result = self._outputs(copy, {name: x.clone() for name, x in self._example.items()})[self._output]
        whole, batch = self._as_logits(result).reshape(-1, self.size).float(), len(ids[0])
        lengths = dict(zip(("length", "source"), (x.shape[1] for x in ids), strict=False))
        for index in range(batch):
            if all(self._has_row(name, index, x.make(lengths)) for name, x in self._recipes.items()):
                rows = [x[index % len(x), None] for x in ids]
                ours = self.run(rows).reshape(-1, self.size).float()
                # The logits' batch axis need not be where that of the ids is.
                theirs = whole.view(batch, -1, self.size)[index], whole.view(-1, batch, self.size)[:, index]
                return rows, min(theirs, key=lambda x: _difference(x, ours))
        return None

    def _has_row(self, name: str, index: int, made: Tensor) -> bool:
        x, batch = self._example[name], len(self._by_row(self._ids[0]))
        dims = [dim for dim, (a, b) in enumerate(zip(x.shape, made.shape, strict=True)) if a != b]
        return name not in self._live or torch.equal(x.chunk(batch, dims[0])[index] if dims else x, made)

    def _as_logits(self, x: Tensor) -> Tensor:
        x = x.mT if self._transposed else x
        return x.clamp(min=LEAST_PROBABILITY).log() if self.probabilities else x

    def _outputs(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return named_outputs(self._arguments.call(module, tensors), ())[0]

    def _by_row(self, name: str) -> Tensor:
        x = self._example[name]
        return x[None] if x.dim() == 1 else x.T if self._time == 0 else x

    def _find_ids(self, run: Dataflow, logits: Tensor) -> list[str]:
        """The target's name, then any source's. Positions and token types are looked up too, beside the ids."""
        misfit: dict[str, float] = {}
        for name, rows, _ in run.lookups(logits):
            if self._example[name].dim() in (1, 2):
                off = min(abs(math.log(rows / size)) for size in logits.shape[logits.dim() > 2 :] if size)
                misfit[name] = min(off, misfit.get(name, off))
        ids: list[str] = []
        for name in sorted(misfit, key=lambda name: (_counts_up(self._example[name]), misfit[name])):
            if not any((name, other) in run.side_by_side for other in ids) and self._example[name].numel() > 1:
                ids.append(name)
        ids = ids or sorted(misfit, key=misfit.__getitem__)[:1]
        if not 1 <= len(ids) <= 2:
            raise _no_ids(ids)
        return ids if len(ids) == 1 else sorted(ids, key=lambda name: self._reach(name, logits))

    def _reach(self, name: str, logits: Tensor) -> tuple[bool, int, int]:
        """Least for the target: the logits have its length, and its last token changes few of them."""
        x = self._example[name].clone(memory_format=torch.contiguous_format)
        x.view(-1)[-1] = x.view(-1)[-1] - 1 if x.view(-1)[-1] > 0 else 1
        changed = 0
        with suppress(Exception), evaluating(copy := fresh_copy(self.module)):  # the user's code can raise anything
            tensors = {key: y.clone() for key, y in self._example.items()} | {name: x}
            changed = int((~torch.isclose(self._outputs(copy, tensors)[self._output], logits, 1e-5, 1e-6)).sum())
        return not set(x.shape) <= set(logits.shape), changed, -list(self._example).index(name)

    def _find_time_axis(self) -> None:
        """It is the axis along which a token's logits change with the others, and for which the recipes work."""
        found, errors = {}, list[InputError]()
        for axis in (-1, 0)[: self._example[self._ids[0]].dim()]:
            self._time = axis
            try:
                self._choose_recipes()
            except InputError as error:
                errors.append(error)
                continue
            found[self._time] = effect, *_ = self._context_effect(), self._recipes, self._trial_length
            if effect >= _CLEAR:
                break
        doubts = [error for error in errors if error.__cause__ is None or -1 not in found]
        if not found or (doubts and all(effect <= _ROUNDING for effect, *_ in found.values())):
            raise errors[0]
        self._time = max(found, key=lambda axis: max(found[axis][0], _ROUNDING))
        _, self._recipes, self._trial_length = found[self._time]

    def _choose_recipes(self) -> None:
        ids = dict(zip(("length", "source"), map(self._by_row, self._ids), strict=False))
        batch, lengths = len(ids["length"]), {axis: x.shape[1] for axis, x in ids.items()}
        options = {
            name: recipes(x, batch, lengths, ids, name in self._looked_up)
            if name in self._live
            else filler(x, batch, lengths)
            for name, x in self._example.items()
            if name not in self._ids
        }
        if min(lengths.values()) < 2 and (live := self._live & options.keys()):
            raise InputError(f"one token does not show what {min(live)} is; give an example of several")
        if unknown := [name for name, found in options.items() if not found]:
            raise InputError(
                f"a generator takes only token ids, and {unknown[0]} is no mask, positions, length or constant that "
                "follows from them; leave it out of example_inputs, or wrap the model in a module that supplies it"
            )
        failure: Exception | None = None
        for length in dict.fromkeys([self.length + 3, max(self.length - 1, 2), self.length]):
            self._trial_length = length
            rows, works = self.rows(self._trial_length, lengths.get("source", 0) + 1), []
            rows = rows if self._trial_length > self.length else rows[:1] + self.rows()[1:]
            for chosen in islice(product(*options.values()), _MOST_TRIALS):
                self._recipes = dict(zip(options, chosen, strict=True))
                try:
                    works.append((self._recipes, self.run(rows)))
                except Exception as error:  # the user's code can raise anything
                    failure = failure or error
            if works:
                self._recipes, first = min(works, key=lambda trial: trial[1].numel())
                for other, logits in works:
                    if logits.shape == first.shape and _difference(first, logits) > _ROUNDING:
                        raise _doubt(self._recipes, other)
                return
        raise InputError(f"the model failed on one row of the example's ids: {_named(failure)}") from failure

    def _context_effect(self) -> float:
        """How much a token's logits change when others come before it. Along the batch axis that is only rounding."""
        row, *source = self.rows(max(self.length, 3))
        token = max(int(self._example[self._ids[0]].max()), 2)  # Small ids may be padding.
        others = [token - 1] * (row.shape[1] - 1)
        with suppress(Exception):  # the user's code can raise anything
            rows = ([torch.tensor([ids]), *source] for ids in ([*others, token], [token, *others]))
            late, early = (self.run(x).flatten(0, -2).nan_to_num(0, 0, 0) for x in rows)
            return _difference(late[-1], early[0])
        return 2 * _ROUNDING if self._time else 0.0


def _logits_name(run: Dataflow, asked: str | None) -> str:
    """The only result that follows from a lookup and fits its table, or the one named exactly `logits`."""
    outputs: dict[str, Tensor] = run.result
    if asked is not None:
        if asked not in outputs:
            raise InputError(f"the module has no result {asked!r}; output= takes one of {', '.join(outputs)}")
        return asked
    floats = {name: x for name, x in outputs.items() if x.is_floating_point() and x.dim() >= 2}
    if not floats:
        raise InputError("to generate, the module must return logits [batch, length, vocabulary]")
    found = {name: x for name, x in floats.items() if run.lookups(x)} or floats
    if "logits" in found:
        return "logits"
    fitting = {
        name: x
        for name, x in found.items()
        if any(table.rows in x.shape[1:] for table in run.lookups(x) if table.direct)
    }
    (name, first), *others = (fitting or found).items()
    if any(not torch.equal(x, first) for _, x in others):
        raise InputError(
            f"the logits could be any of the module's results {', '.join(fitting or found)}; "
            f"say which, as in output={name!r} (--logits on the command line)"
        )
    return name


def _no_ids(found: list[str]) -> InputError:
    return InputError(
        "to generate, example_inputs must hold token ids [batch, length] that the model looks up, and for an "
        f"encoder-decoder source ids too, but it has {', '.join(found) or 'none'}"
    )


def _counts_up(x: Tensor) -> bool:
    return x.numel() > 2 and any(size > 2 and bool((x.diff(dim=dim) == 1).all()) for dim, size in enumerate(x.shape))


def _difference(a: Tensor, b: Tensor) -> float:
    """Of logits, whose mean says nothing."""
    if a.shape != b.shape:
        return math.inf
    centred = ((x.double() - x.double().nan_to_num(0, 0, 0).median()).numpy() for x in (a, b))
    return math.inf if math.isnan(error := tensor_error(*centred)) else error


def _doubt(first: Mapping[str, Recipe], second: Mapping[str, Recipe]) -> InputError:
    name = max(first, key=lambda name: (first[name].name != second[name].name, first[name] is not second[name]))
    a, b = first[name].name, second[name].name
    if a == b:
        return InputError(f"the axes of {name} could be read in two ways; give an example whose sizes all differ")
    remedy = (
        "give an example with a row that has no padding"
        if "every token" in a
        else "if it follows the length, give an example with a full row and a shorter one, and if not, a Python number"
    )
    return InputError(f"{name} could be {a} or {b}, and the logits depend on which; {remedy}")


def _named(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error and brief(error)}"
