"""The options that `mdha serve` and `mdha triton` share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import Backend, Device, KVType, Speculate, Threads, app

if TYPE_CHECKING:
    from mdha.runtime.server.settings import Settings


def _shared(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="[NAME=]BUNDLE...", help="Without a NAME, it has its folder's.")
    ],
    backend: Backend = "auto",
    max_queue: Annotated[int, typer.Option(help="Requests that may wait, per model.")] = 128,
    request_timeout: Annotated[float, typer.Option(help="Seconds that one request may take.")] = 300,
    state_mib: Annotated[
        float | None, typer.Option(help="State memory per model. [default: --max-batch sequences]")
    ] = None,
    prefix_cache_mib: Annotated[
        int | None, typer.Option(help="Per model; 0 turns it off. [default: 8 sequences, up to 1024]")
    ] = None,
    speculate: Speculate = False,
    kv_dtype: KVType = None,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Only its signature is used."""


def serving_command(command: Callable[..., None]) -> Callable[..., None]:
    """Registers a command whose last parameter, `**shared`, stands for these options."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [x.replace(kind=x.KEYWORD_ONLY) for x in (*own, *inspect.signature(_shared).parameters.values())]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return app.command()(command)


def checked_settings(**options: Any) -> "Settings":
    """An option must apply to at least one of the bundles."""
    from mdha.runtime.bundle.files import open_bundle
    from mdha.runtime.loading import refuse_idle_options
    from mdha.runtime.server.registry import by_name
    from mdha.runtime.server.settings import settings_from

    settings = settings_from(options)
    for_state = {"--state-mib": settings.state_mib, "--speculate": settings.speculate, "--kv-dtype": settings.kv_dtype}
    if any(for_state.values()) or settings.prefix_cache_mib:
        manifests = [open_bundle(path).manifest for path in by_name(settings.bundles).values()]
        refuse_idle_options(manifests, for_state, {"--prefix-cache-mib": settings.prefix_cache_mib})
    return settings
