"""Carries one RPC session between a client and a server, through the tracker or the proxy."""

from collections.abc import Callable
from contextlib import suppress

from tunefleet.core.errors import DeviceError
from tunefleet.net.protocol import rpc
from tunefleet.net.stream import Stream
from tunefleet.net.tasks import race


class Relay:
    """Copies bytes both ways between a client and a server until the session ends.

    `set_idle` is called with True when the server has sent a complete reply, which means that no
    call is in progress, and with False on any other traffic.
    """

    def __init__(self, client: Stream, server: Stream, set_idle: Callable[[bool], None]) -> None:
        self._client, self._server = client, server
        self._set_idle = set_idle
        self._replies = rpc.ReplyFollower()

    async def run(self) -> None:
        with suppress(DeviceError):
            await race(self._to_server(), self._to_client())

    def explain(self, message: str) -> None:
        """Sends the client an RPC exception that says why the session ends.

        Nothing is sent in the middle of a reply, which it would corrupt, or before the server's TVM
        generation is known.
        """
        if self._replies.is_between_packets and self._replies.generation is not None:
            self._client.post(rpc.exception(message, self._replies.generation))

    async def _to_server(self) -> None:
        while True:
            data = await self._client.receive_some()
            self._set_idle(False)
            with suppress(DeviceError):  # the server's final reply may still be on its way
                await self._server.send(data)

    async def _to_client(self) -> None:
        while True:
            data = await self._server.receive_some()
            self._replies.feed(data)
            self._set_idle(False)
            await self._client.send(data)
            self._set_idle(self._replies.is_between_packets)
