"""The server as a Ray Serve application: `import_path: mdha.runtime.ray_serve:application`."""

import logging
from typing import Any

from mdha.errors import InputError

from .server.logs import log_as_json
from .server.metrics import by_replica
from .server.settings import settings_from

__all__ = ["application"]

_RUNNING = 64  # Room for a model's running requests, whose number only a replica knows.
_SCRAPE_SECONDS = 5


def application(args: dict[str, Any]) -> Any:
    """`args` has `bundles`, each a `[NAME=]BUNDLE` that every node can read, and the options of `mdha serve`."""
    from ray import serve
    from ray.serve.config import BackpressureConfig

    settings = settings_from(args)
    if settings.shutdown_delay:
        raise InputError("Ray's proxy holds the port and drains each replica, so leave shutdown_delay out")
    # Ray lets more through than a replica's own queues hold, so that those answer first, as `mdha serve` does.
    most = len(settings.bundles) * (settings.max_queue + _RUNNING)

    @serve.deployment(
        name="mdha",
        max_ongoing_requests=most,
        max_queued_requests=most,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        graceful_shutdown_timeout_s=settings.drain_seconds,
    )
    @serve.ingress()
    class Replica:
        def __init__(self) -> None:
            from .server.registry import Registry

            log_as_json(logger := logging.getLogger("mdha"))
            logger.propagate = False
            self._registry, context = Registry(settings), serve.get_replica_context()
            self._registry.load()
            self._id = context.replica_id.unique_id
            self._peers = serve.get_deployment_handle(context.deployment, context.app_name)

        # Each replica makes its own app: Ray would have to pickle one made outside, and an app holds locks.
        def __serve_build_asgi_app__(self) -> Any:
            from .server.app import create_app

            return create_app(self._registry, self._scrape)

        async def check_health(self) -> None:
            self._registry.require_alive()

        async def metrics(self) -> tuple[str, list[Any]]:
            return self._id, list(self._registry.metrics.registry.collect())

        async def _scrape(self) -> bytes:
            asked = self._peers.broadcast("metrics")
            answers = await asked.results_async(timeout_s=_SCRAPE_SECONDS, return_exceptions=True)
            return by_replica(dict(answer for answer in answers if not isinstance(answer, BaseException)))

    return Replica.bind()  # type: ignore[attr-defined]
