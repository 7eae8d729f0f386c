"""The queue of work that waits for a device."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from tunefleet.core.errors import TunefleetError
from tunefleet.measure.blame import KilledDevicesError, Suspect
from tunefleet.runtime.formats.runner import Blob, Ended, Program, Timing

# A request that is never blamed for its lost devices must still not be retried for ever.
_INTERRUPTIONS_TO_GIVE_UP = 5
_LONG_QUEUE, _CHOICES, _SMALL_UPLOAD_BYTES = 12, 24, 128 << 10


class PoolError(TunefleetError):
    """The pool could not finish a request. That says nothing about the request's programs."""


@dataclass(frozen=True)
class Measured:
    """The result of a request: how each of its programs ended, and on which device."""

    runs: list[Ended]
    device: str
    scale: float  # turns the runs' seconds into times at the reference speed


@dataclass(eq=False)
class Request:
    """Programs to run one after the other on one device, and the future that gets their result."""

    runs: Sequence[tuple[Program, Timing]]
    suspect: Suspect | None = None
    compared: bool = True  # its times count only if the device kept its usual speed
    is_wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    interruptions: int = 0  # how often a device was lost with it
    drifts: int = 0  # how often it was queued again because the device's speed changed
    passed_over: int = 0  # how often it was at the front of a long queue
    answer: asyncio.Future[Measured] = field(default_factory=asyncio.Future)

    @cached_property
    def blobs(self) -> list[Blob]:
        return [blob for program, _ in self.runs for blob in program.blobs]

    def finish(self, outcome: Measured | TunefleetError) -> None:
        if self.answer.done():
            return
        if isinstance(outcome, Measured):
            self.answer.set_result(outcome)
        else:
            self.answer.set_exception(outcome)


class RequestQueue:
    """The requests that wait for a device, shared by all the device workers.

    A request is either here or with exactly one worker, so it cannot be answered twice.
    """

    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._filled = asyncio.Event()
        self.resumes_until = math.inf  # after that time, an upload that is cut is given up
        self.has_lost_devices = False

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        self._filled.set()

    def put_back(self, request: Request) -> None:
        """Puts it at the front, so that a dangerous candidate is banned before similar ones run."""
        self._waiting.appendleft(request)
        self._filled.set()

    def take(
        self, missing_bytes: Callable[[Sequence[Blob]], int], suspects_too: bool
    ) -> Request | None:
        """The next request for a device. `missing_bytes` says how much it would have to upload."""
        while request := self._choose(missing_bytes, suspects_too):
            self._waiting.remove(request)
            if not request.is_wanted():
                request.finish(PoolError("it is no longer wanted"))
            if not request.answer.done():
                return request
        if not self._waiting:
            self._filled.clear()
        return None

    def _choose(
        self, missing_bytes: Callable[[Sequence[Blob]], int], suspects_too: bool
    ) -> Request | None:
        """The first request or, from a long queue, one whose data the device already has.

        Otherwise a large pool would spend its time uploading every task to every device.
        """
        allowed = (each for each in self._waiting if suspects_too or not each.suspect)
        if len(front := list(islice(allowed, _CHOICES))) < _LONG_QUEUE:
            return next(iter(front), None)
        front[0].passed_over += 1
        if front[0].interruptions or front[0].passed_over > _CHOICES:
            return front[0]
        return min(front, key=lambda each: missing_bytes(each.blobs) // _SMALL_UPLOAD_BYTES)

    def has_more_than_suspects(self) -> bool:
        return not all(request.suspect for request in self._waiting)

    async def wait(self) -> None:
        await self._filled.wait()

    def resume(self, request: Request, cause: str) -> None:
        """Queues a request again whose upload was cut after making progress."""
        if time.monotonic() < self.resumes_until:
            self.put_back(request)
        else:
            request.finish(PoolError(cause))

    def lose(self, request: Request, cause: str, blamed: bool) -> None:
        """Handles a request whose device was lost: bans it, gives it up, or queues it again.

        The loss counts towards a ban only if it is `blamed` on the request, and the request has a
        suspect.
        """
        self.has_lost_devices = True
        request.interruptions += 1
        if request.suspect and request.suspect.count_loss(blamed):
            request.finish(KilledDevicesError(f"running at two device losses: {cause}"))
        elif request.interruptions >= _INTERRUPTIONS_TO_GIVE_UP:
            request.finish(PoolError(f"it was cut short {request.interruptions} times: {cause}"))
        else:
            self.put_back(request)
