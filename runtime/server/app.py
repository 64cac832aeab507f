"""The ASGI app, and running it under uvicorn."""

import logging
import os
import signal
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
from .guard import Guard
from .inference import inference_routes
from .logs import JsonFormatter, log
from .openai import openai_routes
from .registry import Registry
from .settings import ApiError, Settings


def create_app(registry: Registry, scrape: Callable[[], Awaitable[bytes]] | None = None) -> FastAPI:
    """`scrape` gives the text of /metrics, where this server's own are only a part."""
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
    grace, protocol = registry.settings.drain_seconds, timed_protocol(registry.settings.request_timeout)
    options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    return uvicorn.Server(
        uvicorn.Config(create_app(registry), http=protocol, timeout_graceful_shutdown=grace, **options)
    )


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
