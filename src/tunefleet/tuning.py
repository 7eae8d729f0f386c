"""A tune from end to end: model, tasks, search, build, measure, store, assemble."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from tunefleet import constructors
from tunefleet.assemble.assembler import Assembler, Assembly
from tunefleet.assemble.header import header_text
from tunefleet.assemble.library import describe_model
from tunefleet.build.workers import LocalExecutor
from tunefleet.hardware import Target
from tunefleet.journal import Journal
from tunefleet.measure.fleet import Fleet
from tunefleet.measure.latency import time_in_turns
from tunefleet.measure.reference import Reference
from tunefleet.options import DEFAULT_BUDGET_S, Options
from tunefleet.preparation import Prepared, prepare
from tunefleet.quantities import format_duration
from tunefleet.report import result
from tunefleet.report.kernels import kernel_result
from tunefleet.report.progress import Progress, Status
from tunefleet.report.result import DeviceResult, Result, milliseconds
from tunefleet.runtime import model as wrapper
from tunefleet.search.allocation import model_seconds
from tunefleet.search.loop import SearchLoop
from tunefleet.search.task_search import TaskSearch
from tunefleet.search.trials import TrialRunner
from tunefleet.store import folder
from tunefleet.store.database import Context, Store

_PROGRESS_PERIOD_S = 0.5
_LATENCY_ROUNDS, _LATENCY_TURN_S = 4, 0.1


class Tuning:
    _prepared: Prepared
    _store: Store
    _searches: dict[str, TaskSearch]

    def __init__(self, options: Options, progress: Progress, verbose: bool, started: float) -> None:
        self.has_begun = False  # from then on, stopping early still writes a model
        self._options = options
        self._progress = progress
        self._started = started
        self._journal = Journal(progress.note, started, verbose)
        self._fleet = Fleet(options.devices, self._journal)
        self._budget_s = options.budget_s or (math.inf if options.trials else DEFAULT_BUDGET_S)

    def stop_searching(self) -> None:
        self._journal.note("Stopping: writing the best model so far")
        self._budget_s = 0

    async def run(self, executor: LocalExecutor, output: folder.OutputFolder) -> Result:
        options, journal, fleet = self._options, self._journal, self._fleet
        if not (options.budget_s or options.trials):
            journal.note(f"Using the default budget of {format_duration(DEFAULT_BUDGET_S)}")
        async with AsyncExitStack() as stack:
            stack.push_async_callback(fleet.close)
            self._prepared = prepared = await prepare(options, executor, fleet, journal)
            model, target = prepared.model, prepared.target

            output.create()
            self.has_begun = True
            database = output.path / folder.DATABASE
            self._store = store = stack.enter_context(closing(Store(database, _context(target))))
            journal.write_to(stack.enter_context(output.open_log()))
            stack.callback(journal.write_to, None)
            self._searches = searches = {
                key: TaskSearch(task, model.calls[key], target, options.seed, store.trials(key))
                for key, task in model.tasks.items()
            }
            self._announce()

            trials = TrialRunner(target, executor, prepared.programs, fleet, store, journal)
            await self._search(
                SearchLoop(searches.values(), trials, options.trials, self._search_s)
            )
            executor.abandon_jobs()

            with journal.phase("assemble"):
                assembler = Assembler(model, searches, trials, prepared.inputs, prepared.answers)
                assembly = await assembler.assemble()
                output.write(folder.LIBRARY, assembly.library)
                output.write(
                    folder.HEADER, header_text(describe_model(model.graph, target)).encode()
                )
                output.write(folder.WRAPPER, Path(wrapper.__file__).read_bytes())
                output.write(folder.RESULT, self._result(assembly).to_json())
                latencies = await asyncio.to_thread(self._time_here, assembly, output.path)
            outcome = self._result(assembly, *latencies)
            output.write(folder.RESULT, outcome.to_json())
            return outcome

    def _announce(self) -> None:
        known = sum(search.trial_count for search in self._searches.values())
        self._journal.note(
            f"Tuning {len(self._searches)} tasks of {self._options.model.name} for "
            f"{self._fleet.profile.summary}" + (f", going on from {known} trials" if known else "")
        )

    def _seconds_left(self) -> float:
        return self._budget_s - (time.monotonic() - self._started)

    def _search_s(self) -> float:
        """What is left after keeping time to link, check and time the model."""
        weights = sum(value.nbytes for value in self._prepared.model.graph.constants.values())
        finishing = 3 + weights / 40e6 + 30 * (model_seconds(self._searches.values()) or 0)
        return self._seconds_left() - min(finishing, self._budget_s / 4)

    async def _search(self, loop: SearchLoop) -> None:
        async def show_progress() -> None:
            while True:
                async with self._fleet.host.working():
                    self._progress.update(self._status())
                await asyncio.sleep(_PROGRESS_PERIOD_S)

        showing = asyncio.create_task(show_progress())
        try:
            await loop.run()
            self._progress.update(self._status(), final=True)
        finally:
            showing.cancel()
            self._progress.close()

    def _status(self) -> Status:
        searches = self._searches.values()
        return Status(
            [kernel_result(search, next(search.shippable())) for search in searches],
            milliseconds(model_seconds(searches)),
            sum(search.trial_count for search in searches),
            self._options.trials,
            self._seconds_left(),
            self._fleet.online,
        )

    def _time_here(self, assembly: Assembly, path: Path) -> list[float]:
        """Ours and ONNX Runtime's latency, as a caller in this process sees them."""
        if assembly.problem or not self._options.is_local:
            return []
        reference = Reference.of_model(self._options.model, self._prepared.target.threads)
        runs = [
            partial(each.run, self._prepared.inputs) for each in (wrapper.load(path), reference)
        ]
        slow = assembly.run is not None and assembly.run.seconds > _LATENCY_TURN_S
        return time_in_turns(runs, 1 if slow else _LATENCY_ROUNDS, _LATENCY_TURN_S)

    def _result(
        self, assembly: Assembly, seconds: float | None = None, reference_s: float | None = None
    ) -> Result:
        fleet, profile = self._fleet, self._fleet.profile
        self._store.set_device_losses(fleet.losses)
        return Result(
            format=result.FORMAT,
            verified=assembly.problem is None,
            latency_ms=milliseconds(seconds or (assembly.run.seconds if assembly.run else None)),
            untuned_latency_ms=milliseconds(model_seconds(self._searches.values(), untuned=True)),
            onnxruntime_latency_ms=milliseconds(reference_s),
            wall_s=round(time.monotonic() - self._started, 2),
            threads=self._prepared.target.threads,
            trials=self._store.outcome_counts(),
            device_losses=self._store.device_losses(),
            unverified_reason=assembly.problem,
            kernels=[
                kernel_result(search, assembly.choices[key].recipe, assembly.fallbacks.get(key))
                for key, search in self._searches.items()
            ],
            devices=[
                DeviceResult(name, profile.cpu, profile.architecture, count)
                for name, count in fleet.programs_run.items()
            ],
            seconds_by_phase=self._journal.seconds_by_phase(),
        )


def _context(target: Target) -> Context:
    description = msgspec.json.encode(target, order="sorted").decode()
    return Context(description, version("apache-tvm"), constructors.VERSION)
