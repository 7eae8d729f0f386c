"""tuning.db: every trial, committed as it ends. docs/output.md describes the format."""

import sqlite3
import time
from enum import Enum
from pathlib import Path

import msgspec

from tunefleet.errors import InputError
from tunefleet.kernels import Kernel, Recipe, Untuned, recipe_text

APPLICATION_ID = b"TFLT"
FORMAT = 1

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {int.from_bytes(APPLICATION_ID, "big")};
PRAGMA user_version = {FORMAT};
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
    device_losses INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    context INTEGER NOT NULL REFERENCES contexts,
    task TEXT NOT NULL,
    recipe TEXT NOT NULL,
    outcome TEXT NOT NULL,
    seconds REAL,
    device TEXT NOT NULL,
    detail TEXT NOT NULL,
    finished_at REAL NOT NULL,
    kernel BLOB,
    UNIQUE (context, task, recipe)
);
COMMIT;
"""
_ONE_TRIAL = "context = ? AND task = ? AND recipe = ?"


class Outcome(str, Enum):
    OK = "ok"
    BUILD_ERROR = "build_error"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    WRONG = "wrong"
    KILLED_DEVICE = "killed_device"


class Trial(msgspec.Struct, frozen=True):
    recipe: Recipe
    outcome: Outcome
    seconds: float | None = None
    device: str = ""
    detail: str = ""


class Context(msgspec.Struct, frozen=True):
    """All that a trial's result depends on, besides its task and recipe."""

    target: str
    compiler: str
    constructors: int


class Store:
    def __init__(self, path: Path, context: Context) -> None:
        self._database = database = sqlite3.connect(path, isolation_level=None)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(
                    f"{path} is from a newer tunefleet. Upgrade, or use another folder"
                )
            if not version:
                database.executescript(_SCHEMA)
            database.execute("PRAGMA journal_mode = WAL")
            values = msgspec.structs.astuple(context)
            database.execute("INSERT OR IGNORE INTO contexts VALUES (NULL, ?, ?, ?)", values)
            (self._context,) = database.execute(
                "SELECT id FROM contexts WHERE target = ? AND compiler = ? AND constructors = ?",
                values,
            ).fetchone()
            self._run = database.execute(
                "INSERT INTO runs (context, started_at) VALUES (?, ?)", (self._context, time.time())
            ).lastrowid
        except BaseException as error:
            database.close()
            if type(error) is sqlite3.DatabaseError:  # its subclasses are not about the content
                raise InputError(f"{path} is damaged ({error}). Delete it to start again") from None
            raise

    def close(self) -> None:
        self._database.close()

    def add(self, task: str, trial: Trial, kernel: Kernel | None) -> None:
        self._database.execute(
            "INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (context, task, recipe) DO UPDATE SET outcome = excluded.outcome, "
            "seconds = excluded.seconds, detail = excluded.detail, kernel = excluded.kernel",
            (
                self._run,
                *self._identify(task, trial.recipe),
                trial.outcome.value,
                trial.seconds,
                trial.device,
                trial.detail,
                time.time(),
                kernel and msgspec.msgpack.encode(kernel),
            ),
        )

    def trials(self, task: str) -> list[Trial]:
        rows = self._database.execute(
            "SELECT recipe, outcome, seconds, device, detail FROM trials "
            "WHERE context = ? AND task = ? ORDER BY id",
            (self._context, task),
        )
        recipes: msgspec.json.Decoder[Recipe] = msgspec.json.Decoder(Recipe)
        return [Trial(recipes.decode(text), Outcome(kind), *rest) for text, kind, *rest in rows]

    def kernel(self, task: str, recipe: Recipe) -> Kernel | None:
        row = self._database.execute(
            f"SELECT kernel FROM trials WHERE {_ONE_TRIAL}", self._identify(task, recipe)
        ).fetchone()
        return msgspec.msgpack.decode(row[0], type=Kernel) if row and row[0] else None

    def outcome_counts(self) -> dict[str, int]:
        """Over the whole folder. Timing an untuned kernel is a baseline, not a trial."""
        rows = self._database.execute(
            "SELECT outcome, count(*) FROM trials WHERE recipe != ? GROUP BY outcome",
            (recipe_text(Untuned()),),
        )
        return {outcome.value: 0 for outcome in Outcome} | dict(rows.fetchall())

    def set_device_losses(self, count: int) -> None:
        self._database.execute(
            "UPDATE runs SET device_losses = ? WHERE id = ? AND device_losses != ?",
            (count, self._run, count),
        )

    def device_losses(self) -> int:
        return int(self._database.execute("SELECT sum(device_losses) FROM runs").fetchone()[0])

    def _identify(self, task: str, recipe: Recipe) -> tuple[int, str, str]:
        return self._context, task, recipe_text(recipe)
