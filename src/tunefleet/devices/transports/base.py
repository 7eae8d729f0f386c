"""What a way of reaching devices has to offer."""

from typing import Protocol

MAX_REPLY_BYTES = 2 << 30


class Link(Protocol):
    """Carries the runner's messages, one exchange at a time. Faults raise `DeviceError`."""

    name: str
    architecture: str

    async def exchange(self, request: bytes) -> bytes: ...

    async def close(self) -> None: ...


class Transport(Protocol):
    async def count(self) -> int:
        """How many devices are behind it now. Raises if there are none."""

    async def connect(self) -> Link:
        """Waits for one of them, and starts the runner there."""
