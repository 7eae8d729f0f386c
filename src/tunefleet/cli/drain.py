"""`tunefleet drain` and `tunefleet undrain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunefleet.cli.flags import TokenFile, Verbose
from tunefleet.cli.output import say

Name = Annotated[str, Argument(metavar="DEVICE", help="As `tunefleet status` names it.")]
Tracker = Annotated[str, Option(metavar="HOST:PORT", help="The tracker that it is on.")]


def drain(
    device: Name,
    tracker: Tracker = "127.0.0.1",
    wait: Annotated[bool, Option("--wait", help="Return only once nobody holds it.")] = False,
    now: Annotated[bool, Option("--now", help="End its relayed RPC sessions too.")] = False,
    token_file: TokenFile = None,
    verbose: Verbose = False,
) -> None:
    """Grant a device to nobody new, for maintenance. Whoever holds it may finish."""
    _change(device, tracker, token_file, drained=True, evicts=now, waits=wait)


def undrain(
    device: Name,
    tracker: Tracker = "127.0.0.1",
    token_file: TokenFile = None,
    verbose: Verbose = False,
) -> None:
    """Put a drained device back to work."""
    _change(device, tracker, token_file, drained=False, evicts=False, waits=False)


def _change(
    name: str, tracker: str, token_file: Path | None, drained: bool, evicts: bool, waits: bool
) -> None:
    import asyncio

    from tunefleet.net.addresses import TRACKER_PORT, parse_address
    from tunefleet.net.draining import change_drain
    from tunefleet.net.protocol.fleet import Drain
    from tunefleet.net.tokens import read_token

    address, token = parse_address("--tracker", tracker, TRACKER_PORT), read_token(token_file)
    asyncio.run(change_drain(address, token, Drain(name.strip(), drained, evicts), waits, say))
