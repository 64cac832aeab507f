"""`mdha serve`: the HTTP server."""

from typing import Annotated, Any

import typer

from .serving_options import checked_settings, serving_command


@serving_command
def serve(
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    max_body_mib: Annotated[float, typer.Option(help="The largest request body.")] = 8,
    shutdown_delay: Annotated[
        float, typer.Option(help="Seconds from SIGTERM, when /ready begins to fail, until the port closes.")
    ] = 0,
    public_metrics: Annotated[bool, typer.Option("--public-metrics", help="/metrics needs no API key.")] = False,
    **shared: Any,
) -> None:
    """Serve bundles over the OpenAI API and the Open Inference Protocol.

    MDHA_API_KEY sets a key. SIGHUP loads the bundles again.
    """
    from mdha.runtime.server import app as server

    own = {"max_body_mib": max_body_mib, "shutdown_delay": shutdown_delay, "public_metrics": public_metrics}
    server.serve(checked_settings(**own, **shared), host, port)
