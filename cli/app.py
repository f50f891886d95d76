"""The `devplace` program: finds the command, runs it, and turns errors into messages and exit statuses."""

import logging
import os
import signal
import sys
import warnings
from functools import cache, partial
from importlib import import_module
from typing import Annotated

import typer

import devplace
from devplace.errors import WORDING, DevplaceError, UsageError

from .console import discard, fail, open_closed_streams, warn, write_progress
from .flags import Command, with_flags

# Each is a module with a `command`: a function, or a Typer for a group.
COMMANDS = ("convert", "place", "edit", "diff", "train", "merge", "run", "inspect", "ops", "devices", "cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"devplace {devplace.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Read, edit, place, convert, run and train Caffe2 nets and ONNX models, with no Caffe2 installed."""


def build_app(first_argument: str = "") -> typer.Typer:
    """The program. If `first_argument` names a command, only that one is imported."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        command = import_module(f".{name}", __package__).command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=Command)(command)
    return app


def _in_terms_of_flags(message: object, arguments: list[str]) -> str:
    return with_flags(str(message), _flags_of(arguments[0]))


@cache
def _flags_of(name: str) -> list[str]:
    command = getattr(typer.main.get_command(build_app(name)), "commands", {}).get(name)
    return [flag for option in getattr(command, "params", ()) for flag in option.opts]


def _flush() -> None:
    """At exit, Python would report a failure with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        discard(sys.stdout)
        raise
    finally:
        write_progress("")


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 for a failure or with 2 for a wrong call."""
    if arguments is None:
        arguments = sys.argv[1:]
        open_closed_streams()
        # ONNX Runtime does the arithmetic. NumPy's threads would only spin while this process, or its ranks, start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if "DEVPLACE_JOB_FOLDER" in os.environ:
            # Until a rank can stop in order, Ctrl-C kills it as SIGTERM does. While MPI starts, an exception may hang.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        # It logs what it finds wrong with a model, with tracebacks, before our own message says so.
        logging.getLogger("onnx_ir").addHandler(logging.NullHandler())
    worded = partial(_in_terms_of_flags, arguments=arguments)
    earlier = WORDING.set(worded)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(worded(message))
            try:
                build_app(*arguments[:1])(arguments, prog_name="devplace", obj=arguments)
            finally:
                _flush()
    except DevplaceError as error:
        if os.environ.get("DEVPLACE_TRACEBACK"):
            raise
        fail(worded(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        sys.exit(1)  # The reader has seen enough, as with `| head`.
    except OSError as error:
        from devplace.files import remedy_for

        fail(f"cannot use {error.filename or 'a file or pipe'}: {error.strerror or error}. {remedy_for(error)}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except MemoryError:
        fail("out of memory. Use a smaller input or batch, or a larger machine.")
        sys.exit(1)
    finally:
        WORDING.reset(earlier)
