"""`tunefleet.Runner`, which times MetaSchedule's candidates on tunefleet's device pool."""

import tarfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerFuture, RunnerResult

from tunefleet.core.errors import InputError
from tunefleet.core.tensors import TensorType
from tunefleet.runtime import toolchain
from tunefleet.tuner.options import PathLike, read_devices
from tunefleet.tuner.tvm_api.blocking_pool import BlockingPool, Candidate
from tunefleet.tuner.tvm_api.builder import shared_executor


@derived_object
class Runner(PyRunner):  # type: ignore[misc]
    """A MetaSchedule runner for any device URL. A device's fault never becomes a result."""

    def __init__(
        self,
        devices: str | Sequence[str] = ("local",),
        *,
        threads: int | None = None,
        token_file: PathLike | None = None,
    ) -> None:
        super().__init__()
        self._pool = BlockingPool(read_devices(devices, token_file), threads, shared_executor())
        weakref.finalize(self, self._pool.close)
        self.target = tvm.target.Target(self._pool.target.llvm)

    def run(self, runner_inputs: list[Any]) -> list[Any]:
        timings = self._pool.submit(list(map(_candidate, runner_inputs)))
        if self._pool.shares_host:  # or MetaSchedule would search on the cores being timed
            wait(timings)
        return [RunnerFuture(timing.done, _reporter(timing)) for timing in timings]


def _reporter(timing: Future[float | str]) -> Any:
    def report() -> Any:
        outcome = timing.result()
        return (
            RunnerResult(None, outcome)
            if isinstance(outcome, str)
            else RunnerResult([outcome], None)
        )

    return report


def _candidate(given: Any) -> Candidate:
    if given.device_type != "cpu":
        raise InputError(f"the candidates are for {given.device_type}", "Use an LLVM target")
    kinds = (TensorType(tuple(map(int, each.shape)), str(each.dtype)) for each in given.args_info)
    return Candidate(_read_library(Path(given.artifact_path)), tuple(kinds))


def _read_library(path: Path) -> bytes:
    """Reads a built candidate. TVM's own builder leaves an archive of objects, which is linked."""
    if path.suffix != ".tar":
        return path.read_bytes()
    with tarfile.open(path) as archive:
        members = filter(None, map(archive.extractfile, archive))
        return toolchain.link_bytes([member.read() for member in members])
