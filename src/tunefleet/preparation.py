"""All that can refuse a tune. It runs before the output folder is touched."""

import asyncio
from dataclasses import dataclass

from tunefleet.build.jobs import Build, Define, Executor, JobError
from tunefleet.errors import InputError, TunefleetError
from tunefleet.graph.importing import import_model
from tunefleet.graph.samples import model_inputs
from tunefleet.graph.tasks import Model, Task, extract_tasks
from tunefleet.hardware import Target, derive_target
from tunefleet.journal import Journal
from tunefleet.measure import canary
from tunefleet.measure.fleet import Fleet
from tunefleet.measure.programs import ProgramMaker
from tunefleet.measure.reference import model_answers, task_reference
from tunefleet.options import DEFAULT_BUDGET_S, Options
from tunefleet.search.trials import BUILD_DEADLINE_S
from tunefleet.tensors import Array

_LEAST_PATIENCE_S = 10


@dataclass(frozen=True)
class Prepared:
    model: Model
    target: Target
    programs: ProgramMaker
    inputs: dict[str, Array]
    answers: dict[str, Array]


async def prepare(options: Options, executor: Executor, fleet: Fleet, journal: Journal) -> Prepared:
    with journal.phase("import"):
        graph = await asyncio.to_thread(import_model, options.model, options.shapes)
        inputs = model_inputs(graph)
        answers = await asyncio.to_thread(model_answers, options.model, inputs)

    with journal.phase("connect"):
        await fleet.connect(max(options.budget_s or DEFAULT_BUDGET_S, _LEAST_PATIENCE_S))
    target = derive_target(fleet.profile, options.threads, options.target)

    with journal.phase("import"):
        model = await asyncio.to_thread(extract_tasks, graph, target.lanes)
        target = target.for_weights(model.anchor_weight_bytes)
        programs = ProgramMaker(target)
        task = canary.make_task()
        try:
            built = await executor.run(Build(task, target, canary.RECIPE), BUILD_DEADLINE_S)
        except JobError as error:
            if options.target:
                raise InputError(f"TVM cannot build for this --target: {_cause(error)}") from None
            raise TunefleetError(f"TVM cannot build the test kernel:\n{error}") from None
        await _refuse_inexpressible(model, target, executor, options, journal)
    with journal.phase("connect"):
        await fleet.start(programs.make(task, built))
    return Prepared(model, target, programs, inputs, dict(zip(graph.outputs, answers, strict=True)))


async def _refuse_inexpressible(
    model: Model, target: Target, executor: Executor, options: Options, journal: Journal
) -> None:
    async def problem(task: Task) -> str | None:
        try:
            await executor.run(Define(task, target), BUILD_DEADLINE_S)
            await asyncio.to_thread(task_reference, task)
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            journal.log(f"{task.name}: {error}")
            return f"  {', '.join(node.op for node in task.graph.nodes)}: {_cause(error)}"
        return None

    found = await asyncio.gather(*(problem(t) for t in model.tasks.values() if not t.anchor))
    if problems := list(dict.fromkeys(filter(None, found))):
        raise InputError(
            "\n".join(
                [f"{options.model}: these operators are unsupported in this form:", *problems]
            )
            + "\nExport the model without them"
        )


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]
