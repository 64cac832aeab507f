"""One thread per model, off the event loop."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from mdha.errors import InputError

from ..engine.engine import Engine
from ..engine.request import Request, Update
from ..engine.settings import SamplingParams
from .logs import log_error, where
from .metrics import Metrics
from .settings import ApiError, Settings

MOST_LOGPROBS = 600_000
_MOST_COMPILING = 256
_PROBE_SECONDS = 1
_HUNG_SECONDS = 300


@dataclass(eq=False)
class Client:
    """One request to the server, however many prompts, choices or rows it has. Limits and gauges count these."""

    wanted: int
    """How many of the model's places it could fill."""
    least: int = 1
    """How many it needs to start."""
    logprobs: int = 0


class Worker(ABC):
    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings, places: int) -> None:
        self.name, self.engine, self._metrics, self._settings = name, engine, metrics, settings
        self.fingerprint, self.label = engine.bundle.fingerprint, engine.manifest.label
        release = {"model": name, "fingerprint": self.fingerprint, "label": self.label}
        backend = {"backend": engine.backend.name, "simulated": engine.backend.simulated}
        self.facts: dict[str, Any] = release | backend | {"precision": engine.manifest.precision}
        self._places, self._clients = places, dict[Client, None]()
        self._wake, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._loop, name=f"mdha-{name}", daemon=True)
        self._failing = False
        self._step_began: float | None = None

    @property
    def alive(self) -> bool:
        """False while the back end fails on an input that is known to be good, or is stuck in a step."""
        began, limit = self._step_began, max(_HUNG_SECONDS, self._settings.request_timeout)
        return self._thread.is_alive() and not self._failing and (began is None or time.monotonic() - began < limit)

    def start(self) -> None:
        self.engine.warm_up()
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        self.engine.close()

    def _loop(self) -> None:
        while not self._stopping:
            self._wake.clear()
            self._step_began = time.monotonic()
            worked = self._work()
            if self._failing:
                self._probe()
            self._step_began = None
            if not worked and not self._stopping:
                self._wake.wait(_PROBE_SECONDS if self._failing else None)

    def _probe(self) -> None:
        """After a failure: was it the request's, or the back end's? Counting failures would let a client decide."""
        try:
            self.engine.probe()
        except BaseException as error:
            if not self._failing:
                log_error("back end failed", model=self.name, where=where(error))
            self._failing = True
        else:
            self._failing = False

    def _admit(self, new: Client) -> None:
        """Those that a free place awaits do not count as waiting, though the thread may not have started them yet."""
        running, clients = self._running(), list(self._clients)
        free, waiting, waits = self._places - sum(x.wanted for x in clients if x in running), 0, False
        for client in (x for x in (*clients, new) if x not in running):
            waits = client.least > free
            waiting, free = waiting + waits, free - client.wanted * (not waits)
        if waits and waiting > self._settings.max_queue:
            raise ApiError(429, f"the queue for {self.name} is full; try again shortly", "queue_full")
        self._clients[new] = None

    def gauges(self) -> dict[str, int]:
        """By the metrics' names."""
        running = self._running()
        return {"queue_depth": sum(x not in running for x in list(self._clients)), "running_requests": len(running)}

    @abstractmethod
    def _running(self) -> Collection[Client]:
        """Those that hold a place now."""

    @abstractmethod
    def _work(self) -> bool:
        """Does one step, and says whether there was any to do. It never raises."""


