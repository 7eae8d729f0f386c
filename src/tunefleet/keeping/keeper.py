"""What `lend` and `watch` share: a device is set aside until it has been brought back."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import NoReturn

from tunefleet.devices.recovery import Ladder
from tunefleet.devices.shells import Shell
from tunefleet.errors import InputError, TunefleetError
from tunefleet.keeping.listing import Kept
from tunefleet.net.tasks import race
from tunefleet.server.board import Board
from tunefleet.server.service import Door, offer
from tunefleet.server.setup import run_here, set_up
from tunefleet.server.supply import Worker

_RETRY_S, _LONGEST_RETRY_S = 1, 30

log = logging.getLogger("tunefleet")


class Keeper(ABC):
    def __init__(self, kept: Kept, shell: Shell | None) -> None:
        self._kept, self._shell = kept, shell
        self._board = Board(kept.key, self, shares=False, name=str(kept.url))
        self._was_ready = False

    @abstractmethod
    async def take(self) -> Worker: ...

    @abstractmethod
    async def _attend(self) -> NoReturn:
        """Starts the device, calls `_ready`, and raises when it is lost."""

    async def run(self, door: Door) -> None:
        self._board.set_aside()
        await race(self._keep(), offer(self._board, door))

    async def _set_up(self) -> None:
        if self._kept.setup:
            await set_up(self._kept.setup, self._shell.run if self._shell else run_here)

    def _ready(self) -> None:
        if not self._was_ready:
            log.info("%s is ready, under the key %r", self._kept.url, self._kept.key)
        self._was_ready = True
        self._board.restore()

    async def _keep(self) -> NoReturn:
        ladder, pause_s = None, _RETRY_S
        while True:
            try:
                await self._attend()
            except TunefleetError as error:
                self._board.set_aside(str(error))
                if self._was_ready or not ladder:
                    ladder, pause_s = Ladder(self._kept.url, self._shell, log.warning), _RETRY_S
                self._was_ready = False
                await ladder.climb(error)
                await asyncio.sleep(pause_s)
                # Refused logins in quick succession get a host banned.
                is_refused = isinstance(error, InputError)
                pause_s = min(2 * pause_s, _LONGEST_RETRY_S) if is_refused else _RETRY_S
