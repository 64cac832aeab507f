"""What `mdha bench` measures."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from mdha.errors import UnavailableError

from ..backends import NAMES, KVType, open_backend
from ..bundle.files import open_bundle
from ..parity.cases import load_cases
from .engine import Engine

_ROUNDS = 5


def time_backends(
    path: str | os.PathLike[str],
    backend: str,
    context: int,
    tokens: int,
    threads: int | None,
    device: int,
    kv_dtype: KVType | None = None,
) -> dict[str, Any]:
    """Medians of five rounds at batch 1, after one to warm up."""
    bundle = open_bundle(path)
    found: dict[str, Any] = {"precision": bundle.manifest.precision, "backends": {}, "unavailable": {}}
    for name in NAMES if backend == "auto" else [backend]:
        try:
            engine = Engine(bundle, open_backend(bundle, name, device, threads, kv_dtype=kv_dtype))
        except UnavailableError as error:
            if backend != "auto":
                raise
            found["unavailable"][name] = str(error)
            continue
        with closing(engine):
            one_round = _decoding(engine, context, tokens) if bundle.manifest.generates else _stateless(engine)
            rounds = [one_round() for _ in range(_ROUNDS + 1)][1:]
        found["backends"][name] = {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
    return found


def _decoding(engine: Engine, context: int, tokens: int) -> Callable[[], dict[str, float]]:
    limit = engine.pool.max_length
    tokens = min(tokens, limit // 2)
    context = min(context, limit - tokens)
    ids = np.random.default_rng(0).integers(engine.manifest.vocab_size, size=context + tokens).tolist()
    source = [0] * context if engine.manifest.kind == "encoder_decoder" else None

    def one_round() -> dict[str, float]:
        slot, start = engine.open(source), time.perf_counter()
        engine.feed(slot, ids[:context])
        middle = time.perf_counter()
        for token in ids[context:]:
            engine.feed(slot, [token])
        end = time.perf_counter()
        engine.release(slot)
        rates = {
            "prefill_tokens_per_s": context / (middle - start),
            "decode_tokens_per_s": tokens / (end - middle),
        }
        return {"context": context} | rates

    return one_round


def _stateless(engine: Engine) -> Callable[[], dict[str, float]]:
    inputs = load_cases(engine.bundle)[0].inputs

    def one_round() -> dict[str, float]:
        start = time.perf_counter()
        engine.run(inputs)
        return {"latency_ms": 1000 * (time.perf_counter() - start)}

    return one_round
