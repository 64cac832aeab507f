"""`mdha verify`: the parity gate, again."""

from pathlib import Path
from typing import Annotated

import typer

from .junit import writing_junit
from .options import (
    Backend,
    BundlePath,
    Device,
    Json,
    ReportFile,
    Threads,
    Tolerances,
    TrustRemoteCode,
    app,
    parse_tolerances,
)
from .parity_report import showing_parity
from .progress import progress_bar
from .terminal import say


@app.command()
def verify(
    bundle: BundlePath,
    backend: Backend = "auto",
    source: Annotated[str | None, typer.Option(help="Compute the references anew from this SOURCE.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --source: your own text, image or .npz arrays.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE[:KEY]", help="With --source: its training checkpoint.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    tolerance: Tolerances = None,
    as_json: Json = False,
    report: ReportFile = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML, pass or fail.")] = None,
    polygraphy: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write recorded cases for `polygraphy run`.")
    ] = None,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Check a bundle's graph and a back end against the source model's recorded results."""
    from mdha.export import assert_parity
    from mdha.export.verification.polygraphy_cases import check_polygraphy, write_polygraphy_cases

    with writing_junit(junit, bundle) as keep, showing_parity(as_json, report) as show, progress_bar() as progress:
        if polygraphy is not None:
            check_polygraphy(bundle, polygraphy)
        found = assert_parity(
            bundle,
            source,
            backend=backend,
            inputs=inputs,
            weights=weights,
            trust_remote_code=trust_remote_code,
            tolerances=parse_tolerances(tolerance),
            threads=threads,
            device=device,
            progress=progress,
        )
        keep(found)
        show(found)
    if polygraphy is not None:
        say(f"Repeat them with: {write_polygraphy_cases(bundle, polygraphy)}")
