"""The interface of a schedule template, as the search and code generation use it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import ClassVar, Generic, TypeVar

from tunefleet.compiler.recipes import Knobs, Packing
from tunefleet.compiler.tasks import Task
from tunefleet.core.hardware import Target

Writer = TypeVar("Writer")


class ScheduleTemplate(ABC):
    """A family of schedules for one task on one target. Setting its knobs picks one of them.

    A template also has a cost model, which orders the settings before any is measured. Its `name`
    and the names of its knobs are stored in recipes, so they must not change.
    """

    name: ClassVar[str]

    def __init__(self, task: Task, target: Target) -> None:
        self.task = task
        self.target = target
        self._estimated: list[tuple[float, Knobs]] | None = None

    @classmethod
    @abstractmethod
    def applies(cls, task: Task) -> bool: ...

    @abstractmethod
    def choices(self) -> dict[str, Sequence[int]]:
        """The values that each knob may take."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> float:
        """Predicts the run time, or returns infinity for knobs that are not worth a trial.

        The unit is arbitrary, but is the same for all the loop templates that apply to a task.
        """

    def estimated(self) -> list[tuple[float, Knobs]]:
        """Every setting of the knobs with a finite estimate, and that estimate, the least first."""
        if self._estimated is None:
            choices = self.choices()
            points = (dict(zip(choices, p, strict=True)) for p in product(*choices.values()))
            pairs = ((self.estimate(knobs), knobs) for knobs in points)
            self._estimated = sorted((p for p in pairs if p[0] < math.inf), key=lambda p: p[0])
        return self._estimated

    def ranked(self) -> list[Knobs]:
        return [knobs for _, knobs in self.estimated()]


class LoopTemplate(ScheduleTemplate, Generic[Writer]):
    """A template that writes the kernel's TIR itself, rather than scheduling TVM's loops."""

    @abstractmethod
    def packing(self, knobs: Knobs) -> Packing | None:
        """How the weights, the first node's second input, are rearranged at build time."""

    @abstractmethod
    def write(self, knobs: Knobs, code: Writer) -> None:
        """Writes the body of the kernel."""
