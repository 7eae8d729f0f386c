"""`tunefleet serve`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tunefleet.cli.flags import (
    Allow,
    Host,
    NoFork,
    Port,
    PortEnd,
    Setup,
    Silent,
    TokenFile,
    Verbose,
)
from tunefleet.core.errors import InputError


def serve(
    host: Host = "127.0.0.1",
    port: Port = 9090,
    port_end: PortEnd = 9199,
    tracker: Annotated[str | None, Option(metavar="HOST:PORT", help="Register here.")] = None,
    key: Annotated[
        str, Option("--key", metavar="KEY", help="The kind of device that this is.")
    ] = "",
    custom_addr: Annotated[
        str | None, Option(metavar="HOST", help="The address to give the tracker for this server.")
    ] = None,
    load_library: Annotated[
        str, Option(metavar="A:B", help="Libraries to load for each RPC session.")
    ] = "",
    through_proxy: Annotated[
        bool, Option("--through-proxy", help="--host and --port name a proxy to dial.")
    ] = False,
    python: Annotated[
        str | None, Option(metavar="PATH", help="The Python (3.6 or newer) whose TVM workers use.")
    ] = None,
    work_dir: Annotated[Path | None, Option(metavar="DIR", help="Where uploads go.")] = None,
    setup: Setup = None,
    exclusive: Annotated[
        bool, Option("--exclusive", help="Never lend the device while its holder is idle.")
    ] = False,
    share_idle: Annotated[
        bool, Option("--share-idle", help="Lend it even with --load-library.")
    ] = False,
    allow: Allow = None,
    token_file: TokenFile = None,
    silent: Silent = False,
    no_fork: NoFork = False,
    verbose: Verbose = False,
) -> None:
    """Offer this machine as a device, in place of TVM's rpc_server."""
    from tunefleet.cli.daemon import run_until_stopped
    from tunefleet.fleet.server import service
    from tunefleet.fleet.server.workers import WorkerSettings
    from tunefleet.net.addresses import TRACKER_PORT, Address, parse_address
    from tunefleet.net.admission import Admission
    from tunefleet.net.protocol.tracker import MAX_KEY_LENGTH, is_usable_key
    from tunefleet.net.tokens import read_token

    if not is_usable_key(key):
        raise InputError(f"--key must be one word of at most {MAX_KEY_LENGTH} characters")
    if exclusive and share_idle:
        raise InputError("--exclusive and --share-idle contradict each other: keep one")
    if through_proxy and (tracker or token_file):
        raise InputError("--through-proxy takes no --tracker or --token-file: the proxy registers")
    libraries = tuple(
        Path(name).expanduser().absolute() for name in load_library.split(":") if name
    )
    if missing := [library for library in libraries if not library.is_file()]:
        raise InputError(f"--load-library: {missing[0]} does not exist")

    token = read_token(token_file)
    folder = work_dir and work_dir.expanduser().absolute()
    network = service.NetworkSettings(
        address=Address(host, port),
        port_end=port_end,
        tracker=parse_address("--tracker", tracker, TRACKER_PORT) if tracker else None,
        custom_address=custom_addr,
        token=token,
        admission=Admission.from_flags(allow or (), token is not None),
    )
    settings = service.ServerSettings(
        network=network,
        through_proxy=through_proxy,
        key=key,
        setup=setup,
        # A library may keep state in the hardware, which a borrower would upset.
        shares=share_idle or not (exclusive or libraries),
        workers=WorkerSettings(python or sys.executable, libraries, folder),
    )
    run_until_stopped(lambda: service.serve(settings), silent, verbose)
