"""The search within one task of a model: constructed schedules, and MetaSchedule's beside them."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tunefleet.build.jobs import Propose
from tunefleet.constructors import constructors_for
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Constructed, Knobs, Recipe, Traced, Untuned, recipe_text
from tunefleet.search.history import History, Proposal
from tunefleet.store.database import Outcome, Trial

_LEADERS = 3
# What turning one more knob is taken to cost, so that the descent tries near points first.
_STEP_PENALTY = 0.02
_FIRST_SAMPLES = 3
_WITHIN_REACH = 1.5
_EMPTY_SAMPLES_TO_GIVE_UP = 8


class TaskSearch(History):
    task: Task

    def __init__(
        self, task: Task, calls: int, target: Target, seed: int, history: Iterable[Trial] = ()
    ) -> None:
        super().__init__(calls)
        self.task = task
        self._target = target
        self._samples = self._empty_samples = 0

        self._constructors = constructors_for(task, target)
        self._constructor = next(iter(self._constructors.values()))
        points = {name: constructor.ranked() for name, constructor in self._constructors.items()}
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

    def shippable(self) -> Iterator[Recipe]:
        if self.is_scheduled:
            yield from self.ranking()
        for recipe in self._openings:
            if recipe_text(recipe) not in self._trials and not self.is_shunned(recipe):
                yield recipe
        yield Untuned()

    def claim(self, recipe: Recipe) -> bool:
        self._untried.pop(recipe_text(recipe), None)
        return super().claim(recipe)

    def draw(self, answer: Traced | None) -> Recipe | None:
        fresh = answer is not None and self.claim(answer)
        self._empty_samples = 0 if fresh else self._empty_samples + 1
        return answer if fresh else None

    def record(self, trial: Trial) -> None:
        super().record(trial)
        if trial.outcome == Outcome.KILLED_DEVICE:
            self._untried = {k: v for k, v in self._untried.items() if self.is_open(v[0])}

    def _has_ideas(self) -> bool:
        if not self.is_scheduled:
            return self._opening() is not None
        return bool(self._untried) or self._empty_samples < _EMPTY_SAMPLES_TO_GIVE_UP

    def _choices(self, recipe: Constructed) -> Mapping[str, Sequence[int]]:
        return self._constructors[recipe.constructor].choices()

    def _propose(self) -> Proposal:
        if opening := not self.is_scheduled and self._opening():
            return opening
        leaders = [t for t in self._ranking if isinstance(t.recipe, Constructed)][:_LEADERS]
        if self._untried and not self._is_turn_to_sample():
            return min(self._untried.values(), key=lambda point: self._forecast(point, leaders))[0]
        self._samples += 1
        traced = [t.recipe for t in self._ranking if isinstance(t.recipe, Traced)][:_LEADERS]
        mutate = traced and self._samples > _FIRST_SAMPLES and self._random.random() < 0.7
        parent = self._random.choice(traced) if mutate else None
        return Propose(self.task, self._target, self._random.getrandbits(31), parent)

    def _opening(self) -> Recipe | None:
        return next(filter(self.is_open, self._openings), None)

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
