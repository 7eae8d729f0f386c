"""The tables of tuning.db, as one migration for each format. See docs/reference/formats.md."""

import sqlite3
from pathlib import Path

from tunefleet.core.errors import InputError

APPLICATION_ID = b"TFLT"

_FORMAT_1 = f"""
PRAGMA application_id = {int.from_bytes(APPLICATION_ID, "big")};
CREATE TABLE contexts (
    id INTEGER PRIMARY KEY,
    target TEXT NOT NULL,
    compiler TEXT NOT NULL,
    constructors INTEGER NOT NULL,
    UNIQUE (target, compiler, constructors)
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    context INTEGER NOT NULL REFERENCES contexts,
    started_at REAL NOT NULL,
    snapshot TEXT
);
CREATE TABLE losses (
    run INTEGER NOT NULL REFERENCES runs,
    at REAL NOT NULL,
    device TEXT NOT NULL,
    cause TEXT NOT NULL
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    context INTEGER NOT NULL REFERENCES contexts,
    task TEXT NOT NULL,
    recipe TEXT NOT NULL,
    outcome TEXT NOT NULL,
    seconds REAL,
    standard_s REAL,
    device TEXT NOT NULL,
    detail TEXT NOT NULL,
    finished_at REAL NOT NULL,
    kernel BLOB,
    UNIQUE (context, task, recipe)
);
CREATE TABLE suspects (
    context INTEGER NOT NULL REFERENCES contexts,
    task TEXT NOT NULL,
    recipe TEXT NOT NULL,
    losses INTEGER NOT NULL,
    running_on TEXT,
    PRIMARY KEY (context, task, recipe)
) WITHOUT ROWID;
CREATE TABLE winners (
    context INTEGER NOT NULL REFERENCES contexts,
    task TEXT NOT NULL,
    recipe TEXT NOT NULL,
    seconds REAL NOT NULL,
    PRIMARY KEY (context, task)
) WITHOUT ROWID;
"""
# Format 1 told a trial's origin only in the words of its detail, and kept only scaled times.
_FORMAT_2 = """
ALTER TABLE trials ADD COLUMN origin TEXT NOT NULL DEFAULT 'search';
ALTER TABLE trials ADD COLUMN measured_s REAL;
UPDATE trials SET origin = 'earlier_tune', detail = '' WHERE detail = 'known from an earlier tune';
UPDATE trials SET origin = 'duplicate'
    WHERE detail = 'the same code as an earlier trial, so not run again';
"""
_MIGRATIONS = (_FORMAT_1, _FORMAT_2)
FORMAT = len(_MIGRATIONS)


def format_of(database: sqlite3.Connection, path: Path) -> int:
    """Zero for a new file. A file from a newer release is refused."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise InputError(f"{path} is from a newer tunefleet. Upgrade, or use another folder")
    return version


def migrate(database: sqlite3.Connection, path: Path) -> None:
    """Brings a new or older file to the current format, in one transaction."""
    if steps := "".join(_MIGRATIONS[format_of(database, path) :]):
        database.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")
