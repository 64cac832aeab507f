"""Decoders and encoder-decoders as adapters of the pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha.errors import InputError, MdhaError, brief
from mdha.models.checkpoint import Architecture
from mdha.models.decoder import LanguageModel
from mdha.models.encoder_decoder import EncoderDecoder
from mdha.models.mixing import Observer
from mdha.runtime.bundle.manifest import Limits, Manifest, Reference, StateSpec, TextSettings
from mdha.runtime.parity.cases import Case, Results, Row
from mdha.runtime.parity.recorder import Recorder, is_conv_state
from mdha.runtime.text.tokenizer import Vocabulary

from ..verification.corpus import Corpus, read_sequences
from .adapter import Adapter, Traced, length_limit
from .step_graph import state_specs, trace_encoder, trace_step
from .tracing import evaluating

MAX_CHUNK = 256

# Tokens per step for each row. Short cases come first, as they locate a fault most exactly.
_SCHEDULES = {
    "chunks": [[3, 1, 2, 1, 1, 9, 4, 1, 2]],
    "one token": [[1]],
    "prefill": [[37]],
    "decode": [[2] + [1] * 48],
    "ragged batch": [
        [1, 5, 1, 1, 0, 1, 1],
        [2, 1, 1, 0, 4, 1, 0],
        [9, 0, 1, 1, 2, 1, 1],
        [0, 3, 1, 0, 1, 1, 1],
    ],
}


@contextmanager
def observed(model: Architecture, observer: Observer) -> Iterator[None]:
    model._observer = observer
    try:
        with evaluating(model):
            yield
    finally:
        model._observer = None


class GeneratorAdapter(Adapter):
    """`original`, if given, is the user's own module: the logits are then held to it."""

    def __init__(
        self,
        model: LanguageModel,
        original: Callable[..., Any] | None,
        max_length: int | None,
        max_batch: int,
    ) -> None:
        self._model, self._original, config = model, original, model.config
        self._length = length_limit(max_length, config.max_length)
        self._chunk = min(self._length, MAX_CHUNK)
        self._paired = isinstance(model, EncoderDecoder)
        self.kind, self.config = (
            "encoder_decoder" if self._paired else "decoder",
            config.model_dump(mode="json"),
        )
        self.limits = Limits(max_length=self._length, max_batch=max_batch, max_chunk=self._chunk)
        self.notes, self.reference = [], Reference(kind="module", name=type(original or model).__name__)
        self.text = TextSettings(**{name: self.config[name] for name in TextSettings.model_fields.keys() & self.config})
        self._targets = Vocabulary(config.vocab_size, self._length, model.tokenizer)
        size = self.config.get("source_vocab_size") or config.vocab_size
        self._sources = Vocabulary(size, self._length, model.tokenizer)

    def state(self) -> list[StateSpec]:
        return state_specs(self._model, self._length, self._chunk)

    def trace(self) -> dict[str, Traced]:
        graphs = {"model": trace_step(self._model, self.limits, self.state())}
        if isinstance(self._model, EncoderDecoder):
            graphs["encoder"] = trace_encoder(self._model, self.limits, self.state())
        return graphs

    def write_files(self, folder: Path) -> None:
        self._model._write_text_files(folder)

    def cases(self) -> list[Case]:
        corpus = Corpus(self._targets, "gate")
        sources = Corpus(self._sources, "gate") if self._paired else None
        last_steps = min(3, self._length - 1)
        schedules = _SCHEDULES | {
            "text": [self._chunks(min(self._length, 256))] * 3,
            "maximum length": [self._chunks(self._length - last_steps) + [1] * last_steps],
        }
        cases = []
        for name, schedule in schedules.items():
            cases.append(case := Case(name))
            for index, wanted in enumerate(schedule):
                chunks = np.diff(np.minimum(np.cumsum([0, *wanted]), self._length)).tolist()
                tokens = corpus.take(sum(chunks) + 1)
                if name == "ragged batch":
                    tokens[0] = (0, self._targets.size - 1)[index % 2]
                size = {"one token": 1, "maximum length": self._length}.get(name, 3 + 7 * index)
                source = sources.take(min(size, self._length)) if sources else None
                case.rows.append(_row(tokens, chunks, source, score_all=name != "maximum length"))
        return cases

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        smaller = min(self._targets, self._sources, key=lambda vocabulary: vocabulary.size)
        return self._plain_cases(read_sequences(path, smaller, min(self._length, 512)))

    def calibration(self) -> list[Case]:
        corpus, length = Corpus(self._targets, "calibration"), min(self._length, 512)
        text = self._plain_cases([corpus.take(length) for _ in range(min(64, 4096 // length))])
        # First tokens and special ones have activations of their own, which running text hardly shows.
        added = self._model.tokenizer.get_added_tokens_decoder() if self._model.tokenizer else {}
        special = [token for token in sorted(added) if token < self._targets.size][:16]
        firsts = special * 2 + np.random.default_rng(0).integers(self._targets.size, size=24).tolist()
        starts = self._plain_cases([[first, *corpus.take(min(length, 8) - 1)] for first in firsts])
        return [*text, Case("starts", [case.rows[0] for case in starts])]

    def _plain_cases(self, sequences: list[list[int]]) -> list[Case]:
        cases = []
        for number, tokens in enumerate(sequences, 1):
            source = [token % self._sources.size for token in tokens] if self._paired else None
            last_steps = min(4, len(tokens) - 1)
            chunks = self._chunks(len(tokens) - last_steps) + [1] * last_steps
            cases.append(Case(f"input {number}", [_row(tokens + tokens[:1], chunks, source, score_all=True)]))
        return cases

    def _chunks(self, length: int) -> list[int]:
        return [min(self._chunk, length - start) for start in range(0, length, self._chunk)]

    def run(self, case: Case) -> Results:
        recorder, history = Recorder(case), self._model.config.kernel_size - 1
        for index, row in enumerate(case.rows):

            def observe(name: str, x: Tensor, index: int = index, row: Row = row) -> None:
                values = x[0].numpy()
                if is_conv_state(name):
                    values = np.pad(values, ((history, 0), (0, 0)))
                    for end in np.cumsum(row.chunks)[np.flatnonzero(row.chunks)]:
                        recorder.window(name, index, values[end : end + history])
                elif name.endswith(("cross_key", "cross_value")):
                    recorder.whole(name, index, values)
                else:
                    recorder.tokens(name, index, 0, values)

            inputs = [torch.tensor([ids]) for ids in (row.source, row.tokens[:-1]) if ids]
            with observed(self._model, observe):
                logits = self._model(*inputs)
            if self._original is not None:
                logits = self._original_logits(inputs, logits.shape)
            recorder.logits(index, 0, logits[0].numpy())
        return recorder.results()

    def _original_logits(self, inputs: list[Tensor], shape: torch.Size) -> Tensor:
        from .preparing import fresh_copy

        assert self._original is not None
        original = fresh_copy(self._original) if isinstance(self._original, nn.Module) else self._original
        try:
            with torch.no_grad():
                result = original(*inputs)
        except MdhaError:
            raise
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"the reference failed on ids of shape {list(inputs[-1].shape)} ({brief(error)}); "
                "it must take [batch, length] up to max_length"
            ) from error
        logits = getattr(result, "logits", result[0] if isinstance(result, tuple | list) else result)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"the reference must return logits {list(shape)}, not {got}; wrap it in a function")
        return logits.float().cpu()


def _row(tokens: list[int], chunks: list[int], source: list[int] | None, score_all: bool) -> Row:
    length = len(tokens) - 1
    ends = np.cumsum(chunks)
    # In a long row, the tokens on both sides of each cut, where state is handed over.
    edges = sorted({int(p) for end in ends for p in (end - 2, end - 1, end, end + 1) if 0 <= p < length} | {0})
    traced = list(range(length)) if length <= 64 else edges
    return Row(tokens, chunks, list(range(length)) if score_all else edges, traced, source)
