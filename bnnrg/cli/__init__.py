"""The ``bnnrg`` command. Argument parsing does not import JAX; each command imports what it needs."""

import atexit
import gc
import sys
import warnings
from typing import NoReturn

import typer

from bnnrg.cli import fractions, survey  # noqa: F401
from bnnrg.cli.commands import app
from bnnrg.cli.compilation_cache import enable_compilation_cache
from bnnrg.errors import BnnrgError

INTERRUPT_EXIT_STATUS = 130
"""The status that Typer returns after SIGINT."""
GC_THRESHOLD = 200_000


def main() -> None:
    """Run the ``bnnrg`` command with the arguments in ``sys.argv``."""
    # Imports and tracing allocate many objects that stay alive, so collections mostly cost time.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    enable_compilation_cache()
    run_application(app)


def run_application(application: typer.Typer) -> NoReturn:
    """Run ``application`` and exit. An error that the user can correct is printed without a traceback."""
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        exit_status = application(standalone_mode=False)
    except (BnnrgError, OSError) as error:
        _exit_with_error(str(error), 1)
    except MemoryError:
        _exit_with_error("out of memory; reduce --workers, or split the catalogue", 1)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), 2)
    if exit_status == INTERRUPT_EXIT_STATUS:
        _exit_with_error("interrupted; the same command resumes", exit_status)
    sys.exit(exit_status)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(exit_status)
