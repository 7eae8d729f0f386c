"""The checks that `doctor` lists, and that every tune makes before it spends any budget."""

import asyncio
import importlib.util
import re
from importlib import metadata
from pathlib import Path

from tunefleet.build.deadlines import BUILD_DEADLINE_S
from tunefleet.build.jobs import ArchitectureOf, Build, Executor, JobError
from tunefleet.errors import InputError, TunefleetError, last_line
from tunefleet.hardware import Target, wrong_architecture
from tunefleet.measure import canary
from tunefleet.measure.programs import ProgramMaker
from tunefleet.trail import Trail
from tunefleet.wire.runner import Program

_TVM_PACKAGES = {"tvm": "apache-tvm", "tvm_ffi": "apache-tvm-ffi"}


def check_install(trail: Trail) -> None:
    with trail.hop("install") as hop:
        found = [f"tunefleet {metadata.version('tunefleet')}"]
        for requirement in metadata.requires("tunefleet") or ():
            if pin := re.fullmatch(r"([\w-]+)==([\w.]+)", requirement):
                name, wanted = pin.groups()
                version = next((each.version for each in metadata.distributions(name=name)), None)
                if version != wanted:
                    raise InputError(
                        f"{name} is {version or 'missing'}, and tunefleet works only with {wanted}",
                        f"Run `pip install {requirement}`",
                    )
                found.append(f"{name} {version}")
        hop.detail = ", ".join(found)
    with trail.hop("tvm") as hop:
        for module, package in _TVM_PACKAGES.items():
            ours = Path(str(metadata.distribution(package).locate_file(module))).resolve()
            spec = importlib.util.find_spec(module)
            first = Path(spec.origin).resolve() if spec and spec.origin else ours
            if not first.is_relative_to(ours):
                raise InputError(
                    f"the {module} at {first.parent} shadows the one that tunefleet installed",
                    "Take it out of PYTHONPATH, or run tunefleet with `env -u PYTHONPATH`",
                )
        hop.detail = "no other copy shadows it"


async def build_canary(
    target: Target, executor: Executor, trail: Trail, is_overridden: bool = False
) -> Program:
    """A target that the user has changed is theirs to mend."""
    with trail.hop("build") as hop:
        if is_overridden:
            await _check_processor(target, executor)
        task, recipe = canary.make_task(), canary.GPU_RECIPE if target.gpu else canary.RECIPE
        try:
            built = await executor.run(Build(task, target, recipe), BUILD_DEADLINE_S)
        except JobError as error:
            if is_overridden:
                problem = f"TVM cannot build for this --target: {last_line(error)}"
                raise InputError(problem, "Leave --target out: the device decides it") from None
            raise TunefleetError(f"TVM cannot build the test kernel:\n{error}") from None
        processor = target.gpu.summary if target.gpu else target.llvm["mcpu"]
        hop.detail = f"for {target.llvm['mtriple']}, {processor}"
        return await asyncio.to_thread(ProgramMaker(target).make, task, built)


async def _check_processor(target: Target, executor: Executor) -> None:
    """LLVM would only warn of a processor that it does not know, and go on without it."""
    processor, ours = str(target.llvm["mcpu"]), target.profile.architecture
    theirs = await executor.run(ArchitectureOf(processor, ours), BUILD_DEADLINE_S)
    if theirs is None:
        raise InputError(f"LLVM knows no processor named {processor!r}", "Correct --target")
    if theirs != ours and processor != "generic":
        raise wrong_architecture(f"{theirs} ({processor})", ours)
