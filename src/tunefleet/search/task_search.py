"""The search within one task. It does no I/O: trials come in, and proposals go out."""

import bisect
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunefleet.constructors import constructors_for
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Constructed, Knobs, Recipe, Traced, Untuned, recipe_text
from tunefleet.measure.policy import slowest_seconds
from tunefleet.store.database import Outcome, Trial

_LEADERS = 3
# What turning one more knob is taken to cost, so that the descent tries near points first.
_STEP_PENALTY = 0.02
_REAL_GAIN = 0.98
_FIRST_SAMPLES = 3
_WITHIN_REACH = 1.5
_EMPTY_SAMPLES_TO_GIVE_UP = 8


@dataclass(frozen=True)
class Sample:
    """Asks a worker for a point in MetaSchedule's space."""

    seed: int
    parent: Traced | None


class TaskSearch:
    def __init__(
        self, task: Task, calls: int, target: Target, seed: int, history: Iterable[Trial] = ()
    ) -> None:
        self.task = task
        self.calls = calls
        self.pending = 0
        self.trials_since_gain = 0
        self._trials: dict[str, Trial] = {}
        self._ranking: list[Trial] = []  # those that ran right, the fastest first
        self._claimed: set[str] = set()
        self._samples = self._empty_samples = 0

        constructors = constructors_for(task, target)
        self._constructor = next(iter(constructors.values()))
        points = {name: constructor.ranked() for name, constructor in constructors.items()}
        # Until one of these runs right: each constructor's first choice, then its second.
        self._openings = [
            Constructed(name, knobs)
            for rank in range(2)
            for name, ranked in points.items()
            for knobs in ranked[rank : rank + 1]
        ]
        self._untried = {
            recipe_text(recipe := Constructed(self._constructor.name, knobs)): (
                recipe,
                self._constructor.estimate(knobs),
            )
            for knobs in points[self._constructor.name]
        }
        for trial in history:
            self.record(trial)
            self._samples += isinstance(trial.recipe, Traced)
        # A resumed search must not draw the samples that it has already tried.
        self._random = random.Random(f"{seed} {task.key} {len(self._trials)}")

    @property
    def best(self) -> Trial | None:
        return self._ranking[0] if self._ranking else None

    @property
    def best_seconds(self) -> float | None:
        return self._ranking[0].seconds if self._ranking else None

    @property
    def untuned(self) -> Trial | None:
        return self._trials.get(recipe_text(Untuned()))

    @property
    def trial_count(self) -> int:
        return len(self._trials) - (self.untuned is not None)

    @property
    def is_scheduled(self) -> bool:
        return any(trial.recipe != Untuned() for trial in self._ranking)

    @property
    def is_exhausted(self) -> bool:
        if not self.is_scheduled:
            return self._opening() is None
        return not self._untried and self._empty_samples >= _EMPTY_SAMPLES_TO_GIVE_UP

    def seconds(self, recipe: Recipe) -> float | None:
        trial = self._trials.get(recipe_text(recipe))
        return trial.seconds if trial else None

    def expected_seconds(self, recipe: Recipe) -> float:
        return self.seconds(recipe) or slowest_seconds(self.task.flops)

    def shippable(self) -> Iterator[Recipe]:
        """What may ship, the most wanted first. Only the last resort may have failed."""
        if self.is_scheduled:
            yield from (trial.recipe for trial in self._ranking)
        yield from (recipe for recipe in self._openings if recipe_text(recipe) not in self._trials)
        yield Untuned()

    def claim(self, recipe: Recipe | None) -> bool:
        """Whether the recipe is new. Nothing is tried twice."""
        fresh = recipe is not None and recipe_text(recipe) not in self._claimed
        if recipe is None or isinstance(recipe, Traced):
            self._empty_samples = 0 if fresh else self._empty_samples + 1
        if recipe is not None:
            self._claimed.add(recipe_text(recipe))
            self._untried.pop(recipe_text(recipe), None)
        return fresh

    def record(self, trial: Trial) -> None:
        """A later trial of a recipe replaces the earlier."""
        self.claim(trial.recipe)
        gained = (trial.seconds or math.inf) < _REAL_GAIN * (self.best_seconds or math.inf)
        if not isinstance(trial.recipe, Untuned):
            self.trials_since_gain = 0 if gained else self.trials_since_gain + 1
        earlier = self._trials.get(recipe_text(trial.recipe))
        self._trials[recipe_text(trial.recipe)] = trial
        if earlier in self._ranking:
            self._ranking.remove(earlier)
        if trial.outcome == Outcome.OK:
            bisect.insort(self._ranking, trial, key=lambda ranked: ranked.seconds or 0)

    def propose(self) -> Recipe | Sample:
        """Only while not exhausted. The caller claims what comes of it."""
        if opening := not self.is_scheduled and self._opening():
            return opening
        leaders = [t for t in self._ranking if isinstance(t.recipe, Constructed)][:_LEADERS]
        if self._untried and not self._is_turn_to_sample():
            return min(self._untried.values(), key=lambda point: self._forecast(point, leaders))[0]
        self._samples += 1
        traced = [t.recipe for t in self._ranking if isinstance(t.recipe, Traced)][:_LEADERS]
        mutate = traced and self._samples > _FIRST_SAMPLES and self._random.random() < 0.7
        return Sample(self._random.getrandbits(31), self._random.choice(traced) if mutate else None)

    def _opening(self) -> Recipe | None:
        return next((r for r in self._openings if recipe_text(r) not in self._claimed), None)

    def _is_turn_to_sample(self) -> bool:
        """MetaSchedule gets every third trial while it is close behind, and few otherwise."""
        if self._empty_samples >= _EMPTY_SAMPLES_TO_GIVE_UP:
            return False
        traced = next((t.seconds for t in self._ranking if isinstance(t.recipe, Traced)), None)
        close = (traced or math.inf) < _WITHIN_REACH * (self.best_seconds or 0)
        period = 3 if close or not self.task.anchor else 12
        return self.trial_count + self.pending >= (self._samples + 1) * period

    def _forecast(self, point: tuple[Constructed, float], leaders: list[Trial]) -> float:
        """A leader's time, scaled by the constructor's estimate and by the distance from it."""
        recipe, estimate = point
        forecasts = [
            (leader.seconds or 0)
            * (estimate / self._constructor.estimate(leader.recipe.knobs))
            * (1 + _STEP_PENALTY * _distance(recipe.knobs, leader.recipe.knobs))
            for leader in leaders
            if isinstance(leader.recipe, Constructed)
            and leader.recipe.constructor == recipe.constructor
        ]
        return min(forecasts, default=estimate) * self._random.uniform(1, 1 + _STEP_PENALTY)


def _distance(left: Knobs, right: Knobs) -> int:
    return sum(left[name] != right[name] for name in left)
