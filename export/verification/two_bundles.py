"""What `mdha compare` measures: how far one bundle's results are from another's, and what each costs."""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mdha._progress import Progress, silent
from mdha.errors import BackendError, InputError
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.diagnostics.timing import time_engines
from mdha.runtime.engine.engine import Engine
from mdha.runtime.engine.sampler import NonFiniteError
from mdha.runtime.inputs.arrays import checked, read_inputs
from mdha.runtime.inputs.sources import Source, ids_of
from mdha.runtime.loading import open_backend
from mdha.runtime.parity.cases import Case, array_cases, load_cases
from mdha.runtime.parity.metrics import logit_divergences, tensor_error
from mdha.runtime.state.shortlist import log_sum_exp

from ..data.corpus import MAX_USER_TOKENS, read_sequences

Arrays = dict[str, np.ndarray]
_PIECE = 512


def compare_bundles(
    paths: list[Path],
    inputs: Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    device: int = 0,
    progress: Progress = silent,
) -> dict[str, Any]:
    """The second bundle against the first, on the file `inputs` or else on the first one's recorded inputs."""
    bundles = [open_bundle(path) for path in paths]
    with ExitStack() as stack:
        a, b = engines = [
            stack.enter_context(closing(Engine(bundle, open_backend(bundle, backend, device, threads))))
            for bundle in bundles
        ]
        _require_comparable(a, b)
        scores: list[dict[str, float]] = [{}, {}]
        if a.manifest.generates:
            example, (found, losses) = None, _generators(engines, _sequences(a, b, inputs), progress)
            if inputs is not None and a.manifest.kind == "decoder" and len(losses):
                scores = [{"perplexity": float(x)} for x in np.exp(losses.mean(0))]
        else:
            batches = _batches(a, b, inputs)
            example, found = batches[0], _stateless(engines, batches, progress)
        progress("Timing", 0, 0)
        speeds = time_engines(engines, example=example)
    return found | dict(zip("ab", map(_facts, paths, engines, scores, speeds), strict=True))


def _facts(path: Path, engine: Engine, score: dict[str, float], speed: dict[str, float]) -> dict[str, Any]:
    return (
        {
            "path": os.fspath(path),
            "label": engine.manifest.label,
            "fingerprint": engine.bundle.fingerprint,
            "precision": engine.manifest.precision,
            "backend": engine.backend.name,
            "simulated": engine.backend.simulated,
            "bytes": engine.bundle.size,
        }
        | score
        | speed
    )


def _require_comparable(a: Engine, b: Engine) -> None:
    def traits(engine: Engine) -> dict[str, Any]:
        manifest, graph = engine.manifest, engine.manifest.graphs["model"]
        tensors = [sorted(spec.name for spec in specs) for specs in (graph.inputs, graph.outputs)]
        return {
            "kind": manifest.kind,
            "vocabulary size": manifest.vocab_size,
            "tokenizer's ids": engine.tokenizer.get_vocab() if engine.tokenizer and a.tokenizer and b.tokenizer else {},
            "inputs or outputs": None if manifest.generates else tensors,
            "labels": manifest.head and manifest.head.labels,
            "image settings": manifest.image,
        }

    theirs = traits(b)
    for name, value in traits(a).items():
        if value != theirs[name]:
            raise InputError(f"the bundles differ in their {name}, so their results cannot be compared; give two alike")


