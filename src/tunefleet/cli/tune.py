"""`tunefleet tune`."""

import time
from typing import Annotated

from typer import Argument, Exit, Option

from tunefleet.cli.flags import (
    AllowReboot,
    Backend,
    BootTime,
    Devices,
    PowerCycle,
    TokenFile,
    Verbose,
)
from tunefleet.cli.output import INTERRUPTED, complain, say


def tune(
    model: Annotated[str, Argument(metavar="MODEL.onnx", show_default=False)],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="Where the results go.")],
    device: Devices = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="TIME", help="Wall time of the whole command: 90s, 10m (the default), 1h30m."
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            metavar="N", help="Stop when DIR holds this many trials. Alone, it has no time limit."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1x1..512", help="An input's sizes, or ranges of them. Repeatable."),
    ] = None,
    samples: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="Real inputs to verify and calibrate on: an .npz, or a folder. Repeatable.",
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT=INPUT", help="Keep an output as the next run's input. Repeatable."),
    ] = None,
    outputs: Annotated[
        str | None, Option(metavar="A,B", help="End the model at these tensors.")
    ] = None,
    bound: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="The limit on a size that depends on the data. Repeatable."),
    ] = None,
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The prefix of the library's C functions.")
    ] = "tunefleet",
    backend: Backend = None,
    precision: Annotated[
        str, Option(metavar="TYPE", help="Make a float model int8, bfloat16 or float16.")
    ] = "float32",
    max_error: Annotated[
        str | None,
        Option(metavar="SHARE", help="What --precision may cost. Default: 1%, and 10% for int8."),
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="Threads on a CPU. Default: all allowed cores.")
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="TVM_JSON", help="Override attributes of the target that the device implies."
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of the search.")] = 0,
    no_cache: Annotated[
        bool,
        Option("--no-cache", help="Use no results from other folders, and search until a limit."),
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Build on this Ray cluster, and not here.")
    ] = None,
    import_database: Annotated[
        str | None,
        Option(metavar="DIR", help="Try the best schedules of a MetaSchedule database first."),
    ] = None,
    export_database: Annotated[
        str | None,
        Option(metavar="DIR", help="Add the schedules that stock TVM can apply to a database."),
    ] = None,
    allow_reboot: AllowReboot = False,
    power_cycle: PowerCycle = None,
    boot_time: BootTime = None,
    token_file: TokenFile = None,
    verbose: Verbose = False,
) -> None:
    """Tune a model for a device. The same command again goes on from where it stopped."""
    started = time.monotonic()
    from tunefleet.core.quantities import parse_assignments
    from tunefleet.device.urls import read_recovery_settings
    from tunefleet.tuner.options import read_options, read_precision
    from tunefleet.tuner.report.progress import Progress
    from tunefleet.tuner.report.summary import summary_lines
    from tunefleet.tuner.supervision import model_workload, supervise

    wanted = read_precision(precision, max_error, backend)
    shapes = parse_assignments("--shape", shape or ())
    states = parse_assignments("--state", state or ())
    bounds = parse_assignments("--bound", bound or ())
    workload = model_workload(
        model, shapes, wanted, samples or (), states, name, outputs or (), bounds
    )
    options = read_options(
        output,
        device,
        budget,
        trials,
        threads,
        target,
        seed,
        token_file,
        import_database,
        export_database,
        read_recovery_settings(allow_reboot, power_cycle, boot_time),
        use_cache=not no_cache,
        backend=backend,
        ray=ray,
    )
    ending = supervise(workload, options, Progress(), verbose, started)
    if ending.result:
        say("\n".join(summary_lines(ending.result, options.output)))
    if ending.signals or not ending.result:
        complain("Interrupted. The same command goes on from here.")
        raise Exit(INTERRUPTED)
    if not ending.result.verified:
        raise Exit(1)
