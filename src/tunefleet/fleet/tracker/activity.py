"""The recent history of the fleet, for its web page and metrics. Grants do not depend on it."""

from collections import deque
from dataclasses import dataclass, field

from tunefleet.fleet.tracker.records import Device, Health
from tunefleet.fleet.tracker.state import Tracker

PERIOD_S, PERIODS = 15, 60
_MOST_EVENTS, _LONGEST_EVENT = 100, 700


@dataclass(slots=True)
class Period:
    """How long a device was observed, held and out of service in one interval of `PERIOD_S`."""

    number: int
    seen_s: float = 0
    held_s: float = 0
    down_s: float = 0


@dataclass(slots=True)
class Use:
    """One device's total time held, and its most recent periods."""

    held_s: float = 0
    periods: deque[Period] = field(default_factory=lambda: deque(maxlen=PERIODS))

    def shares(self) -> list[tuple[float, float]]:
        """Returns the fractions held and out of service for each period, the oldest first."""
        return [
            (round(p.held_s / p.seen_s, 2), round(p.down_s / p.seen_s, 2)) for p in self.periods
        ]


class Activity:
    """Samples each device's use over time, and keeps the tracker's latest log messages."""

    def __init__(self, now: float) -> None:
        self.uses: dict[Device, Use] = {}
        self.events: deque[tuple[float, str]] = deque(maxlen=_MOST_EVENTS)  # the latest first
        self.event_count = 0
        self._sampled_at = now

    def note(self, text: str, now: float) -> None:
        self.event_count += 1
        self.events.appendleft((now, text[:_LONGEST_EVENT]))

    def sample(self, tracker: Tracker, now: float) -> None:
        if (passed_s := now - self._sampled_at) <= 0:
            return
        self._sampled_at, number = now, int(now // PERIOD_S)
        self.uses = {device: self.uses.get(device) or Use() for device in tracker.registry}
        for device, use in self.uses.items():
            if not use.periods or use.periods[-1].number != number:
                use.periods.append(Period(number))
            period = use.periods[-1]
            period.seen_s += passed_s
            if device.health == Health.RESPONSIVE and device.is_held:
                period.held_s, use.held_s = period.held_s + passed_s, use.held_s + passed_s
            elif not device.is_free:
                period.down_s += passed_s
