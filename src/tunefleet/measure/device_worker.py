"""One device at work. A result leaves it only once the device is shown to have been fit."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from tunefleet.core.errors import DeviceError
from tunefleet.core.log import Log
from tunefleet.device.device import Device
from tunefleet.measure.calibration import CALIBRATION_READINGS, Calibration
from tunefleet.measure.condition import Condition
from tunefleet.measure.health_check import check_health
from tunefleet.measure.requests import Measured, Request, RequestQueue
from tunefleet.measure.timing_lock import TimingLock
from tunefleet.net.tasks import race
from tunefleet.runtime.formats.runner import Ended, Program, Timing, Verdict

_BATCH_SIZE, _BATCH_S = 6, 0.5
_MOST_DRIFTS = 2
_FIRST_REST_S = 0.25
# A device that is silent for so long gives up its turn to whoever shares its machine.
_STALL_S = 2.0
_VITALS_S, _RESTING_POLL_S = 5, 0.5


@dataclass
class DeviceWorker:
    device: Device
    queue: RequestQueue
    lock: TimingLock
    calibration: Calibration
    condition: Condition
    health_check: Program | None
    log: Log
    programs_run: int = 0
    _current: Request | None = None
    _started: bool = False  # the device answered, and was then told to run the current request
    _held: list[tuple[Request, list[Ended]]] = field(default_factory=list)
    _drift: float | None = None  # the reading that showed it
    _last_reading: float = 0
    _stall_s: float = _STALL_S
    _resting: str | None = None  # why it takes no new candidates
    _vitals_due: float = 0

    async def serve(self) -> NoReturn:
        """Raises when the device is lost. Then call `settle`."""
        await race(self._work(), self.device.watch())
        raise AssertionError("neither of them returns")

    async def settle(self, error: DeviceError | None) -> None:
        """Hands back unfinished work. With no error, the device is only being let go."""
        current, blamed = self._current, self._started
        self._current, self._started = None, False
        held, self._held = self._held, []
        if not error:
            for request in filter(None, (current, *(request for request, _ in held))):
                if request.suspect:
                    request.suspect.note(None)
                self.queue.put_back(request)
            return
        for request, _ in held:
            self.queue.lose(request, str(error), blamed=False)
        if current and blamed:
            self.queue.lose(current, str(error), blamed=not await self.device.link.lost_tracker())
        elif current:
            self.queue.put_back(current)

    async def _work(self) -> None:
        while True:
            if self.device.sensors and time.monotonic() >= self._vitals_due:
                await self._check_vitals()
            elif self._resting and not self.queue.has_more_than_suspects():
                await asyncio.sleep(_RESTING_POLL_S)
            elif self.health_check and self.calibration.usual_s is None:
                await self._with_lock(self._calibrate())
            elif self._drift:
                await self._recover()
            else:
                await self.queue.wait()
                await self.device.upload()  # only a device that answers may hold up others
                await self._with_lock(self._run_batch())

    async def _check_vitals(self) -> None:
        name, vitals = self.device.name, await self.device.vitals()
        self._vitals_due = time.monotonic() + _VITALS_S
        self.log.write(f"{name}: {vitals}")
        before, self._resting = (
            self._resting,
            self.condition.reason_to_rest(vitals, time.monotonic()),
        )
        if self._resting != before:
            self.log.note(f"Resting {name}: {self._resting}" if self._resting else f"Using {name}")

    async def _with_lock(self, work: Coroutine[Any, Any, None]) -> None:
        async def stalls() -> bool:
            while True:
                await self.device.silence(self._stall_s)
                if self.lock.is_wanted:
                    return True
                await asyncio.sleep(_STALL_S / 4)

        try:
            async with self.lock.timing():
                with self.log.phase("measure"):
                    stalled = await race(work, stalls())
        finally:
            work.close()
        # It may only be on a slow link, and must get its work done in the end.
        self._stall_s = 2 * self._stall_s if stalled else _STALL_S
        if stalled:
            if not self._started:
                await self.settle(None)
            await self.device.reset()  # drops the late reply, or finds the device lost
            await self.settle(None)

    async def _run_batch(self) -> None:
        if self.calibration.is_unstable(time.monotonic()):
            await self._read()
        ends_at = time.monotonic() + _BATCH_S
        while len(self._held) < _BATCH_SIZE and time.monotonic() < ends_at:
            if (request := self.queue.take(self.device.missing_bytes, not self._resting)) is None:
                break
            self._current = request
            await race(self._attend(request), asyncio.wait([request.answer]))
            if self._current:  # whoever asked has given up
                await self.device.reset()
                await self.settle(None)
        if self._held:
            await self._release_held_results()

    async def _attend(self, request: Request) -> None:
        await self.device.upload(*(program for program, _ in request.runs))
        if request.suspect:
            request.suspect.note(self.device.machine)
        self._started = True
        runs = [await self._run_and_confirm(*run) for run in request.runs]
        self._current, self._started = None, False
        self.programs_run += len(runs)
        if request.suspect:
            request.suspect.note(None)
        if all(ended.verdict == Verdict.OK for ended in runs):
            request.suspect = None
        if request.compared and self.health_check:
            self._held.append((request, runs))
        else:
            request.finish(Measured(runs, self.device.name, self.calibration.scale))

    async def _run_and_confirm(self, program: Program, timing: Timing) -> Ended:
        """A crash or a hang is the program's only if it repeats on a device shown to be healthy."""
        ended = await self.device.run(program, _slowed(timing, 1 / self.calibration.scale))
        if ended.verdict in (Verdict.CRASHED, Verdict.TIMED_OUT, Verdict.NOT_LOADED):
            slowdown = (
                max(1, self.calibration.slowdown(await self._read())) if self.health_check else 1
            )
            timing = replace(timing, deadline_s=timing.second_deadline_s)
            ended = await self.device.run(
                program, _slowed(timing, slowdown / self.calibration.scale)
            )
        return ended

    async def _release_held_results(self) -> None:
        """One odd reading is often a passing disturbance of the reference kernel alone."""
        before, is_unstable = self._last_reading, self.calibration.is_unstable(time.monotonic())
        if not self.calibration.is_usual(reading := await self._read()) and not is_unstable:
            reading = await self._read()
        held, self._held = self._held, []
        if not self.calibration.is_usual(reading):
            self.calibration.note_drift(time.monotonic())
        if is_unstable:
            self.log.write(
                f"{self.device.name} is restless, at {self.calibration.slowdown(reading):.2f}x"
            )
            scale = self.calibration.scale / self.calibration.slowdown(min(before, reading))
            for request, runs in held:
                request.finish(Measured(runs, self.device.name, scale))
            return
        self._drift = None if self.calibration.is_usual(reading) else reading
        for request, runs in reversed(held):
            if self._drift and request.drifts < _MOST_DRIFTS:
                request.drifts += 1
                self.queue.put_back(request)
            else:
                # On a device that never settles, too long a time does less harm than too short.
                speedup = min(1, self.calibration.slowdown(reading)) if self._drift else 1
                request.finish(Measured(runs, self.device.name, self.calibration.scale / speedup))

    async def _recover(self) -> None:
        """Rests a device that has slowed down. If that does not help, it has a new pace."""
        name, rest_s = self.device.name, _FIRST_REST_S
        assert self._drift
        self.log.write(f"{name} takes {self.calibration.slowdown(self._drift):.2f}x its usual time")

        async def read_again() -> None:
            reading = await self._read()
            self._drift = None if self.calibration.is_usual(reading) else reading

        while self._drift and self.calibration.slowdown(self._drift) > 1:
            if not self.calibration.take_rest(rest_s, time.monotonic()):
                break
            if rest_s > 1:
                self.log.note(f"{name} is hot or busy: resting it, to measure again", once=True)
            await asyncio.sleep(rest_s)
            await self._with_lock(read_again())
            rest_s *= 2
        if self._drift:
            await self._with_lock(self._calibrate())

    async def _calibrate(self) -> None:
        self.calibration.calibrate([await self._read() for _ in range(CALIBRATION_READINGS)])
        self._drift = None
        slowness = 1 / self.calibration.scale
        self.log.write(f"{self.device.name} is calibrated: it takes {slowness:.2f}x the standard")

    async def _read(self) -> float:
        assert self.health_check
        self._last_reading = await check_health(self.device, self.health_check)
        return self._last_reading


def _slowed(timing: Timing, factor: float) -> Timing:
    return replace(timing, deadline_s=timing.deadline_s * factor, rival_s=timing.rival_s * factor)
