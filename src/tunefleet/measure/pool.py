"""All the devices of a run, behind one queue. They may join, leave and return at any time."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tunefleet.core.checks import Checks
from tunefleet.core.errors import (
    ClosedError,
    DeviceError,
    InputError,
    NoFreeDeviceError,
    TunefleetError,
)
from tunefleet.core.hardware import Profile
from tunefleet.core.log import Log
from tunefleet.device.device import Device
from tunefleet.device.recovery import Recovery
from tunefleet.device.spool import Spool
from tunefleet.device.survey import this_machine
from tunefleet.device.transports import transport_for
from tunefleet.device.urls import DeviceUrl
from tunefleet.measure.calibration import Calibration, ReferenceSpeed
from tunefleet.measure.condition import Condition
from tunefleet.measure.device_worker import DeviceWorker
from tunefleet.measure.health_check import (
    WRONG_TIMER,
    UnhealthyError,
    check_gpu_timer,
    check_health,
)
from tunefleet.measure.requests import Measured, PoolError, Request, RequestQueue
from tunefleet.measure.timing_lock import TimingLock
from tunefleet.runtime.formats.runner import Blob, Program

_RECONNECT_S = 1.0
_LONGEST_ASIDE_S = 10.0
_RECOUNT_S = 5
_QUIET_WAIT_S = 3
_MOST_FRUITLESS = 10


class OtherKindError(InputError):
    """A device's profile differs from the pool's, so the same kernels would not suit it."""


class DevicePool:
    """Runs requests on whichever device is free, and replaces the devices that are lost.

    All its devices have the same `profile`. Call `connect`, then `require_health_check` if times
    are to be compared, then `engage`. After that, `run` takes requests until `release`.

    A URL stands for one device, or for all those under a tracker's key. The pool keeps a slot for
    each device: an asyncio task that runs a `DeviceWorker`, and connects again when the device is
    lost. `host` is the `TimingLock` of this machine, which heavy work such as building must hold.
    """

    profile: Profile

    def __init__(
        self,
        urls: Sequence[DeviceUrl],
        log: Log,
        rescale: Callable[[float], None] | None = None,
    ) -> None:
        """`rescale` is called when earlier times must be scaled, as `ReferenceSpeed` explains."""
        self.on_loss: Callable[[str, str], None] = lambda device, cause: None
        self.reference_speed = ReferenceSpeed(rescale)
        self._log = log
        self._transports = {url: transport_for(url, log.note) for url in urls}
        self._locks: defaultdict[str, TimingLock] = defaultdict(TimingLock)
        self.host = self._locks[this_machine()]
        self._machines: set[str] = set()
        self.conditions: defaultdict[str, Condition] = defaultdict(
            lambda: Condition(self.profile.architecture)
        )
        self._calibrations: dict[tuple[str, str], Calibration] = {}
        self._workers: dict[tuple[str, str], DeviceWorker] = {}
        self._programs_run: Counter[str] = Counter()
        self._queue = RequestQueue()
        self._spool = Spool()
        self._fruitless_losses = 0  # in a row, of devices that had got nothing done
        self._last_trouble = ""  # as the end of a sentence
        self._counts: dict[DeviceUrl, int] = {}
        self._first: dict[DeviceUrl, Device] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.health_check: Program | None = None
        self._present: set[str] = set()  # those that the user was last told are in use

    @property
    def size(self) -> int:
        """How many devices the URLs stand for, whether or not they are online."""
        return sum(self._counts.values())

    @property
    def online(self) -> int:
        return len(self._workers)

    @property
    def machines(self) -> set[str]:
        """The boot ids of this machine and of the devices met so far."""
        return {this_machine(), *self._machines}

    @property
    def shares_host(self) -> bool:
        return this_machine() in self._machines

    @property
    def programs_run(self) -> Counter[str]:
        return self._programs_run + Counter(
            {worker.device.name: worker.programs_run for worker in self._workers.values()}
        )

    async def connect(self, patience_s: float, preferred: Profile | None = None) -> None:
        """Gets one device from each URL, so that a wrong URL stops the command at once.

        The first device sets the pool's profile. If the first URL has several devices, one with the
        `preferred` profile is looked for among them.
        """
        for url, transport in self._transports.items():
            self._counts[url] = await transport.count(Checks())
        first, *others = self._transports
        if preferred and self._counts[first] > 1:
            self.profile = preferred
            try:
                await self._find(first, self._check_kind, patience_s)
            except OtherKindError:
                del self.profile
        if not self._first:
            await self._find(first, None, patience_s)
        found = self._first[first].profile
        usual = preferred if preferred and found.is_like(preferred) else found
        self.profile = msgspec.structs.replace(usual, extensions=found.extensions)
        if self.profile.is_emulated:
            self._log.note(f"{first} is emulated: answers are checked, but times mean nothing")
        for url in others:
            await self._find(url, self._check_kind, patience_s)

    async def name_gpus(self) -> None:
        """Tells the user of any GPUs that the first device has, and how to tune for them."""
        device = next(iter(self._first.values()))
        for backend in ("cuda", "opencl"):
            with suppress(DeviceError):  # whatever comes next will find it lost too
                listed = await device.list_gpus(backend)
                # An OpenCL driver for the CPU would be slower than our own code for it.
                gpus = [] if listed.fault else [g for g in listed.gpus if not g.is_processor]
                for name in dict.fromkeys(each.name for each in gpus):
                    self._log.note(
                        f"Tuning for the CPU. {device.name} also has {name}: "
                        f"--backend {backend} uses it"
                    )

    async def require_health_check(self, health_check: Program | None) -> None:
        """Checks one device of each URL. Every later device must also pass before it gets work."""
        self.health_check = health_check
        for url in list(self._transports):
            await self._find(url, self._check, _QUIET_WAIT_S)
            if url.gpu is None and not url.is_queued:
                self._add_siblings(url)

    def engage(self, every_device: bool = True) -> None:
        """Starts serving the queue, with every device or with only one for each URL."""
        for url in self._transports:
            device = self._first.pop(url, None)
            self._spawn(self._serve_slot(url, self._new_worker(device) if device else None))
            if every_device:
                self._spawn(self._add_slots(url))

    def forget(self, blob: Blob) -> None:
        """Frees the devices' memory of a blob that no request will need again."""
        for worker in self._workers.values():
            worker.device.forget(blob)

    def hurry(self, seconds: float) -> None:
        """After that long, an upload that is cut is no longer resumed."""
        self._queue.resumes_until = time.monotonic() + seconds

    async def release(self) -> None:
        """Gives the devices back. `engage` gets them again."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # A slot's task that is cancelled before it starts has not closed its device.
        leaving = [self._first.pop(url).close() for url in list(self._first)]
        await asyncio.gather(*leaving, *map(self._remove_worker, list(self._workers.values())))

    async def run(self, request: Request, patience_s: float = math.inf) -> Measured:
        """Queues a request and waits for its result.

        Raises `KilledDevicesError` if the request is banned for losing devices. Raises `PoolError`
        if no device has been online for `patience_s`, or if the queue gives the request up.
        """
        self._queue.add(request)
        last_online, losses_before = time.monotonic(), self._fruitless_losses
        try:
            while not (await asyncio.wait([request.answer], timeout=1))[0]:
                for task in self._tasks:
                    if task.done():
                        task.result()  # it ends early only by a fault of this machine
                losses = self._fruitless_losses - losses_before
                if patience_s < math.inf and losses > _MOST_FRUITLESS * self.size:
                    raise PoolError(f"its devices keep being lost{self._last_trouble}")
                if self.online:
                    last_online = time.monotonic()
                elif time.monotonic() - last_online > patience_s:
                    raise PoolError(f"no device is left to run it on{self._last_trouble}")
            return request.answer.result()
        finally:
            request.answer.cancel()

    async def _find(
        self, url: DeviceUrl, check: Callable[[Device], Awaitable[None]] | None, patience_s: float
    ) -> None:
        """Finds a device of the URL that passes `check`, and keeps it in `_first`.

        Devices that fail are held until the end, or a tracker would offer the same one again.
        """
        errors: list[TunefleetError] = []
        failed: list[Device] = []
        try:
            for attempt in range(self._counts[url]):
                try:
                    if url not in self._first:
                        waited_s = _QUIET_WAIT_S if attempt else patience_s
                        self._first[url] = await self._open(url, waited_s)
                    return await check(self._first[url]) if check else None
                except TunefleetError as error:
                    self._log.write(str(error))
                    errors.append(error)
                    if url in self._first:
                        failed.append(self._first.pop(url))
                    elif isinstance(error, NoFreeDeviceError):
                        break
            raise errors[0]
        finally:
            await asyncio.gather(*(device.close() for device in failed))

    async def _open(self, url: DeviceUrl, patience_s: float | None) -> Device:
        waiting = f"Waiting for a device at {url}"
        notice = asyncio.get_running_loop().call_later(_QUIET_WAIT_S, self._log.note, waiting)
        if self._tasks or (patience_s or 0) <= _QUIET_WAIT_S or not url.is_queued:
            notice.cancel()
        try:
            checks, transport = Checks(), self._transports[url]
            await transport.set_up()
            return await Device.open(await transport.connect(checks, patience_s), checks, url)
        finally:
            notice.cancel()

    async def _check_kind(self, device: Device) -> None:
        lacking = set(self.profile.extensions) - set(device.profile.extensions)
        if lacking or not device.profile.is_like(self.profile):
            raise OtherKindError(
                f"{device.name} is {device.profile.summary}, unlike {self.profile.summary}",
                "Tune for each kind of device in a folder of its own",
            )
        device.profile = self.profile

    async def _check(self, device: Device) -> None:
        """This takes no timing lock, since a few milliseconds of work spoil no timing."""
        await self._check_kind(device)
        self._machines.add(device.machine)
        if self.health_check:
            await check_health(device, self.health_check, timed=False)
            if device.profile.gpu:
                await check_gpu_timer(device, self.health_check, Checks())
            if device.by_host_clock:
                self._log.note(f"On {device.name}, {WRONG_TIMER}", once=True)

    def _add_siblings(self, url: DeviceUrl) -> None:
        """Adds the machine's other GPUs of the same kind, each with a runner of its own.

        This is not for devices behind a TVM server, which has room for only one runner.
        """
        for sibling in (replace(url, gpu=number) for number in self._first[url].sibling_gpus):
            self._transports.setdefault(sibling, transport_for(sibling, self._log.note))
            self._counts[sibling] = 1

    def _spawn(self, task: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(task))

    async def _add_slots(self, url: DeviceUrl) -> None:
        """Starts a slot for each device after the URL's first, and for any that appear later."""
        kept = 1
        while True:
            for _ in range(kept, self._counts[url]):
                self._spawn(self._serve_slot(url, None))
            kept = self._counts[url]
            await asyncio.sleep(_RECOUNT_S)
            try:
                self._counts[url] = max(kept, await self._transports[url].count(Checks()))
            except TunefleetError as error:
                self._log.write(f"cannot count the devices at {url}: {error.cause}")

    async def _serve_slot(self, url: DeviceUrl, worker: DeviceWorker | None) -> None:
        """Serves the queue with one device of the URL, and gets another whenever that is lost."""
        while True:
            worker, loss = worker or await self._acquire_worker(url), None
            spooled = self._spool.sent_bytes
            try:
                await worker.serve()
            except DeviceError as error:
                loss, self._last_trouble = error, f": {error.cause}"
                is_fruitless = not worker.programs_run and spooled == self._spool.sent_bytes
                self._fruitless_losses = self._fruitless_losses + 1 if is_fruitless else 0
                self.on_loss(worker.device.name, error.cause)
                self._present.discard(worker.device.name)
                paused = "" if self.online > 1 else "\nPaused: waiting for a device"
                self._log.note(f"{error.cause}{paused}")
            finally:
                await self._remove_worker(worker, loss)
            worker = None

    async def _remove_worker(self, worker: DeviceWorker, loss: DeviceError | None = None) -> None:
        del self._workers[worker.device.name, worker.device.machine]
        self._programs_run[worker.device.name] += worker.programs_run
        try:
            await worker.settle(loss)
        finally:
            await worker.device.close()

    async def _acquire_worker(self, url: DeviceUrl) -> DeviceWorker:
        """Connects until it gets a healthy device, with recovery actions between the attempts."""
        aside_s, recovery = _RECONNECT_S, Recovery(url, self._transports[url].shell, self._log.note)
        while True:
            device, trouble, pause_s = None, None, _RECONNECT_S
            try:
                device = await self._open(url, None)
                await self._check(device)
                if (
                    device.name,
                    device.machine,
                ) not in self._workers:  # a tracker may lend one twice
                    worker, device = self._new_worker(device), None
                    return worker
            except TunefleetError as error:
                trouble = error
            finally:
                if device:
                    await device.close()
            if isinstance(trouble, UnhealthyError | InputError):
                self._log.note(f"Setting a device aside: {trouble}", once=True)
                pause_s = aside_s = min(2 * aside_s, _LONGEST_ASIDE_S)
            elif trouble:
                self._log.write(trouble.cause)
            if trouble:
                self._last_trouble = f": {trouble.cause}"
                if device and isinstance(trouble, ClosedError):
                    self._last_trouble = f": {device.name} answers, but uploads to it are cut"
                await recovery.escalate(trouble)
            await asyncio.sleep(pause_s)

    def _new_worker(self, device: Device) -> DeviceWorker:
        identity, device.spool = (device.name, device.machine), self._spool
        if self._calibrations and device.name not in self._present:
            self._log.note(f"Using {device.name}")
        self._present.add(device.name)
        calibration = self._calibrations.setdefault(identity, Calibration(self.reference_speed))
        lock, condition = self._locks[device.unit], self.conditions[device.name]
        # An emulator's times mean nothing, so it is not calibrated.
        health_check = None if device.profile.is_emulated else self.health_check
        self._workers[identity] = DeviceWorker(
            device, self._queue, lock, calibration, condition, health_check, self._log
        )
        return self._workers[identity]
