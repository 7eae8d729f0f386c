"""Helpers for asyncio that never leave a task running after its owner has gone."""

import asyncio
from collections.abc import Awaitable, Collection, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def race(*rivals: Awaitable[_T]) -> _T:
    """Returns the result of whichever awaitable ends first, or raises its exception.

    The other coroutines are cancelled. Futures and tasks that were passed in are left running.
    """
    futures = [asyncio.ensure_future(rival) for rival in rivals]
    owned = [future for future, rival in zip(futures, rivals, strict=True) if future is not rival]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return next(future for future in futures if future.done()).result()
    finally:
        await _cancel(owned)
        # An exception's traceback holds this frame, which must not hold the exception in turn.
        del futures, owned, rivals


async def within(operation: Awaitable[_T], seconds: float | None) -> _T:
    """As `asyncio.wait_for`, which before Python 3.12 can swallow a cancellation."""
    future = asyncio.ensure_future(operation)
    try:
        if not (await asyncio.wait([future], timeout=seconds))[0]:
            raise asyncio.TimeoutError
    except BaseException:
        await _cancel([future])
        raise
    try:
        return future.result()
    finally:
        del future, operation  # as in `race`


async def _cancel(futures: Collection[asyncio.Future[Any]]) -> None:
    for future in futures:
        future.cancel()
    if futures:
        await asyncio.gather(*futures, return_exceptions=True)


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

    async def wait(self) -> None:
        await asyncio.gather(*self._tasks)

    async def cancel(self) -> None:
        await _cancel(self._tasks)
