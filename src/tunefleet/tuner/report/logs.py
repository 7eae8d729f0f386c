"""Summarises a log of AutoTVM, auto_scheduler or MetaSchedule.

Logs can be huge, so one is read a line at a time, in bounded memory.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from tunefleet.core.errors import InputError
from tunefleet.tuner.report.log_records import Record, read_record
from tunefleet.tuner.report.result import milliseconds

FORMAT = 1
_LONGEST_LINE = 4 << 20
_LONGEST_TEXT = 400
_MOST_TASKS = 20_000
_MOST_STREAKS = 100
_SHORTEST_STREAK = 10
_BY_CHANCE = 0.01


class LoggedTask(msgspec.Struct):
    """One task of a log, with its counts and its best record."""

    tuner: str
    name: str
    target: str
    records: int = 0
    failed: int = 0
    best_ms: float | None = None
    best_line: int | None = None
    best_schedule: str | None = None


class Streak(msgspec.Struct, order=True):
    """Consecutive failures of the kinds that a lost device causes. Only a success ends one."""

    records: int
    first_line: int
    last_line: int
    started_at: float | None = None
    ended_at: float | None = None
    ends_the_log: bool = False


class LogReport(msgspec.Struct, frozen=True, tag="log", tag_field="kind"):
    """What `tunefleet report --json` prints for a log. Its fields are a public format."""

    format: int
    log: str
    records: int
    skipped_lines: int
    first_skipped_line: int | None
    tasks: list[LoggedTask]
    errors: dict[str, int]
    suspected_losses: list[Streak]


def read_log(path: Path) -> LogReport:
    tasks: dict[int, LoggedTask] = {}
    errors: Counter[str] = Counter()
    streaks, skipped, first_skipped = _Streaks(), 0, None
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(_lines(file), start=1):
                if record := read_record(line):
                    _add(tasks, record, number, path)
                    streaks.add(record, number)
                    errors.update([record.error] if record.error else ())
                elif not (line.isspace() or line.lstrip().startswith("#")):
                    skipped, first_skipped = skipped + 1, first_skipped or number
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not tasks:
        raise InputError(
            f"{path} holds no record of AutoTVM, auto_scheduler or MetaSchedule",
            "Give a tune's folder, or a log of JSON lines, in UTF-8 and not compressed",
        )
    records = sum(task.records for task in tasks.values())
    listed, counts = list(tasks.values()), dict(errors.most_common())
    return LogReport(
        FORMAT, str(path), records, skipped, first_skipped, listed, counts, streaks.unlikely()
    )


def _lines(file: TextIO) -> Iterator[str]:
    """Yields the file's lines, with an empty string in place of one that is too long."""
    while line := file.readline(_LONGEST_LINE):
        rest = line
        while len(rest) == _LONGEST_LINE and not rest.endswith("\n"):
            line, rest = "", file.readline(_LONGEST_LINE)
        yield line


def _add(tasks: dict[int, LoggedTask], record: Record, line: int, path: Path) -> None:
    if (key := hash(record[:3])) not in tasks:
        if len(tasks) == _MOST_TASKS:
            raise InputError(f"{path} has over {_MOST_TASKS:,} tasks", "Split it")
        tasks[key] = LoggedTask(record.tuner, _cut(record.task), _cut(record.target))
    task, time_ms = tasks[key], milliseconds(record.seconds)
    task.records, task.failed = task.records + 1, task.failed + (time_ms is None)
    if time_ms and (task.best_ms is None or time_ms < task.best_ms):
        task.best_ms, task.best_line, task.best_schedule = time_ms, line, _cut(record.schedule())


def _cut(text: str) -> str:
    """Shortens text, and replaces lone surrogates, which JSON allows but UTF-8 does not."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


class _Streaks:
    """Finds the streaks of failures in a log, and keeps the longest."""

    def __init__(self) -> None:
        self._longest: list[Streak] = []
        self._open: Streak | None = None
        self._passed = self._scattered = 0  # records outside the long streaks

    def add(self, record: Record, line: int) -> None:
        if record.suggests_loss:
            streak = self._open = self._open or Streak(0, line, line, record.timestamp)
            streak.records, streak.last_line = streak.records + 1, line
            streak.ended_at = record.timestamp
        elif record.seconds:
            self._passed += 1
            self._close()

    def unlikely(self) -> list[Streak]:
        """The streaks that are too long to be chance, given how often other runs failed.

        If no run ever passed, there was no working device to lose.
        """
        if not self._passed:
            return []
        if self._open:
            self._open.ends_the_log = True
        self._close()
        total = self._passed + self._scattered
        rate = self._scattered / (total or 1)
        found = (each for each in self._longest if total * rate**each.records < _BY_CHANCE)
        return sorted(found, key=lambda streak: streak.first_line)

    def _close(self) -> None:
        streak, self._open = self._open, None
        if streak and streak.records < _SHORTEST_STREAK:
            self._scattered += streak.records
        elif streak:
            is_full = len(self._longest) == _MOST_STREAKS
            (heapq.heappushpop if is_full else heapq.heappush)(self._longest, streak)
