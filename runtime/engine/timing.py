"""What `mdha bench` measures."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mdha.errors import UnavailableError

from ..backends import NAMES, open_backend
from ..bundle.files import open_bundle
from ..model import Model
from ..parity.cases import load_cases

_ROUNDS = 5


def time_backends(
    path: str | os.PathLike[str], backend: str, context: int, tokens: int, threads: int | None, device: int
) -> dict[str, Any]:
    """Medians of five rounds at batch 1, after one to warm up."""
    bundle = open_bundle(path)
    found: dict[str, Any] = {"precision": bundle.manifest.precision, "backends": {}, "unavailable": {}}
    for name in NAMES if backend == "auto" else [backend]:
        try:
            model = Model(bundle, open_backend(bundle, name, device, threads))
        except UnavailableError as error:
            if backend != "auto":
                raise
            found["unavailable"][name] = str(error)
            continue
        with model:
            one_round = _decoding(model, context, tokens) if bundle.manifest.generates else _stateless(model)
            rounds = [one_round() for _ in range(_ROUNDS + 1)][1:]
        found["backends"][name] = {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
    return found


def _decoding(model: Model, context: int, tokens: int) -> Callable[[], dict[str, float]]:
    limit = model._decoding().pool.max_length
    tokens = min(tokens, limit // 2)
    context = min(context, limit - tokens)
    ids = np.random.default_rng(0).integers(model._manifest.vocab_size, size=context + tokens).tolist()
    source = [0] * context if model._manifest.kind == "encoder_decoder" else None

    def one_round() -> dict[str, float]:
        with model.sequence(source=source) as sequence:
            start = time.perf_counter()
            sequence.feed(ids[:context])
            middle = time.perf_counter()
            for token in ids[context:]:
                sequence.feed([token])
            end = time.perf_counter()
        rates = {
            "prefill_tokens_per_s": context / (middle - start),
            "decode_tokens_per_s": tokens / (end - middle),
        }
        return {"context": context} | rates

    return one_round


def _stateless(model: Model) -> Callable[[], dict[str, float]]:
    inputs = load_cases(model._bundle.path)[0].inputs

    def one_round() -> dict[str, float]:
        start = time.perf_counter()
        model.run(**inputs)
        return {"latency_ms": 1000 * (time.perf_counter() - start)}

    return one_round
