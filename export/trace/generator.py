"""Any causal model as an adapter of the pipeline: ours, transformers', or the user's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha.errors import InputError, MdhaError, brief
from mdha.models.text import Text
from mdha.runtime.bundle.manifest import Limits, Manifest, Reference, StageSpec, StateSpec, TextSettings
from mdha.runtime.parity.cases import Case, Results, Row
from mdha.runtime.parity.recorder import Recorder
from mdha.runtime.text.tokenizer import Vocabulary

from .adapter import DEFAULT_MAX_LENGTH, Adapter, Traced, length_limit
from .generator_cases import GeneratorCases
from .hidden_state import refuse_hidden_state
from .preparing import fresh_copy
from .streaming.limits import derive_for_all_lengths, source_vocabulary
from .streaming.pairs import in_pieces
from .streaming.plan import Plan
from .streaming.reference import is_padding, logits_at, probed
from .streaming.signature import Signature
from .streaming.step_graph import encoder_graph, step_graph

MAX_CHUNK = 256
_SHORT = 8  # Code that shifts by slicing often fails on fewer tokens than its shift.


@dataclass
class Generator:
    """A prepared module, and what its source says about it."""

    module: nn.Module
    example: Mapping[str, Any]
    reference: Reference
    text: Callable[[int], Text]
    """For the vocabulary's size, which the trace shows."""
    max_length: int | None = None
    start_id: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    original: Callable[..., Any] | None = None
    """The module that a `Decoder` was mapped from. The logits are then held to it."""
    stateless: bool = False
    """Whether its code is known to keep nothing between calls."""


