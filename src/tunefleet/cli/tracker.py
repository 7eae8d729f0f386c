"""`tunefleet tracker` and `tunefleet token`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
from tunefleet.cli.output import say


def tracker(
    host: Host = "127.0.0.1",
    port: Port = 9190,
    port_end: PortEnd = 9199,
    advertise: Annotated[
        str | None,
        Option(
            metavar="HOST[:PORT]", help="Where stock clients reach it, behind NAT or forwarding."
        ),
    ] = None,
    evict_idle: Annotated[
        str | None,
        Option(
            metavar="SECONDS",
            help="Relay stock servers, and close an idle holder that blocks others.",
        ),
    ] = None,
    web_port: Annotated[
        int | None,
        Option(metavar="PORT", min=1, max=65535, help="Serve the fleet's page and metrics here."),
    ] = None,
    allow: Allow = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
    token_file: TokenFile = None,
    silent: Silent = False,
    no_fork: NoFork = False,
    verbose: Verbose = False,
) -> None:
    """Share devices among clients, in place of TVM's rpc_tracker."""
    import gc
    import logging

    from tunefleet.cli.daemon import open_web_port, run_until_stopped
    from tunefleet.core.quantities import parse_duration
    from tunefleet.fleet.tracker.service import MAX_CONNECTIONS, TrackerService
    from tunefleet.net.addresses import Address, parse_address
    from tunefleet.net.admission import Admission
    from tunefleet.net.listener import Listener, bind
    from tunefleet.net.tasks import race
    from tunefleet.net.tokens import read_token

    secret = read_token(token_file)
    admission = Admission.from_flags(allow or (), secret is not None)
    idle_s = None if evict_idle is None else parse_duration(evict_idle, "--evict-idle")

    async def serve() -> None:
        web = open_web_port(host, web_port, admission, allow_host, allow_origin)
        listener = Listener(bind(host, port, port_end), admission, MAX_CONNECTIONS, secret)
        outside = (
            parse_address("--advertise", advertise, listener.address.port) if advertise else None
        )
        service = TrackerService(listener, admission, secret, outside, idle_s)
        log, duties = logging.getLogger("tunefleet"), []
        if web and web_port:
            from tunefleet.fleet.tracker.web import FleetPage

            page = FleetPage(service.state, service.activity, listener.address.port)
            duties.append(page.serve(web))
            log.info("The fleet's page is at http://%s/", Address(host, web_port))
            if secret and not allow:
                log.warning("A browser has no token, so the page needs --allow NETWORK")
        log.info("Listening on %s", listener.address)
        admission.announce(listener.address.host, "boards")
        await race(service.run(), *duties)

    # By default the collector walks every connection's objects so often that grants slow down.
    gc.set_threshold(10_000)
    run_until_stopped(serve, silent, verbose)


def token(
    file: Annotated[Path, Argument(metavar="FILE", show_default=False)], verbose: Verbose = False
) -> None:
    """Make a token, for a tracker and all who may use it."""
    from tunefleet.net.tokens import create_token, identity_path

    create_token(file)
    say(f"Wrote {file}. Copy it to each board and user, and pass it with --token-file.")
    say(f"Wrote {identity_path(file)}, the tracker's private key. Keep it on the tracker alone.")
