"""Commands that run a bundle."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mdha.cli.options import (
    Backend,
    BackendName,
    BundlePath,
    Device,
    Json,
    ReportFile,
    Speculate,
    Threads,
    Tolerances,
    app,
    parse_tolerances,
)
from mdha.cli.parity import showing_parity
from mdha.cli.terminal import print_table, progress_bar, say
from mdha.errors import InputError

if TYPE_CHECKING:
    from mdha.runtime import Model


@app.command()
def verify(
    bundle: BundlePath,
    backend: Backend = "auto",
    source: Annotated[str | None, typer.Option(help="Compute the references anew from this SOURCE.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --source: your own text, image or .npz arrays.")
    ] = None,
    tolerance: Tolerances = None,
    as_json: Json = False,
    report: ReportFile = None,
    polygraphy: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write recorded cases for `polygraphy run`.")
    ] = None,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Check a bundle's graph and a back end against the source model's recorded results."""
    from mdha.export import assert_parity

    with showing_parity(as_json, report) as show, progress_bar() as progress:
        options = {"tolerances": parse_tolerances(tolerance), "threads": threads, "device": device}
        show(assert_parity(bundle, source, backend=backend, inputs=inputs, progress=progress, **options))
    if polygraphy is not None:
        from mdha.export.verification.polygraphy_cases import write_polygraphy_cases

        say(f"Repeat them with: {write_polygraphy_cases(bundle, polygraphy)}")


@app.command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[str, typer.Option(help="Text, or ids such as '1 2 3' for a model without a tokenizer.")],
    max_tokens: int = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeat it for several.")] = None,
    speculate: Speculate = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Continue a prompt, printing the new text as it is decoded."""
    from mdha.runtime import load
    from mdha.runtime.text.tokenizer import parse_ids

    with load(bundle, backend, threads=threads, device=device, speculate=speculate) as model:
        model._decoding()
        given = prompt if model._tokenizer else parse_ids(prompt)
        pieces = model.stream(
            given, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop
        )
        _say_backend(model, backend)
        for index, piece in enumerate(pieces):
            sys.stdout.write(piece if model._tokenizer else " " * bool(index) + str(piece))
            sys.stdout.flush()
    print()


@app.command()
def run(
    bundle: BundlePath,
    file: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or named arrays in an .npz file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz.")] = None,
    as_json: Json = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Run a stateless model. A classifier prints its five likeliest labels."""
    import numpy as np

    from mdha.runtime import load
    from mdha.runtime.engine.sampler import likeliest, log_sum_exp
    from mdha.runtime.inputs.arrays import read_inputs

    if output is not None and output.resolve() == file.resolve():
        raise InputError("--output would overwrite the input; choose another file")
    with load(bundle, backend, threads=threads, device=device) as model:
        results, manifest = model.run(**read_inputs(file, model._manifest)), model._manifest
        _say_backend(model, backend)
    if output is not None:
        with output.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **results)
    if as_json:
        print(json.dumps({name: array.tolist() for name, array in results.items()}))
    elif manifest.classifies:
        for index, scores in enumerate(results["scores"]):
            chances = np.exp(scores - log_sum_exp(scores))
            print(end="\n" * bool(index))
            print_table((f"{chances[i]:.4f}", manifest.config["labels"][i]) for i in likeliest(scores, 5))
    else:
        for name, array in results.items():
            print(f"{name} {array.dtype} {list(array.shape)}")
            if output is None:
                print(np.array2string(array, precision=4, threshold=200))


@app.command()
def bench(
    bundle: BundlePath,
    backend: Annotated[BackendName, typer.Option(help="auto times each one that this machine has.")] = "auto",
    context: Annotated[int, typer.Option(min=1, help="Prompt tokens, up to the bundle's limit.")] = 128,
    tokens: Annotated[int, typer.Option(min=1, help="Decode steps after the prompt.")] = 64,
    as_json: Json = False,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Time prefill and decode, or a stateless model's run."""
    from mdha.runtime.engine.timing import time_backends

    found = time_backends(bundle, backend, context, tokens, threads, device)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    for name, figures in found["backends"].items():
        print(f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:,.5g}" for key, value in figures.items()))
    for name, reason in found["unavailable"].items():
        say(f"{name}: not timed ({reason})")


@app.command()
def serve(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Each is named after its folder.")],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    backend: Backend = "auto",
    max_body_mib: Annotated[float, typer.Option(help="The largest request body.")] = 8,
    max_queue: Annotated[int, typer.Option(help="Requests that may wait, per model.")] = 128,
    request_timeout: Annotated[float, typer.Option(help="Seconds that one request may take.")] = 300,
    state_mib: Annotated[
        float | None, typer.Option(help="State memory per model. [default: --max-batch sequences]")
    ] = None,
    prefix_cache_mib: Annotated[
        int | None, typer.Option(help="Per model; 0 turns it off. [default: 8 sequences, up to 1024]")
    ] = None,
    speculate: Speculate = False,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Serve bundles over the OpenAI API and the Open Inference Protocol. MDHA_API_KEY sets a key."""
    from mdha.runtime.server import app as server
    from mdha.runtime.server.settings import settings_from

    options = {
        "bundles": bundles,
        "backend": backend,
        "threads": threads,
        "device": device,
        "speculate": speculate,
    }
    limits = {"max_body_mib": max_body_mib, "max_queue": max_queue, "request_timeout": request_timeout}
    memory = {"state_mib": state_mib, "prefix_cache_mib": prefix_cache_mib}
    server.serve(settings_from({**options, **limits, **memory}), host, port)


def _say_backend(model: "Model", asked: str) -> None:
    """After the input was accepted, so that a refusal is one line."""
    if asked == "auto":
        say(f"auto chose the {model.backend} back end ({model.backend_reason})")
