"""Takes one proposal through its build and its measurement, into the store."""

import asyncio
from dataclasses import dataclass

from tunefleet.build.jobs import Build, Built, Executor, JobError, Propose
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.journal import Journal
from tunefleet.kernels import Kernel, Recipe, Untuned, recipe_label
from tunefleet.measure import policy
from tunefleet.measure.fleet import Fleet, KilledDevicesError
from tunefleet.measure.programs import ProgramMaker
from tunefleet.search.task_search import Sample, TaskSearch
from tunefleet.store.database import Outcome, Store, Trial
from tunefleet.wire.runner import Program, Verdict

BUILD_DEADLINE_S = 60.0
# MetaSchedule can unroll a loop into minutes of work for LLVM, and the batch would wait for it.
_SAMPLE_DEADLINE_S = 15.0
# The store keeps the code of kernels this close to the best. Any other can be built again.
_KEPT_WITHIN = 1.1
_OUTCOMES = {
    Verdict.WRONG: Outcome.WRONG,
    Verdict.CRASHED: Outcome.CRASHED,
    Verdict.TIMED_OUT: Outcome.TIMED_OUT,
}


@dataclass
class TrialRunner:
    target: Target
    executor: Executor
    programs: ProgramMaker
    fleet: Fleet
    store: Store
    journal: Journal

    async def attempt(self, search: TaskSearch, proposal: Recipe | Sample) -> bool:
        """The caller has claimed a recipe already. False if no trial came of a sample."""
        async with self.fleet.host.working():
            recipe = (
                await self._draw(search, proposal) if isinstance(proposal, Sample) else proposal
            )
            if recipe is None:
                return False
            try:
                deadline = _SAMPLE_DEADLINE_S if isinstance(proposal, Sample) else BUILD_DEADLINE_S
                built = await self._build(search.task, recipe, deadline)
            except JobError as error:
                self._record(search, Trial(recipe, Outcome.BUILD_ERROR, detail=str(error)))
                return True
            program = await asyncio.to_thread(self.programs.make, search.task, built)
        trial = await self._measure(search, recipe, program)
        near_best = trial.seconds and trial.seconds <= _KEPT_WITHIN * (
            search.best_seconds or trial.seconds
        )
        self._record(search, trial, built.kernel if near_best or recipe == Untuned() else None)
        return True

    async def kernel(self, task: Task, recipe: Recipe) -> Kernel:
        stored = self.store.kernel(task.key, recipe)
        return stored or (await self._build(task, recipe, BUILD_DEADLINE_S)).kernel

    def condemn(self, search: TaskSearch, recipe: Recipe, reason: str) -> None:
        self._record(search, Trial(recipe, Outcome.WRONG, detail=reason))

    async def _draw(self, search: TaskSearch, sample: Sample) -> Recipe | None:
        job = Propose(search.task, self.target, sample.seed, sample.parent)
        try:
            with self.journal.phase("search"):
                recipe = await self.executor.run(job, _SAMPLE_DEADLINE_S)
        except JobError as error:
            self.journal.log(f"{search.task.name}: MetaSchedule could not sample\n{error}")
            recipe = None
        return recipe if search.claim(recipe) else None

    async def _build(self, task: Task, recipe: Recipe, deadline_s: float) -> Built:
        with self.journal.phase("build"):
            return await self.executor.run(Build(task, self.target, recipe), deadline_s)

    async def _measure(self, search: TaskSearch, recipe: Recipe, program: Program) -> Trial:
        choose = policy.untuned_timing if recipe == Untuned() else policy.candidate_timing
        timing = choose(search.task.flops, search.best_seconds)
        try:
            ended, device = await self.fleet.run(program, timing)
        except KilledDevicesError as error:
            return Trial(recipe, Outcome.KILLED_DEVICE, detail=str(error))
        if ended.verdict == Verdict.OK:
            return Trial(recipe, Outcome.OK, policy.kernel_seconds(ended), device)
        detail = policy.describe_failure(ended, timing)
        return Trial(recipe, _OUTCOMES[ended.verdict], None, device, detail)

    def _record(self, search: TaskSearch, trial: Trial, kernel: Kernel | None = None) -> None:
        self.store.add(search.task.key, trial, kernel)
        self.store.set_device_losses(self.fleet.losses)
        search.record(trial)
        time = f" {trial.seconds * 1e6:.2f} us" if trial.seconds else ""
        place = f" on {trial.device}" if trial.device else ""
        headline = f"{search.task.name} [{recipe_label(trial.recipe)}] {trial.outcome.value}"
        self.journal.log(f"{headline}{time}{place}\n{trial.detail}".strip())
