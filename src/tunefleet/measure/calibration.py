"""Makes times from different devices, and from different moments, comparable.

A reading is the time that the health check takes. Each device has a usual reading, and the fastest
of those is the reference speed. A kernel's time is scaled to what it would be at that speed.
"""

import statistics
from collections import deque
from collections.abc import Callable, Sequence

CALIBRATION_READINGS = 7
# A reading this far from a device's usual one is a drift: it has become hot or busy, or recovered.
_DRIFT = 1.2
# Smaller differences are as likely to be noise, and correcting for them would add it.
_SAME_SPEED = 1.1
_FIRST_REST_S, _MOST_REST_S = 4.0, 8.0
_RESTING_SHARE = 0.2  # of the time that passes, which a device may spend resting
# A device that drifts this often is unstable, as virtual machines are, and rest does not help it.
_UNSTABLE_DRIFTS, _UNSTABLE_S = 3, 60.0


class ReferenceSpeed:
    """The speed to which all times are scaled: that of the fastest device calibrated so far.

    `seconds` is the health check's time at that speed. When a clearly faster device appears,
    `rescale` is called with the factor by which to multiply all earlier times. Without `rescale`,
    the first speed stays.
    """

    def __init__(self, rescale: Callable[[float], None] | None) -> None:
        self.seconds: float | None = None
        self._rescale = rescale

    def go_on_from(self, earlier_s: float | None) -> None:
        """Takes over the reference of an earlier run. Call it before this run has any times."""
        found, self.seconds = self.seconds, earlier_s
        if found:
            self.offer(found)

    def offer(self, seconds: float) -> None:
        if self.seconds is None:
            self.seconds = seconds
        elif self._rescale and seconds * _SAME_SPEED < self.seconds:
            earlier, self.seconds = self.seconds, seconds
            self._rescale(seconds / earlier)


class Calibration:
    """One device's usual speed, how often it has drifted from that, and how long it may rest."""

    def __init__(self, reference_speed: ReferenceSpeed) -> None:
        self.usual_s: float | None = None
        self._reference_speed = reference_speed
        self._rest_s = _FIRST_REST_S
        self._rest_counted_at: float | None = None
        self._drifted_at: deque[float] = deque(maxlen=_UNSTABLE_DRIFTS)

    @property
    def scale(self) -> float:
        """The factor that turns a time on this device into one at the reference speed."""
        if not (self.usual_s and self._reference_speed.seconds):
            return 1.0
        ratio = self._reference_speed.seconds / self.usual_s
        return 1.0 if 1 / _SAME_SPEED <= ratio <= _SAME_SPEED else ratio

    def calibrate(self, readings: Sequence[float]) -> None:
        self.usual_s = statistics.median(readings)
        self._reference_speed.offer(self.usual_s)

    def slowdown(self, reading: float) -> float:
        return reading / (self.usual_s or reading)

    def is_usual(self, reading: float) -> bool:
        return 1 / _DRIFT <= self.slowdown(reading) <= _DRIFT

    def note_drift(self, now: float) -> None:
        self._drifted_at.append(now)

    def is_unstable(self, now: float) -> bool:
        return len(self._drifted_at) == _UNSTABLE_DRIFTS and now - self._drifted_at[0] < _UNSTABLE_S

    def take_rest(self, seconds: float, now: float) -> bool:
        """Whether the device may rest for this long. If so, that is taken from its allowance.

        Rest is rationed, or a device that is always hot when it works would never work.
        """
        earned = _RESTING_SHARE * (now - (self._rest_counted_at or now))
        self._rest_s, self._rest_counted_at = min(_MOST_REST_S, self._rest_s + earned), now
        if seconds > self._rest_s:
            return False
        self._rest_s -= seconds
        return True
