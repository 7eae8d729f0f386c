"""The `tunefleet` command, and its exit statuses."""

import sys

import typer

from tunefleet.cli import doctor, keep, run, serve, status, tracker, tune
from tunefleet.cli.output import INTERRUPTED, complain, exit_status
from tunefleet.errors import TunefleetError

app = typer.Typer(
    help="Turns an ONNX model into the fastest verified code for a device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    tune.tune,
    run.run,
    doctor.doctor,
    tracker.tracker,
    serve.serve,
    keep.lend,
    keep.watch,
    status.status,
    tracker.token,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tunefleet")
    except TunefleetError as error:
        complain(f"tunefleet: {error}")
        sys.exit(exit_status(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
