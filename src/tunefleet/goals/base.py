"""What `tuning.py` needs from the thing that it tunes, in the order in which it asks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tunefleet.build.jobs import Built, Executor, Subject
from tunefleet.hardware import Target
from tunefleet.journal import Journal
from tunefleet.kernels import Kernel, Recipe
from tunefleet.measure.fleet import Fleet
from tunefleet.options import Options
from tunefleet.search.finals import finals_seconds, hold_finals
from tunefleet.search.history import History
from tunefleet.search.trials import TrialRunner
from tunefleet.store.database import Store, Trial
from tunefleet.tensors import Array
from tunefleet.wire.runner import Program


class Goal(ABC):
    """Only `read`, `prepare` and `learn_answers` may refuse it, before the folder is touched."""

    name: str
    target: Target  # from `prepare` on
    inputs: dict[str, Array]  # for checking model.so
    weights_bytes = 0
    precision = "float32"

    def read(self) -> None:  # noqa: B027
        """Before there is a device."""

    @abstractmethod
    async def prepare(self, target: Target, executor: Executor, journal: Journal) -> None: ...

    async def learn_answers(self, fleet: Fleet, patience_s: float) -> None:  # noqa: B027
        """For right answers that only a device can give."""

    @abstractmethod
    def searches(self, store: Store, options: Options) -> Mapping[str, History]:
        """By task key, each going on from its stored trials."""

    @abstractmethod
    def trials_done(self, store: Store) -> int:
        """What the limit on trials counts."""

    @abstractmethod
    def make_program(self, task: Subject, built: Built) -> Program:
        """Any thread may call it."""

    async def observe(self, trial: Trial) -> None:  # noqa: B027
        """Hears of each trial once it is stored."""

    def choosing_seconds(self, searches: Collection[History]) -> float:
        """What `choose` could use."""
        return finals_seconds(searches)

    async def choose(
        self, searches: Collection[History], trials: TrialRunner, seconds_left: Callable[[], float]
    ) -> None:
        """Settles which of each task's best trials comes first."""
        await hold_finals(searches, trials, seconds_left)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What model.so says of itself."""

    @abstractmethod
    def link(self, kernels: Mapping[str, Kernel]) -> bytes: ...

    @abstractmethod
    def disagreement(self, outputs: Mapping[str, Array]) -> str | None:
        """What is wrong with the outputs of model.so for `inputs`, if anything is."""

    def relative_error(self, outputs: Mapping[str, Array]) -> float | None:
        """Of the same outputs."""
        return None

    def peers(self) -> list[Callable[[Mapping[str, Array]], object]]:
        """What to time model.so against on this machine."""
        return []

    async def conclude(self, trials: TrialRunner, shipped: Mapping[str, Recipe]) -> None:  # noqa: B027
        """While the compiler is still there."""
