"""A hub model that reads whole texts as a task of the pipeline: a stateless module, gated from raw text on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdha.errors import InputError, ParityError
from mdha.models.huggingface import Pretrained
from mdha.models.huggingface.sentences import text_model
from mdha.models.huggingface.tokenizer import check_texts, text_settings
from mdha.models.text import Text
from mdha.models.text_options import refuse_larger
from mdha.runtime.bundle.manifest import HeadSettings, Manifest, Reference, TextSettings
from mdha.runtime.inputs.encoder_texts import Encoded, EncoderTexts
from mdha.runtime.parity.cases import Case, Results
from mdha.runtime.parity.compare import tensor_error
from mdha.runtime.parity.recorder import Recorder
from mdha.runtime.text.tokenizer import Vocabulary

from ..data.corpus import manual, read_sequences
from ..data.edges import special_ids
from ..stateless.integers import ids_to_try
from .hub_images import labels_of
from .module import ModuleTask
from .task import DEFAULT_MAX_LENGTH, length_limit

_ROUNDING, _SWEPT, _ROW = 1e-4, 1024, 32
_ODD = ("  Ünïcode, 日本語 and 🙂\n\tON two Lines ", "It's 1234.50!", "a")


class _Raw(NamedTuple):
    text: str
    pair: str | None = None
    prompt: str | None = None


class HubTextTask(ModuleTask):
    """The reference for each text is the source's own pipeline on that text alone."""

    kind = "encoder"

    def __init__(self, pretrained: Pretrained, max_length: int | None, max_batch: int) -> None:
        self._model = model = text_model(pretrained)
        tokenizer, config = model.tokenizer, pretrained.module.config
        self._core, size = text_settings(tokenizer).tokenizer, pretrained.module.get_input_embeddings().weight.shape[0]
        assert self._core is not None
        refuse_larger(self._core, size)
        self._names = ["tokens", "padding_mask", *["token_types"] * ("token_type_ids" in tokenizer("a"))]
        self._names += ["prompt_mask"] * (not model.pools_prompt)
        pad = next(
            (int(x or 0) for x in (getattr(config, "pad_token_id", None), tokenizer.pad_token_id) if x in range(size)),
            0,
        )
        if getattr(config, "pad_token_id", 0) is None and pretrained.kind == "text_classifier":
            raise InputError(
                f"{pretrained.repository} has no pad_token_id, without which it takes no batch; set it in config.json"
            )
        self._settings = TextSettings(
            vocab_size=size, pad_id=pad, prompts=model.prompts, default_prompt=model.default_prompt
        )
        self._use(Vocabulary(size, 2**31, self._core))
        own = self._own_limit(tokenizer.model_max_length)
        length = tokenizer.model_max_length = length_limit(max_length, own)
        if model.truncates and (max_length or length == own):  # A limit that is only ours cuts nothing off.
            self._settings.truncation = tokenizer.truncation_side
        self._use(Vocabulary(size, length, self._core))
        self._raw, self._max_batch = dict[int, list[_Raw]](), max_batch
        rows = [self._filler(min(n, length)) for n in (9, 5, 2)]
        self._settings.padded = self._ignores_padding(rows)
        example = self._tensors(rows[:2] if self._settings.padded else rows[:1] * 2)
        super().__init__(
            model.module.eval(), example, {x: {0: "batch", 1: "length"} for x in example}, length, max_batch
        )
        self.text, self.config = self._settings, {"class": type(pretrained.module).__name__}
        self.reference = Reference(kind="transformers", name=model.reference)
        self.head = HeadSettings(output="embedding")
        if model.module.output == "scores":
            count = next(iter(self._examples.outputs.values()))[-1]
            labels = labels_of(config) if config.num_labels == count else [f"LABEL_{x}" for x in range(count)]
            self.head = HeadSettings(output="scores", labels=labels, activation=model.activation)
        self.notes = [*pretrained.notes, *model.notes]
        self.notes += [f"a text of more than {length} tokens is {'cut' if self._settings.truncation else 'refused'}"]
        self.notes += ["padding changes its results, so only texts of one length share a run"] * (
            not self._settings.padded
        )

    def _use(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._texts = vocabulary, EncoderTexts(self._settings, self._names, vocabulary)

    def _filler(self, length: int) -> Encoded:
        """Running text between the tokenizer's marks."""
        assert self._core is not None
        *ids, last = self._core.encode(manual("gate")[:2000]).ids
        return Encoded([*[*ids[:1], *np.resize(ids[1:], length).tolist()][: length - 1], last])

    def _tensors(self, rows: list[Encoded]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(x) for name, x in self._texts.arrays(rows).items()}

    @torch.no_grad()
    def _forward(self, rows: list[Encoded]) -> np.ndarray:
        (result,) = self._model.module(**self._tensors(rows)).values()
        return np.asarray(result.numpy())

    def _own_limit(self, stated: int) -> int:
        """Some models count positions from past their padding id, which a config's limit does not allow for."""
        for length in range(stated, stated - 3, -1) if stated <= DEFAULT_MAX_LENGTH else ():
            with suppress(IndexError, RuntimeError):
                self._forward([self._filler(length)])
                return length
        return stated

    def _ignores_padding(self, rows: list[Encoded]) -> bool:
        with suppress(Exception):  # The trace says why a module fails.
            pairs = zip((self._forward([row])[0] for row in rows), self._forward(rows), strict=True)
            return all(tensor_error(alone, padded[: len(alone)]) <= _ROUNDING for alone, padded in pairs)
        return True

    def check_text(self) -> None:
        check_texts(self._model.tokenizer, Vocabulary(2**31, 2**31, self._core).ids)

    def write_files(self, folder: Path) -> None:
        Text(self._core).write(folder)

    def cases(self) -> list[Case]:
        pieces, limit = _pieces("gate"), self._vocabulary.max_length
        prose = " ".join(next(pieces) for _ in range(limit // 4 + 2))[: 12 * limit]
        texts = {
            "one text": [_Raw(next(pieces))],
            "ragged batch": [_Raw(text) for text in (next(pieces), *_ODD)],
            "full batch": [_Raw(next(pieces)[: 20 + 9 * row]) for row in range(min(self._max_batch, 32))],
            "maximum length": [_Raw(prose)],
            "pairs": [_Raw(next(pieces)[:40], other) for other in (next(pieces), prose)],
            "prompts": [
                _Raw(next(pieces), None, x) for x in {"query: ": 0, **dict.fromkeys(self._settings.prompts.values())}
            ],
        }
        if self._model.module.output == "embedding":
            del texts["pairs"]
        elif "sentence-transformers" in self._model.reference:  # Its cross-encoders take nothing but pairs.
            texts = {name: [x._replace(pair=x.pair or next(pieces)[:60]) for x in raws] for name, raws in texts.items()}
        cases = [case for name, raws in texts.items() for case in self._of_texts(name, raws)]
        return cases + self._sweeps(0)

    def calibration(self) -> list[Case]:
        pieces, paired = _pieces("calibration"), self._model.module.output == "scores"
        raws = [
            _Raw(next(pieces)[: (400, 60, 200, 20)[n % 4]], next(pieces) if paired and n % 3 == 0 else None)
            for n in range(60)
        ]
        return [case for at in range(0, 60, 4) for case in self._of_texts("", raws[at : at + 4])]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        if path.suffix.lower() == ".npz":
            return super().cases_from(path, manifest)
        assert self._core is not None
        pieces = map(self._core.decode, read_sequences(path, self._vocabulary, min(self._vocabulary.max_length, 512)))
        return [case for n, text in enumerate(pieces, 1) for case in self._of_texts(f"input {n}", [_Raw(text)])]

    def _sweeps(self, seed: int) -> list[Case]:
        """The ids that prose does not have, between the tokenizer's marks."""
        size, step = self._vocabulary.size, max(min(self._vocabulary.max_length, _ROW) - 2, 1)
        ids = np.random.default_rng(seed).permutation(ids_to_try(0, size - 1, special_ids(self._vocabulary), _SWEPT))
        first, last = self._filler(2).ids
        ids = ids[(ids != last) & (ids != self._settings.pad_id)].tolist()  # Some models look for these.
        rows = [
            Encoded([first, *ids[at : at + step], last][-self._vocabulary.max_length :])
            for at in range(0, len(ids), step)
        ]
        return [
            Case(f"ids {n}", inputs=self._texts.arrays([rows[i] for i in at]), private=True)
            for n, at in enumerate(self._batches(rows), 1)
        ]

    def _of_texts(self, name: str, raws: list[_Raw]) -> list[Case]:
        """A text that the bundle would refuse is shortened until it fits."""
        rows, cases = list[Encoded](), list[Case]()
        for index, raw in enumerate(raws):
            while len(rows) == index:
                try:
                    rows += self._texts.read(*raw)
                    raws[index] = raw
                except InputError:
                    if not (raw.text or raw.pair or raw.prompt):
                        raise
                    raw = _Raw._make(x and x[: len(x) * 31 // 32] for x in raw)
        for at in self._batches(rows):
            cases.append(
                Case(f"{name} {len(cases) + 1}".removesuffix(" 1"), inputs=self._texts.arrays([rows[i] for i in at]))
            )
            self._raw[_key(cases[-1])] = [raws[i] for i in at]
        return cases

    def _batches(self, rows: list[Encoded]) -> Iterator[list[int]]:
        kinds = [0 if self._settings.padded else len(row) for row in rows]
        for kind in dict.fromkeys(kinds):
            alike = [index for index, own in enumerate(kinds) if own == kind]
            yield from (alike[at : at + self._max_batch] for at in range(0, len(alike), self._max_batch))

    def run(self, case: Case) -> Results:
        recorder, name, real = Recorder(case), self._model.module.output, ~case.inputs["padding_mask"]
        if raws := self._raw.get(_key(case)):
            rows = [self._model.pipeline(*raw) for raw in raws]
        else:
            given = (
                {x: torch.from_numpy(y[row][kept][None]) for x, y in case.inputs.items()}
                for row, kept in enumerate(real)
            )
            rows = [self._examples.call(inputs)[name][0].numpy() for inputs in given]
        if rows[0].ndim == 2:
            if list(map(len, rows)) != real.sum(1).tolist():
                raise ParityError("the bundle's tokenizer gives other tokens than transformers'; no bundle was written")
            rows = [np.pad(x, [(0, real.shape[1] - len(x)), (0, 0)]) for x in rows]
        recorder.output(name, np.stack(rows), classes=name == "scores")
        return recorder.results()


def _key(case: Case) -> int:
    return hash((case.name, *(x.tobytes() for x in case.inputs.values())))


def _pieces(use: str) -> Iterator[str]:
    while True:
        yield from (paragraph[:400] for paragraph in manual(use).split("\n\n"))
