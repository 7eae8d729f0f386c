"""A byte stream to a device, on which nothing waits forever and every fault is a `DeviceError`."""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any, TypeVar

from tunefleet.devices.urls import format_address
from tunefleet.errors import DeviceError
from tunefleet.wire.binary import Cursor

SILENCE_LIMIT_S = 15.0
_PIECE_BYTES = 1 << 18
_T = TypeVar("_T")


class Stream:
    """The limit is on silence, so a slow network that keeps moving never trips it."""

    def __init__(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.name = name
        self.silence_limit_s: float | None = SILENCE_LIMIT_S
        self._reader, self._writer = reader, writer

    @classmethod
    async def dial(cls, what: str, host: str, port: int) -> "Stream":
        name = f"{what} at {format_address(host, port)}"
        try:
            ends = await asyncio.wait_for(asyncio.open_connection(host, port), SILENCE_LIMIT_S)
        except (OSError, OverflowError, ValueError, asyncio.TimeoutError) as error:
            raise DeviceError(
                f"cannot connect to {name}: {_describe(error)}. "
                "Check that it is running and that this machine can reach it"
            ) from None
        return cls(name, *ends)

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            self._writer.write(data[start : start + _PIECE_BYTES])
            await self._guard(self._writer.drain())

    async def receive(self, size: int) -> bytes:
        pieces = [
            await self._guard(self._reader.readexactly(min(_PIECE_BYTES, size - start)))
            for start in range(0, size, _PIECE_BYTES)
        ]
        return b"".join(pieces)

    async def receive_number(self, layout: str) -> Any:
        return Cursor(await self.receive(8 if layout == "Q" else 4)).number(layout)

    async def receive_sized(self, layout: str, limit: int) -> bytes:
        size = await self.receive_number(layout)
        if not 0 <= size <= limit:
            raise DeviceError(f"{self.name} sent a message of {size} bytes; the limit is {limit}")
        return await self.receive(size)

    def close(self) -> None:
        self._writer.close()

    async def _guard(self, operation: Awaitable[_T]) -> _T:
        try:
            return await asyncio.wait_for(operation, self.silence_limit_s)
        except (OSError, EOFError, asyncio.TimeoutError) as error:
            raise DeviceError(f"lost {self.name}: {_describe(error)}") from None


def _describe(error: BaseException) -> str:
    if isinstance(error, EOFError):
        return "it closed the connection"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or f"no answer for {SILENCE_LIMIT_S:g} s"