class DecodeWorker(Worker):
    """Ticks the engine."""

    def __init__(self, name: str, engine: Engine, metrics: Metrics, settings: Settings) -> None:
        super().__init__(name, engine, metrics, settings, engine.max_slots)
        self.spelling = engine.spelling
        self._open: dict[Request, Client] = {}
        self._compiling = ThreadPoolExecutor(_MOST_COMPILING, "mdha-compile")
        self._errors = False
        self._outbox: deque[tuple[asyncio.Queue[tuple[int, Update]], int, Update]] = deque()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._first_token, self._per_token = metrics.first_token.labels(name), metrics.per_token.labels(name)
        self._generated, self._hits = metrics.generated_tokens.labels(name), metrics.cache_hits.labels(name)

    def gauges(self) -> dict[str, int]:
        stats = self.engine.stats()
        return super().gauges() | {"slots_in_use": stats.slots_in_use, "prefix_cache_bytes": stats.cache_bytes}

    def _running(self) -> Collection[Client]:
        return {client for request in list(self.engine.scheduler.running) if (client := self._open.get(request))}

    async def requests(self, make: Callable[[], list[Request]], params: SamplingParams, scope: bytes) -> list[Request]:
        """A grammar may take seconds to be compiled or refused, so it takes no thread that other requests need."""
        threads = self._compiling if params.constrained else None
        requests = await asyncio.get_running_loop().run_in_executor(threads, make)
        for request in requests:
            request.cache_scope = scope
        return requests

    def submit(self, requests: list[Request], cleanup: ExitStack) -> AsyncIterator[tuple[int, Update]]:
        """Updates by request index. They queue without bound, so a slow reader holds nothing up."""
        if sum(map(_certain_logprobs, requests)) > MOST_LOGPROBS:
            raise _too_many_logprobs()
        self._admit(client := Client(sum(map(_slots, requests)), requests[0].settings.num_beams))
        self._event_loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()
        for index, request in enumerate(requests):
            request.listener = self._listener(requests, index, client, inbox)
            self._open[request] = client
        cleanup.callback(self._cancel, requests, client)
        self.engine.submit(*requests)
        self._wake.set()

        async def updates() -> AsyncIterator[tuple[int, Update]]:
            unfinished = len(requests)
            while unfinished:
                index, update = await inbox.get()
                if update.error is not None:
                    raise update.error
                unfinished -= update.last
                yield index, update

        return updates()

    def _listener(
        self, requests: list[Request], index: int, client: Client, inbox: "asyncio.Queue[tuple[int, Update]]"
    ) -> Callable[[Update], None]:
        request, before = requests[index], time.perf_counter()

        def listen(update: Update) -> None:
            nonlocal before
            now = time.perf_counter()
            if update.token is not None:
                self._generated.inc()
                (self._per_token if len(request.generated) > 1 else self._first_token).observe(now - before)
            if len(request.updates) == 1 and update.error is None and not request.rank:
                self._metrics.prompt_tokens.labels(self.name).inc(request.prompt_tokens)
                self._metrics.cached_tokens.labels(self.name).inc(request.cached_tokens)
                self._hits.inc(request.cached_tokens > 0)
            if update.last:
                self._open.pop(request, None)
                client.wanted -= _slots(request)
                if not client.wanted:
                    self._clients.pop(client, None)
            if update.error is not None and not isinstance(update.error, InputError):
                self._errors = True
            if update.logprob is not None:
                client.logprobs += 1 + (request.settings.logprobs or 0)
                if client.logprobs > MOST_LOGPROBS:
                    update = Update(error=_too_many_logprobs())
                    self._cancel(requests, client)
            before = now
            self._outbox.append((inbox, index, update))

        return listen

    def _cancel(self, requests: list[Request], client: Client) -> None:
        for request in requests:
            self.engine.cancel(request)
            self._open.pop(request, None)
        self._clients.pop(client, None)
        self._wake.set()

    def _deliver(self) -> None:
        while self._outbox:
            inbox, index, update = self._outbox.popleft()
            inbox.put_nowait((index, update))

    def _work(self) -> bool:
        if not self.engine.busy:
            return False
        self._errors = False
        self.engine.tick()
        if self._errors:
            self._probe()
        if self._outbox and self._event_loop is not None:
            with suppress(RuntimeError):  # The event loop has closed.
                self._event_loop.call_soon_threadsafe(self._deliver)
        return True


def _slots(request: Request) -> int:
    """A beam search's runners-up take none."""
    beams = request.settings.num_beams
    return 0 if beams > 1 and request.rank else beams


def _certain_logprobs(request: Request) -> int:
    """How many it will generate, if nothing can end it early."""
    params = request.settings
    may_end = request.eos_ids or params.stop or params.constrained
    return 0 if params.logprobs is None or may_end else request.room * (1 + params.logprobs)


def _too_many_logprobs() -> ApiError:
    message = f"a request generates at most {MOST_LOGPROBS} log-probabilities, alternatives included"
    return ApiError(400, f"{message}; ask for fewer, or lower n or max_tokens", "too_many_logprobs")
