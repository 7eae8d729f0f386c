"""`qemu://`: the runner under qemu-user on this machine."""

from tunefleet.core.checks import Checks
from tunefleet.core.errors import DeviceError
from tunefleet.core.platforms import Platform
from tunefleet.device.shells.base import find_program, read_until
from tunefleet.device.shells.install import RUNNER_GREETING
from tunefleet.device.transports.base import Transport
from tunefleet.device.transports.pipe import PipeLink, file_in_memory
from tunefleet.net.programs import Child
from tunefleet.runtime.binaries import program_for


class QemuTransport(Transport):
    """Runs the static runner for another architecture under qemu-user."""

    async def connect(self, checks: Checks, patience_s: float | None = None) -> PipeLink:
        url, platform = self._url, Platform(self._url.host)
        with checks.hop("connection") as hop:
            name = f"qemu-{platform.architecture.removesuffix('v7')}"
            hop.detail = qemu = find_program([name, f"{name}-static"], url, "Install qemu-user")
        with checks.hop("build"):
            program = await program_for(platform, self._note)
        with file_in_memory(program) as (path, file):
            child = await Child.start(f"the runner on {url}", [qemu, path], [file])
        with checks.hop("load"):
            try:
                await read_until(child.stream, RUNNER_GREETING)
            except BaseException as error:
                said = await child.close()
                if isinstance(error, DeviceError):
                    raise DeviceError(f"{name} did not start the runner: {said}") from None
                raise
        return PipeLink(str(url), platform, child, is_emulated=True)
