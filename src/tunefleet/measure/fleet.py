"""All the devices of a run, behind one queue. A device's fault never becomes a program's result."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.devices.device import Device
from tunefleet.devices.survey import this_machine
from tunefleet.devices.transports import Transport, transport_for
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import DeviceError, InputError, TunefleetError
from tunefleet.hardware import Profile
from tunefleet.journal import Journal
from tunefleet.measure.policy import describe_failure
from tunefleet.measure.turns import Turns
from tunefleet.wire.runner import Ended, Program, Timing, Verdict

_CANARY_TIMING = Timing(deadline_s=10)
_LOSSES_TO_BLAME = 2
_RECONNECT_S = 2
_RECOUNT_S = 10
_QUIET_WAIT_S = 3


class FleetError(TunefleetError):
    """The fleet could not finish a program."""


class KilledDevicesError(FleetError):
    pass


@dataclass
class _Request:
    program: Program
    timing: Timing
    answer: asyncio.Future[tuple[Ended, str]]
    losses: int = 0


class Fleet:
    profile: Profile

    def __init__(self, urls: Sequence[DeviceUrl], journal: Journal) -> None:
        self.online = 0
        self.losses = 0
        self.programs_run: Counter[str] = Counter()
        self._journal = journal
        self._transports = {url: transport_for(url) for url in urls}
        self._turns: defaultdict[str, Turns] = defaultdict(Turns)
        self.host = self._turns[this_machine()]
        self._queue: asyncio.Queue[_Request] = asyncio.Queue()
        self._counts: dict[DeviceUrl, int] = {}
        self._first: dict[DeviceUrl, Device] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._canary: Program | None = None

    @property
    def size(self) -> int:
        return sum(self._counts.values())

    async def connect(self, patience_s: float) -> None:
        """Gets one device from each URL, so that a wrong URL stops the command at once."""
        for url, transport in self._transports.items():
            self._counts[url] = await transport.count()
        loop = asyncio.get_running_loop()
        for url, transport in self._transports.items():
            notice = loop.call_later(
                _QUIET_WAIT_S, self._journal.note, f"Waiting for a device at {url}"
            )
            try:
                link = await asyncio.wait_for(transport.connect(), patience_s)
            except asyncio.TimeoutError:
                raise DeviceError(
                    f"no device at {url} came free within {patience_s:.0f} s"
                ) from None
            finally:
                notice.cancel()
            device = self._first[url] = await Device.open(link)
            self.profile = next(iter(self._first.values())).profile
            if difference := self._difference(device):
                raise InputError(
                    f"{difference}. Tune for each kind of device in a folder of its own"
                )

    async def start(self, canary: Program | None, every_device: bool = True) -> None:
        """No device gets work until it has run the canary, which is the test kernel."""
        self._canary = canary
        for device in self._first.values():
            await self._check_health(device)
        while self._first:
            url, device = self._first.popitem()
            self.online += 1
            self._spawn(self._keep(self._transports[url], device))
            if every_device:
                self._spawn(self._recruit(url))

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        closing = [device.close() for device in self._first.values()]
        await asyncio.gather(*self._keepers, *closing, return_exceptions=True)

    async def run(
        self, program: Program, timing: Timing, patience_s: float = float("inf")
    ) -> tuple[Ended, str]:
        """The report, and the device that made it. Patience runs only while there is no device."""
        request = _Request(program, timing, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(request)
        last_online = time.monotonic()
        try:
            while not (await asyncio.wait([request.answer], timeout=1))[0]:
                for keeper in self._keepers:
                    if keeper.done():
                        keeper.result()  # only a bug ends one early
                if self.online:
                    last_online = time.monotonic()
                elif time.monotonic() - last_online > patience_s:
                    raise FleetError("no device is left to run it on")
            return request.answer.result()
        finally:
            request.answer.cancel()

    def _spawn(self, keeper: Coroutine[Any, Any, None]) -> None:
        self._keepers.append(asyncio.create_task(keeper))

    def _difference(self, device: Device) -> str | None:
        if device.profile == self.profile:
            return None
        return f"{device.name} is {device.profile.summary}, unlike {self.profile.summary}"

    async def _recruit(self, url: DeviceUrl) -> None:
        transport, kept = self._transports[url], 1
        while True:
            for _ in range(kept, self._counts[url]):
                self._spawn(self._keep(transport, None))
            kept = self._counts[url]
            await asyncio.sleep(_RECOUNT_S)
            try:
                self._counts[url] = max(kept, await transport.count())
            except TunefleetError as error:
                self._journal.log(f"cannot count the devices at {url}: {error}")

    async def _keep(self, transport: Transport, device: Device | None) -> None:
        """Owns one device's place: serves the queue there, and refills it after a loss."""
        while True:
            device = device or await self._admit(transport)
            try:
                await self._serve(device)
            except DeviceError as error:
                self.losses += 1
                paused = "" if self.online > 1 else "; waiting for a device"
                self._journal.note(f"{error}{paused}")
            finally:
                self.online -= 1
                await device.close()
            device = None

    async def _admit(self, transport: Transport) -> Device:
        while True:
            device = None
            try:
                device = await Device.open(await transport.connect())
                if difference := self._difference(device):
                    self._journal.note(f"Not using a device: {difference}", once=True)
                    await asyncio.sleep(_RECOUNT_S)  # held, so that others ask for another
                    raise DeviceError(difference)
                await self._check_health(device)
                self._journal.note(f"Using {device.name}")
                self.online += 1
                admitted, device = device, None
                return admitted
            except TunefleetError as error:
                self._journal.log(str(error))
            finally:
                if device:
                    await device.close()
            await asyncio.sleep(_RECONNECT_S)

    async def _check_health(self, device: Device) -> None:
        async with self._turns[device.machine].working():
            await self._run_canary(device)

    async def _run_canary(self, device: Device) -> None:
        if self._canary and (ended := await device.run(self._canary, _CANARY_TIMING)).verdict:
            failure = describe_failure(ended, _CANARY_TIMING)
            raise DeviceError(f"{device.name} failed the test kernel: {failure}")

    async def _serve(self, device: Device) -> None:
        while True:
            request = await self._queue.get()
            try:
                async with self._turns[device.machine].timing():
                    if not request.answer.done():
                        with self._journal.phase("measure"):
                            await self._attend(device, request)
            except DeviceError as error:
                self._requeue(request, error)
                raise

    async def _attend(self, device: Device, request: _Request) -> None:
        running = asyncio.ensure_future(self._run_and_confirm(device, request))
        waited: list[asyncio.Future[Any]] = [running, request.answer]
        try:
            await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        finally:
            abandoned = running.cancel()
        if abandoned:
            await device.reset()
            return
        ended = running.result()
        self.programs_run[device.name] += 1
        if not request.answer.done():
            request.answer.set_result((ended, device.name))

    async def _run_and_confirm(self, device: Device, request: _Request) -> Ended:
        """A crash or a hang is the program's only if it repeats on a device shown to be healthy."""
        ended = await device.run(request.program, request.timing)
        if ended.verdict in (Verdict.CRASHED, Verdict.TIMED_OUT):
            await self._run_canary(device)
            ended = await device.run(request.program, request.timing)
        return ended

    def _requeue(self, request: _Request, error: DeviceError) -> None:
        request.losses += 1
        if request.losses < _LOSSES_TO_BLAME:
            self._queue.put_nowait(request)
        elif not request.answer.done():
            request.answer.set_exception(
                KilledDevicesError(f"running at two device losses: {error}")
            )
