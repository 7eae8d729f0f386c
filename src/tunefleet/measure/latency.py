"""Times functions in this process, alternating among them so that all meet the same noise."""

import statistics
import time
from collections.abc import Callable, Sequence

# ONNX Runtime's threads spin for a while after a run, and would slow whoever is next.
_REST_S = 0.1


def time_in_turns(
    functions: Sequence[Callable[[], object]], rounds: int, turn_s: float
) -> list[float]:
    """The median seconds of a call to each function. Each runs for `turn_s` in every round."""
    return [statistics.median(taken) for taken in sample_in_turns(functions, rounds, turn_s)]


def sample_in_turns(
    functions: Sequence[Callable[[], object]], rounds: int, turn_s: float
) -> list[list[float]]:
    """The seconds of every call that `time_in_turns` makes, for each function."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, taken in zip(functions, samples, strict=True):
            time.sleep(_REST_S)
            function()
            turn_ends = time.perf_counter() + turn_s
            while (started := time.perf_counter()) < turn_ends:
                function()
                taken.append(time.perf_counter() - started)
    return samples
