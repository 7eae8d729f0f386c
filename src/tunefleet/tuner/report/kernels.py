"""A task's state, as progress and the result show it."""

from tunefleet.compiler.recipes import Recipe, Untuned
from tunefleet.tuner.report.result import KernelResult, milliseconds
from tunefleet.tuner.search.history import History


def kernel_result(search: History, recipe: Recipe, reason: str | None = None) -> KernelResult:
    seconds = search.seconds(recipe)
    if recipe == Untuned() and not search.is_scheduled:
        reason = reason or "every schedule failed (see tune.log)"
    return KernelResult(
        name=search.task.name,
        calls=search.calls,
        trials=search.trial_count,
        time_ms=milliseconds(seconds),
        untuned_time_ms=milliseconds(search.seconds(Untuned())),
        gflops=round(search.task.flops / seconds / 1e9, 2) if seconds else None,
        schedule=search.label(recipe),
        fallback_reason=reason,
    )
