"""Files: writes that a reader never sees half done, the room for them, and their ends."""

import os
import shutil
from pathlib import Path
from typing import IO

from tunefleet.core.errors import InputError, TunefleetError

_LEAST_FREE_BYTES = 1 << 20


def check_writable_folder(path: Path, flag: str) -> None:
    """It need not exist yet."""
    nearest = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder", f"Give {flag} a folder, or a new name")
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {nearest}", f"Give {flag} another folder")


def check_room(folder: Path) -> None:
    """For after a failure: compilers and databases each have their own words for a full disk."""
    if folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise TunefleetError(
            f"the disk that holds {folder} is full",
            "Make room, and the same command goes on: finished trials are kept",
        )


def write_for_user(path: Path, content: bytes) -> None:
    """To a file that they named."""
    try:
        replace_file(path.expanduser(), content)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A program that has the old file open or mapped keeps the old one."""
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
    """Of a file that another process may still be writing."""
    start = max(0, os.fstat(file.fileno()).st_size - most_bytes)
    return os.pread(file.fileno(), most_bytes, start).decode(errors="replace").strip()
