"""Turns the state of a task's search into its entry in the progress table and in result.json."""

from collections.abc import Sequence

from tunefleet.compiler.origins import NodeOrigin, converted_tensors, node_names
from tunefleet.compiler.recipes import Recipe, Untuned
from tunefleet.tuner.report.result import KernelResult, milliseconds
from tunefleet.tuner.report.wording import decimal
from tunefleet.tuner.search.history import History


def kernel_result(
    search: History, recipe: Recipe, origins: Sequence[NodeOrigin] = (), reason: str | None = None
) -> KernelResult:
    """Describes the task as built by `recipe`. `reason` says why a better one was not used."""
    seconds = search.seconds(recipe)
    if recipe == Untuned() and not search.is_scheduled:
        reason = reason or "every schedule failed (see tune.log)"
    return KernelResult(
        name=search.task.name,
        calls=search.calls,
        trials=search.trial_count,
        time_ms=milliseconds(seconds),
        untuned_time_ms=milliseconds(search.seconds(Untuned())),
        gflops=float(decimal(search.task.flops / seconds / 1e9, 2)) if seconds else None,
        schedule=search.label(recipe),
        fallback_reason=reason,
        nodes=node_names(origins),
        converts=converted_tensors(origins),
    )
