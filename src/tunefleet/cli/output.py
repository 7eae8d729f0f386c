"""Prints for the commands. Results go to standard output, and all else to standard error."""

import json
import os
import sys
from typing import TextIO

from tunefleet.core.errors import InputError, TunefleetError
from tunefleet.core.log import printable

INTERRUPTED = 130


def exit_status(error: TunefleetError) -> int:
    return 2 if isinstance(error, InputError) else 1


def say(text: str) -> None:
    _write(sys.stdout, text)


def say_json(value: object) -> None:
    import msgspec

    say(json.dumps(msgspec.to_builtins(value)))


def complain(text: str) -> None:
    _write(sys.stderr, text)


def _write(stream: TextIO, text: str) -> None:
    try:
        print(printable(text), file=stream, flush=True)
    except OSError:
        # The terminal has gone, and Python's last flush would change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
