"""Chooses the kernels that ship, and checks the whole model against ONNX Runtime."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from tunefleet.assemble.culprits import find_culprit
from tunefleet.assemble.library import describe_model, link_model
from tunefleet.build.jobs import JobError
from tunefleet.errors import TunefleetError
from tunefleet.graph.tasks import Model
from tunefleet.kernels import Kernel, Recipe, Untuned, recipe_label
from tunefleet.measure import policy
from tunefleet.measure.fleet import FleetError
from tunefleet.measure.models import ModelFailure, ModelRun, run_model
from tunefleet.measure.tolerance import model_disagreement
from tunefleet.search.task_search import TaskSearch
from tunefleet.search.trials import TrialRunner
from tunefleet.store.database import Outcome
from tunefleet.tensors import Array


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    kernel: Kernel


@dataclass
class Assembly:
    library: bytes
    choices: dict[str, Choice]
    run: ModelRun | None = None
    problem: str | None = None  # why it is not verified
    fallbacks: dict[str, str] = field(default_factory=dict)  # why a task lost its best kernel


class Assembler:
    def __init__(
        self,
        model: Model,
        searches: Mapping[str, TaskSearch],
        trials: TrialRunner,
        inputs: Mapping[str, Array],
        answers: Mapping[str, Array],
    ) -> None:
        self._model = model
        self._searches = searches
        self._trials = trials
        self._inputs = inputs
        self._answers = answers

    async def assemble(self) -> Assembly:
        fallbacks: dict[str, str] = {}
        choices = await self._for_each_task(untuned=False)
        while True:
            assembly = await self._try(choices)
            assembly.fallbacks = fallbacks
            if assembly.problem is None or not self._trials.fleet.online:
                return assembly
            self._trials.journal.note(f"The model is not right: {assembly.problem}")
            untuned = await self._for_each_task(untuned=True)
            key = await find_culprit(choices, untuned, self._is_right)
            if key is None or not self._trials.fleet.online:
                assembly.problem += self._wrong_untuned()
                return assembly
            search, blamed = self._searches[key], choices[key].recipe
            self._trials.condemn(search, blamed, f"in the whole model, {assembly.problem}")
            # The next best is often the same code with the same fault, so it gets one chance.
            choices[key] = untuned[key] if key in fallbacks else await self._choose(search, False)
            fallbacks[key] = f"{recipe_label(blamed)} made the whole model wrong"
            self._trials.journal.note(
                f"{search.task.name}: {fallbacks[key]}; "
                f"falling back to {recipe_label(choices[key].recipe)}"
            )

    def _wrong_untuned(self) -> str:
        names = [
            search.task.name
            for search in self._searches.values()
            if search.untuned and search.untuned.outcome == Outcome.WRONG
        ]
        return f". TVM gets these wrong even untuned: {', '.join(names)}" if names else ""

    async def _for_each_task(self, untuned: bool) -> dict[str, Choice]:
        chosen = await asyncio.gather(*(self._choose(s, untuned) for s in self._searches.values()))
        return dict(zip(self._searches, chosen, strict=True))

    async def _choose(self, search: TaskSearch, untuned: bool) -> Choice:
        """A task that the search never reached gets its first schedule, checked in the model."""
        failure = ""
        for recipe in (Untuned(),) if untuned else search.shippable():
            try:
                return Choice(recipe, await self._trials.kernel(search.task, recipe))
            except JobError as error:
                failure = str(error)
        raise TunefleetError(f"cannot compile {search.task.name} in any way:\n{failure}")

    async def _is_right(self, choices: dict[str, Choice]) -> bool:
        return (await self._try(choices, timed=False)).problem is None

    async def _try(self, choices: dict[str, Choice], timed: bool = True) -> Assembly:
        trials, graph = self._trials, self._model.graph
        kernels = {key: choice.kernel for key, choice in choices.items()}
        library = await asyncio.to_thread(link_model, self._model, kernels, trials.target)
        assembly = Assembly(library, dict(choices))
        seconds = sum(
            search.calls * search.expected_seconds(choices[key].recipe)
            for key, search in self._searches.items()
        )
        try:
            assembly.run = await run_model(
                trials.fleet,
                library,
                describe_model(graph, trials.target),
                list(self._inputs.values()),
                policy.model_timing(seconds, timed),
            )
            assembly.problem = model_disagreement(graph, assembly.run.outputs, self._answers)
        except (ModelFailure, FleetError) as error:
            assembly.problem = str(error)
        return assembly
