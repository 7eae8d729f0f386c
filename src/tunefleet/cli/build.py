"""`tunefleet build`."""

import time
from typing import Annotated

from typer import Exit, Option

from tunefleet.cli import model_flags
from tunefleet.cli.flags import Verbose
from tunefleet.cli.output import INTERRUPTED, say


def build(
    model: model_flags.Model,
    output: model_flags.Output,
    tuned: Annotated[
        str | None, Option("--from", metavar="DIR", help="Take this tune's target and schedules.")
    ] = None,
    cpu: model_flags.Cpus = None,
    optimize: model_flags.Optimize = "speed",
    shape: model_flags.Shapes = None,
    samples: model_flags.Samples = None,
    state: model_flags.States = None,
    outputs: model_flags.Outputs = None,
    bound: model_flags.Bounds = None,
    name: model_flags.Name = "tunefleet",
    precision: model_flags.Precision = "float32",
    max_error: model_flags.MaxError = None,
    threads: model_flags.Threads = None,
    target: model_flags.Target = None,
    verbose: Verbose = False,
) -> None:
    """Make a model's library with no device and no search."""
    started = time.monotonic()
    from tunefleet.core.quantities import parse_assignments
    from tunefleet.tuner.report.progress import Progress
    from tunefleet.tuner.report.summary import build_lines
    from tunefleet.tuner.supervision import model_workload, read_build_options, supervise

    options, wanted = read_build_options(
        output, tuned, cpu, optimize, threads, target, name, precision, max_error
    )
    shapes = parse_assignments("--shape", shape or ())
    states = parse_assignments("--state", state or ())
    bounds = parse_assignments("--bound", bound or ())
    workload = model_workload(
        model, shapes, wanted, samples or (), states, name, outputs or (), bounds
    )
    result = supervise(workload, options, Progress(), verbose, started, searches=False).result
    if not result:
        raise Exit(INTERRUPTED)
    say("\n".join(build_lines(result, options.output)))
    if result.is_refuted:
        raise Exit(1)
