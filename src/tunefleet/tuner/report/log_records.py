"""Parses one line of a log of AutoTVM, auto_scheduler or MetaSchedule."""

import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tunefleet.core.quantities import counted
from tunefleet.tuner.store.stock import FAILED_S

AUTOTVM, AUTO_SCHEDULER, META_SCHEDULE = "AutoTVM", "auto_scheduler", "MetaSchedule"
_ERRORS = {
    1: "the schedule was invalid",
    2: "it did not compile on the host",
    3: "it did not compile on the device",
    4: "it failed to upload, load or run",
    5: "it gave a wrong answer",
    6: "the build timed out",
    7: "the run timed out, or got no device",
    8: "an unknown error",
}
_NOT_REACHED = "no device was got, or the upload or load failed"
_NO_CAUSE = "it failed, and no cause is recorded"


class Record(NamedTuple):
    """One measurement, in the same form for all three tuners. It has a time or an error."""

    tuner: str
    task: str
    target: str
    seconds: float | None
    error: str | None
    suggests_loss: bool  # a lost device would give this error
    timestamp: float | None
    schedule: Callable[[], str]


def read_record(line: str) -> Record | None:
    """Returns None for a line that is not a whole record of any of the three."""
    try:
        match json.loads(line):
            case {"input": [target, name, arguments, *_], "config": {"entity": knobs}, "result": r}:
                return _numbered(AUTOTVM, _call(name, arguments), target, r, partial(_knobs, knobs))
            case {"i": [str(target), name, arguments, *_, {"e": knobs}], "r": r}:
                return _numbered(AUTOTVM, _call(name, arguments), target, r, partial(_knobs, knobs))
            case {"i": [[str(key), target, *_], [_, list(steps)]], "r": r}:
                return _numbered(
                    AUTO_SCHEDULER, key, target, r, partial(counted, len(steps), "step")
                )
            case [int(workload), [[list(steps), list()], times, target, arguments]]:
                seconds = _mean(times or [])
                task = _call(f"workload {workload}", arguments or [])
                kind = " ".join(
                    str(target[k]) for k in ("kind", "mcpu", "arch") if k in (target or ())
                )
                error = None if seconds else _NO_CAUSE if times else "it was not measured"
                return Record(
                    *(META_SCHEDULE, task, kind, seconds, error, error == _NO_CAUSE, None),
                    partial(counted, len(steps), "step"),
                )
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    return None


def _numbered(
    tuner: str, task: str, target: Any, result: Any, schedule: Callable[[], str]
) -> Record:
    """Reads a result of AutoTVM or auto_scheduler, which both give errors as numbers."""
    costs, number, _, timestamp = result
    seconds, error = None if number else _mean(costs), None
    if not seconds:
        not_reached = (tuner, number) == (AUTO_SCHEDULER, 3)
        error = _NOT_REACHED if not_reached else _ERRORS.get(number, _ERRORS[8])
    suggests_loss = error in (_ERRORS[4], _ERRORS[7], _NOT_REACHED)
    stamp = float(timestamp) if math.isfinite(timestamp) else None
    return Record(tuner, task, str(target), seconds, error, suggests_loss, stamp, schedule)


def _mean(costs: Any) -> float | None:
    mean = statistics.fmean(costs) if costs else 0
    return mean if 0 < mean < FAILED_S else None


def _call(name: Any, arguments: Any) -> str:
    """Writes a task as a call. Logs give a tensor's shape and type in either order."""

    def short(value: Any) -> str:
        match value:
            case ["TENSOR", list(shape), kind] | ["TENSOR", kind, list(shape)]:
                return "x".join(map(str, shape)) + ("" if kind == "float32" else f" {kind}")
        return str(value).replace(" ", "")

    return f"{name}({', '.join(map(short, arguments))})"


def _knobs(entities: Any) -> str:
    known = (each for each in entities if isinstance(each, list) and len(each) == 3)
    pairs = [f"{name}={str(value).replace(' ', '')}" for name, _, value in known]
    return " ".join(pairs)
