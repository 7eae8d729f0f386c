"""`tunefleet serve`: a board, its own port, and its registration."""

import logging
import socket
from collections.abc import Awaitable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from tunefleet.net.addresses import Address, plain_ip
from tunefleet.net.admission import Admission
from tunefleet.net.listener import Listener, Visitor, bind
from tunefleet.net.tasks import race
from tunefleet.net.tokens import Token
from tunefleet.server.board import Board, Guest
from tunefleet.server.registration import Identity, Registration, keep_trying, serve_through_proxy
from tunefleet.server.workers import WorkerSettings, WorkerSupply
from tunefleet.wire import rpc
from tunefleet.wire.binary import ProtocolError, pack

MAX_CONNECTIONS = 800

log = logging.getLogger("tunefleet")


@dataclass(frozen=True)
class ServerSettings:
    address: Address  # the proxy's, with `through_proxy`
    port_end: int
    through_proxy: bool
    key: str
    tracker: Address | None
    custom_address: str | None
    token: Token | None
    admission: Admission
    shares: bool
    workers: WorkerSettings


async def serve(settings: ServerSettings) -> None:
    with closing(WorkerSupply(settings.workers)) as supply:
        log.info("Workers run TVM %s", await supply.start())
        board = Board(settings.key, supply, settings.shares)
        if settings.through_proxy:
            log.info("Serving through the proxy at %s", settings.address)
            return await keep_trying(partial(serve_through_proxy, board, settings.address))

        listener = Listener(
            bind(*settings.address, settings.port_end), settings.admission, MAX_CONNECTIONS
        )
        host, port = listener.address
        log.info("Listening on %s", listener.address)
        settings.admission.announce(host, "clients that dial this server")
        duties: list[Awaitable[None]] = []
        registration = None
        if settings.tracker:
            name = str(Address(settings.custom_address or socket.gethostname(), port))
            identity = Identity(name, port, settings.custom_address, plain_ip(host).is_loopback)
            registration = Registration(board, identity, settings.tracker, settings.token)
            duties.append(keep_trying(registration.attempt))
        return await race(listener.serve(partial(_attend, board, registration)), *duties)


async def _attend(board: Board, registration: Registration | None, visitor: Visitor) -> None:
    stream = visitor.stream
    if (greeting := await visitor.read_greeting()) is None:
        raise ProtocolError("it takes this server for a tracker")
    known = greeting.key == board.key or (registration and registration.use_matchkey(greeting.key))
    if greeting.role != "client" or not known:
        stream.post(pack("i", rpc.WRONG_KEY))
        raise ProtocolError("it asked for another key")
    await board.host(Guest(stream, visitor.host, greeting))
    await stream.linger()
