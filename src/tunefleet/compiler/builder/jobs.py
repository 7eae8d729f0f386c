"""What a build worker can be asked, and the interface of whatever runs the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tunefleet.compiler.recipes import Kernel, Knobs, Recipe, Traced
from tunefleet.compiler.tasks import Task
from tunefleet.core.errors import TunefleetError
from tunefleet.core.hardware import Target

Answer = TypeVar("Answer")
# Each knob's values, of which a recipe holds the positions.
KnobSpace = dict[str, list[Any]]


@dataclass(frozen=True)
class Function:
    """A user's own TIR function, which stands where a model's task would."""

    key: str
    name: str
    flops: int
    code: str  # as TVM serialises it
    template: bytes | None  # pickled; None for MetaSchedule's space
    import_path: tuple[str, ...]  # where the template's modules are


Subject = Task | Function


@dataclass(frozen=True)
class Built:
    kernel: Kernel
    image: bytes  # the kernel, linked for the runner


class Job(Generic[Answer]):
    """Its parameter is the type of its answer."""


@dataclass(frozen=True)
class TaskJob(Job[Answer]):
    task: Subject
    target: Target


@dataclass(frozen=True)
class Define(TaskJob[None]):
    """Fails if TVM cannot express the task."""


@dataclass(frozen=True)
class Propose(TaskJob[Traced | None]):
    seed: int
    parent: Traced | None


@dataclass(frozen=True)
class Build(TaskJob[Built]):
    recipe: Recipe


@dataclass(frozen=True)
class ListKnobs(TaskJob[tuple[KnobSpace, str]]):
    """A function's space, and the trace of one point in it."""


@dataclass(frozen=True)
class TraceOf(TaskJob[str]):
    """All the steps of a recipe's schedule, for `metaschedule.replay`."""

    recipe: Recipe


@dataclass(frozen=True)
class Rank(Job[list[int]]):
    """The positions of the candidates, from the one that a learned model expects most of."""

    measured: Sequence[Sequence[float]]
    scores: Sequence[float]
    candidates: Sequence[Sequence[float]]


@dataclass(frozen=True)
class ArchitectureOf(Job[str | None]):
    """Of a processor, as LLVM names it."""

    processor: str
    likeliest: str  # ARM's cores belong to two


@dataclass(frozen=True)
class BuildModule(Job[bytes]):
    """A scheduled module as a library, built as MetaSchedule's own builder would."""

    code: str
    target: str


@dataclass(frozen=True)
class StockWorkload(TaskJob[str | None]):
    """The hash under which stock TVM would file the task, if it makes one kernel of it."""


@dataclass(frozen=True)
class HashWorkload(Job[str]):
    line: str


@dataclass(frozen=True)
class ReadRecord(TaskJob[tuple[Traced, Knobs | None]]):
    """A MetaSchedule record's schedule, and its place among a function's knobs if it has one."""

    record: str


@dataclass(frozen=True)
class WriteRecord(TaskJob[tuple[str, str] | None]):
    """The workload's line and the record's, unless no trace can express the recipe."""

    recipe: Recipe
    seconds: float


class JobError(TunefleetError):
    """The job raised, killed its worker or outlasted its deadline. The last line says which."""


class RejectedError(JobError):
    """MetaSchedule's post-processing rejected a schedule, usually for passing a GPU's limits."""

    def __init__(self, cause: str = "MetaSchedule's post-processing rejected the trace") -> None:
        super().__init__(cause)


class Executor(Protocol):
    @property
    def slots(self) -> int: ...

    async def run(self, job: Job[Answer], deadline_s: float) -> Answer: ...

    def abandon_jobs(self) -> None:
        """Frees the slots that jobs whose callers were cancelled still hold."""
