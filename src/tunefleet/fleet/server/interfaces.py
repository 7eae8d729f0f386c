"""What a board needs of whatever serves its RPC sessions."""

import asyncio
from typing import Protocol

from tunefleet.net.protocol.rpc import Generation
from tunefleet.net.stream import Stream


class Worker(Protocol):
    """Serves one RPC session."""

    @property
    def stream(self) -> Stream: ...

    @property
    def generation(self) -> Generation | None:
        """None if it is not known, so that its bytes can only be passed on."""

    @property
    def status(self) -> asyncio.Future[int | None]:
        """Set when it has ended: zero if all was well."""

    async def ending(self) -> str:
        """How it died, for one that has closed its stream or is known to be dead."""

    async def dispose(self) -> str:
        """Returns the end of its output."""


class WorkerFactory(Protocol):
    async def take(self) -> Worker: ...
