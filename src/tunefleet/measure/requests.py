"""Work that waits for a device, and who is blamed when a device is lost."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from tunefleet.core.errors import TunefleetError
from tunefleet.runtime.formats.runner import Blob, Ended, Program, Timing

LOSSES_TO_BAN = 2
# Work that cannot be blamed is still not tried without end.
_SETBACKS_TO_GIVE_UP = 5
_LONG_QUEUE, _CHOICES, _SMALL_UPLOAD_BYTES = 12, 24, 128 << 10


class PoolError(TunefleetError):
    """The fleet could not finish a program, and that says nothing about the program."""


class KilledDevicesError(TunefleetError):
    pass


class Suspect:
    """A candidate that has never run right. A subclass may keep this across restarts."""

    losses = 0

    def note(self, running_on: str | None) -> None:
        """Called with the machine before it starts, and with None after, or after a loss."""


@dataclass(frozen=True)
class Measured:
    runs: list[Ended]
    device: str
    scale: float  # turns the runs' seconds into times at the standard pace


@dataclass(eq=False)
class Request:
    """Its programs run one after the other, on one device."""

    runs: Sequence[tuple[Program, Timing]]
    suspect: Suspect | None = None
    compared: bool = True  # its times count only if the device kept its pace
    is_wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    setbacks: int = 0
    drifts: int = 0
    passed_over: int = 0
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
    """A request is either here or with exactly one device, so it cannot be answered twice."""

    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._filled = asyncio.Event()

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        self._filled.set()

    def put_back(self, request: Request) -> None:
        """First, so that a killer is banned before its neighbours have their turn."""
        self._waiting.appendleft(request)
        self._filled.set()

    def take(
        self, missing_bytes: Callable[[Sequence[Blob]], int], suspects_too: bool
    ) -> Request | None:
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
        """From a long queue, one whose data the device has, or a fleet would spend its time
        uploading every task to every device."""
        allowed = (each for each in self._waiting if suspects_too or not each.suspect)
        if len(front := list(islice(allowed, _CHOICES))) < _LONG_QUEUE:
            return next(iter(front), None)
        front[0].passed_over += 1
        if front[0].setbacks or front[0].passed_over > _CHOICES:
            return front[0]
        return min(front, key=lambda each: missing_bytes(each.blobs) // _SMALL_UPLOAD_BYTES)

    def has_more_than_suspects(self) -> bool:
        return not all(request.suspect for request in self._waiting)

    async def wait(self) -> None:
        await self._filled.wait()

    def lose(self, request: Request, cause: str, blamed: bool) -> None:
        request.setbacks += 1
        if suspect := request.suspect:
            suspect.losses += blamed
            suspect.note(None)
        if suspect and suspect.losses >= LOSSES_TO_BAN:
            request.finish(KilledDevicesError(f"running at two device losses: {cause}"))
        elif request.setbacks >= _SETBACKS_TO_GIVE_UP:
            request.finish(PoolError(f"it was cut short {request.setbacks} times: {cause}"))
        else:
            self.put_back(request)
