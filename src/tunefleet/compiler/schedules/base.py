"""What the search and the builder need from a family of schedules."""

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
        """Each knob's values."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> float:
        """A guess at the time, in one unit for a task's loop constructors; infinite if hopeless."""

    def estimated(self) -> list[tuple[float, Knobs]]:
        """The points that are worth a trial, the most promising first."""
        if self._estimated is None:
            choices = self.choices()
            points = (dict(zip(choices, p, strict=True)) for p in product(*choices.values()))
            pairs = ((self.estimate(knobs), knobs) for knobs in points)
            self._estimated = sorted((p for p in pairs if p[0] < math.inf), key=lambda p: p[0])
        return self._estimated

    def ranked(self) -> list[Knobs]:
        return [knobs for _, knobs in self.estimated()]


class LoopTemplate(ScheduleTemplate, Generic[Writer]):
    """Writes the loops of a task's anchor itself."""

    @abstractmethod
    def packing(self, knobs: Knobs) -> Packing | None:
        """How the anchor's second input is laid out at build time."""

    @abstractmethod
    def write(self, knobs: Knobs, code: Writer) -> None: ...
