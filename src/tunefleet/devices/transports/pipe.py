"""The runner at the other end of a program's standard streams."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunefleet.devices.transports.base import MAX_REPLY_BYTES, Link
from tunefleet.errors import DeviceError
from tunefleet.net.programs import Child
from tunefleet.platforms import Platform
from tunefleet.wire.binary import span


@dataclass
class PipeLink(Link):
    name: str
    platform: Platform
    child: Child
    is_emulated: bool = False

    async def exchange(self, request: bytes) -> bytes:
        try:
            await self.child.stream.send(span(request))
            return await self.child.stream.receive_sized("Q", MAX_REPLY_BYTES)
        except DeviceError as error:
            said = self.child.last_words().rpartition("\n")[2]
            raise DeviceError(f"{error.cause} ({said})" if said else error.cause) from None

    async def close(self) -> None:
        await self.child.close()


@contextmanager
def file_in_memory(content: bytes) -> Iterator[tuple[str, int]]:
    """Its path, for a child that is given its descriptor."""
    with os.fdopen(os.memfd_create("tunefleet-runner"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}", file.fileno()
