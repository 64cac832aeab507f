"""The `mdha` command. Commands import what they need when they run, so that `--help` is quick."""

import importlib
import io
import os
import sys

from mdha.errors import MdhaError, ParityError

_COMMANDS = ("export", "build", "train", "verify", "generate", "run", "bench", "serve", "inspect")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a character must not end the output.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for command in _COMMANDS:  # Importing a module registers its commands.
        importlib.import_module(f"{__name__}.{command}")
    from .options import app

    try:
        app(prog_name="mdha")
    except MdhaError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ParityError) else 2)
    except ModuleNotFoundError as error:
        print(f"error: this command needs {error.name}; install mdha with its dependencies", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
