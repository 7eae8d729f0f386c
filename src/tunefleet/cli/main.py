"""The `tunefleet` command, and its exit statuses."""

import sys

import typer

from tunefleet.cli import run, serve, status, tracker, tune
from tunefleet.cli.output import INTERRUPTED, complain
from tunefleet.errors import InputError, TunefleetError

app = typer.Typer(
    help="Turns an ONNX model into the fastest verified code for a device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (tune.tune, run.run, tracker.tracker, serve.serve, status.status, tracker.token):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tunefleet")
    except TunefleetError as error:
        complain(f"tunefleet: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
