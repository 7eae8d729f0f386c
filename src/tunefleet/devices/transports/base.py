"""What a way of reaching devices has to offer."""

from typing import Protocol

from tunefleet.trail import Trail

MAX_REPLY_BYTES = 2 << 30


class Link(Protocol):
    """Carries the runner's messages, one exchange at a time. Faults raise `DeviceError`."""

    name: str
    architecture: str

    async def exchange(self, request: bytes) -> bytes: ...

    async def lost_tracker(self) -> bool:
        """After a fault: whether it was the tracker in the middle that went, not the device."""

    async def close(self) -> None: ...


class Transport(Protocol):
    async def count(self, trail: Trail) -> int:
        """How many devices are behind it now. Raises if there are none."""

    async def connect(self, trail: Trail, patience_s: float | None = None) -> Link:
        """Waits for one of them to come free, and starts the runner there."""
