"""What a build worker can be asked, and the interface of whatever runs the workers."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tunefleet.errors import TunefleetError
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Kernel, Recipe, Traced

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Built:
    kernel: Kernel
    image: bytes  # the kernel, linked for the runner


@dataclass(frozen=True)
class Job(Generic[Answer]):
    task: Task
    target: Target


@dataclass(frozen=True)
class Define(Job[None]):
    """Fails if TVM cannot express the task."""


@dataclass(frozen=True)
class Propose(Job[Traced | None]):
    seed: int
    parent: Traced | None


@dataclass(frozen=True)
class Build(Job[Built]):
    recipe: Recipe


class JobError(TunefleetError):
    """The job raised, killed its worker or outlasted its deadline. The last line says which."""


class Executor(Protocol):
    slots: int

    async def run(self, job: Job[Answer], deadline_s: float) -> Answer: ...
