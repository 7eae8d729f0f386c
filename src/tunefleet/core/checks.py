"""The hops between this machine and a kernel's right answer on a device, as they are walked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from tunefleet.core.errors import TunefleetError

# Each hop, with the fix for a failure that knows of no better one.
_FIXES = {
    "install": "Install tunefleet again, in a fresh virtual environment",
    "tvm": "Install tunefleet again, in a fresh virtual environment",
    "tracker": "Check the tracker's address, and that it is running",
    "key": "Check the key with `tunefleet status`",
    "free device": "See who holds it with `tunefleet status`",
    "connection": "Restart the server on the device",
    "TVM generation": "Use ssh:// or adb://, which need no TVM on the device",
    "architecture": "Use a device that runs Linux or Android, on x86-64, ARM or RISC-V",
    "GPU": "Check the GPU's driver, or leave --backend out",
    "build": "Install tunefleet again, in a fresh virtual environment",
    "upload": "Check the device's free memory, and that its work folder has room",
    "load": "Check that the device lets programs map executable memory",
    "run": "Check the device's power, heat and free memory, and restart it",
    "right answer": "Check the device's power, heat and clock settings: it computes wrongly",
}


class Hop(msgspec.Struct):
    name: str
    device: str  # a URL, or empty for this machine's own hops
    ok: bool = True
    detail: str = ""  # what was found, or the cause of the failure
    fix: str | None = None


class Checks:
    def __init__(self, device: str = "", show: Callable[[Hop], None] = lambda _: None) -> None:
        self._device, self._show = device, show
        self._has_failed = False

    @contextmanager
    def hop(self, name: str) -> Iterator[Hop]:
        """A hop is shown if it fails, or if it is given a detail."""
        hop = Hop(name, self._device)
        try:
            yield hop
        except TunefleetError as error:
            if self._has_failed:  # a hop within this one has owned up
                raise
            self._has_failed, fix = True, error.fix or _FIXES[name]
            self._show(Hop(name, self._device, False, error.cause, fix))
            raise type(error)(error.cause, fix) from None
        if hop.detail:
            self._show(hop)
