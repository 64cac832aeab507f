"""`mdha compare`: two bundles side by side."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Backend, Device, Json, Threads, app
from .progress import progress_bar
from .terminal import print_table, printable, strict_json


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="The bundle to measure against.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another release or precision of that model.")],
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your text, image or .npz. [default: A's recorded inputs]")
    ] = None,
    as_json: Json = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Compare two bundles: KL, top-1 agreement, perplexity on your text, size and speed."""
    from mdha.export.verification.two_bundles import compare_bundles

    with progress_bar() as progress:
        found = compare_bundles([first, second], inputs, backend, threads, device, progress)
    if as_json:
        print(strict_json(found, indent=1))
        return
    a, b = found["a"], found["b"]
    print_table([("", "A", "B", "B / A"), *(_row(name, a[name], b[name]) for name in a)])
    print()
    if found["positions"]:
        print("KL of B from A: {kl:.3g} nats over {positions:,} positions, worst {worst_kl:.3g}".format(**found))
        print(f"top-1 agreement: {found['top1_agreement']:.2%}")
    for name, error in found.get("output_error", {}).items():
        print(f"worst error of {printable(name)}: {float('inf') if error is None else error:.3g} of its largest value")


def _row(name: str, *values: Any) -> tuple[str, ...]:
    if all(type(x) in (int, float) for x in values):
        digits = 2 * (name == "perplexity")  # Two releases may differ by a fraction of a percent.
        ratio = f"{values[1] / values[0]:.{2 + digits}f}" if values[0] else ""
        cells = [*(f"{x:,.{digits}f}" if x >= 100 else f"{x:.{3 + digits}g}" for x in values), ratio]
    else:
        cells = [*({None: "none", True: "yes", False: "no"}.get(x, x) for x in values), ""]
    return name.replace("_", " "), *cells
