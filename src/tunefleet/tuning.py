"""A tune from end to end: check, prepare, search, choose, assemble, write."""

import asyncio
import math
import sqlite3
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from tunefleet import checkup, constructors
from tunefleet.assemble.assembler import Assembler, Assembly
from tunefleet.assemble.header import header_text
from tunefleet.build.jobs import Executor
from tunefleet.goals.base import Goal
from tunefleet.hardware import Target, derive_target
from tunefleet.journal import Journal, printable
from tunefleet.measure.fleet import Fleet
from tunefleet.measure.latency import time_in_turns
from tunefleet.measure.requests import LOSSES_TO_BAN
from tunefleet.net.tasks import Background
from tunefleet.options import DEFAULT_BUDGET_S, Options
from tunefleet.quantities import format_duration
from tunefleet.report import result
from tunefleet.report.kernels import kernel_result
from tunefleet.report.page import report_page
from tunefleet.report.progress import Progress, Status
from tunefleet.report.result import DeviceResult, Result, milliseconds
from tunefleet.report.sections import sections_of
from tunefleet.report.tunes import Snapshot, read_tune
from tunefleet.runtime import model as wrapper
from tunefleet.search import exchange
from tunefleet.search.allocation import model_seconds
from tunefleet.search.history import History
from tunefleet.search.loop import SearchLoop
from tunefleet.search.trials import TrialRunner
from tunefleet.store import folder
from tunefleet.store.database import Context, Store, last_profile
from tunefleet.trail import Trail

_PROGRESS_PERIOD_S, _SNAPSHOT_PERIOD_S = 0.5, 2
_LATENCY_ROUNDS, _LATENCY_TURN_S = 4, 0.1
_LEAST_PATIENCE_S = 10
_CHOOSING_SHARE = 0.17


