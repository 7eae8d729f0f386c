"""`tunefleet status`."""

import json
import sys
import time
from typing import Annotated

from typer import Option

from tunefleet.cli.flags import AsJson, TokenFile, Verbose
from tunefleet.cli.output import complain
from tunefleet.core.errors import DeviceError
from tunefleet.core.log import printable

_WATCH_PERIOD_S = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    host: Annotated[
        str, Option("--host", metavar="HOST", envvar="TVM_TRACKER_HOST", help="The tracker's host.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        Option(
            "--port", metavar="PORT", envvar="TVM_TRACKER_PORT", min=1, max=65535, help="Its port."
        ),
    ] = 9190,
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Print it again every second.")] = False,
    token_file: TokenFile = None,
    verbose: Verbose = False,
) -> None:
    """Show a tracker's devices and queues, in place of TVM's query_rpc_tracker."""
    import asyncio

    import msgspec

    from tunefleet.cli.status_table import status_lines
    from tunefleet.net.addresses import Address, parse_address
    from tunefleet.net.status import fetch_status
    from tunefleet.net.tokens import read_token

    bare_ipv6 = host.count(":") > 1 and "[" not in host
    address = (
        Address(host, port) if bare_ipv6 else parse_address("--host", host or "127.0.0.1", port)
    )
    token = read_token(token_file)
    while True:
        try:
            found = asyncio.run(fetch_status(address, token))
        except DeviceError as error:
            if not watch:
                raise
            complain(str(error))
        else:
            if as_json:
                print(json.dumps(msgspec.to_builtins(found)), flush=True)
            else:
                print(_CLEAR_SCREEN if watch and sys.stdout.isatty() else "", end="")
                print(
                    printable("\n".join([f"Tracker address {address}", "", *status_lines(found)])),
                    flush=True,
                )
        if not watch:
            return
        time.sleep(_WATCH_PERIOD_S)
