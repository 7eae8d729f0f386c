"""Times each task's best few again, in turns on one device, to choose the one that ships."""

import asyncio
import statistics
from collections.abc import Callable, Iterable

from tunefleet.build.jobs import JobError
from tunefleet.measure import policy
from tunefleet.measure.requests import FleetError, Request
from tunefleet.search.history import History
from tunefleet.search.trials import TrialRunner, trial_of
from tunefleet.store.database import Outcome

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 5
_MOST_FINALS = 3


def finals_seconds(searches: Iterable[History]) -> float:
    """What full finals would take."""
    return _MOST_ROUNDS * sum(map(_round_seconds, searches))


def _round_seconds(search: History) -> float:
    count = len(search.finalists())
    return count * policy.trial_seconds(search.best_seconds or 0) if count > 1 else 0


async def hold_finals(
    searches: Iterable[History], trials: TrialRunner, seconds_left: Callable[[], float]
) -> None:
    """Where time is short, only for the tasks that weigh most."""
    contested = [search for search in searches if _round_seconds(search)]
    contested.sort(key=lambda search: -search.calls * (search.best_seconds or 0))
    affordable = seconds_left() / (sum(map(_round_seconds, contested)) or 1)
    rounds = int(max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, affordable)))
    for search in contested * _MOST_FINALS:
        if trials.fleet.online and 0 < rounds * _round_seconds(search) <= seconds_left():
            try:
                await _hold_final(search, trials, rounds)
            except (FleetError, JobError) as error:
                trials.journal.log(f"{search.task.name} has no final: {error}")


async def _hold_final(search: History, trials: TrialRunner, rounds: int) -> None:
    finalists = search.finalists()
    async with trials.fleet.host.working():
        programs = await asyncio.gather(*(trials.program(search.task, r) for r in finalists))
    timing = policy.final_timing(search.best_seconds or 0)
    request = Request([(program, timing) for program in programs] * rounds)
    measured = await trials.fleet.run(request, patience_s=0)
    for position, recipe in enumerate(finalists):
        runs = measured.runs[position :: len(finalists)]
        results = [trial_of(recipe, measured, ended, timing) for ended in runs]
        if failure := next((each for each in results if each.outcome != Outcome.OK), None):
            trials.record(search, failure)
            continue
        seconds = statistics.median(each.seconds or 0 for each in results)
        search.crown(recipe, seconds)
        label = search.label(recipe)
        trials.journal.log(f"{search.task.name} [{label}] in the final: {seconds * 1e6:.2f} us")
