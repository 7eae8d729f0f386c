"""What ssh and adb have in common."""

import shlex
import shutil
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from tunefleet.core.errors import DeviceError, InputError, TunefleetError
from tunefleet.device.urls import DeviceUrl
from tunefleet.net.programs import Child, Finished, run_program
from tunefleet.net.stream import Stream

COMMAND_DEADLINE_S = 60
_GREETING = "tunefleet:shell"
_MOST_SKIPPED_BYTES = 1 << 20


def find_program(names: list[str], url: DeviceUrl, fix: str) -> str:
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    raise InputError(f"{url} needs `{names[0]}`, which is not on the PATH", fix)


async def read_until(stream: Stream, marker: str) -> bytes:
    """What came before the marker, which ends the last line that the other end has to say."""
    text, ending = b"", f"{marker}\n".encode()
    while ending not in text:
        if len(text) > _MOST_SKIPPED_BYTES:
            raise DeviceError(f"{stream.name} does not stop talking", "Mend its login scripts")
        text += await stream.receive_some()
    return text.partition(ending)[0]


class Shell(ABC):
    """Scripts go to `sh` on its input, so that the login shell's quoting never matters."""

    can_reboot: bool

    def __init__(self, url: DeviceUrl) -> None:
        self.url = url

    @abstractmethod
    async def _command(self) -> list[str]:
        """Starts `sh` there."""

    @abstractmethod
    def _explain(self, said: str) -> TunefleetError | None:
        """The cause and the fix, from the standard error of a command that reached no shell."""

    @abstractmethod
    async def reconnect(self) -> Finished | None:
        """Makes the next connection a wholly new one."""

    @abstractmethod
    async def reboot(self) -> Finished: ...

    @abstractmethod
    def connect_to_port(self, port: int) -> AbstractAsyncContextManager[Stream]:
        """A connection to a port on the device's loopback."""

    @abstractmethod
    def open_with_reverse_forward(
        self, port: int, preferred: int
    ) -> AbstractAsyncContextManager[tuple[Child, int]]:
        """A shell, and a port on the device that leads to `port` here while that lasts."""

    async def open(self, command: list[str] | None = None) -> Child:
        """Past any login banner."""
        command = command or await self._command()
        child = await Child.start(str(self.url), command)
        limit_s, child.stream.silence_limit_s = child.stream.silence_limit_s, COMMAND_DEADLINE_S
        try:
            child.stream.post(f"echo {_GREETING}\n".encode())
            await read_until(child.stream, _GREETING)
        except BaseException as error:
            said = await child.close()
            if not isinstance(error, DeviceError):
                raise
            cause = f"cannot reach {self.url}: {said or error.cause}"
            raise self._explain(said) or DeviceError(
                cause, error.fix or "Check that it is on, and connected to this machine"
            ) from None
        child.stream.silence_limit_s = limit_s
        return child

    async def run(self, script: str, deadline_s: float = COMMAND_DEADLINE_S) -> Finished:
        given = f"exec sh -c {shlex.quote(script)} </dev/null\n"
        return await run_program(await self._command(), deadline_s, given)
