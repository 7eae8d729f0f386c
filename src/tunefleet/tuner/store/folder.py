"""The output folder: its files' names, its lock, and the check that we overwrite only our own."""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tunefleet.core.errors import InputError
from tunefleet.core.files import check_writable_folder, replace_file
from tunefleet.runtime.model import MARKER
from tunefleet.tuner.store.schema import APPLICATION_ID

DATABASE = "tuning.db"
LOG = "tune.log"
LIBRARY = "model.so"
HEADER = "model.h"
WRAPPER = "model.py"
RESULT = "result.json"
REPORT = "report.html"

_SIGNATURE = "Made by tunefleet."
# What marks each file as ours, and within how many bytes of its start.
_MARKS = {
    DATABASE: (APPLICATION_ID, 72),
    LOG: (_SIGNATURE.encode(), 32),
    HEADER: (_SIGNATURE.encode(), 32),
    WRAPPER: (_SIGNATURE.encode(), 32),
    REPORT: (_SIGNATURE.encode(), 64),
    RESULT: (b'"untuned_latency_ms"', 1 << 30),
    LIBRARY: (MARKER, 1 << 30),
}


class OutputFolder:
    """Locks a tune's output folder, and refuses one where it would replace the user's own files.

    Entering it changes nothing on disk, so that bad input leaves the folder as it was. `create`
    makes the folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None

    def __enter__(self) -> "OutputFolder":
        check_writable_folder(self.path, "-o")
        if self.path.exists():
            self._claim()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def create(self) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
        for name in _MARKS:
            for leftover in self.path.glob(f".{name}.*.partial"):
                leftover.unlink()

    def open_log(self) -> TextIO:
        log = (self.path / LOG).open("a", encoding="utf-8")
        if not log.tell():
            log.write(f"# {_SIGNATURE}\n")
        return log

    def write(self, name: str, content: bytes) -> None:
        replace_file(self.path / name, content, 0o777 if name == LIBRARY else 0o666)

    def _claim(self) -> None:
        """Takes the lock, which the system drops when this process ends, however that happens."""
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = "is in use by another tune. Wait for it to end, or give -o another folder"
        else:
            foreign = [name for name in _MARKS if _is_foreign(self.path / name)]
            if not foreign:
                return
            problem = (
                f"holds {', '.join(foreign)}, which tunefleet did not write and would replace. "
                "Move them, or give -o another folder"
            )
        self.__exit__()
        raise InputError(f"{self.path} {problem}")


@contextmanager
def reading_model(folder: Path) -> Iterator[Path]:
    """Gives the path of the folder's model.so. An error in reading it becomes an `InputError`."""
    library = folder.expanduser() / LIBRARY
    if not library.is_file():
        raise InputError(
            f"{folder} holds no tuned model. Give the folder that `tunefleet tune` wrote"
        )
    try:
        yield library
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: {error}") from None


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return os.path.lexists(path)
    if not path.stat().st_size:
        return False
    mark, within = _MARKS[path.name]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(mark, 0, within) < 0