def _sequences(a: Engine, b: Engine, inputs: Path | None) -> list[tuple[list[int], Source | None]]:
    """Tokens and their source. From a file, an encoder-decoder reads each piece as both."""
    length = min(a.vocabulary.max_length, b.vocabulary.max_length, _PIECE)
    if inputs is None:
        rows = [row for case in load_cases(a.bundle) for row in case.rows]
        cut = [(x.tokens[:-1][:length], (ids_of(x.source) or [])[:length] or x.source) for x in rows]
        unique = {(str(tokens), str(ids_of(source) or id(source))): (tokens, source) for tokens, source in cut}
        return list(unique.values())[: MAX_USER_TOKENS // length]
    pieces, text = read_sequences(inputs, (a if a.tokenizer else b).vocabulary, length), a.manifest.text
    if text is not None and a.manifest.kind == "encoder_decoder":
        return [([text.start_id or 0, *ids[:-1]], ids) for ids in pieces]
    return [(ids, None) for ids in pieces]


def _batches(a: Engine, b: Engine, inputs: Path | None) -> list[Arrays]:
    """Inputs that both take."""
    smaller = min(a.manifest, b.manifest, key=lambda manifest: manifest.limits.max_batch)
    if inputs is None:
        batches = []
        for recorded in load_cases(a.bundle):
            with suppress(InputError):  # The second bundle may have lower limits.
                batches += [checked(b.manifest, case.inputs) for case in array_cases(recorded.inputs, smaller)]
        if not batches:
            raise InputError("the second bundle takes none of the first one's recorded inputs; give --inputs")
        return batches
    if smaller.kind == "encoder" and inputs.suffix.lower() != ".npz":
        length = min(a.vocabulary.max_length, b.vocabulary.max_length, _PIECE)
        rows = read_sequences(inputs, (a if a.tokenizer else b).vocabulary, length)
        cases = [Case("text", inputs={"tokens": np.array([ids])}) for ids in rows]
    else:
        cases = array_cases(read_inputs(inputs, smaller), smaller)
    return [checked(b.manifest, checked(a.manifest, case.inputs)) for case in cases]


def _generators(
    engines: list[Engine], sequences: list[tuple[list[int], Source | None]], progress: Progress
) -> tuple[dict[str, Any], np.ndarray]:
    """Also each bundle's loss [tokens, 2] on every token but a sequence's first."""
    rows, losses = list[np.ndarray](), list[np.ndarray]()
    for done, (ids, source) in enumerate(sequences):
        progress("Running both bundles", done, len(sequences))
        logits = [_logits(engine, ids, source) for engine in engines]
        rows.append(_distributions(*logits))
        at = np.flatnonzero(np.array(ids[1:]) < logits[0].shape[1])  # A start token may have no logit.
        losses.append(np.column_stack([log_sum_exp(x)[at, 0] - x[at, np.array(ids)[at + 1]] for x in logits]))
    return _means(rows), np.concatenate(losses)


def _logits(engine: Engine, ids: list[int], source: Source | None) -> np.ndarray:
    try:
        return engine.logits(ids, source)
    except NonFiniteError:
        return np.full((1, 1), np.nan)  # `_require_numbers` says whose.


def _stateless(engines: list[Engine], batches: list[Arrays], progress: Progress) -> dict[str, Any]:
    rows: list[np.ndarray] = []
    errors: dict[str, float] = {}
    for done, arrays in enumerate(batches):
        progress("Running both bundles", done, len(batches))
        theirs, ours = (engine.run(arrays) for engine in engines)
        for name in theirs:
            if theirs[name].shape != ours[name].shape:
                raise InputError(f"the bundles give {name} in different shapes, so it cannot be compared")
            _require_numbers(theirs[name], ours[name])
            errors[name] = max(errors.get(name, 0.0), tensor_error(theirs[name], ours[name]))
            if name in ("scores", "logits") and theirs[name].ndim > 1 and theirs[name].shape[-1] > 1:
                rows.append(_distributions(*(x[name].reshape(-1, x[name].shape[-1]) for x in (theirs, ours))))
    return _means(rows) | {"output_error": {name: x if np.isfinite(x) else None for name, x in errors.items()}}


def _distributions(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Each row's KL over all classes, and whether both choose the same one."""
    _require_numbers(theirs, ours)
    return np.column_stack([logit_divergences(theirs, ours), theirs.argmax(1) == ours.argmax(1)])


def _require_numbers(*results: np.ndarray) -> None:
    for which, values in zip(("first", "second"), results, strict=True):
        if np.isnan(values).any():
            raise BackendError(f"the {which} bundle gives NaN; check the inputs, and run `mdha verify` on it")


def _means(rows: list[np.ndarray]) -> dict[str, Any]:
    if not rows:
        return {"kl": None, "worst_kl": None, "top1_agreement": None, "positions": 0}
    kl, agrees = np.concatenate(rows).T
    figures = {"kl": kl.mean(), "worst_kl": kl.max(), "top1_agreement": agrees.mean()}
    return {name: float(value) for name, value in figures.items()} | {"positions": len(kl)}
