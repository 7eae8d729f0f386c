"""`tunefleet proxy`."""

from typing import Annotated

from typer import Option

from tunefleet.cli.flags import (
    Allow,
    AllowHost,
    AllowOrigin,
    Host,
    NoFork,
    Port,
    PortEnd,
    Silent,
    TokenFile,
    Verbose,
)
from tunefleet.core.errors import InputError

_MAX_CONNECTIONS = 4000


def proxy(
    host: Host = "127.0.0.1",
    port: Port = 9090,
    port_end: PortEnd = 9199,
    web_port: Annotated[
        int, Option(metavar="PORT", min=0, max=65535, help="For WebSockets at /ws; 0 for none.")
    ] = 8888,
    tracker: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Offer the servers there.")
    ] = None,
    allow: Allow = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
    token_file: TokenFile = None,
    example_rpc: Annotated[str, Option(hidden=True)] = "",
    silent: Silent = False,
    no_fork: NoFork = False,
    verbose: Verbose = False,
) -> None:
    """Let clients reach servers that can only dial out, in place of TVM's rpc_proxy."""
    import logging

    from tunefleet.cli.daemon import open_web_port, run_until_stopped
    from tunefleet.fleet.proxy.pairing import Proxy
    from tunefleet.net.addresses import TRACKER_PORT, Address, parse_address
    from tunefleet.net.admission import Admission
    from tunefleet.net.listener import Listener, bind
    from tunefleet.net.tasks import race
    from tunefleet.net.tokens import read_token

    if example_rpc:
        raise InputError(
            "--example-rpc needs TVM's source tree, which tunefleet lacks",
            "Serve TVM's page with any web server, and give its address to --allow-origin",
        )
    if token_file and not (tracker and allow):
        raise InputError(
            "--token-file is for --tracker, and needs --allow: peers here have no token"
        )
    token, log = read_token(token_file), logging.getLogger("tunefleet")
    address = parse_address("--tracker", tracker, TRACKER_PORT) if tracker else None
    admission = Admission.from_flags(allow or (), token is not None)

    async def serve() -> None:
        web = open_web_port(host, web_port, admission, allow_host, allow_origin)
        listener = Listener(bind(host, port, port_end), admission, _MAX_CONNECTIONS)
        pairing = Proxy(listener.address.port, address, token)
        duties = []
        if web:
            from tunefleet.fleet.proxy.websockets import serve_websockets

            duties.append(serve_websockets(web, pairing))
            log.info("WebSockets at ws://%s/ws", Address(host, web_port))
        log.info("Listening on %s", listener.address)
        admission.announce(listener.address.host, "phones and browsers")
        await race(listener.serve(pairing.handle_connection), *duties)

    run_until_stopped(serve, silent, verbose)
