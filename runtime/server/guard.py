"""What every request passes through: the key, the limits, cancellation, errors and the log line.

It is plain ASGI, since Starlette's BaseHTTPMiddleware hides a client's departure from the app.
"""

import asyncio
import hashlib
import hmac
import json
import re
import string
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mdha.errors import MdhaError, as_exception

from .leases import Lease
from .logs import log, where
from .registry import Registry
from .settings import ApiError

_OPEN = {"/health", "/ready", "/v2/health/live", "/v2/health/ready"}
_GONE = 499  # nginx's status for a client that left
_BODY_SECONDS, _LAST_WORD_SECONDS = 30, 1
_LONGEST_ID = 200
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,100})?")


@dataclass
class Exchange:
    """Routes find it as `request.scope["mdha"]`."""

    cleanup: ExitStack = field(default_factory=ExitStack)
    """Runs when the request ends, however it does."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the log line."""
    lease: Lease = field(default_factory=Lease)
    status: int | None = None
    finished: bool = False


class Guard:
    def __init__(self, app: ASGIApp, registry: Registry, api_key: str | None, echo_id: bool) -> None:
        self._registry, self._echo_id = registry, echo_id
        self._keyless = _OPEN | {"/metrics"} if registry.settings.public_metrics else _OPEN
        self._app, self._metrics, self._settings = app, registry.metrics, registry.settings
        self._key = hashlib.sha256(api_key.encode()).digest() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange, started = Exchange(facts=_trace(scope)), time.perf_counter()
        scope["mdha"] = exchange
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *self._headers(exchange)]}
            exchange.status = message.get("status", exchange.status)
            exchange.finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            with self._registry.leases.holding(exchange.lease), exchange.cleanup:
                self._authorise(scope, path)
                body = await self._read(scope, receive)
                if body is not None:
                    await self._run(scope, body, receive, reply, exchange)
        except BaseException as raised:
            caught = as_exception(raised)
            error = ApiError.of(caught)
            exchange.facts["error"] = error.code
            if not isinstance(raised, MdhaError):
                exchange.facts["where"] = where(caught)
            caught.__traceback__ = caught.__context__ = None  # Their frames hold the body, in a reference cycle.
            self._metrics.errors.labels(error.code).inc()
            await _tell(error, path, exchange, reply)
        finally:
            self._record(exchange, getattr(scope.get("route"), "path_format", "other"), time.perf_counter() - started)

    def _headers(self, exchange: Exchange) -> list[tuple[bytes, bytes]]:
        worker = exchange.lease.worker
        values = {
            b"x-request-id": self._echo_id and exchange.facts["request_id"],
            b"traceparent": exchange.facts.get("traceparent"),
            b"x-mdha-fingerprint": worker and worker.fingerprint,
            b"x-mdha-label": worker and worker.label and _escaped(worker.label.encode()),
        }
        return [(name, value.encode()) for name, value in values.items() if value]

    def _record(self, exchange: Exchange, route: str, seconds: float) -> None:
        metrics, facts, model = self._metrics, exchange.facts, exchange.lease.asked
        status = exchange.status if exchange.finished else _GONE
        metrics.requests.labels(route, status).inc()
        if isinstance(model, str) and model in self._registry.bundles:
            facts["model"] = model
            metrics.model_requests.labels(model, route, status).inc()
            metrics.seconds.labels(model).observe(seconds)
            if "error" in facts:
                metrics.model_errors.labels(model, facts["error"]).inc()
        if (worker := exchange.lease.worker) is not None:
            facts.update(fingerprint=worker.fingerprint, label=worker.label)
            exchange.lease.worker = None  # An idle connection keeps its last request.
        if route not in _OPEN | {"/metrics"}:
            log("request", route=route, status=status, ms=round(1000 * seconds, 1), **facts)

    def _authorise(self, scope: Scope, path: str) -> None:
        if self._key is not None and path not in self._keyless:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            # Digests have one length, so the comparison's time tells nothing of the key's.
            if (
                not hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self._key)
                or scheme.lower() != b"bearer"
            ):
                raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'", "invalid_api_key")

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client left."""
        headers, limit = dict(scope["headers"]), int(self._settings.max_body_mib * 2**20)
        too_large = ApiError(413, f"the body is larger than this server's limit of {limit} bytes", "body_too_large")
        if int(headers.get(b"content-length", 0)) > limit:
            raise too_large
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise ApiError(415, "compressed bodies are not supported; send it plain", "unsupported_encoding")
        body = bytearray()
        try:
            async with asyncio.timeout(min(_BODY_SECONDS, self._settings.request_timeout)):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > limit:
                        raise too_large
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, "the body did not arrive in time", "timeout") from None
        return None

    async def _run(self, scope: Scope, body: bytes, receive: Receive, reply: Send, exchange: Exchange) -> None:
        """Ends the route as soon as the client leaves or the time is up."""
        messages: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return messages.pop() if messages else await asyncio.Future()

        route, departure = (
            asyncio.ensure_future(self._app(scope, replay, reply)),
            asyncio.ensure_future(receive()),
        )
        try:
            limit = self._settings.request_timeout
            done, _ = await asyncio.wait([route, departure], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if route in done or exchange.finished:
                await route
            elif not done:
                raise ApiError(503, f"the request took longer than this server's limit of {limit:g} s", "timeout")
        finally:
            route.cancel()
            departure.cancel()


def _trace(scope: Scope) -> dict[str, Any]:
    """A request without an id gets one. A `traceparent` that is not valid is ignored, as its standard asks."""
    headers = dict(scope["headers"])
    found = {"request_id": _escaped(headers.get(b"x-request-id", b"")[:_LONGEST_ID]) or uuid.uuid4().hex}
    if _TRACEPARENT.fullmatch(parent := headers.get(b"traceparent", b"")):
        found["traceparent"] = parent.decode()
    return found


def _escaped(value: bytes) -> str:
    """Safe in a header: what is not printable ASCII is percent-encoded."""
    return quote(value.strip(), safe=string.punctuation + " ")


async def _tell(error: ApiError, path: str, exchange: Exchange, reply: Send) -> None:
    """As a response, or as the last event of a stream that has begun."""
    if exchange.finished:
        return
    body = json.dumps(error.body(path)).encode()
    try:
        async with asyncio.timeout(_LAST_WORD_SECONDS):
            if exchange.status is None:
                headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
                headers += [(b"retry-after", b"1")] * (error.code in ("queue_full", "not_ready"))
                await reply({"type": "http.response.start", "status": error.status, "headers": headers})
                await reply({"type": "http.response.body", "body": body})
            elif path.startswith("/v1"):
                await reply({"type": "http.response.body", "body": b"data: " + body + b"\n\n"})
    except (TimeoutError, OSError):
        pass  # The client is not reading.
