"""The server as a Ray Serve application: `import_path: mdha.runtime.ray_serve:application`."""

from typing import Any

from .server.settings import settings_from

__all__ = ["application"]


def application(args: dict[str, Any]) -> Any:
    """`args` has `bundles`, a list of paths that every node can read, and any option of `mdha serve`."""
    from ray import serve

    settings = settings_from(args)

    # Each replica makes its own app: Ray would have to pickle one made here, and an app holds locks.
    def make_app() -> Any:
        from .server.app import create_app
        from .server.registry import Registry

        registry = Registry(settings)
        registry.load()
        return create_app(registry)

    # Ray's default of 5 requests per replica would starve continuous batching.
    @serve.deployment(name="mdha", max_ongoing_requests=max(16, settings.max_queue))
    @serve.ingress(make_app)
    class Replica:
        pass

    return Replica.bind()  # type: ignore[attr-defined]
