"""The runner's client: uploads what a program needs, runs it, and waits for the result."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from tunefleet.core.backends import BACKENDS
from tunefleet.core.binary import ProtocolError
from tunefleet.core.checks import Checks
from tunefleet.core.errors import DeviceError
from tunefleet.core.hardware import Profile
from tunefleet.device import gpus, sensors, spool, survey
from tunefleet.device.accelerators import find_accelerator
from tunefleet.device.probes import runs_ratified_vectors
from tunefleet.device.spool import Spool
from tunefleet.device.transports import Link
from tunefleet.device.urls import DeviceUrl
from tunefleet.runtime.formats import gpu, runner
from tunefleet.runtime.formats.runner import Blob, Ended, Processor, Program, Reply, Timing, Verdict

_POLL_S = 0.5
# Under the two seconds after which our server would lend an idle device to another client.
_PING_S = 1.0
_DEADLINE_GRACE_S = 10
# The runner extends a GPU job's deadline while the driver compiles, so allow for that.
_GPU_GRACE_S = 1200
_LISTING_DEADLINE_S = 30
# If the device answered this recently, no ping is needed to show that it is up.
_FRESH_S = 0.02
_MOST_UNSENT_BYTES = 128 << 10
_MOST_KEPT_BYTES = 384 << 20
_MOST_KEPT_LOCAL_BYTES = 128 << 20  # It shares the tune's memory, and sending again is quick.
_MOST_KEPT_BLOBS = 512


class RefusedError(DeviceError):
    """The runner answered, but would not do as it was asked."""


class Device:
    """One connected device, with the runner started on it. Make one with `Device.open`.

    Programs refer to their code and data as blobs, which the runner keeps between runs. This class
    tracks which blobs the device has, sends only the missing ones, and drops the least recently
    used when they take too much memory. A failure of the device or of its link raises
    `DeviceError`. A program that crashes or times out is not such a failure: `run` returns that as
    its verdict. A GPU that is busy or full gives no verdict, but `GpuUnavailableError`.
    """

    profile: Profile
    machine: str  # the kernel's boot id, so devices on the same machine have the same
    unit: str  # the machine or its discrete GPU; devices that share one must not time at once

    def __init__(self, link: Link) -> None:
        self.name = link.name
        self.link = link
        self.sensors: list[str] = []
        self.processor = runner.CPU
        self.sibling_gpus: list[int] = []  # the machine's other GPUs of the same kind
        self.by_host_clock: bool | None = None  # for a GPU, once its own timer has been tested
        self._unsent = b""  # commands to send together with the next request
        self._answered_at = 0.0
        self._exchange: asyncio.Future[bytes] | None = None
        self._asked_at = time.monotonic()
        self._kept: dict[int, int] = {}  # sizes by id, the least recently used first
        self.spool = Spool()  # a pool replaces it with its own
        self._room = 0  # how many bytes of blobs the device may keep

    @classmethod
    async def open(
        cls, link: Link, checks: Checks | None = None, url: DeviceUrl | None = None
    ) -> "Device":
        """Reads the device's profile over `link`, and selects a GPU if the URL asks for one."""
        device, checks = cls(link), checks or Checks()
        try:
            with checks.hop("architecture") as hop:
                cores, files = await device._survey(sensors.FILES)
                device.sensors = sensors.find_sensors(files)
                _, files = await device._survey(survey.files_about(cores.first))
                device.profile = survey.read_profile(link.platform, cores, files, link.is_emulated)
                hop.detail = device.profile.summary
            device.unit = device.machine = files[survey.BOOT_ID].strip() or link.name
            most = _MOST_KEPT_LOCAL_BYTES if link.name == "local" else _MOST_KEPT_BYTES
            device._room = min(most, survey.available_bytes(files) // 4)
            if "v" in device.profile.features and not await runs_ratified_vectors(device):
                device.profile = msgspec.structs.replace(device.profile, features=())
            if url and BACKENDS[url.backend].is_accelerator:
                with checks.hop("accelerator") as hop:
                    hop.detail = await device._use_accelerator(url)
            elif url and BACKENDS[url.backend].is_gpu:
                with checks.hop("GPU") as hop:
                    hop.detail = await device._use_gpu(Processor(url.backend, url.gpu or 0))
        except BaseException:
            await device.close()
            raise
        return device

    async def vitals(self) -> sensors.Vitals:
        return sensors.read_vitals(await self.read_files(self.sensors))

    async def read_files(self, paths: Sequence[str]) -> dict[str, str]:
        """Returns the start of each file's text, which is empty if the file cannot be read."""
        return (await self._survey(paths))[1]

    async def list_gpus(self, backend: str, opened: int | None = None) -> gpu.GpuList:
        command = runner.list_gpus(backend, opened, _LISTING_DEADLINE_S)
        ended = await self._start_and_wait(command, _LISTING_DEADLINE_S)
        if ended.verdict != Verdict.OK:
            trouble = "hangs" if ended.verdict == Verdict.TIMED_OUT else "crashed"
            return gpu.GpuList(
                gpu.Fault.FAILED, f"its driver {trouble}\n{ended.stderr}".strip(), []
            )
        try:
            return gpu.decode_list(ended.returned)
        except ProtocolError as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def forget(self, blob: Blob) -> None:
        if self._kept.pop(blob.id, None) is not None:
            self._unsent += runner.drop(blob.id)

    def missing_bytes(self, blobs: Iterable[Blob]) -> int:
        return sum(len(blob.data) for blob in blobs if blob.id not in self._kept)

    async def upload(self, *programs: Program) -> None:
        """Sends the blobs of these programs that the device lacks.

        Small ones may be held back to go with the next request. When this returns, the device has
        just answered, which shows that it was up before the program ran. If this is cancelled, call
        `reset`.
        """
        for blob in self._make_room([blob for each in programs for blob in each.blobs]):
            if self.spool.holds(blob) and await self._resume_upload(blob):
                continue
            for command in runner.put(blob):
                if len(self._unsent) >= runner.PART_BYTES:
                    await self._ask(b"")
                self._unsent += command
        is_stale = time.monotonic() - self._answered_at > _FRESH_S
        if is_stale or len(self._unsent) > _MOST_UNSENT_BYTES:
            await self.ping()

    async def ping(self) -> None:
        """Sends whatever was held back, and returns once the device has answered."""
        await self._ask(runner.ping())

    async def run(self, program: Program, timing: Timing) -> Ended:
        """Runs a program and returns how it ended. If this is cancelled, call `reset` next."""
        if any(blob.id not in self._kept for blob in program.blobs):
            await self.upload(program)
        deadline_s = timing.deadline_s + (_GPU_GRACE_S if self.profile.gpu else 0)
        command = runner.start(program, timing, self.processor, bool(self.by_host_clock))
        ended = await self._start_and_wait(command, deadline_s)
        has_failed = ended.verdict == Verdict.CRASHED
        if has_failed and (refusal := gpus.find_refusal(self.name, ended.stderr)):
            raise refusal
        return ended

    async def reset(self) -> None:
        """Stops what a cancelled `run` left, and drops all blobs, since one may be half sent."""
        self._kept.clear()
        self._unsent = b""
        await self._ask(runner.reset())

    async def watch(self) -> NoReturn:
        """Pings the device whenever it is idle, and raises `DeviceError` when it is lost."""
        while True:
            await asyncio.sleep(self._asked_at + _PING_S - time.monotonic())
            if time.monotonic() >= self._asked_at + _PING_S:
                await self.ping()

    async def silence(self, seconds: float) -> None:
        """Returns once a request has gone unanswered for `seconds`."""
        while True:
            owed_s = 0 if self._is_quiet() else time.monotonic() - self._asked_at
            if owed_s >= seconds:
                return
            await asyncio.sleep(seconds - owed_s)

    async def exchange(self, request: bytes) -> bytes:
        """Sends one encoded request and returns the reply.

        Concurrent callers go one at a time. Once an exchange has failed, every later one raises the
        same error.
        """
        while earlier := self._exchange:
            await asyncio.shield(earlier)
            if self._exchange is earlier:
                break
        request, self._unsent = self._unsent + request, b""
        self._asked_at, self._answered_at = time.monotonic(), 0
        self._exchange = asyncio.ensure_future(self.link.exchange(request))
        # A cancelled caller must not leave half a message on the link.
        reply = await asyncio.shield(self._exchange)
        self._answered_at = time.monotonic()
        return reply

    async def close(self) -> None:
        with suppress(DeviceError):
            await self.reset()
            if self.spool.sizes:
                await self._ask(runner.clear_spool())
        await self.link.close()

    async def _use_accelerator(self, url: DeviceUrl) -> str:
        found = await find_accelerator(self, url)
        self.profile = msgspec.structs.replace(self.profile, accelerator=found)
        if found.is_simulated:
            self.name += " (simulated)"
            # Its time is counted and not measured, so simulated boards need not take turns.
            if url.is_queued:
                self.unit += f" {self.name}"
        return found.summary

    async def _use_gpu(self, processor: Processor) -> str:
        backend, number = processor.backend, processor.gpu_number
        listed = await self.list_gpus(backend, number)
        if listed.fault or number >= len(listed.gpus):
            raise gpus.explain_fault(self.name, backend, listed)
        kinds, facts = [gpus.read_gpu(backend, each) for each in listed.gpus], listed.gpus[number]
        gpus.check_architecture(self.name, kind := kinds[number])
        self.processor, self.profile = processor, msgspec.structs.replace(self.profile, gpu=kind)
        self.sibling_gpus = [n for n, other in enumerate(kinds) if other == kind and n != number]
        if number:
            self.name += f"?gpu={number}"
        if not facts.is_integrated:
            self.unit += f" {backend} {facts.slot}"
        return (
            f"{kind.summary}, driver {kind.driver}: {kind.threads} threads and "
            f"{kind.shared_bytes >> 10} KiB a block, warps of {kind.warp}"
        )

    async def _start_and_wait(self, command: bytes, deadline_s: float) -> Ended:
        reply = await self._ask(command + runner.wait(_POLL_S))
        give_up = time.monotonic() + deadline_s + _DEADLINE_GRACE_S
        while not isinstance(reply, Ended):
            if time.monotonic() > give_up:
                raise DeviceError(f"{self.name} cannot end a program that is past its deadline")
            reply = await self._ask(runner.wait(_POLL_S))
        return reply

    async def _survey(self, paths: Sequence[str]) -> tuple[runner.Cores, dict[str, str]]:
        reply = await self._ask(runner.survey(paths))
        if not isinstance(reply, runner.Survey) or len(reply.files) != len(paths):
            raise DeviceError(f"{self.name} did not describe itself")
        return reply.cores, dict(zip(paths, reply.files, strict=True))

    def _make_room(self, blobs: list[Blob]) -> Iterator[Blob]:
        """Drops old blobs as needed, and yields those that must be sent."""
        if not blobs:  # A library that is larger than the room stays for its next sample.
            return
        wanted = {blob.id: blob for blob in blobs}
        total = sum(self._kept.values()) + self.missing_bytes(wanted.values())
        for blob_id in list(self._kept):
            if total <= self._room and len(self._kept) <= _MOST_KEPT_BLOBS:
                break
            if blob_id not in wanted:
                total -= self._kept.pop(blob_id)
                self._unsent += runner.drop(blob_id)
        for blob_id, blob in wanted.items():
            if self._kept.pop(blob_id, None) is None:
                yield blob
            self._kept[blob_id] = len(blob.data)

    async def _resume_upload(self, blob: Blob) -> bool:
        """Sends what the device's file lacks of the blob. False if it cannot keep such files."""
        name = self.spool.name(blob)
        await self.ping()  # so that a refusal is about the spool alone
        try:
            stored = await self._ask(runner.spooled(name))
            start = stored.size if isinstance(stored, runner.Spooled) else 0
            for offset in range(start, len(blob.data), spool.PART_BYTES):
                part = blob.data[offset : offset + spool.PART_BYTES]
                await self._ask(runner.spool(name, offset, part))
                self.spool.sent_bytes += len(part)
            await self._ask(runner.unspool(name, blob))
        except RefusedError:
            return False
        return True

    def _is_quiet(self) -> bool:
        return self._exchange is None or self._exchange.done()

    async def _ask(self, request: bytes) -> Reply:
        try:
            reply = runner.decode_reply(await self.exchange(request))
        except ProtocolError as error:
            raise DeviceError(f"{self.name}: {error}") from None
        if isinstance(reply, runner.Refused):
            raise RefusedError(f"{self.name}: {reply.reason}")
        return reply
