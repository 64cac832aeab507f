"""The command group, and the arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from mdha import __version__
from mdha.errors import InputError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except SystemExit as ended:  # A user's module or a library: its code says nothing of the command's success.
            raise InputError(
                f"the command did not finish, as code that it ran called sys.exit({ended.code!r})"
            ) from None


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder written by `mdha export`.")]
BackendName = Literal["auto", "cpu", "cuda", "tensorrt"]
Backend = Annotated[BackendName, typer.Option(help="Where to run.")]
Device = Annotated[int, typer.Option(min=0, help="The GPU's index.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. [default: one per core]")]
Heads = Annotated[int | None, typer.Option(min=1, help="For a labml-nn file whose shapes do not tell.")]
Speculate = Annotated[
    bool, typer.Option("--speculate", help="Guess tokens from the context. The output stays the same.")
]
KVType = Annotated[
    Literal["fp16", "fp32"] | None,
    typer.Option(help="The KV cache's type. [default: fp16 for int8 and int4 on mdha's kernels, else the bundle's]"),
]
Format = Annotated[
    Literal["text", "jsonl", "csv", "plain-tsv", "fasta"] | None,
    typer.Option(help="Of a file of sequences. [default: by its suffix]"),
]
Column = Annotated[str | None, typer.Option(help="The CSV column or JSON field that holds the sequences.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run a transformers model's custom code.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Tolerances = Annotated[
    list[str] | None,
    typer.Option("--tolerance", metavar="NAME=VALUE", help="Override a tolerance, such as kl=0.05."),
]
ReportFile = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write the result as one page.")]


def parse_tolerances(given: list[str] | None) -> dict[str, float]:
    try:
        return {name.strip(): float(value) for name, value in (text.split("=") for text in given or ())}
    except ValueError:
        raise InputError("--tolerance takes NAME=VALUE, such as kl=0.05") from None


def _version(asked: bool) -> None:
    if asked:
        print(f"mdha {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Export, verify, build and serve models with Multi-DConv-Head Attention.

    Exit codes: 0 done, 1 a parity check failed, 2 bad input or a missing requirement.
    """
