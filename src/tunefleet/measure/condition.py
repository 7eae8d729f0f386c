"""Decides from a device's temperature and battery whether it must rest."""

from tunefleet.device.sensors import Vitals

_HOT_C, _HOT_BATTERY_C = 80, 45
_HOT_X86_C = 100  # laptops are built to work just below that
_COOLING_C = 5
_LONGEST_COOLING_S = 60
_EMPTY_PERCENT, _CHARGED_PERCENT = 10, 20


class Condition:
    """Follows one device's sensor readings, and keeps their extremes for the report.

    A hot device rests until it has cooled by a few degrees, and one with a low battery until it has
    charged somewhat. If a minute's rest does not cool a device, its temperature limit is raised.
    """

    def __init__(self, architecture: str) -> None:
        self._hot_c = _HOT_X86_C if architecture == "x86_64" else _HOT_C
        self.peak_c: float | None = None
        self.least_percent: float | None = None
        self._is_empty = False
        self._hot_since: float | None = None
        self._allowance_c = 0.0  # for a device that is hot even at rest

    def reason_to_rest(self, vitals: Vitals, now: float) -> str | None:
        if vitals.processor_c:
            self.peak_c = max(vitals.processor_c, self.peak_c or 0)
        if percent := vitals.battery_percent:
            self.least_percent = min(percent, self.least_percent or percent)
        limit = _CHARGED_PERCENT - 1 if self._is_empty else _EMPTY_PERCENT
        self._is_empty = percent is not None and percent <= limit
        if self._is_hot(vitals, now):
            return "it is hot"
        return f"its battery is low, until it has {_CHARGED_PERCENT}%" if self._is_empty else None

    def _is_hot(self, vitals: Vitals, now: float) -> bool:
        processor_c, battery_c = vitals.processor_c or 0, vitals.battery_c or 0
        excess_c = max(processor_c - self._hot_c, battery_c - _HOT_BATTERY_C)
        if self._hot_since is None:
            self._hot_since = now if excess_c >= self._allowance_c else None
        elif excess_c <= self._allowance_c - _COOLING_C:
            self._hot_since = None
        elif now - self._hot_since >= _LONGEST_COOLING_S:
            self._hot_since, self._allowance_c = None, excess_c + _COOLING_C
        return self._hot_since is not None
