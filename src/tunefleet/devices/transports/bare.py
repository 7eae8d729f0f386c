"""`ssh://` and `adb://`: the runner as a program, on a device with nothing installed."""

from collections.abc import Callable

from tunefleet.devices.shells import Shell, install, shell_for
from tunefleet.devices.transports.base import Transport
from tunefleet.devices.transports.pipe import PipeLink
from tunefleet.devices.urls import DeviceUrl
from tunefleet.runtime.binaries import program_for
from tunefleet.trail import Trail


class BareTransport(Transport):
    shell: Shell

    def __init__(self, url: DeviceUrl, note: Callable[[str], None]) -> None:
        super().__init__(url, note)
        self.shell = shell_for(url)

    async def connect(self, trail: Trail, patience_s: float | None = None) -> PipeLink:
        with trail.hop("connection") as hop:
            child = await self.shell.open()
            hop.detail = f"{self.shell.url} gives a shell"
        try:
            with trail.hop("architecture"):
                platform = await install.find_platform(child)
            with trail.hop("build"):
                program = await program_for(platform, self._note)
            with trail.hop("upload"):
                await install.start_runner(child, program)
        except BaseException:
            await child.close()
            raise
        return PipeLink(str(self.shell.url), platform, child)
