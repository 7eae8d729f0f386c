"""What `tuning.py` needs from the thing that it tunes, in the order in which it asks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tunefleet.compiler.builder.jobs import Built, Executor, Subject
from tunefleet.compiler.origins import NodeOrigin
from tunefleet.compiler.recipes import Kernel, Recipe
from tunefleet.core.hardware import Target
from tunefleet.core.log import Log
from tunefleet.core.tensors import Array
from tunefleet.measure.pool import DevicePool
from tunefleet.runtime.formats.runner import Program
from tunefleet.tuner.options import Options
from tunefleet.tuner.search.history import History
from tunefleet.tuner.search.isolated_selection import (
    isolated_selection_seconds,
    select_in_isolation,
)
from tunefleet.tuner.search.trials import TrialRunner
from tunefleet.tuner.store.database import Store, Trial


class Workload(ABC):
    """Only `read`, `prepare` and `learn_answers` may refuse it, before the folder is touched."""

    name: str
    target: Target  # from `prepare` on
    inputs: dict[str, Array]  # for checking model.so
    weights_bytes = 0
    precision = "float32"

    def read(self) -> None:  # noqa: B027
        """Before there is a device."""

    @abstractmethod
    async def prepare(self, target: Target, executor: Executor, log: Log) -> None: ...

    async def learn_answers(self, pool: DevicePool, patience_s: float) -> None:  # noqa: B027
        """For right answers that only a device can give."""

    @abstractmethod
    def searches(self, store: Store, options: Options) -> Mapping[str, History]:
        """By task key, each going on from its stored trials."""

    def origins(self, key: str) -> Sequence[NodeOrigin]:
        """Where the task with this key comes from in the model, if there is a model."""
        return ()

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
        return isolated_selection_seconds(searches)

    async def choose(
        self, searches: Collection[History], trials: TrialRunner, seconds_left: Callable[[], float]
    ) -> None:
        """Settles which of each task's best trials comes first."""
        await select_in_isolation(searches, trials, seconds_left)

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
