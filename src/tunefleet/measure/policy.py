"""How long to time a program, how long to wait for it, and what its time is."""

import signal

from tunefleet.wire.runner import Ended, Timing, Verdict

_WINDOW_S = 0.02
_LONG_WINDOW_S = 0.08
_MODEL_WINDOW_S = 0.5
# No device runs even unscheduled loops more slowly.
_SLOWEST_FLOPS = 2e7
_RUNS_IN_A_TRIAL = 5


def slowest_seconds(flops: int) -> float:
    return flops / _SLOWEST_FLOPS


def candidate_timing(flops: int, best_s: float | None) -> Timing:
    """With a time to beat, a candidate that takes far longer need not be waited for."""
    if best_s is None:
        return Timing(10 + slowest_seconds(flops), _WINDOW_S, _LONG_WINDOW_S)
    return Timing(2 + 8 * _RUNS_IN_A_TRIAL * best_s, _WINDOW_S, _LONG_WINDOW_S, best_s)


def untuned_timing(flops: int, best_s: float | None) -> Timing:
    return Timing(10 + slowest_seconds(flops), _WINDOW_S, _WINDOW_S, best_s or 0)


def model_timing(expected_s: float, timed: bool) -> Timing:
    window = _MODEL_WINDOW_S * timed
    return Timing(20 + 4 * _RUNS_IN_A_TRIAL * expected_s, window, window)


def kernel_seconds(ended: Ended) -> float:
    """The lower quartile: other work on a machine only ever adds time."""
    return sorted(ended.seconds)[len(ended.seconds) // 4]


def describe_failure(ended: Ended, timing: Timing) -> str:
    if ended.verdict == Verdict.TIMED_OUT:
        headline = f"still running after {timing.deadline_s:.3g} s"
    elif ended.verdict == Verdict.WRONG:
        headline = "wrong answer"
    elif ended.signal in set(signal.Signals):
        headline = f"killed by {signal.Signals(ended.signal).name}"
    else:
        headline = "ended without finishing"
    return f"{headline}\n{ended.stderr}".strip()
