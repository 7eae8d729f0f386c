"""What the search and the builder need from a family of schedules."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter


class Constructor(ABC):
    name: ClassVar[str]

    def __init__(self, task: Task, target: Target) -> None:
        self.task = task
        self.target = target

    @classmethod
    @abstractmethod
    def applies(cls, task: Task) -> bool: ...

    @abstractmethod
    def choices(self) -> dict[str, Sequence[int]]:
        """Each knob's values."""

    @abstractmethod
    def estimate(self, knobs: Knobs) -> float:
        """A guess at the relative time, to order the first trials; infinite if not worth one."""

    def ranked(self) -> list[Knobs]:
        choices = self.choices()
        points = [dict(zip(choices, p, strict=True)) for p in itertools.product(*choices.values())]
        return sorted((p for p in points if self.estimate(p) < math.inf), key=self.estimate)


class LoopConstructor(Constructor):
    """Writes the loops of a task's anchor itself."""

    @abstractmethod
    def packing(self, knobs: Knobs) -> Packing | None:
        """How the anchor's second input is laid out at build time."""

    @abstractmethod
    def write(self, knobs: Knobs, code: "KernelWriter") -> None: ...