class Tuning:
    _store: Store
    _searches: Mapping[str, History] = {}

    def __init__(
        self, goal: Goal, options: Options, progress: Progress, verbose: bool, started: float
    ) -> None:
        self.has_begun = False  # from then on, stopping early still writes a model
        self._goal = goal
        self._options = options
        self._progress = progress
        self._started = started
        self._journal = Journal(progress.note, started, verbose)
        self._fleet = Fleet(options.devices, self._journal, self._rescale)
        self._budget_s = options.budget_s or (math.inf if options.trials else DEFAULT_BUDGET_S)

    def stop_searching(self) -> None:
        self._journal.note("Stopping: writing the best model so far")
        self._budget_s = 0

    async def run(self, executor: Executor, output: folder.OutputFolder) -> Result:
        goal, options, journal, fleet = self._goal, self._options, self._journal, self._fleet
        database = output.path / folder.DATABASE
        if not (options.budget_s or options.trials):
            journal.note(f"Using the default budget of {format_duration(DEFAULT_BUDGET_S)}")
        imported = options.import_database and exchange.read_database(options.import_database)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(fleet.release)
            await self._prepare(executor, database)

            output.create()
            self.has_begun = True
            self._store = store = stack.enter_context(
                closing(Store(database, _context(goal.target)))
            )
            journal.write_to(stack.enter_context(output.open_log()))
            stack.callback(journal.write_to, None)
            stack.push_async_callback(fleet.release)  # its posts write to the store
            self._resume()
            stack.push_async_callback((writers := Background()).cancel)
            writers.start(self._keep_snapshot())
            searches = self._searches.values()

            trials = TrialRunner(
                goal.target, executor, goal.make_program, goal.observe, fleet, store, journal
            )
            if imported:
                await exchange.import_records(imported, searches, trials)
            trials_left = (options.trials or math.inf) - goal.trials_done(store)
            stops_stalled = options.use_cache and not options.trials
            loop = SearchLoop(searches, trials, trials_left, self._search_s, stops_stalled)
            await self._search(loop)
            executor.abandon_jobs()
            if not fleet.profile.is_emulated:
                await goal.choose(searches, trials, self._choosing_s)

            with journal.phase("assemble"):
                assembly = await Assembler(goal, self._searches, trials).assemble()
                await fleet.release()
                await writers.cancel()
                outcome = await self._write(assembly, output)
                await goal.conclude(trials, {k: c.recipe for k, c in assembly.choices.items()})
            if options.export_database:
                await exchange.export_records(options.export_database, searches, trials)
            return outcome

    async def _prepare(self, executor: Executor, database: Path) -> None:
        """All that can refuse a tune. The output folder is not touched yet."""
        goal, options, journal, fleet = self._goal, self._options, self._journal, self._fleet
        patience_s = max(options.budget_s or DEFAULT_BUDGET_S, _LEAST_PATIENCE_S)
        checkup.check_install(Trail())
        with journal.phase("import"):
            await asyncio.to_thread(goal.read)
        with journal.phase("connect"):
            await fleet.connect(patience_s, last_profile(database))
            if options.backend is None:
                await fleet.name_gpus()
            target = derive_target(fleet.profile, options.threads, options.target)
            canary = await checkup.build_canary(target, executor, Trail(), bool(options.target))
            await fleet.vet(canary)
        async with fleet.host.working():
            fleet.engage()
            with journal.phase("import"):
                await goal.prepare(target, executor, journal)
        await goal.learn_answers(fleet, patience_s)

    def _resume(self) -> None:
        store, fleet = self._store, self._fleet
        store.settle_suspects(fleet.machines, LOSSES_TO_BAN)
        fleet.on_loss = store.add_loss
        self._searches = self._goal.searches(store, self._options)
        fleet.standard.go_on_from(store.standard_s())
        known = sum(search.trial_count for search in self._searches.values())
        self._journal.note(
            f"Tuning {len(self._searches)} tasks of {self._goal.name} for {fleet.profile.summary}"
            + (f", going on from {known} trials" if known else "")
        )

    def _rescale(self, factor: float) -> None:
        for search in self._searches.values():
            search.rescale(factor)

    def _seconds_left(self) -> float:
        return self._budget_s - (time.monotonic() - self._started)

    def _finishing_s(self) -> float:
        """The time to link, check and time the model."""
        model_s = model_seconds(self._searches.values()) or 0
        return min(3 + self._goal.weights_bytes / 40e6 + 30 * model_s, self._budget_s / 4)

    def _choosing_s(self) -> float:
        return self._seconds_left() - self._finishing_s()

    def _search_s(self) -> float:
        wanted_s = self._goal.choosing_seconds(self._searches.values())
        return self._choosing_s() - min(wanted_s, _CHOOSING_SHARE * self._budget_s)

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

    async def _keep_snapshot(self) -> None:
        while True:
            async with self._fleet.host.working():
                with suppress(sqlite3.Error):  # the next trial will meet the same, and explain it
                    self._take_snapshot(None)
            await asyncio.sleep(_SNAPSHOT_PERIOD_S)

    def _take_snapshot(self, outcome: Result | None) -> None:
        shown = outcome or self._status()
        snapshot = Snapshot(
            printable(self._goal.name),
            self._fleet.profile.summary,
            time.time(),
            outcome.seconds_by_phase if outcome else self._journal.seconds_by_phase(),
            dict(zip(self._searches, shown.kernels, strict=True)),
            outcome,
        )
        self._store.set_snapshot(msgspec.json.encode(snapshot).decode())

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

    async def _write(self, assembly: Assembly, output: folder.OutputFolder) -> Result:
        output.write(folder.LIBRARY, assembly.library)
        output.write(folder.HEADER, header_text(self._goal.describe()).encode())
        output.write(folder.WRAPPER, Path(wrapper.__file__).read_bytes())
        output.write(folder.RESULT, self._result(assembly).to_json())
        outcome = self._result(assembly, *await asyncio.to_thread(self._time_here, assembly))
        output.write(folder.RESULT, outcome.to_json())
        self._take_snapshot(outcome)
        page = report_page(sections_of(read_tune(output.path / folder.DATABASE)))
        output.write(folder.REPORT, page.encode(errors="replace"))
        return outcome

    def _time_here(self, assembly: Assembly) -> list[float]:
        """Our latency and ONNX Runtime's, as a caller in this process sees them."""
        if assembly.problem or not self._options.is_local or not (peers := self._goal.peers()):
            return []
        ours = wrapper.load(self._options.output, self._options.devices[0].gpu or 0).run
        runs = [partial(run, self._goal.inputs) for run in (ours, *peers)]
        slow = assembly.run is not None and assembly.run.seconds > _LATENCY_TURN_S
        return time_in_turns(runs, 1 if slow else _LATENCY_ROUNDS, _LATENCY_TURN_S)

    def _result(
        self, assembly: Assembly, seconds: float | None = None, reference_s: float | None = None
    ) -> Result:
        fleet, profile = self._fleet, self._fleet.profile
        phases = self._journal.seconds_by_phase()
        return Result(
            format=result.FORMAT,
            verified=assembly.problem is None,
            latency_ms=milliseconds(seconds or (assembly.run.seconds if assembly.run else None)),
            untuned_latency_ms=milliseconds(model_seconds(self._searches.values(), untuned=True)),
            onnxruntime_latency_ms=milliseconds(reference_s),
            wall_s=round(sum(phases.values()), 2),
            backend=profile.backend,
            precision=self._goal.precision,
            relative_error=self._goal.relative_error(assembly.run.outputs)
            if assembly.run
            else None,
            threads=self._goal.target.threads,
            trials=self._store.outcome_counts(),
            device_losses=self._store.device_losses(),
            unverified_reason=assembly.problem,
            kernels=[
                kernel_result(search, assembly.choices[key].recipe, assembly.fallbacks.get(key))
                for key, search in self._searches.items()
            ],
            devices=[
                DeviceResult(
                    name,
                    profile.cpu,
                    profile.architecture,
                    count,
                    profile.is_emulated,
                    fleet.conditions[name].peak_c,
                    fleet.conditions[name].least_percent,
                    profile.gpu.name if profile.gpu else None,
                )
                for name, count in fleet.programs_run.items()
            ],
            seconds_by_phase=phases,
        )


def _context(target: Target) -> Context:
    description = msgspec.json.encode(target, order="sorted").decode()
    return Context(description, version("apache-tvm"), constructors.version_for(target))
