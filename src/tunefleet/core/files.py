"""File helpers: atomic writes, checks for permission and disk space, and reading a file's end."""

import os
import shutil
from pathlib import Path
from typing import IO

from tunefleet.core.errors import InputError, TunefleetError

_LEAST_FREE_BYTES = 1 << 20


def check_writable_folder(path: Path, flag: str) -> None:
    """Raises `InputError` unless `path` is a writable folder, or could be created as one."""
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder", f"Give {flag} a folder, or a new name")
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {nearest}", f"Give {flag} another folder")


def check_room(folder: Path) -> None:
    """Raises a clear error if the disk that holds `folder` is full.

    Call it after a failure. Compilers and databases each report a full disk in their own words, so
    it is simpler to look at the disk than to recognise their messages.
    """
    if folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise TunefleetError(
            f"the disk that holds {folder} is full",
            "Make room, and the same command goes on: finished trials are kept",
        )


def write_for_user(path: Path, content: bytes) -> None:
    """Writes a file at a path that the user gave, so a failure is an `InputError`."""
    try:
        replace_file(path.expanduser(), content)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def replace_file(path: Path, content: bytes | memoryview, mode: int = 0o666) -> None:
    """Writes a file atomically. A program that has the old one open or mapped keeps it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def tail(file: IO[bytes], most_bytes: int) -> str:
    """Returns the end of a file as text, without moving the offset that its writer may share."""
    start = max(0, os.fstat(file.fileno()).st_size - most_bytes)
    return os.pread(file.fileno(), most_bytes, start).decode(errors="replace").strip()
