"""A run's messages to the user, its log file, and the time that it spends in each phase."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TextIO

# A moment in which several phases are under way counts for the first of them.
_PHASES = ("assemble", "measure", "build", "search", "connect", "import", "other")
_MOST_UNWRITTEN = 1000  # some logs never get a file


def printable(text: str) -> str:
    """Escapes control characters, so that text from a device or a model cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class Log:
    """Collects a run's messages, and counts its time by phase.

    `note` is for what the user should see, and `write` for detail. Both go to the log file. The
    latest lines are kept in memory until `write_to` gives that file.
    """

    def __init__(self, show: Callable[[str], None], started: float, verbose: bool = False) -> None:
        self._show = show
        self._verbose = verbose
        self._file: TextIO | None = None
        self._unwritten: deque[str] = deque(maxlen=_MOST_UNWRITTEN)
        self._noted: set[str] = set()
        self._active: Counter[str] = Counter(["other"])
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._counted_to = started

    def write_to(self, file: TextIO | None) -> None:
        """Sets the log file, and writes to it the lines that were waiting for one."""
        self._file = file
        self._flush()

    def note(self, text: str, once: bool = False) -> None:
        """Shows a message and logs it. With `once`, a repeat of the same text is dropped."""
        if once and text in self._noted:
            return
        if once:
            self._noted.add(text)
        self._show(printable(text))
        self._append(text)

    def write(self, text: str) -> None:
        """Logs a message, and shows it only in verbose mode."""
        if self._verbose:
            self._show(printable(text))
        self._append(text)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time spent in the block towards the phase `name`, one of `_PHASES`."""
        self._count_time()
        self._active[name] += 1
        try:
            yield
        finally:
            self._count_time()
            self._active[name] -= 1

    def seconds_by_phase(self) -> dict[str, float]:
        self._count_time()
        return {name: round(seconds, 3) for name, seconds in self._seconds.items()}

    def _count_time(self) -> None:
        now = time.monotonic()
        self._seconds[next(name for name in _PHASES if self._active[name])] += (
            now - self._counted_to
        )
        self._counted_to = now

    def _append(self, text: str) -> None:
        stamp = datetime.now().astimezone().isoformat(timespec="seconds")
        self._unwritten.append(f"{stamp} {printable(text)}".replace("\n", "\n    ") + "\n")
        self._flush()

    def _flush(self) -> None:
        if self._file:
            lines = list(self._unwritten)
            self._unwritten.clear()
            self._file.writelines(lines)
            self._file.flush()
