"""The interface between a `Board` and whatever serves its RPC sessions.

`workers.py` implements it with forked processes, and `fleet/attached` with attached devices.
"""

import asyncio
from typing import Protocol

from tunefleet.net.protocol.rpc import Generation
from tunefleet.net.stream import Stream


class Worker(Protocol):
    """The server's end of one RPC session, which speaks TVM's RPC protocol on `stream`."""

    @property
    def stream(self) -> Stream: ...

    @property
    def generation(self) -> Generation | None:
        """Its protocol's generation. If None, the session can only copy bytes, not whole calls."""

    @property
    def status(self) -> asyncio.Future[int | None]:
        """Resolves when the worker has ended, to zero if it ended cleanly."""

    async def ending(self) -> str:
        """Describes how it ended. Call it only once its stream has closed or `status` is set."""

    async def dispose(self) -> str:
        """Stops the worker, frees what it holds, and returns the end of its output."""


class WorkerFactory(Protocol):
    """Provides a fresh worker for each RPC session."""

    async def take(self) -> Worker: ...
