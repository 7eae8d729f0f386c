"""How fast each device runs the reference kernel, which makes times from all of them comparable."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence

CALIBRATION_READINGS = 7
# A reading this far from a device's usual one means that it is hot or busy, or has ceased to be.
_DRIFT = 1.2
# Smaller differences are as likely to be noise, and correcting for them would add it.
_SAME_SPEED = 1.1
_FIRST_REST_S, _MOST_REST_S = 4.0, 8.0
_RESTING_SHARE = 0.2
# So many drifts in so many seconds are the device's nature, as in a cloud, and no rest cures that.
_UNSTABLE_DRIFTS, _UNSTABLE_S = 3, 60.0


class ReferenceSpeed:
    """The pace that times are stated at: the fastest that any device has kept."""

    def __init__(self, rescale: Callable[[float], None] | None) -> None:
        """`rescale` gets a factor for all earlier times. Without it, the first pace stays."""
        self.seconds: float | None = None
        self._rescale = rescale

    def go_on_from(self, earlier_s: float | None) -> None:
        """The pace of an earlier run, whose times are all that there are so far."""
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
    """One device's."""

    def __init__(self, reference_speed: ReferenceSpeed) -> None:
        self.usual_s: float | None = None
        self._reference_speed = reference_speed
        self._rest_s = _FIRST_REST_S
        self._rest_counted_at: float | None = None
        self._drifted_at: deque[float] = deque(maxlen=_UNSTABLE_DRIFTS)

    @property
    def scale(self) -> float:
        """Turns a time on this device into one at the standard pace."""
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
        """Rest is rationed, or a device that is always hot when it works would never work."""
        earned = _RESTING_SHARE * (now - (self._rest_counted_at or now))
        self._rest_s, self._rest_counted_at = min(_MOST_REST_S, self._rest_s + earned), now
        if seconds > self._rest_s:
            return False
        self._rest_s -= seconds
        return True
