"""All that is known of one task's candidates. It does no I/O: trials come in, proposals go out."""

import bisect
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tunefleet.compiler.builder.jobs import Job, Subject
from tunefleet.compiler.recipes import Recipe, Templated, Traced, Untuned, recipe_label, recipe_text
from tunefleet.measure.policy import slowest_seconds
from tunefleet.tuner.store.database import Origin, Outcome, Trial

# A job asks a worker for help, and its answer goes to `draw`.
Proposal = Recipe | Job[Any]

CONTENDING = 1.15  # times the best time: near enough that noise may have decided the order
_UNTUNED = recipe_text(Untuned())
_REAL_GAIN = 0.98
_MOST_BANS = 3
_LONGEST_SHORTLIST = 3
_WORST_LUCK = 2.5


class History(ABC):
    task: Subject

    def __init__(self, calls: int) -> None:
        self.calls = calls
        self.pending = 0
        self.trials_since_gain = 0
        self.starting_points: list[Recipe] = []  # to try before anything that is proposed
        self._trials: dict[str, Trial] = {}
        self._ranking: list[Trial] = []  # those that ran right, the fastest first
        self._claimed: set[str] = set()
        self._banned: list[Recipe] = []
        self._retimed: dict[str, float] = {}  # the finalists' times, when timed against each other

    @abstractmethod
    def _propose(self) -> Proposal: ...

    @abstractmethod
    def _has_ideas(self) -> bool: ...

    @abstractmethod
    def _choices(self, recipe: Templated) -> Mapping[str, Sequence[int]]:
        """Each knob's values, in order."""

    @abstractmethod
    def draw(self, answer: Any) -> Recipe | None:
        """Claims the recipe that comes of a job's answer. None stands for a job that failed."""

    @abstractmethod
    def _adapt(self, recipe: Templated) -> Templated | None:
        """The nearest point that today's template has to one of an older version's, if any."""

    @property
    def best(self) -> Trial | None:
        return self._ranking[0] if self._ranking else None

    @property
    def best_seconds(self) -> float | None:
        return self._ranking[0].seconds if self._ranking else None

    @property
    def untuned(self) -> Trial | None:
        return self._trials.get(_UNTUNED)

    @property
    def trial_count(self) -> int:
        return len(self._trials) - (self.untuned is not None)

    @property
    def is_scheduled(self) -> bool:
        return len(self._ranking) > 1 or any(each.recipe != Untuned() for each in self._ranking)

    @property
    def is_dangerous(self) -> bool:
        return len(self._banned) >= _MOST_BANS

    @property
    def is_exhausted(self) -> bool:
        return self.is_dangerous or not (self._starting_point() or self._has_ideas())

    def propose(self) -> Proposal:
        """Only while not exhausted. The caller claims a recipe."""
        return self._starting_point() or self._propose()

    def start_from(self, outdated: Iterable[Recipe]) -> bool:
        """Tries recipes from other versions of the compiler first. False if none is new."""
        adapted = (self._adapt(each) if isinstance(each, Templated) else each for each in outdated)
        new = [recipe for recipe in adapted if recipe and self.is_open(recipe)]
        self.starting_points += new
        return bool(new)

    def label(self, recipe: Recipe) -> str:
        return recipe_label(recipe)

    def seconds(self, recipe: Recipe) -> float | None:
        trial = self._trials.get(text := recipe_text(recipe))
        return self._retimed.get(text) or (trial.seconds if trial else None)

    def has_failed(self, recipe: Recipe) -> bool:
        trial = self._trials.get(recipe_text(recipe))
        return trial is not None and trial.outcome != Outcome.OK

    def expected_seconds(self, recipe: Recipe) -> float:
        return self.seconds(recipe) or slowest_seconds(self.task.flops)

    def ranking(self) -> Iterator[Recipe]:
        """Those that ran right, the best first."""
        retimed = [
            self._trials[text].recipe
            for text in sorted(self._retimed, key=self._retimed.__getitem__)
        ]
        yield from retimed
        yield from (trial.recipe for trial in self._ranking if trial.recipe not in retimed)

    def shippable(self) -> Iterator[Recipe]:
        """What may ship, the most wanted first. Only the last resort may have failed."""
        yield from self.ranking()
        yield Untuned()

    def shortlist(self) -> list[Recipe]:
        """Who meets in the next final. If its winner was much slower there, others get a turn."""
        if self._retimed:
            winner = min(self._retimed, key=self._retimed.__getitem__)
            contenders, limit = [self._trials[winner]], self._retimed[winner] / CONTENDING
        else:
            leaders = [trial.seconds or 0 for trial in self._ranking[:2]] or [0]
            contenders, limit = [], min(_WORST_LUCK * leaders[0], CONTENDING * leaders[-1])
        for trial in self._ranking:
            if len(contenders) == _LONGEST_SHORTLIST or (trial.seconds or 0) > limit:
                break
            if not (self._retimed and recipe_text(trial.recipe) in self._retimed):
                contenders.append(trial)
        return [trial.recipe for trial in contenders]

    def count_within(self, factor: float) -> int:
        """Of the trials within a factor of the leaders, the first of whom may have been lucky."""
        leaders = [trial.seconds or 0 for trial in self._ranking[:_LONGEST_SHORTLIST]] or [0]
        limit = min(factor * leaders[-1], _WORST_LUCK * leaders[0])
        return bisect.bisect(self._ranking, limit, key=lambda trial: trial.seconds or 0)

    def contenders(self, factor: float, most: int) -> list[Recipe]:
        """The reigning winner, and then those trials."""
        trials = self._ranking[: self.count_within(factor)]
        near = (trial.recipe for trial in trials if trial.origin != Origin.DUPLICATE)
        winner = next(self.ranking())
        return [winner, *(recipe for recipe in near if recipe != winner)][:most]

    def set_winner(self, recipe: Recipe, seconds: float, alone: bool = False) -> None:
        """Among many trials the fastest was also lucky, so a second time outranks any first."""
        if alone:
            self._retimed.clear()
        self._retimed[recipe_text(recipe)] = seconds

    def is_shunned(self, recipe: Recipe) -> bool:
        """What is one step from a candidate that took devices down is likely to do the same."""
        return self.is_dangerous or any(self._are_neighbours(recipe, b) for b in self._banned)

    def is_open(self, recipe: Recipe) -> bool:
        return recipe_text(recipe) not in self._claimed and not self.is_shunned(recipe)

    def claim(self, recipe: Recipe) -> bool:
        """Whether the recipe may be tried. Nothing is tried twice."""
        fresh = self.is_open(recipe)
        self._claimed.add(recipe_text(recipe))
        return fresh

    def record(self, trial: Trial) -> None:
        """A later trial of a recipe replaces the earlier."""
        self.claim(trial.recipe)
        text = recipe_text(trial.recipe)
        gained = (trial.seconds or math.inf) < _REAL_GAIN * (self.best_seconds or math.inf)
        if not isinstance(trial.recipe, Untuned):
            self.trials_since_gain = 0 if gained else self.trials_since_gain + 1
        earlier, self._trials[text] = self._trials.get(text), trial
        self._retimed.pop(text, None)
        if gained:
            self._retimed.clear()
        if earlier and earlier.outcome == Outcome.OK:
            self._ranking.remove(earlier)
        if trial.outcome == Outcome.OK:
            bisect.insort(self._ranking, trial, key=lambda ranked: ranked.seconds or 0)
        elif trial.outcome == Outcome.KILLED_DEVICE:
            self._banned.append(trial.recipe)

    def rescale(self, factor: float) -> None:
        self._ranking = [replace(t, seconds=factor * (t.seconds or 0)) for t in self._ranking]
        self._trials.update((recipe_text(trial.recipe), trial) for trial in self._ranking)
        self._retimed = {text: factor * seconds for text, seconds in self._retimed.items()}

    def _starting_point(self) -> Recipe | None:
        return next(filter(self.is_open, self.starting_points), None)

    def _are_neighbours(self, one: Recipe, other: Recipe) -> bool:
        if isinstance(one, Traced) and isinstance(other, Traced):
            (steps, decisions), (others, theirs) = json.loads(one.trace), json.loads(other.trace)
            return steps == others and sum(each not in theirs for each in decisions) <= 1
        if not (isinstance(one, Templated) and isinstance(other, Templated)):
            return False
        if one.template != other.template:
            return False
        distances = (
            abs(values.index(one.knobs[name]) - values.index(other.knobs[name]))
            for name, values in self._choices(one).items()
        )
        return sum(distances) <= 1
