"""The command line. Results go to standard output, and everything else to standard error."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from farfield._utils.display import printable, showing_progress
from farfield.cli import (
    audit_command,
    demo,
    deploy_commands,
    monitor_commands,
    result_commands,
    run_commands,
    setup_commands,
    store_commands,
)
from farfield.errors import FarfieldError, InputError, NotComputedError

# At Python's default of 700, a short command spends a tenth of its time searching its imports for garbage.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    setup_commands.init,
    audit_command.audit,
    run_commands.plan,
    run_commands.run,
    run_commands.embed,
    result_commands.results,
    result_commands.report,
    result_commands.neighbours,
    deploy_commands.export,
    deploy_commands.score,
    monitor_commands.monitor,
    monitor_commands.explain,
    run_commands.fetch,
    run_commands.train,
    run_commands.serve,
    setup_commands.schema,
):
    app.command()(command)
app.add_typer(store_commands.app, name="store")


def _print_version(wanted: bool) -> None:
    if wanted:
        from farfield._utils.version import __version__

        print(f"farfield {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find, deploy and monitor detectors of out-of-distribution images. Start with `farfield demo`."""


def main() -> None:
    """Exit with 0 for success, 1 for failed work, 2 for bad input, and 128 plus the signal if stopped."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # skips the full garbage collection as Python exits
    received = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        with showing_progress(verbose="--verbose" in sys.argv or "-v" in sys.argv):
            app(prog_name="farfield")
    except BaseException as error:
        if received:
            print(
                "Stopped. Finished work is kept: run the same command again to resume.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(128 + received[0])  # our children end by themselves, and no thread is worth waiting for
        if (
            isinstance(error, SystemExit)
            and error.code == monitor_commands.ALARM_STATUS
            and _is_the_program()
        ):
            # The alarm counts as reported, so a kill during Python's shutdown would lose it.
            os._exit(error.code)
        if not isinstance(error, FarfieldError | OSError):
            raise
        of_a_file = (
            f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else ""
        )
        print(printable(f"Error: {of_a_file or error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | NotComputedError) else 1)


def _is_the_program() -> bool:
    """Tell whether this process was started as farfield, and is not another program that calls `main`."""
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    return script.name == "farfield" or script.parts[-2:] == ("farfield", "__main__.py")
