"""What the gate holds a generator to: the logits of the user's own unpatched call, and the state of its uncut trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha.errors import InputError, MdhaError, brief
from mdha.runtime.bundle.manifest import Limits
from mdha.runtime.inputs.sources import ids_of
from mdha.runtime.parity.cases import Case, Results, Row
from mdha.runtime.parity.recorder import Recorder

from ..capture.module_copy import fresh_copy
from ..capture.places import place_of
from ..capture.signature import Signature
from ..decoder.long_reference import in_pieces
from ..decoder.reference import logits_at, probing
from ..decoder.state import Plan

_OWN_CALL = "your own call"
_LONGEST_ALONE = 64  # On a longer row, the trace takes its products from the module's pass.


def _ends(row: Row) -> list[int]:
    """The row's length after each step that feeds it."""
    return list(np.cumsum(row.chunks)[np.flatnonzero(row.chunks)].tolist())


class GeneratorReference:
    """`original` is the module that a `Decoder` was mapped from, and the module takes `shortest` ids or more.
    `unmerged` is the module before its adapter was merged.
    """

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        shortest: int,
        original: Callable[..., Any] | None,
        unmerged: nn.Module | None = None,
    ) -> None:
        self._unmerged = unmerged
        self._plan, self._signature, self.shortest, self._original = plan, signature, shortest, original
        self._size, self._own_logits = len(plan.derived.logits), torch.zeros(0)

    def own_call(self, limits: Limits) -> list[Case]:
        """The case whose logits come from the example, exactly as it was given. The bundle does not keep it."""
        found = None if self._original else self._signature.own_call()
        if found is None or not limits.max_chunk or max(x.shape[1] for x in found[0]) > (limits.max_length or 0):
            return []
        (tokens, *source), self._own_logits = [x[0].tolist() for x in found[0]], found[1]
        places = list(range(len(tokens)))
        chunks = [len(places[start : start + limits.max_chunk]) for start in places[:: limits.max_chunk]]
        row = Row([*tokens, tokens[-1]], chunks, places[-len(found[1]) :], places[-8:], source[0] if source else None)
        return [Case(_OWN_CALL, [row], private=True)]

    def answers(self, tokens: list[int], source: list[int] | None) -> bool:
        try:
            self._forward(source, self._long_enough(tokens))
        except InputError:
            return False
        return True

    @torch.no_grad()
    def run(self, case: Case) -> Results:
        return in_pieces(partial(self._run, case), max(len(row.tokens) for row in case.rows) - 1)

    def _run(self, case: Case) -> Results:
        recorder = Recorder(case)
        for index, row in enumerate(case.rows):
            rows = [torch.tensor([ids]) for ids in (self._long_enough(row.tokens[:-1]), row.source) if ids]
            shares = len(row.tokens) > _LONGEST_ALONE and self._original is None and self._unmerged is None
            with probing(self._plan, rows, _ends(row), partial(self._record, recorder, index, row), shares):
                logits = self._own_logits if case.name == _OWN_CALL else self._logits(row)
            recorder.logits_at(index, row.scored, logits.numpy())
        results = recorder.results()
        results.traces = {name: results.traces[name] for name in self._plan.probes}
        return results

    def _record(self, recorder: Recorder, index: int, row: Row, name: str, rows: Tensor) -> None:
        spec, values = next((x for x in self._plan.state if x.name == name), None), rows.numpy()
        if name in self._plan.route_probes:
            recorder.routes(name, index, values)
        elif spec is None or spec.update == "append":
            recorder.tokens(name, index, 0, values)
        elif spec.update == "constant":
            recorder.whole(name, index, values)
        elif spec.update == "recur":
            for state in values:
                recorder.window(name, index, state)
        else:
            values = np.concatenate([np.full(spec.shape, spec.initial, np.float32), values])
            for end in _ends(row):
                recorder.window(name, index, values[end : end + spec.shape[0]])

    def _long_enough(self, tokens: list[int]) -> list[int]:
        """Later tokens change nothing before them, so they may follow where the module cannot take so few."""
        return tokens + tokens[-1:] * (self.shortest - len(tokens))

    def _logits(self, row: Row) -> Tensor:
        forward = partial(self._forward, ids_of(row.source))
        if self._plan.derived.last_only:
            return torch.cat([in_pieces(partial(forward, row.tokens[: at + 1]), at + 1) for at in row.scored])
        return logits_at(forward, self._long_enough(row.tokens[:-1]), row.scored, self._size)

    def _forward(self, source: list[int] | None, tokens: list[int]) -> Tensor:
        """[length, vocabulary]."""
        original, rows = self._original, [torch.tensor([ids]) for ids in (tokens, source) if ids]
        try:
            if original is None and self._unmerged is not None:
                return self._signature.logits(fresh_copy(self._unmerged), rows).reshape(-1, self._size).float()
            if original is None:
                return self._signature.run(rows).reshape(-1, self._size).float()
            result = (fresh_copy(original) if isinstance(original, nn.Module) else original)(*rows[::-1])
        except MdhaError:
            raise
        except Exception as error:  # the user's code can raise anything
            lengths, place = " and ".join(str(row.shape[1]) for row in rows), place_of(error)
            raise InputError(
                f"the {'reference' if original else 'model'} failed on {lengths} ids{f' at {place}' if place else ''} "
                f"({brief(error)}), where its trace does not; pass a smaller --max-length if it is the length, "
                "or let the trace see that check"
            ) from error
        logits = getattr(result, "logits", result[0] if isinstance(result, tuple | list) else result)
        shape = [1, len(tokens), self._size]
        if not isinstance(logits, Tensor) or list(logits.shape) != shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"the reference must return logits {shape}, not {got}; wrap it in a function")
        return logits[0].float().cpu()
