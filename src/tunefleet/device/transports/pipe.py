"""The link to a runner that is reached through a child process's standard input and output."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunefleet.core.binary import span
from tunefleet.core.errors import DeviceError
from tunefleet.core.platforms import Platform
from tunefleet.device.transports.base import MAX_REPLY_BYTES, Link
from tunefleet.net.programs import Child

_CLOSE_ON_EXEC = 1


@dataclass
class PipeLink(Link):
    """Exchanges size-prefixed messages with `child`: the runner itself, ssh, adb or qemu."""

    name: str
    platform: Platform
    child: Child
    is_emulated: bool = False

    async def exchange(self, request: bytes) -> bytes:
        try:
            await self.child.stream.send(span(request))
            return await self.child.stream.receive_sized("Q", MAX_REPLY_BYTES)
        except DeviceError as error:
            said = self.child.stderr_tail().rpartition("\n")[2]
            raise DeviceError(f"{error.cause} ({said})" if said else error.cause) from None

    async def close(self) -> None:
        await self.child.close()


@contextmanager
def file_in_memory(content: bytes) -> Iterator[tuple[str, int]]:
    """Puts `content` in a memfd. Yields its path, and the descriptor that a child must inherit."""
    # Conda's Pythons are built without os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tunefleet-runner", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}", file.fileno()
