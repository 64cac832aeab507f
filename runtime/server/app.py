"""The ASGI app, and running it under uvicorn."""

import logging
import os
import queue
import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mdha.errors import InputError

from .connections import listen, timed_protocol
from .embeddings import embedding_routes
from .guard import Guard
from .inference import inference_routes
from .logs import log, log_as_json
from .openai import openai_routes
from .registry import Registry
from .settings import ApiError, Settings
from .tokens import token_routes


def create_app(registry: Registry, scrape: Callable[[], Awaitable[bytes]] | None = None) -> FastAPI:
    """`scrape` gives the text of /metrics, where this server's own are only a part.

    That is behind Ray's proxy, which also puts the request's id in the reply.
    """
    key = os.environ.get("MDHA_API_KEY")
    if key is not None and not key.strip():
        raise InputError("MDHA_API_KEY is set but empty; give it a key, or unset it to serve without one")
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, registry=registry, api_key=key and key.strip(), echo_id=scrape is None)
    for routes in (openai_routes, embedding_routes, token_routes, inference_routes):
        app.include_router(routes(registry))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        raise ApiError(error.status_code, f"{error.detail}; see the routes in docs/serving.md", "no_route")

    @app.get("/health")
    @app.get("/v2/health/live")
    async def health() -> Response:
        registry.require_alive()
        return JSONResponse({"status": "ok", "live": True})

    @app.get("/ready")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        registry.require_ready()
        registry.require_alive()
        return JSONResponse({"status": "ready", "ready": True})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = await scrape() if scrape else generate_latest(registry.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def http_server(registry: Registry) -> uvicorn.Server:
    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            registry.stopping = True
            await super().shutdown(sockets)

    settings = registry.settings
    options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    options |= {"timeout_lame_duck": settings.shutdown_delay, "timeout_graceful_shutdown": settings.drain_seconds}
    return Server(uvicorn.Config(create_app(registry), http=timed_protocol(settings.request_timeout), **options))


def serve(settings: Settings, host: str, port: int) -> None:
    """Answers /health while the models load, and loads them again at SIGHUP.

    At SIGTERM or SIGINT it finishes open requests and returns.
    """
    reloads = queue.SimpleQueue[bool]()  # Unlike an Event, it takes no lock that a signal could find held.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: reloads.put(True))
    with closing(Registry(settings)) as registry, listen(host, port) as listener:
        server, failures = http_server(registry), list[BaseException]()
        log_as_json(logging.root)

        def load() -> None:
            try:
                registry.load()
                log("ready", models=list(registry.bundles))
            except BaseException as error:
                failures.append(error)
                server.config.timeout_lame_duck, server.should_exit = 0, True
                return
            while reloads.get():
                if reloads.empty():  # One reload serves all the signals that came before it.
                    registry.reload()

        # uvicorn raises the signal again once it has drained, which would turn a clean stop into a kill.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        log("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        loader = threading.Thread(target=load, name="mdha-load")
        loader.start()
        try:
            server.run([listener])
        finally:
            reloads.put(False)
            loader.join()
        if failures:
            raise failures[0]
        log("stopped")
