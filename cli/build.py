"""`mdha build`: a bundle to a TensorRT engine."""

import re
from typing import Annotated, Literal

import typer

from .options import BundlePath, Device, app
from .progress import progress_bar
from .terminal import say


@app.command()
def build(
    bundle: BundlePath,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="For TensorRT-RTX: sm89, or a card such as L4. Repeat it for several."),
    ] = None,
    plugin: Annotated[bool, typer.Option("--plugin", help="Use the fused convolution plugin.")] = False,
    workspace_mib: Annotated[int | None, typer.Option(min=1, max=2**24, help="The workspace limit.")] = None,
    version_compatible: Annotated[
        bool, typer.Option("--version-compatible", help="Let later releases of this major version run it.")
    ] = False,
    hardware_compatibility: Annotated[
        Literal["none", "same_compute_capability", "ampere_plus"], typer.Option(help="Let other GPUs run it.")
    ] = "none",
    device: Device = 0,
) -> None:
    """Build a TensorRT engine into a bundle."""
    from mdha import export as pipeline

    with progress_bar() as progress:
        built = pipeline.build(
            bundle,
            archs=[part for text in arch or () for part in re.split("[,;]", text) if part.strip() or not text],
            plugin=plugin,
            workspace_bytes=workspace_mib and workspace_mib * 2**20,
            version_compatible=version_compatible,
            hardware_compatibility=hardware_compatibility,
            device=device,
            progress=progress,
        )
    for note in built.notes:
        say(note)
    for path in built.paths:
        print(f"{'Up to date, reused' if built.reused else 'Built'}: {path} ({path.stat().st_size / 1e6:.1f} MB)")
