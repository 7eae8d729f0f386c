"""Decides which task gets the next trial."""

from collections.abc import Iterable

from tunefleet.tuner.search.history import History

# After this many trials without a gain, a task is half as attractive.
_PATIENCE = 4
# A task has stalled after so many such trials: more, the larger its share of the model's time.
_FEWEST_TO_STALL, _TO_STALL_IF_ALL, _MOST_TO_STALL = 4, 800, 150


def next_task(searches: Iterable[History]) -> History | None:
    """Every task is scheduled before any gets more; then trials go where the latency is."""
    searches = list(searches)
    unscheduled = [s for s in searches if not s.is_scheduled and (s.pending or not s.is_exhausted)]
    if unscheduled:
        idle = [search for search in unscheduled if not search.pending]
        return max(idle, key=lambda search: search.calls * search.task.flops, default=None)
    by_promise = sorted(searches, key=_promise, reverse=True)
    return next((search for search in by_promise if not search.is_exhausted), None)


def has_stalled(search: History, trials_this_run: int, model_s: float | None) -> bool:
    share = search.calls * (search.best_seconds or 0) / model_s if model_s else 1
    enough = min(_MOST_TO_STALL, max(_FEWEST_TO_STALL, _TO_STALL_IF_ALL * share))
    return search.is_scheduled and min(search.trials_since_gain, trials_this_run) >= enough


def _promise(search: History) -> float:
    fruitless = search.trials_since_gain + search.pending
    return search.calls * (search.best_seconds or 0) / (1 + fruitless / _PATIENCE)


def model_seconds(searches: Iterable[History], untuned: bool = False) -> float | None:
    """The sum over all calls, once every task has a time."""
    total = 0.0
    for search in searches:
        trial = search.untuned if untuned else search.best
        if trial is None or trial.seconds is None:
            return None
        total += search.calls * trial.seconds
    return total
