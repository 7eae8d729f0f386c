"""Runs requests on one device, and watches its speed, temperature and health meanwhile."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tunefleet.core.errors import DeviceError, GpuUnavailableError, TunefleetError
from tunefleet.core.log import Log
from tunefleet.device.device import Device
from tunefleet.measure.blame import blames_running_program, run_and_confirm
from tunefleet.measure.calibration import CALIBRATION_READINGS, Calibration
from tunefleet.measure.condition import Condition
from tunefleet.measure.health_check import check_health
from tunefleet.measure.requests import Measured, PoolError, Request, RequestQueue
from tunefleet.measure.timing_lock import TimingLock
from tunefleet.net.tasks import race
from tunefleet.runtime.formats.runner import Ended, Program, Timing, Verdict

_BATCH_SIZE, _BATCH_S = 6, 0.5
_MOST_DRIFTS = 2  # how often a request is measured again because the device's speed changed
_MOST_MISFITS = 12  # requests in a row that a GPU has no room for, before the command ends
_FIRST_REST_S = 0.25
# A device that is silent for this long gives up the timing lock, if anyone is waiting for it.
_STALL_S = 2.0
_VITALS_S, _RESTING_POLL_S = 5, 0.5


@dataclass
class DeviceWorker:
    """Takes requests from the pool's queue and runs them on one device, in small batches.

    Results are held until the health check after their batch shows the device at its usual speed,
    so that times from a throttled or busy device are thrown away and measured again. A device whose
    speed keeps changing is not waited for: its times are scaled by the readings around each batch.
    A reading is the time that the health check takes.

    With no `health_check`, results are returned at once and are not scaled.
    """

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
    _spooled_before: int = 0  # the spool's count of bytes when the current request was taken
    _held: list[tuple[Request, list[Ended]]] = field(default_factory=list)
    _drift: float | None = None  # the reading that showed a change in the device's speed
    _misfits: int = 0
    _last_reading: float = 0
    _stall_s: float = _STALL_S
    _resting: str | None = None  # why it takes no new candidates
    _vitals_due: float = 0

    async def serve(self) -> NoReturn:
        """Works until the device is lost, and then raises `DeviceError`. Call `settle` next."""
        await race(self._work(), self.device.watch())
        raise AssertionError("neither of them returns")

    async def settle(self, error: DeviceError | None) -> None:
        """Returns unfinished requests to the queue.

        `error` is why the device was lost, or None if it was not. Only a request that was running
        can be blamed for the loss.
        """
        current, was_running = self._current, self._started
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
        if current and was_running:
            self.queue.lose(current, str(error), await blames_running_program(self.device, error))
        elif current:
            self._note_cut_upload(current, error)

    def _note_cut_upload(self, request: Request, error: DeviceError) -> None:
        """A cut upload is resumed, so only one that made no progress counts against a request."""
        spool, name = self.device.spool, self.device.name
        is_resuming = any(map(spool.holds, request.blobs))
        if not is_resuming:
            spool.add(request.blobs)
        elif spool.sent_bytes > self._spooled_before:
            self.log.note(f"The link to {name} keeps cutting uploads: resuming each", once=True)
            return self.queue.resume(request, f"the link to {name} keeps cutting uploads")
        size = f"{sum(len(blob.data) for blob in request.blobs) / 1e6:.1f} MB"
        return self.queue.lose(request, f"an upload of {size} to {name} was cut: {error}", False)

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
        before = self._resting
        self._resting = self.condition.reason_to_rest(vitals, time.monotonic())
        if self._resting != before:
            self.log.note(f"Resting {name}: {self._resting}" if self._resting else f"Using {name}")

    async def _with_lock(self, work: Coroutine[Any, Any, None]) -> None:
        """Does the work under the timing lock, and abandons it if a silent device blocks others."""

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
        # The device may only be on a slow link, so it gets longer each time.
        self._stall_s = 2 * self._stall_s if stalled else _STALL_S
        if stalled:
            if not self._started:
                await self.settle(None)
            await self.device.reset()  # drops the late reply, or finds the device lost
            await self.settle(None)

    async def _run_batch(self) -> None:
        if self.calibration.is_unstable(time.monotonic()):
            await self._time_health_check()
        ends_at = time.monotonic() + _BATCH_S
        while len(self._held) < _BATCH_SIZE and time.monotonic() < ends_at:
            if (request := self.queue.take(self.device.missing_bytes, not self._resting)) is None:
                break
            self._current, self._spooled_before = request, self.device.spool.sent_bytes
            await race(self._run_request(request), asyncio.wait([request.answer]))
            if self._current:  # the request was cancelled while it ran
                await self.device.reset()
                await self.settle(None)
        if self._held:
            await self._release_held_results()

    async def _run_request(self, request: Request) -> None:
        await self.device.upload(*(program for program, _ in request.runs))
        if request.suspect:
            if self.queue.has_lost_devices or request.suspect.losses:
                # A small upload goes with the order to run, which saves a round trip. But a cut in
                # it would be blamed on the candidate, as would one outage found on a second device.
                await self.device.ping()
            request.suspect.note(self.device.machine)
        self._started = True
        try:
            runs = [await self._run_and_confirm(*run) for run in request.runs]
        except GpuUnavailableError as error:
            await self._give_up(request, error)
            return
        self._end_request(request)
        self.programs_run += len(runs)
        self._misfits = 0
        if all(ended.verdict == Verdict.OK for ended in runs):
            request.suspect = None
        if request.compared and self.health_check:
            self._held.append((request, runs))
        else:
            request.finish(Measured(runs, self.device.name, self.calibration.scale))

    def _end_request(self, request: Request) -> None:
        self._current, self._started = None, False
        if request.suspect:
            request.suspect.note(None)

    async def _give_up(self, request: Request, error: GpuUnavailableError) -> None:
        """Ends a request that the GPU has no room for, with no verdict on its programs.

        A GPU that cannot even run the health check is lost instead, so the request waits for it.
        """
        if self.health_check:
            await self._time_health_check()
            self.log.note(f"Leaving out what does not fit: {error}", once=True)
        self._end_request(request)
        self._misfits += 1
        # A search goes on after a `PoolError`, and would for ever if no candidate fits.
        kind = PoolError if self._misfits < _MOST_MISFITS else TunefleetError
        request.finish(kind(error.cause, error.fix))

    async def _run_and_confirm(self, program: Program, timing: Timing) -> Ended:
        async def slowdown() -> float:
            if not self.health_check:
                return 1
            return self.calibration.slowdown(await self._time_health_check())

        return await run_and_confirm(self.device, program, timing, self.calibration.scale, slowdown)

    async def _release_held_results(self) -> None:
        """Runs the health check, and then returns the batch's results or queues them again.

        An odd reading is taken a second time, since often only the health check itself was
        disturbed.
        """
        before, is_unstable = self._last_reading, self.calibration.is_unstable(time.monotonic())
        reading = await self._time_health_check()
        if not self.calibration.is_usual(reading) and not is_unstable:
            reading = await self._time_health_check()
        held, self._held = self._held, []
        if not self.calibration.is_usual(reading):
            self.calibration.note_drift(time.monotonic())
        if is_unstable:
            self.log.write(
                f"{self.device.name} is unstable, at {self.calibration.slowdown(reading):.2f}x"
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
                # Correct only for a speed-up: a time that is too long does less harm.
                speedup = min(1, self.calibration.slowdown(reading)) if self._drift else 1
                request.finish(Measured(runs, self.device.name, self.calibration.scale / speedup))

    async def _recover(self) -> None:
        """Rests a device that has slowed down. If its speed stays changed, calibrates it again."""
        name, rest_s = self.device.name, _FIRST_REST_S
        assert self._drift
        self.log.write(f"{name} takes {self.calibration.slowdown(self._drift):.2f}x its usual time")

        async def read_again() -> None:
            reading = await self._time_health_check()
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
        readings = [await self._time_health_check() for _ in range(CALIBRATION_READINGS)]
        self.calibration.calibrate(readings)
        self._drift = None
        slowness = 1 / self.calibration.scale
        self.log.write(
            f"{self.device.name} is calibrated: it takes {slowness:.2f}x the reference time"
        )

    async def _time_health_check(self) -> float:
        assert self.health_check
        self._last_reading = await check_health(self.device, self.health_check)
        return self._last_reading
