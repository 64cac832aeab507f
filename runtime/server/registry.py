"""The models that a server holds, by name."""

import os
import time
from pathlib import Path
from typing import TypeVar

from mdha.errors import InputError

from ..backends import open_backend
from ..bundle.files import Bundle, open_bundle
from ..engine.engine import Engine
from .logs import log
from .metrics import Metrics
from .settings import ApiError, Settings
from .workers import BatchWorker, DecodeWorker, Worker

Kind = TypeVar("Kind", bound=Worker)
_CACHED_SEQUENCES, _MOST_CACHE_BYTES = 8, 2**30


class Registry:
    """Checks the bundles at once. `load` then does the slow part, and may run on another thread."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics, self.created = settings, Metrics(), int(time.time())
        self.bundles: dict[str, Bundle] = {}
        for path in settings.bundles:
            name = Path(os.path.abspath(path)).name
            if name in self.bundles:
                raise InputError(f"two bundles are named {name}; a model's name is its folder's, so rename one")
            self.bundles[name] = open_bundle(path)
        self.workers: dict[str, Worker] = {}
        self.ready = False

    def load(self) -> None:
        """Opens each back end, which runs a GPU's self-check, and warms it up."""
        settings = self.settings
        for name, bundle in self.bundles.items():
            kv_dtype = settings.kv_dtype if bundle.manifest.generates else None
            backend = open_backend(bundle, settings.backend, settings.device, settings.threads, kv_dtype=kv_dtype)
            cache = min(_CACHED_SEQUENCES * bundle.manifest.state_bytes, _MOST_CACHE_BYTES)
            if settings.prefix_cache_mib is not None:
                cache = settings.prefix_cache_mib << 20
            state = None if settings.state_mib is None else int(settings.state_mib * 2**20)
            kind = DecodeWorker if bundle.manifest.generates else BatchWorker
            engine = Engine(bundle, backend, state, cache, settings.speculate)
            self.workers[name] = kind(name, engine, self.metrics, settings)
            self.workers[name].start()
            log("loaded", model=name, backend=backend.name, reason=backend.reason)
        self.ready = True

    def close(self) -> None:
        self.ready = False
        while self.workers:
            self.workers.popitem()[1].close()

    def bundle(self, name: str) -> Bundle:
        if name not in self.bundles:
            known = ", ".join(self.bundles)
            raise ApiError(404, f"there is no model {name!r:.80}; this server has {known}", "model_not_found", "model")
        return self.bundles[name]

    def require_alive(self, name: str | None = None) -> None:
        """Of one model, or of all. A server that is still loading is alive."""
        for worker in list(self.workers.values()) if self.ready else ():
            if name in (None, worker.name) and not worker.alive:
                raise ApiError(503, "a model's back end has stopped working; restart the server", "backend_dead")

    def require_ready(self) -> None:
        if not self.ready:
            raise ApiError(503, "the server is starting or stopping; try again when /ready answers", "not_ready")

    def worker(self, name: str, kind: type[Kind]) -> Kind:
        manifest = self.bundle(name).manifest
        self.require_ready()
        if not isinstance(worker := self.workers[name], kind):
            route = "/v1/completions" if manifest.generates else "/v2/models/NAME/infer"
            raise ApiError(400, f"{name} is of kind {manifest.kind}; use {route}", "wrong_kind", "model")
        return worker
