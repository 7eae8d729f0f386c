"""Tasks that have an owner."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def race(*rivals: Awaitable[_T]) -> _T:
    """The outcome of the first to end. Coroutines that lose are cancelled, and futures left be."""
    futures = [asyncio.ensure_future(rival) for rival in rivals]
    owned = [future for future, rival in zip(futures, rivals, strict=True) if future is not rival]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in futures if future.done()).result()
    finally:
        for future in owned:
            future.cancel()
        if owned:
            await asyncio.gather(*owned, return_exceptions=True)


class Background:
    """Holds tasks that nobody waits for. An exception in one is a bug, and asyncio reports it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
