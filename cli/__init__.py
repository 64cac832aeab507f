"""The `mdha` command. Commands import what they need when they run, so that `--help` is quick."""

import importlib
import io
import os
import signal
import sys
import traceback
from contextlib import suppress

from mdha.errors import MdhaError, ParityError, brief

_COMMANDS = "export build lower train verify compare generate score run bench serve triton inspect"


def main() -> None:
    if sys.argv[1:2] == ["serve"] and hasattr(signal, "SIGHUP"):  # It asks for a reload, and nothing is loaded yet.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a character must not end the output.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is about running the model in PyTorch.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(_run())


def _run() -> int:
    """The exit code. Python and click both end most failures with 1, which is kept for a failed parity check."""
    try:
        for command in _COMMANDS.split():  # Importing a module registers its commands.
            importlib.import_module(f"{__name__}.{command}")
        from .options import app

        try:
            app(prog_name="mdha")
        except SystemExit as ended:
            sys.stdout.flush()
            if isinstance(ended.__context__, BrokenPipeError):
                raise ended.__context__ from None
            return ended.code if isinstance(ended.code, int) and ended.code != 1 else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        with suppress(OSError, ValueError):  # Python flushes once more at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ParityError as error:
        _complain(str(error))
        return 1
    except (MdhaError, OSError) as error:
        _complain(str(error))
    except ModuleNotFoundError as error:
        _complain(f"this command needs {error.name}; install mdha with its dependencies")
    except MemoryError:
        _complain("out of memory; use a smaller model, batch or length, or a machine with more")
    except BaseException as error:  # A Rust library's panic is no Exception.
        _complain(f"unexpected {type(error).__name__}: {brief(error)}", traceback.format_exc())
    return 2


def _complain(message: str, details: str = "") -> None:
    with suppress(OSError):
        print(f"{details}error: {message}", file=sys.stderr)
