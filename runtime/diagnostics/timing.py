"""The speeds that `mdha bench` and `mdha compare` give."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from mdha.errors import UnavailableError

from ..bundle.files import open_bundle
from ..engine.engine import Engine
from ..inputs.sources import encoder_inputs
from ..loading import NAMES, KVType, open_backend, refuse_idle_options
from ..parity.cases import load_cases

_ROUNDS, _CONTEXT, _TOKENS = 5, 128, 64


def time_backends(
    path: str | os.PathLike[str],
    backend: str,
    context: int | None,
    tokens: int | None,
    threads: int | None,
    device: int,
    kv_dtype: KVType | None = None,
) -> dict[str, Any]:
    bundle = open_bundle(path)
    refuse_idle_options([bundle.manifest], {"--context": context, "--tokens": tokens}, {})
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
            (found["backends"][name],) = time_engines([engine], context or _CONTEXT, tokens or _TOKENS)
    return found


def time_engines(
    engines: list[Engine], context: int = _CONTEXT, tokens: int = _TOKENS, example: dict[str, np.ndarray] | None = None
) -> list[dict[str, float]]:
    """Medians of five rounds at batch 1, after one to warm up. The engines take turns at the same work."""
    if engines[0].manifest.generates:
        limit = min(engine.pool.max_length for engine in engines)
        tokens = min(tokens, limit // 2)
        timers = [_decoding(engine, min(context, limit - tokens), tokens) for engine in engines]
    else:
        example = example or load_cases(engines[0].bundle)[0].inputs
        timers = [_stateless(engine, example) for engine in engines]
    rounds = zip(*[[timer() for timer in timers] for _ in range(_ROUNDS + 1)][1:], strict=True)
    return [{key: statistics.median(x[key] for x in found) for key in found[0]} for found in rounds]


def _decoding(engine: Engine, context: int, tokens: int) -> Callable[[], dict[str, float]]:
    ids = np.random.default_rng(0).integers(engine.manifest.vocab_size, size=context + tokens).tolist()
    source: Any = [0] * context if engine.manifest.kind == "encoder_decoder" else None
    if engine.manifest.takes_features:
        source = encoder_inputs(load_cases(engine.bundle)[0].rows[0].source or [])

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


def _stateless(engine: Engine, inputs: dict[str, np.ndarray]) -> Callable[[], dict[str, float]]:
    def one_round() -> dict[str, float]:
        start = time.perf_counter()
        engine.run(inputs)
        return {"latency_ms": 1000 * (time.perf_counter() - start)}

    return one_round
