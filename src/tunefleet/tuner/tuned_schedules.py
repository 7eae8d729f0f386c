"""Reads from a tune's folder what `tunefleet build --from` takes over."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunefleet.compiler.recipes import Recipe, recipe_label
from tunefleet.core.errors import InputError
from tunefleet.core.hardware import Target
from tunefleet.tuner.report.tunes import Snapshot
from tunefleet.tuner.store.folder import DATABASE
from tunefleet.tuner.store.snapshots import reading_snapshot


@dataclass(frozen=True)
class TunedSchedules:
    target: Target
    recipes: dict[str, Recipe]  # by task: the one that shipped
    processors: list[str]  # that the library had code for
    float_for_speed: list[str]  # the layers that `--precision` left alone


def read_schedules(folder: Path, cpu: str | None = None) -> TunedSchedules:
    """Those of the last tune for that processor, or else of the last tune of all."""
    if not (folder / DATABASE).is_file():
        raise InputError(
            f"--from {folder} has no {DATABASE}", "Give a folder that `tunefleet tune` wrote"
        )
    with reading_snapshot(folder / DATABASE) as latest:
        runs = list(latest.runs())
        target, run = next((each for each in runs if each[0].profile.cpu == cpu), runs[0])
        snapshot, recipes = msgspec.json.decode(run.snapshot, type=Snapshot), {}
        for key, kernel in snapshot.kernels.items():
            shipped = (each for each in run.recipes(key) if recipe_label(each) == kernel.schedule)
            if recipe := next(shipped, None):
                recipes[key] = recipe
    result = snapshot.result
    float_for_speed = result.accuracy.float_for_speed if result and result.accuracy else []
    return TunedSchedules(target, recipes, (result and result.processors) or [], float_for_speed)
