"""What a way of reaching devices has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tunefleet.core.checks import Checks
from tunefleet.core.platforms import Platform
from tunefleet.device.shells import Shell
from tunefleet.device.urls import DeviceUrl

MAX_REPLY_BYTES = 2 << 30


class Link(ABC):
    """Carries the runner's messages, one exchange at a time. Faults raise `DeviceError`."""

    name: str
    platform: Platform
    is_emulated = False

    @abstractmethod
    async def exchange(self, request: bytes) -> bytes: ...

    async def lost_tracker(self) -> bool:
        """After a fault: whether it was the tracker in the middle that went, not the device."""
        return False

    @abstractmethod
    async def close(self) -> None: ...


class Transport(ABC):
    shell: Shell | None = None  # for bringing the device back

    def __init__(self, url: DeviceUrl, note: Callable[[str], None]) -> None:
        self._url, self._note = url, note

    async def count(self, checks: Checks) -> int:
        """How many devices are behind it now. Raises if there are none."""
        return 1

    @abstractmethod
    async def connect(self, checks: Checks, patience_s: float | None = None) -> Link:
        """Waits for one of them to come free, and starts the runner there."""
