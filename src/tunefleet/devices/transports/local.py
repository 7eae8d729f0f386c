"""`local`: the runner in a process on this machine, over a pipe."""

import asyncio
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress

from tunefleet.devices.transports.base import MAX_REPLY_BYTES
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import InputError
from tunefleet.hardware import ARCHITECTURES
from tunefleet.net.stream import Stream
from tunefleet.runtime.binaries import binaries_for
from tunefleet.trail import Trail
from tunefleet.wire.binary import span

# A program would need the C library's start-up files, which take zig minutes to build.
_HOST_PROGRAM = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).tunefleet_serve()"
_EXIT_DEADLINE_S = 2


class LocalTransport:
    def __init__(self, url: DeviceUrl) -> None:
        if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
            raise InputError(f"{url} needs Linux on {' or '.join(ARCHITECTURES)}")

    async def count(self, trail: Trail) -> int:
        return 1

    async def connect(self, trail: Trail, patience_s: float | None = None) -> "PipeLink":
        with trail.hop("build"):
            binaries = await asyncio.to_thread(binaries_for, platform.machine())
        with os.fdopen(os.memfd_create("tunefleet-runner"), "wb") as library:
            library.write(binaries.runner)
            library.flush()
            path = f"/proc/self/fd/{library.fileno()}"
            command = [sys.executable, "-I", "-S", "-c", _HOST_PROGRAM, path]
            return await PipeLink.start("local", platform.machine(), command, [library.fileno()])


class PipeLink:
    def __init__(self, name: str, architecture: str, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stdin
        self.name, self.architecture = name, architecture
        self._process = process
        self._stream = Stream(f"the runner on {name}", process.stdout, process.stdin)

    @classmethod
    async def start(
        cls, name: str, architecture: str, command: Sequence[str], files: Sequence[int] = ()
    ) -> "PipeLink":
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=files,
            start_new_session=True,  # Ctrl-C is for the tuner, which still needs the runner
        )
        return cls(name, architecture, process)

    async def exchange(self, request: bytes) -> bytes:
        await self._stream.send(span(request))
        return await self._stream.receive_sized("Q", MAX_REPLY_BYTES)

    async def lost_tracker(self) -> bool:
        return False

    async def close(self) -> None:
        self._stream.close()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._process.wait(), _EXIT_DEADLINE_S)
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
