"""What the long-running commands share: logging, the web port, and stopping on a signal."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from typer import Exit

from tunefleet.cli.output import INTERRUPTED, complain
from tunefleet.net.tasks import race

if TYPE_CHECKING:
    from tunefleet.net.admission import Admission
    from tunefleet.net.web import WebPort


def open_web_port(
    host: str,
    port: int | None,
    admission: "Admission",
    hosts: list[str] | None,
    origins: list[str] | None,
) -> "WebPort | None":
    """Binds the web port, if one is given. Only then are its libraries imported.

    A light install lacks them.
    """
    if not port:
        return None
    from tunefleet.net.listener import bind
    from tunefleet.net.web import WebPort, WebRules

    rules = WebRules.from_flags(admission, hosts or (), origins or ())
    return WebPort(bind(host, port, port, "--web-port"), rules)


class _Lines(logging.Handler):
    """Logs to standard error, with control characters escaped and further lines indented."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(self.format(record).replace("\n", "\n    "))


def run_until_stopped(service: Callable[[], Awaitable[None]], silent: bool, verbose: bool) -> None:
    handler, log = _Lines(), logging.getLogger("tunefleet")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.WARNING if silent else logging.INFO)
    received: list[int] = []

    async def until_a_signal() -> None:
        stopped = asyncio.Event()

        def stop(number: int) -> None:
            received.append(number)
            stopped.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await stopped.wait()

    async def main() -> None:
        await race(until_a_signal(), service())

    asyncio.run(main())
    if signal.SIGINT in received:
        raise Exit(INTERRUPTED)
