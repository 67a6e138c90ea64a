"""The `aios` command: its subcommands, and how a failure reaches the user."""

import gc
import io
import os
import signal
import sys
import traceback
from typing import Annotated

import typer

from aios_ray import console
from aios_ray.cli import cache, common, job_file, jobs, prepare, preprocess, runs, submit, train
from aios_ray.errors import AiosError
from aios_ray.tasks import GC_THRESHOLD

app = typer.Typer(
    name="aios",
    help="Turn raw datasets into a fine-tuned model, and tokenize only once.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (job_file, train, prepare, preprocess, submit):
    app.add_typer(commands.app)
app.add_typer(jobs.app, name="jobs")
app.add_typer(runs.app, name="runs")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"aios-ray {version('aios-ray')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    with_traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where a failure came from. Also: AIOS_TRACEBACK=1.")
    ] = False,
) -> None:
    if with_traceback:
        os.environ["AIOS_TRACEBACK"] = "1"


def _terminate(number: int, _frame: object) -> None:
    """Unwind as on Ctrl-C, so that leases are returned and an embedded Ray is stopped."""
    raise SystemExit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="aios")
    except Exception as error:
        if os.environ.get("AIOS_TRACEBACK") == "1":
            console.note(traceback.format_exc())
        elif common.log_file:
            traceback.print_exc()
        console.note(f"Error: {_message(error)}")
        sys.exit(error.exit_status if isinstance(error, AiosError) else 1)
    finally:
        gc.freeze()  # Python would search every object for cycles as it exits.


def _message(error: Exception) -> str:
    if isinstance(error, AiosError):
        return (
            f"{error}\nThe log is {common.log_file}."
            if error.names_the_log and common.log_file
            else str(error)
        )
    more = f"The log is {common.log_file}." if common.log_file else "`aios --traceback ...` shows where."
    return f"{type(error).__name__}: {error}\n{more}"
