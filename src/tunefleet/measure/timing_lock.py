"""Keeps other work off a machine while it is timing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class TimingLock:
    """A readers-writer lock for one machine or GPU, in which timing is the writer.

    Any number of callers may be `working`, for example building kernels. `timing` keeps new work
    out, waits for the work under way, and then runs alone. When no more timing waits, all the work
    that was held back starts together.
    """

    def __init__(self) -> None:
        self._workers = self._timers = self._held_back = 0
        self._no_workers, self._no_timers = asyncio.Event(), asyncio.Event()
        self._no_workers.set()
        self._one_timer = asyncio.Lock()

    @property
    def is_wanted(self) -> bool:
        """Whether anyone is waiting for the current timing to end."""
        return self._timers > 1 or self._held_back > 0

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        self._held_back += 1
        try:
            while self._timers:
                await self._no_timers.wait()
        finally:
            self._held_back -= 1
        self._workers += 1
        self._no_workers.clear()
        try:
            yield
        finally:
            self._workers -= 1
            if not self._workers:
                self._no_workers.set()

    @asynccontextmanager
    async def timing(self) -> AsyncIterator[None]:
        self._timers += 1
        self._no_timers.clear()
        try:
            async with self._one_timer:
                await self._no_workers.wait()
                yield
        finally:
            self._timers -= 1
            if not self._timers:
                self._no_timers.set()
