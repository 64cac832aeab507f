"""The models that a server holds, by name, and replacing them while it serves."""

import ctypes
import gc
import os
import sys
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from mdha.errors import InputError, MdhaError

from ..bundle.files import Bundle, open_bundle
from ..bundle.manifest import Manifest
from ..engine.engine import Engine
from ..loading import open_backend
from ..parity.cases import load_cases
from ..parity.check import check, new_report
from .batching import BatchWorker
from .leases import Leases
from .logs import log, log_error, where
from .metrics import Metrics
from .settings import ApiError, Settings
from .workers import DecodeWorker, Worker

Kind = TypeVar("Kind", bound=Worker)
_CACHED_SEQUENCES, _MOST_CACHE_BYTES = 8, 2**30


class Registry:
    """Checks the bundles at once. `load` then does the slow part, and may run on another thread."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.created, self.leases = settings, int(time.time()), Leases()
        self._paths = by_name(settings.bundles)
        self.bundles = {name: _opened(name, path) for name, path in self._paths.items()}
        self.workers: dict[str, Worker] = {}
        self._retiring: dict[Worker, threading.Thread] = {}
        self.metrics = Metrics(lambda: list(self.workers.values()), lambda: list(self._retiring))
        self.ready = False
        self.stopping = False
        """Requests are still answered, but the readiness probes ask for no more."""

    def load(self) -> None:
        """Opens each back end, which runs a GPU's self-check, and warms it up."""
        for name, bundle in self.bundles.items():
            worker = self.workers[name] = self._started(name, bundle)
            log("loaded", **worker.facts, reason=worker.engine.backend.reason)
        self.ready = True

    def reload(self) -> None:
        """Each model on its own: one whose bundle is bad stays as it is."""
        for name in self._paths:
            if self.stopping:
                return
            try:
                self._replace(name)
            except BaseException as error:  # A Rust library's panic is no Exception.
                cause = str(error) if isinstance(error, MdhaError | OSError) else where(error)
                self.metrics.reloads.labels(name, "failed").inc()
                log_error("reload failed", **self.workers[name].facts, cause=cause)
            else:
                self.metrics.reloads.labels(name, "done").inc()
                log("reloaded", **self.workers[name].facts)

    def _replace(self, name: str) -> None:
        old, bundle = self.workers[name], _opened(name, self._paths[name])
        if (kind := bundle.manifest.kind) != old.engine.manifest.kind:
            raise InputError(f"the new bundle is of another kind ({kind}), which its clients cannot use; restart")
        new = self._started(name, bundle)
        try:
            if new.engine.backend.identity is None and bundle.manifest.files != old.engine.manifest.files:
                self._check_on_cpu(bundle)
        except BaseException:
            new.close()
            raise
        retiring = self._retiring[old] = threading.Thread(target=self._retire, args=[weakref.ref(old)])
        self.workers[name], self.bundles[name] = new, bundle
        retiring.start()

    def _check_on_cpu(self, bundle: Bundle) -> None:
        """What a GPU does by itself. Without `kv_dtype`, as the bundle's tolerances do not allow for that."""
        report = new_report(bundle.manifest)
        with closing(open_backend(bundle, "cpu", threads=self.settings.threads)) as backend:
            check(backend, load_cases(bundle), report)
        report.require("; run `mdha verify` on it")

    def _retire(self, reference: weakref.ref[Worker]) -> None:
        """A thread keeps its arguments alive, hence the weak reference."""
        worker = reference()
        assert worker is not None
        self.leases.wait_until_unused(worker, self.settings.drain_seconds)
        worker.close()
        del self._retiring[worker]
        log("unloaded", **worker.facts)
        del worker
        gc.collect()  # Closing freed the weights and state. Finished requests' cycles still reach the tokenizer.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc keeps freed pages for each thread, and the next model has other threads.

    def _started(self, name: str, bundle: Bundle) -> Worker:
        settings = self.settings
        kv_dtype = settings.kv_dtype if bundle.manifest.generates else None
        cache = min(_CACHED_SEQUENCES * bundle.manifest.state_bytes, _MOST_CACHE_BYTES)
        if settings.prefix_cache_mib is not None:
            cache = settings.prefix_cache_mib << 20
        state = None if settings.state_mib is None else int(settings.state_mib * 2**20)
        reserved = (state or 0) + cache * (bundle.manifest.kind == "decoder") if bundle.manifest.generates else 0
        backend = open_backend(
            bundle, settings.backend, settings.device, settings.threads, kv_dtype=kv_dtype, state_bytes=reserved
        )
        engine = Engine(bundle, backend, state, cache, settings.speculate)
        try:
            worker = (DecodeWorker if bundle.manifest.generates else BatchWorker)(name, engine, self.metrics, settings)
            worker.start()
        except BaseException:
            engine.close()
            raise
        return worker

    def close(self) -> None:
        self.ready = False
        for thread in list(self._retiring.values()):
            thread.join()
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
            if name in (None, worker.name) and not worker.alive and self.workers.get(worker.name) is worker:
                raise ApiError(503, "a model's back end has stopped working; restart the server", "backend_dead")

    def require_ready(self, for_probe: bool = True) -> None:
        if not self.ready or (for_probe and self.stopping):
            raise ApiError(503, "the server is starting or stopping; try again when /ready answers", "not_ready")

    def worker(self, name: str, kind: type[Kind]) -> Kind:
        """It stays open until the request that asks for it has ended."""
        manifest = self.bundle(name).manifest
        self.require_ready(for_probe=False)
        if not isinstance(worker := self.leases.take(self.workers, name), kind):
            raise wrong_kind(name, manifest)
        return worker


def wrong_kind(name: str, manifest: Manifest) -> ApiError:
    route = "/v1/completions" if manifest.generates else "/v2/models/NAME/infer"
    return ApiError(400, f"{name} is of kind {manifest.kind}; use {route}", "wrong_kind", "model")


def by_name(arguments: list[Path]) -> dict[str, Path]:
    """Each is `BUNDLE` or `NAME=BUNDLE`. One that exists as it stands is a path."""
    paths: dict[str, Path] = {}
    for argument in arguments:
        name, equals, path = str(argument).partition("=")
        if not equals or os.path.lexists(argument) or os.path.isabs(name) or name.startswith("."):
            name, path = Path(os.path.abspath(argument)).name, str(argument)
        elif not (name and name.isprintable() and path):
            raise InputError(f"{str(argument)!r} is neither a bundle nor NAME=BUNDLE")
        else:
            path = os.path.expanduser(path)
        if name in paths:
            raise InputError(f"two bundles are named {name}; give each a name of its own, as NAME=BUNDLE")
        paths[name] = Path(path)
    return paths


def open_servable(path: Path) -> Bundle:
    if (bundle := open_bundle(path)).manifest.takes_features:
        raise InputError(
            f"{path} decodes from a tensor, and the servers' prompts are text or ids; "
            "use `mdha generate --features`, or Model.generate"
        )
    return bundle


def _opened(name: str, path: Path) -> Bundle:
    bundle = open_servable(path)
    if "/" in name and not bundle.manifest.generates:
        raise InputError(f"a stateless model's name is a part of its URL, so {name} may hold no /")
    _ = bundle.fingerprint  # Now, while the files are the ones that were checked.
    return bundle