class GeneratorAdapter(Adapter):
    def __init__(self, model: Generator, max_length: int | None, max_batch: int) -> None:
        self._model, self._signature = model, Signature(model.module, model.example)
        wanted = length_limit(max_length, model.max_length or max(max_length or 0, DEFAULT_MAX_LENGTH))
        if not model.stateless:
            own = max(self._signature.length, 3)
            rows = [([1, 0] * own)[:own], ([0, 1, 1] * own)[:own], [1, 0, 1] if own > 3 else [1, 0]]
            refuse_hidden_state(model.module, [partial(self._probe, ids[:wanted]) for ids in rows])
        derived = derive_for_all_lengths(model.module, self._signature, wanted)
        length = length_limit(max_length, derived.terms.limit) if max_length else derived.terms.limit
        size, chunk = len(derived.logits), min(length, MAX_CHUNK)
        self._plan, self._text = Plan(derived, chunk), model.text(size)
        sources = source_vocabulary(derived) if self._signature.paired else None
        self.kind = "encoder_decoder" if sources else "decoder"
        self.limits = Limits(max_length=length, max_batch=max_batch, max_chunk=chunk)
        start = (model.start_id if model.start_id is not None else self._signature.first_id) if sources else None
        self.text = TextSettings(
            vocab_size=size, source_vocab_size=sources, eos_ids=list(self._text.eos_ids), start_id=start
        )
        settings = {"class": type(model.module).__name__, "max_length": length} | self.text.model_dump(
            exclude_none=True
        )
        self.config = (model.config or settings) | {"eos_ids": self.text.eos_ids}
        self.reference, self.notes = model.reference, [*model.notes, *self._text.notes]
        if length < wanted:
            self.notes.append(f"the model's code or tables end at {length} tokens, so that is the bundle's limit")
        if not self._plan.state:
            self.notes.append("no token's logits depend on an earlier token, so the bundle keeps no state")
        if sources and model.start_id is None:
            self.notes.append(f"decoding starts from id {start}, the first of the example's target")
        vocabularies = [Vocabulary(n, length, self._text.tokenizer) for n in (size, sources or size)]
        padding = partial(is_padding, self._plan) if self._plan.padding else None
        self._cases = GeneratorCases(
            vocabularies[0], vocabularies[1] if sources else None, chunk, derived.last_only, padding
        )
        if padding:
            self.notes.append(
                "the model masks its padding id, so a sequence must not start with it: "
                "there the model's attention has no key, and the bundle's logits are not the model's"
            )

    def _probe(self, ids: list[int], module: nn.Module) -> dict[str, Tensor]:
        try:
            return {"logits": self._signature.logits(module, [torch.tensor([ids])] * (1 + self._signature.paired))}
        except Exception as error:  # the user's code can raise anything
            raise InputError(f"the model failed on one row of {len(ids)} ids: {brief(error)}") from error

    def state(self) -> list[StateSpec]:
        return self._plan.state

    def stages(self) -> list[StageSpec]:
        return self._plan.stages

    def trace(self) -> dict[str, Traced]:
        assert self.text is not None
        # Every graph takes `counts`, read or not, but for those of our own models that never had a convolution.
        plain = self.config.get("conv") == "none" or self.config.get("kernel_size") == 1
        counts = not plain or any(spec.role == "conv" for spec in self._plan.state)
        graphs = {"model": step_graph(self._plan, self.limits, counts)}
        if self.text.source_vocab_size:
            graphs["encoder"] = encoder_graph(self._plan, self.text.source_vocab_size)
        return graphs

    def write_files(self, folder: Path) -> None:
        self._text.write(folder)

    def cases(self) -> list[Case]:
        return self._cases.gate()

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return self._cases.from_file(path)

    def calibration(self) -> list[Case]:
        return self._cases.calibration(None)

    def calibration_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return self._cases.calibration(path)

    @torch.no_grad()
    def run(self, case: Case) -> Results:
        return in_pieces(partial(self._run, case), max(len(row.tokens) for row in case.rows) - 1)

    def _run(self, case: Case) -> Results:
        recorder, state = Recorder(case), {spec.name: spec for spec in self._plan.state}
        for index, row in enumerate(case.rows):
            recorder.logits_at(index, row.scored, self._logits(row).numpy())
            for name, rows in probed(
                self._plan, [torch.tensor([ids]) for ids in (self._long_enough(row.tokens[:-1]), row.source) if ids]
            ):
                spec, values = state.get(name), rows.numpy()
                if spec is None or spec.update == "append":
                    recorder.tokens(name, index, 0, values)
                elif spec.update == "constant":
                    recorder.whole(name, index, values)
                else:
                    values = np.concatenate([np.full(spec.shape, spec.initial, np.float32), values])
                    for end in np.cumsum(row.chunks)[np.flatnonzero(row.chunks)]:
                        recorder.window(name, index, values[end : end + spec.shape[0]])
        results = recorder.results()
        results.traces = {name: results.traces[name] for name in self._plan.probes}
        return results

    def _long_enough(self, tokens: list[int]) -> list[int]:
        """Later tokens change nothing before them, so they may follow where the module cannot take so few."""
        return tokens + [0] * (self._shortest - len(tokens))

    @cached_property
    def _shortest(self) -> int:
        for length in range(0 if self._model.stateless else min(_SHORT, self._plan.terms.limit - 1), 0, -1):
            try:
                self._forward([0] * self._signature.paired or None, [0] * length)
            except InputError:
                return length + 1
        return 1

    def _logits(self, row: Row) -> Tensor:
        forward, size = partial(self._forward, row.source), len(self._plan.derived.logits)
        if self._plan.derived.last_only:
            return torch.cat([in_pieces(partial(forward, row.tokens[: at + 1]), at + 1) for at in row.scored])
        return logits_at(forward, self._long_enough(row.tokens[:-1]), row.scored, size)

    def _forward(self, source: list[int] | None, tokens: list[int]) -> Tensor:
        """[length, vocabulary]."""
        original, size = self._model.original, len(self._plan.derived.logits)
        rows = [torch.tensor([ids]) for ids in (tokens, source) if ids]
        try:
            if original is None:
                return self._signature.run(self._model.module, rows).reshape(-1, size).float()
            result = (fresh_copy(original) if isinstance(original, nn.Module) else original)(*rows[::-1])
        except MdhaError:
            raise
        except Exception as error:  # the user's code can raise anything
            lengths = " and ".join(str(row.shape[1]) for row in rows)
            raise InputError(
                f"the {'reference' if original else 'model'} failed on {lengths} ids ({brief(error)}); "
                "it must take [batch, length] up to max_length, so mend it or pass a smaller --max-length"
            ) from error
        logits = getattr(result, "logits", result[0] if isinstance(result, tuple | list) else result)
        shape = [1, len(tokens), size]
        if not isinstance(logits, Tensor) or list(logits.shape) != shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"the reference must return logits {shape}, not {got}; wrap it in a function")
        return logits[0].float().cpu()
