"""Any causal model as a task of the pipeline: ours, transformers', or the user's own."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha._progress import Progress, silent
from mdha.errors import InputError, ParityError
from mdha.models.text import Text
from mdha.runtime.bundle.manifest import Limits, Manifest, Reference, StageSpec, StateSpec, TensorSpec, TextSettings
from mdha.runtime.inputs.sources import ids_of
from mdha.runtime.parity.cases import Case, Results
from mdha.runtime.text.tokenizer import Vocabulary

from ..capture.audit import Audit, Hidden, own_numbers, spelled_numbers
from ..capture.hidden_state import refuse_hidden_state
from ..capture.indexers import indexer_budget
from ..capture.program import with_known_operators
from ..capture.refusals import refused_by
from ..capture.scans import needs_a_gpu
from ..capture.signature import Signature
from ..data.corpus import Corpus
from ..data.edges import Edges
from ..data.generator_cases import GeneratorCases
from ..decoder.lengths import Lengths, derive_for_all_lengths
from ..decoder.outliers import outlying_ids
from ..decoder.preconditions import Preconditions
from ..decoder.state import Plan
from ..decoder.step_graph import encoder_graph, step_graph
from ..stateless.to_onnx import Traced
from .generator_reference import GeneratorReference
from .generator_text import check_text
from .task import DEFAULT_MAX_LENGTH, Check, Task, length_limit

MAX_CHUNK = 256
_PLAIN_FUNCTIONS = "that flash-linear-attention's kernels, which need a GPU, give what its plain functions do"
_MOST_WORK, _MOST_REFUSED = 2**36, 8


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
    unmerged: nn.Module | None = None
    """The module with its adapter beside the weights. The logits are then held to it."""
    output: str | None = None
    opening: list[list[int]] = field(default_factory=list)
    source_limit: int | None = None
    """How many rows a source may have, if not as many as a target."""
    ours: bool = False
    """Whether its code is known to keep nothing between calls, and to hide nothing from a trace."""


class GenerateTask(Task):
    def __init__(self, model: Generator, max_length: int | None, max_batch: int, progress: Progress = silent) -> None:
        progress("Finding the ids and the logits", 0, 0)
        signature = Signature(model.module, model.example, model.output)
        wanted = length_limit(max_length, model.max_length or max(max_length or 0, DEFAULT_MAX_LENGTH))
        wanted, sparse = _within_indexers_budget(signature, wanted, asked=bool(max_length))
        if not model.ours:
            progress("Looking for state between calls", 0, 0)
            refuse_hidden_state(signature.module, _calls(signature, wanted))
        progress("Tracing, and deriving the cache", 0, 0)
        lengths = derive_for_all_lengths(signature, wanted)
        length = length_limit(max_length, lengths.derived.terms.limit) if max_length else lengths.derived.terms.limit
        size, chunk, sizes = len(lengths.derived.logits), min(length, MAX_CHUNK), _input_sizes(signature)
        self._signature, self._plan, self._text = (
            signature,
            Plan(lengths.derived, chunk, model.source_limit),
            model.text(max(size, sizes[0])),
        )
        self._preconditions = Preconditions(self._plan, sizes, lengths.shortest if lengths.checks_shortest else 1)
        self._reference = GeneratorReference(self._plan, signature, lengths.shortest, model.original, model.unmerged)
        self.kind = "encoder_decoder" if signature.paired else "decoder"
        self.limits = Limits(max_length=length, max_batch=max_batch, max_chunk=self._plan.max_chunk)
        self.routes = list(self._plan.routes.values())
        start = model.start_id if model.start_id is not None else int(signature.rows()[0][0, 0])
        self.text = TextSettings(
            vocab_size=size,
            input_vocab_size=None if sizes[0] == size else sizes[0],
            source_vocab_size=sizes[1] if signature.paired else None,
            eos_ids=list(self._text.eos_ids),
            start_id=start if signature.paired else None,
            opening=model.opening,
        )
        settings = {"class": type(model.module).__name__, "max_length": length}
        self.config = (model.config or settings | self.text.model_dump(exclude_none=True)) | {
            "eos_ids": self.text.eos_ids
        }
        self.config |= {"output": model.output} if model.output else {}
        self.reference, self.notes = model.reference, [*model.notes, *self._text.notes, *signature.notes, *sparse]
        if needs_a_gpu(signature.module):
            self.reference = self.reference.model_copy(update={"assumed": [*self.reference.assumed, _PLAIN_FUNCTIONS]})
        if length < wanted:
            why = f": {lengths.why}" * bool(lengths.why)
            self.notes.append(f"the model's code or tables end at {length} tokens, so that is the bundle's limit{why}")
        if not self._plan.state:
            self.notes.append("no token's logits depend on an earlier token, so the bundle keeps no state")
        if signature.paired and model.start_id is None:
            self.notes.append(f"decoding starts from id {start}, the first of the example's target")
        self.notes += [f"a sequence is refused if {cause}" for cause in dict.fromkeys(self._preconditions.causes)]
        progress("Looking for rare ids", 0, 0)
        self._cases = self._cases_for(lengths, [Vocabulary(n, length, self._text.tokenizer) for n in sizes])
        if not model.ours:
            self._audit(lengths, progress)

    def _cases_for(self, lengths: Lengths, vocabularies: list[Vocabulary]) -> GeneratorCases:
        signature, derived, (targets, *sources) = self._signature, lengths.derived, vocabularies
        weights = sum(x.numel() for x in signature.module.parameters())
        windows = [term.data.get("span", 0) for term in self._plan.order] + [
            x.shape[0] for x in self._plan.state if x.role == "conv"
        ]
        edges = Edges(
            named=[*sorted(signature.constants), *self._text.eos_ids],
            lengths=list(lengths.edges),
            positions=sorted(set(filter(None, windows))),
            budget=min(max(_MOST_WORK // max(weights, 1), 512), 8192),
        )
        if any(trace.record.spells_sizes for trace in lengths.traces):
            edges.lengths += [*sorted(spelled_numbers(signature.module)), *range(targets.max_length)]
        if not edges.has_every_id(targets):
            edges.named += sorted(own_numbers(signature.module))
            edges.outlying = outlying_ids(derived.program, targets.size, signature.rows(min(targets.max_length, 256)))
        tokens, *source = (row[0, : targets.max_length].tolist() for row in signature.rows())
        shortest = lengths.shortest

        def accepts(ids: list[int], source: list[int] | None) -> bool:
            return not self._preconditions.failed(ids + ids[-1:] * (shortest - len(ids)), source)

        example = tokens, source[0] if source else None
        chunk = self.limits.max_chunk or 1
        return GeneratorCases(
            targets,
            sources[0] if sources else None,
            chunk,
            derived.last_only,
            edges,
            accepts,
            example,
            self.text.start_id if self.text else None,
        )

    def _audit(self, lengths: Lengths, progress: Progress) -> None:
        signature, cases = self._signature, self._cases

        def inputs(rows: list[Any]) -> dict[str, Tensor]:
            return {str(index): torch.tensor([ids]) for index, ids in enumerate(rows) if ids}

        def call(module: nn.Module, rows: Mapping[str, Tensor]) -> Tensor:
            return with_known_operators(signature, [], module, list(rows.values()))

        corpus, source = Corpus(cases.targets, "gate"), cases.example[1]
        traced = [row[0].tolist() for row in signature.rows(lengths.derived.program.length)]
        rows = {f"at a length of {n}": corpus.take(n) for n in cases.edge_lengths()}
        rows |= {f"for the ids {ids}": ids for ids in cases.alone(corpus)}
        rows["for rare ids"] = cases.edges.rare_ids(cases.targets)[: min(cases.targets.max_length, 64)]
        try:
            audit = Audit(signature.module, call, inputs(traced), lengths.traces)
            for done, (what, ids) in enumerate(rows.items()):
                progress("Auditing the trace", done, len(rows))
                audit.check(inputs([*cases.mended(ids, source)]), what)
        except Hidden as hidden:
            raise refused_by(str(hidden), hidden.place) from None

    def state(self) -> list[StateSpec]:
        return self._plan.state

    def stages(self) -> list[StageSpec]:
        return self._plan.stages

    def trace(self) -> dict[str, Traced]:
        graphs = {"model": step_graph(self._plan, self.limits, self._cases.targets.size)}
        return graphs | ({"encoder": self._encoder_graph()} if self._signature.paired else {})

    def _encoder_graph(self) -> Traced:
        assert self.text is not None
        source = TensorSpec(name="source", dtype="int64", shape=[1, "source_length"], below=self.text.source_vocab_size)
        return encoder_graph(self._plan, source, torch.zeros(1, min(self._plan.source_limit, 7), dtype=torch.int64), {})

    def preconditions(self) -> Traced | None:
        limit = self._cases.targets.max_length
        return self._preconditions.graph(self._signature.rows(min(limit, 7), min(limit, 6)), limit)

    def check_preconditions(self, check: Check, cases: list[Case]) -> None:
        def rows(tokens: list[int], source: list[int] | None) -> dict[str, np.ndarray]:
            return {name: np.array([ids]) for name, ids in (("tokens", tokens), ("source", source)) if ids}

        taken = [(row.tokens[:-1], ids_of(row.source)) for case in cases for row in case.rows if len(row.tokens) > 1]
        for tokens, source in [*taken, *self._cases.refused[:_MOST_REFUSED]]:
            failed = self._preconditions.failed(tokens, source)
            try:
                check(rows(tokens, source))
                agrees = not failed
            except InputError:
                agrees = bool(failed)
            if not agrees:
                raise ParityError("the graph of the model's checks departs from them; no bundle was written")
            if failed and failed[0] < self._preconditions.raising and self._reference.answers(tokens, source):
                raise InputError(
                    f"the bundle would refuse ids that the model takes, as {self._preconditions.causes[failed[0]]}; "
                    "join the parts of that check with & or |, not with `and` or `or`"
                )

    def check_text(self) -> None:
        assert self.text is not None
        self.notes += check_text(self._text, self.text)

    def write_files(self, folder: Path) -> None:
        self._text.write(folder)

    def cases(self) -> list[Case]:
        return [*self._cases.gate(), *self._reference.own_call(self.limits)]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return self._cases.from_file(path)

    def calibration(self) -> list[Case]:
        return self._cases.calibration(None)

    def calibration_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return self._cases.calibration(path)

    def run(self, case: Case) -> Results:
        return self._reference.run(case)


def _within_indexers_budget(signature: Signature, wanted: int, asked: bool) -> tuple[int, list[str]]:
    """The length, and a note if it is cut."""
    budget = indexer_budget(signature)
    if budget is None or wanted <= budget:
        return wanted, []
    cause = f"past {budget} tokens its attention is sparse, with keys that an indexer picks, which has no rule"
    if asked:
        raise InputError(f"cannot derive a cache: {cause}; pass --max-length {budget} or less")
    return budget, [f"{cause}, so that is the bundle's limit"]


def _calls(signature: Signature, limit: int) -> list[Callable[[nn.Module], dict[str, Tensor]]]:
    """Two rows of one length and a third of another. Where the module refuses other ids, they are the example's."""

    def call(rows: list[Tensor], module: nn.Module) -> dict[str, Tensor]:
        return {"logits": signature.logits(module, rows)}

    own, calls = min(max(signature.length, 3), limit), []
    for pattern, length in (([1, 0], own), ([0, 1, 1], own), ([1, 0], 3 if own > 3 else 2)):
        rows = signature.rows(length)
        other = [torch.cat([rows[0][:, :1], torch.tensor([pattern * length])], 1)[:, :length], *rows[1:]]
        for chosen in (other, rows, signature.rows(own)):
            with suppress(Exception):  # the user's code can raise anything
                signature.run(chosen)
                break
        calls.append(partial(call, chosen))
    return list(calls)


def _input_sizes(signature: Signature) -> list[int]:
    """How many ids each input takes: as many as the smallest table that they index, or else as there are logits."""
    return [
        min((x.rows for x in tables if x.direct), default=max(signature.size, int(row.max()) + 1))
        for tables, row in zip(signature.tables, signature.rows(), strict=True)
    ]
