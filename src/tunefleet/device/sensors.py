"""Reads a device's temperatures and battery charge from the text of its sysfs files."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ZONES = [f"/sys/class/thermal/thermal_zone{number}" for number in range(100)]
_CHARGE, _BATTERY_TEMPERATURE = (
    f"/sys/class/power_supply/battery/{name}" for name in ("capacity", "temp")
)
_PROCESSOR_ZONE = re.compile(r"cpu|soc|tsens|big|mid|core", re.IGNORECASE)
_LIMIT_ZONE = re.compile(r"trip|limit|lmh", re.IGNORECASE)  # thresholds, not measurements
_PLAUSIBLE_C = (1, 130)

PERIOD_S = 5
FILES = [*(f"{zone}/type" for zone in _ZONES), _CHARGE, _BATTERY_TEMPERATURE]


class Vitals(NamedTuple):
    """One reading of a device's sensors. A value is None if no sensor gave a plausible one."""

    processor_c: float | None = None
    battery_c: float | None = None
    battery_percent: float | None = None

    def __str__(self) -> str:
        forms = ("processor at {:.0f} C", "battery at {:.0f} C", "{:.0f}% charged")
        return ", ".join(form.format(each) for form, each in zip(forms, self, strict=True) if each)


def read_here(paths: Iterable[str]) -> dict[str, str]:
    """Reads files on this machine. As with the runner, one that cannot be read gives empty text."""
    files = dict.fromkeys(paths, "")
    for path in files:
        with suppress(OSError, ValueError):
            files[path] = Path(path).read_text()
    return files


def find_sensors(files: Mapping[str, str]) -> list[str]:
    """Given the contents of `FILES`, returns the paths of the CPU's and battery's sensors."""
    kinds = {zone: files[f"{zone}/type"] for zone in _ZONES}
    zones = [
        f"{zone}/temp"
        for zone, kind in kinds.items()
        if _PROCESSOR_ZONE.search(kind) and not _LIMIT_ZONE.search(kind)
    ]
    return [*zones, *(path for path in (_CHARGE, _BATTERY_TEMPERATURE) if files[path])]


def read_vitals(files: Mapping[str, str]) -> Vitals:
    """Parses the sensors' files. It ignores a charge of 0%, which boards with no battery show."""
    zones = (_number(text, 1000, *_PLAUSIBLE_C) for path, text in files.items() if "zone" in path)
    return Vitals(
        max(filter(None, zones), default=None),
        _number(files.get(_BATTERY_TEMPERATURE, ""), 10, *_PLAUSIBLE_C),
        _number(files.get(_CHARGE, ""), 1, 1, 100),
    )


def _number(text: str, per_unit: int, least: float, most: float) -> float | None:
    value = int(text) / per_unit if re.fullmatch(r"[0-9]{1,9}\n?", text) else 0
    return value if least <= value <= most else None
