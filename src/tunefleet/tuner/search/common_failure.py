"""Notices when every trial fails in the same way, which is then no fault of the candidates."""

from tunefleet.compiler.recipes import Untuned
from tunefleet.core.errors import TunefleetError
from tunefleet.tuner.search.causes import cause_of
from tunefleet.tuner.search.history import History
from tunefleet.tuner.store.database import Outcome, Store, Trial

_ENOUGH = 12
_SHOWN_LINES = 6


class CommonFailure:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._failures: list[tuple[History, Trial]] | None = []  # None once they differ

    def rule_out(self) -> None:
        self._failures = None

    def observe(self, search: History, trial: Trial) -> None:
        if self._failures is None or trial.recipe == Untuned():
            return
        self._failures.append((search, trial))
        is_verdict = trial.outcome in (Outcome.OK, Outcome.KILLED_DEVICE)
        if is_verdict or _signature(trial) != _signature(self._failures[0][1]):
            self.rule_out()

    def check(self, at_the_end: bool = False) -> None:
        """The trials are forgotten, so that they are made again once the cause is mended."""
        if not self._failures or (len(self._failures) < _ENOUGH and not at_the_end):
            return
        for search, trial in self._failures:
            self._store.forget(search.task.key, trial.recipe)
        search, first = self._failures[0]
        example = "\n".join(f"  {line}" for line in first.detail.splitlines()[-_SHOWN_LINES:])
        raise TunefleetError(
            f"all {len(self._failures)} trials failed in the same way, as {first.outcome.value}. "
            f"For {search.task.name} [{search.label(first.recipe)}]:\n{example}",
            "Mend that, and the same command tries them again. tune.log has each in full",
        )


def _signature(trial: Trial) -> tuple[Outcome, str]:
    return trial.outcome, cause_of(trial.outcome, trial.detail, trial.device)
