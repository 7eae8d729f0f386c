"""`ssh://` and `adb://`: the runner as a program, on a device with nothing installed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from tunefleet.core.checks import Checks
from tunefleet.core.platforms import Platform
from tunefleet.device.shells import Shell, install, shell_for
from tunefleet.device.transports.base import Transport
from tunefleet.device.transports.pipe import PipeLink
from tunefleet.device.urls import DeviceUrl
from tunefleet.net.programs import Child
from tunefleet.runtime.binaries import dynamic_program_for, program_for


class BareTransport(Transport):
    """Opens a shell, detects the platform, and then builds, uploads and starts the runner.

    It tries the dynamically linked runner first, and falls back to the static one.
    """

    shell: Shell

    def __init__(self, url: DeviceUrl, note: Callable[[str], None]) -> None:
        super().__init__(url, note)
        self.shell = shell_for(url)
        self._needs_static = False

    async def connect(self, checks: Checks, patience_s: float | None = None) -> PipeLink:
        with checks.hop("connection") as hop:
            child = await self.shell.open()
            hop.detail = f"{self.shell.url} gives a shell"
        try:
            with checks.hop("architecture"):
                platform, loader = await install.find_platform(child)
            if not (loader and await self._start_dynamic(child, platform, loader, checks)):
                with checks.hop("build"):
                    program = await program_for(platform, self._note)
                with checks.hop("upload"):
                    await install.start_runner(child, program)
                self._needs_static = True
        except BaseException:
            await child.close()
            raise
        return PipeLink(str(self.shell.url), platform, child)

    async def _start_dynamic(
        self, shell: Child, platform: Platform, loader: str, checks: Checks
    ) -> bool:
        """Tries to start the dynamically linked runner, and returns whether it did.

        That one is quick to build and can use a GPU, but needs the usual system libraries.
        """
        if self._needs_static:
            return False
        with checks.hop("build"):
            program = await asyncio.to_thread(dynamic_program_for, platform, loader)
        with checks.hop("upload"), suppress(install.UnloadableError):
            await install.start_runner(shell, program)
            return True
        return False
