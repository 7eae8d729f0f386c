"""An ONNX model, whose right answers are ONNX Runtime's."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunefleet.assemble.library import describe_model, link_model
from tunefleet.build.deadlines import BUILD_DEADLINE_S
from tunefleet.build.jobs import Built, Define, Executor, Subject
from tunefleet.errors import InputError, TunefleetError, last_line
from tunefleet.goals.base import Goal
from tunefleet.graph.importing import import_model
from tunefleet.graph.samples import model_inputs
from tunefleet.graph.tasks import Task, extract_tasks
from tunefleet.hardware import Target
from tunefleet.journal import Journal
from tunefleet.kernels import Kernel
from tunefleet.measure.programs import ProgramMaker
from tunefleet.measure.reference import Reference, model_answers, task_reference
from tunefleet.measure.tolerance import model_disagreement
from tunefleet.search.task_search import TaskSearch
from tunefleet.store.database import Store
from tunefleet.tensors import Array, Shape
from tunefleet.wire.runner import Program


class ModelGoal(Goal):
    def __init__(self, path: Path, shapes: Mapping[str, Shape]) -> None:
        self.name = path.name
        self._path, self._shapes = path, dict(shapes)

    def read(self) -> None:
        self._graph = import_model(self._path, self._shapes)

    async def prepare(self, target: Target, executor: Executor, journal: Journal) -> None:
        self.inputs = model_inputs(self._graph)
        answers = await asyncio.to_thread(model_answers, self._path, self.inputs)
        self._answers = dict(zip(self._graph.outputs, answers, strict=True))
        self._model = model = await asyncio.to_thread(extract_tasks, self._graph, target.lanes)
        del self._graph
        self.weights_bytes = sum(value.nbytes for value in model.graph.constants.values())
        self.target = target.for_weights(model.anchor_weight_bytes)
        self._programs = ProgramMaker(self.target)
        await self._refuse_inexpressible(executor, journal)

    def searches(self, store: Store, seed: int) -> dict[str, TaskSearch]:
        return {
            key: TaskSearch(task, self._model.calls[key], self.target, seed, store.trials(key))
            for key, task in self._model.tasks.items()
        }

    def trials_done(self, store: Store) -> int:
        return sum(store.outcome_counts().values())

    def make_program(self, task: Subject, built: Built) -> Program:
        assert isinstance(task, Task)
        return self._programs.make(task, built)

    def describe(self) -> dict[str, Any]:
        return describe_model(self._model.graph, self.target)

    def link(self, kernels: Mapping[str, Kernel]) -> bytes:
        return link_model(self._model, kernels, self.target)

    def disagreement(self, outputs: Mapping[str, Array]) -> str | None:
        return model_disagreement(self._model.graph, outputs, self._answers)

    def peers(self) -> list[Callable[[Mapping[str, Array]], object]]:
        return [Reference.of_model(self._path, self.target.threads).run]

    async def _refuse_inexpressible(self, executor: Executor, journal: Journal) -> None:
        async def problem(task: Task) -> str | None:
            try:
                await executor.run(Define(task, self.target), BUILD_DEADLINE_S)
                await asyncio.to_thread(task_reference, task)
            except Exception as error:  # ONNX Runtime's errors have no base of their own
                if type(error) is TunefleetError:  # it is about this machine
                    raise
                journal.log(f"{task.name}: {error}")
                return f"  {', '.join(node.op for node in task.graph.nodes)}: {last_line(error)}"
            return None

        tasks = self._model.tasks.values()
        found = await asyncio.gather(*(problem(task) for task in tasks if not task.anchor))
        if problems := list(dict.fromkeys(filter(None, found))):
            headline = f"{self._path}: these operators are unsupported in this form:"
            raise InputError("\n".join([headline, *problems]), "Export the model without them")
