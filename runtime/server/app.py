"""The ASGI app, and running it under uvicorn."""

import logging
import os
import signal
import socket
import threading
from contextlib import closing
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mdha.errors import InputError

from .guard import Guard
from .inference import inference_routes
from .logs import JsonFormatter, log
from .openai import openai_routes
from .registry import Registry
from .settings import ApiError, Settings


def create_app(registry: Registry) -> FastAPI:
    key = os.environ.get("MDHA_API_KEY")
    if key is not None and not key.strip():
        raise InputError("MDHA_API_KEY is set but empty; give it a key, or unset it to serve without one")
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, registry=registry, api_key=key and key.strip())
    app.include_router(openai_routes(registry))
    app.include_router(inference_routes(registry))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        raise ApiError(error.status_code, f"{error.detail}; see the routes in docs/serving.md", "no_route")

    @app.get("/health")
    @app.get("/v2/health/live")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/ready")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        registry.require_ready()
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
    # asyncio turns Nagle's delay off only for sockets that name TCP as their protocol.
    return socket.socket(family, kind, protocol, bound.detach())


def http_server(registry: Registry) -> uvicorn.Server:
    grace = int(registry.settings.request_timeout) + 2
    options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    return uvicorn.Server(uvicorn.Config(create_app(registry), timeout_graceful_shutdown=grace, **options))


def serve(settings: Settings, host: str, port: int) -> None:
    """Answers /health while the models load. At SIGTERM or SIGINT it finishes open requests and returns."""
    with closing(Registry(settings)) as registry, listen(host, port) as listener:
        server, failures = http_server(registry), list[BaseException]()
        handler = logging.StreamHandler()
        handler.setFormatter(JsonFormatter())
        logging.root.addHandler(handler)
        logging.getLogger("mdha").setLevel(logging.INFO)

        def load() -> None:
            try:
                registry.load()
                log("ready", models=list(registry.bundles))
            except BaseException as error:
                failures.append(error)
                server.should_exit = True

        # uvicorn raises the signal again once it has drained, which would turn a clean stop into a kill.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        log("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        loader = threading.Thread(target=load, name="mdha-load")
        loader.start()
        server.run([listener])
        loader.join()
        if failures:
            raise failures[0]
        log("stopped")
