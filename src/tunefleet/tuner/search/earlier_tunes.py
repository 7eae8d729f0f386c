"""Shares results between a folder and the user's other tunes."""

from collections.abc import Iterable

from tunefleet.compiler.recipes import Kernel, Recipe, Templated, Untuned
from tunefleet.tuner.search.task_search import TaskSearch
from tunefleet.tuner.search.warm_start import WarmStart, sizes_of
from tunefleet.tuner.store.database import Origin, Outcome, Store, Trial
from tunefleet.tuner.store.winners import Winner, WinnerCache


class EarlierTunes:
    """Reads the user's cache of winners when a tune starts, and adds to it when the tune ends."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache = WinnerCache(store.context)

    def warm_start(self) -> WarmStart:
        warm_start = WarmStart()
        for key, winner in self._cache.latest().items():
            if isinstance(winner.recipe, Templated):
                warm_start.learn(key, winner.sizes, winner.recipe)
        return warm_start

    def recall(self, keys: Iterable[str]) -> set[str]:
        """Stores the cached winner of each task that has no trials yet, and returns those keys."""
        known = set()
        for key in keys:
            if (winner := self._cache.get(key)) and not self._store.trials(key):
                known.add(key)
                trial = Trial(winner.recipe, Outcome.OK, winner.seconds, origin=Origin.EARLIER_TUNE)
                self._store.add(key, trial, winner.kernel)
                if winner.untuned_s:
                    self._store.add(key, Trial(Untuned(), Outcome.OK, winner.untuned_s), None)
        return known

    def keep(self, search: TaskSearch, recipe: Recipe, kernel: Kernel) -> None:
        """Caches a task's winner, unless the cache has one from a longer search.

        Times from different days do not compare, so the number of trials decides. A cached winner
        that failed in this tune is dropped.
        """
        key, earlier = search.task.key, self._cache.get(search.task.key)
        if earlier and search.has_failed(earlier.recipe):
            self._cache.forget(key)
        elif earlier and (search.is_known or earlier.trials > search.trial_count):
            return
        if recipe != Untuned() and (seconds := search.seconds(recipe)):
            sizes, untuned_s = sizes_of(search.task), search.seconds(Untuned())
            self._cache.put(
                key, Winner(recipe, kernel, seconds, sizes, search.trial_count, untuned_s)
            )
