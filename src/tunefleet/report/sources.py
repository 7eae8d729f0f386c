"""Finds what a path holds to report on."""

from pathlib import Path

from tunefleet.errors import InputError
from tunefleet.report.logs import LogReport, read_log
from tunefleet.report.tunes import TuneReport, read_tune
from tunefleet.store import folder

_RECORDS, _WORKLOADS = "database_tuning_record.json", "database_workload.json"


def read_report(path: Path) -> TuneReport | LogReport:
    """A file of a tune's folder, or of MetaSchedule's, stands for the folder."""
    if path.is_file() and path.name in (folder.DATABASE, folder.LOG, folder.RESULT, _WORKLOADS):
        is_ours = path.name != _WORKLOADS and path.with_name(folder.DATABASE).exists()
        path = path.parent if is_ours or path.name == _WORKLOADS else path
    if not path.is_dir():
        return read_log(path)
    if (path / folder.DATABASE).exists():
        return read_tune(path / folder.DATABASE)
    if (path / _RECORDS).exists():
        return read_log(path / _RECORDS)
    raise InputError(
        f"{path} holds neither {folder.DATABASE} nor {_RECORDS}",
        "Give the folder that a tune wrote, or a log file",
    )
