"""Tunes ResNet-18 for a local GPU, and times it in turns with the fallback schedules alone.

python benchmarks/gpu.py [--backend opencl] [--budget 5m] [--precision float16]
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import models

import tunefleet
from tunefleet.assemble.library import link_model
from tunefleet.build.jobs import Build
from tunefleet.build.workers import LocalExecutor
from tunefleet.constructors.gpu.fallback import GpuFallback
from tunefleet.graph.importing import import_model
from tunefleet.graph.samples import model_inputs
from tunefleet.graph.tasks import extract_tasks
from tunefleet.hardware import derive_target
from tunefleet.kernels import Constructed
from tunefleet.measure.latency import time_in_turns
from tunefleet.measure.reference import model_answers
from tunefleet.measure.tolerance import relative_error
from tunefleet.runtime.model import Model
from tunefleet.store.database import last_profile

TARGET = 3


async def with_fallbacks(graph, target):
    model = extract_tasks(graph, target.lanes)
    with closing(LocalExecutor()) as executor:
        recipes = {k: GpuFallback(task, target).ranked()[0] for k, task in model.tasks.items()}
        jobs = [
            Build(model.tasks[k], target, Constructed("fallback", r)) for k, r in recipes.items()
        ]
        built = await asyncio.gather(*(executor.run(job, 600) for job in jobs))
    return link_model(model, {k: b.kernel for k, b in zip(recipes, built, strict=True)}, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("backend", "opencl"), ("budget", "5m"), ("precision", "float32")):
        parser.add_argument(f"--{flag}", default=default)
    flags = [f"--{flag}={value}" for flag, value in vars(parser.parse_args()).items()]
    with tempfile.TemporaryDirectory() as name:
        path, out = models.resnet18(Path(name, "resnet18.onnx")), Path(name, "out")
        command = [sys.executable, "-m", "tunefleet", "tune", path, "-o", out, "--no-cache"]
        subprocess.run([*command, *flags], check=True)
        graph, target = import_model(path, {}), derive_target(last_profile(out / "tuning.db"))
        inputs, plain = model_inputs(graph), Path(name, "fallback.so")
        plain.write_bytes(asyncio.run(with_fallbacks(graph, target)))
        runs = [partial(each.run, inputs) for each in (tunefleet.load(out), Model(plain))]
        answers = dict(enumerate(model_answers(path, inputs)))
        errors = [relative_error(dict(enumerate(run())), answers) for run in runs]
        tuned_s, fallback_s = time_in_turns(runs, 5, 0.5)
    print(f"tuned {tuned_s * 1e3:.1f} ms, fallback {fallback_s * 1e3:.1f} ms; errors {errors}")
    print(f"{fallback_s / tuned_s:.1f}x faster (target {TARGET}x)")
    sys.exit(fallback_s < TARGET * tuned_s)


if __name__ == "__main__":
    main()
