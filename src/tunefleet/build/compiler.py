"""Does the workers' jobs. This is where a recipe meets TVM."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tunefleet import toolchain
from tunefleet.build import lowering, metaschedule, vector_math
from tunefleet.build.fallback import schedule_fallback
from tunefleet.build.jobs import Build, Built, Define, Job, Propose
from tunefleet.constructors import LoopConstructor, constructors_for
from tunefleet.constructors.writer import write_function
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Constructed, Kernel, Operand, Recipe, Traced, Untuned


def prepare_process() -> None:
    """Changes TVM's global state, so it belongs in our own processes only."""
    metaschedule.skip_tensor_intrinsics()
    vector_math.register()


@dataclass
class _Subject:
    """What is worth keeping between the jobs of one task."""

    task: Task
    target: Target

    @cached_property
    def definition(self) -> lowering.Definition:
        return lowering.define(self.task)

    @cached_property
    def space(self) -> metaschedule.Space:
        return metaschedule.Space(self.definition.function, tvm.target.Target(self.target.llvm))


class Compiler:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._subjects: dict[tuple[str, str], _Subject] = {}

    def do(self, job: Job[Any]) -> Any:
        fresh = _Subject(job.task, job.target)
        subject = self._subjects.setdefault((job.task.key, job.target.key), fresh)
        if isinstance(job, Define):
            return _check_self_contained(subject)
        if isinstance(job, Propose):
            trace = subject.space.propose(job.seed, job.parent.trace if job.parent else None)
            return trace and Traced(trace)
        assert isinstance(job, Build)
        return self._build(subject, job.recipe)

    def _build(self, subject: _Subject, recipe: Recipe) -> Built:
        function, operands = _schedule(subject, recipe)
        name = f"task_{subject.task.key}"
        module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
        config = {
            "tirx.disable_assert": True,  # plans are checked when they are made
            "tirx.disable_cse_tir": True,  # LLVM does it, and TVM's trips over vector_math
            "tirx.enable_fast_math": not isinstance(recipe, Untuned),
        }
        with tvm.transform.PassContext(config=config):
            if _loop_constructor(subject, recipe):
                compiled = _compile_written(module, subject.target)
            else:
                compiled = tirx.build(module, tvm.target.Target(subject.target.llvm))
        path = self._scratch / "kernel.o"
        compiled.write_to_file(str(path))
        kernel = Kernel(f"__tvm_ffi_{name}", path.read_bytes(), operands)
        return Built(kernel, toolchain.link([path], self._scratch / "kernel.so").read_bytes())


def _loop_constructor(subject: _Subject, recipe: Recipe) -> LoopConstructor | None:
    if not isinstance(recipe, Constructed):
        return None
    constructor = constructors_for(subject.task, subject.target)[recipe.constructor]
    return constructor if isinstance(constructor, LoopConstructor) else None


def _schedule(subject: _Subject, recipe: Recipe) -> tuple[Any, tuple[Operand, ...]]:
    task, target = subject.task, subject.target
    if isinstance(recipe, Untuned):
        function = subject.definition.function
    elif isinstance(recipe, Traced):
        function = subject.space.apply(recipe.trace)
    elif constructor := _loop_constructor(subject, recipe):
        packing, body = constructor.packing(recipe.knobs), partial(constructor.write, recipe.knobs)
        return write_function(task, target, packing, body), lowering.input_operands(task, packing)
    else:
        function = schedule_fallback(subject.definition.function, recipe.knobs, target)
    return function, subject.definition.operands


def _compile_written(module: Any, target: Target) -> Any:
    """Written loops are final. The usual passes would spend seconds failing to improve them."""
    llvm = tvm.target.Target({"opt-level": 1, **target.llvm})
    llvm, passes = llvm.with_host(llvm), tirx.transform
    for step in (
        passes.BindTarget(llvm),
        passes.AnnotateEntryFunc(),
        passes.MakePackedAPI(),
        passes.LowerTVMBuiltin(),
        passes.LowerIntrin(),
        passes.SkipAssert(),
    ):
        module = step(module)
    return tvm.get_global_func("target.build.llvm")(module, llvm)


def _check_self_contained(subject: _Subject) -> None:
    if "call_packed" in subject.definition.function.script():
        raise NotImplementedError("TVM implements it in its own runtime, which model.so lacks")
