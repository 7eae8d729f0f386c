"""`local`: the runner in a process on this machine."""

import asyncio
import sys
from pathlib import Path

from tunefleet.core.checks import Checks
from tunefleet.core.errors import InputError
from tunefleet.core.platforms import ARCHITECTURES, ELF_START_BYTES, Platform, elf_architecture
from tunefleet.device.transports.base import Transport
from tunefleet.device.transports.pipe import PipeLink, file_in_memory
from tunefleet.net.programs import Child
from tunefleet.runtime.binaries import binaries_for

# Python hosts the runner's library, because a static runner needs musl, which zig is slow to build.
_HOST_PROGRAM = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).tunefleet_serve()"


def this_platform() -> Platform:
    with Path(sys.executable).open("rb") as python:
        return Platform(elf_architecture(python.read(ELF_START_BYTES)))


class LocalTransport(Transport):
    """Starts a Python process that loads the runner's shared library and serves over its pipes."""

    async def connect(self, checks: Checks, patience_s: float | None = None) -> PipeLink:
        with checks.hop("build"):
            if (platform := this_platform()).architecture not in ARCHITECTURES:
                raise InputError(f"{self._url} needs Linux on {', '.join(ARCHITECTURES)}")
            binaries = await asyncio.to_thread(binaries_for, platform)
        with file_in_memory(binaries.runner) as (path, file):
            command = [sys.executable, "-I", "-S", "-c", _HOST_PROGRAM, path]
            child = await Child.start("the runner on local", command, [file])
        return PipeLink("local", platform, child)
