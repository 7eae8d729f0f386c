"""Runs jobs on this machine, each in a worker that may crash, hang or leak."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Pipe
from threading import Lock
from typing import IO, Any

import psutil

from tunefleet.build.jobs import Answer, Job, JobError
from tunefleet.build.nursery import NUMBER, SPAWN
from tunefleet.errors import TunefleetError

_JOBS_PER_WORKER = 200
_WORKER_BYTES = 600 << 20
_START_DEADLINE_S = 300
_KEPT_OUTPUT_BYTES = 4096


class LocalExecutor:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._nursery = _Nursery()
        self._threads = ThreadPoolExecutor(slots, "tunefleet-build")
        self._idle: list[_Worker] = []

    async def run(self, job: Job[Answer], deadline_s: float) -> Answer:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._run, job, deadline_s)

    def abandon_jobs(self) -> None:
        """Frees the slots that jobs whose callers were cancelled still hold."""
        for worker in list(self._nursery.busy):
            worker.interrupt()

    def close(self) -> None:
        self._nursery.close()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._idle:
            worker.close()

    def _run(self, job: Job[Answer], deadline_s: float) -> Answer:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self._nursery)
        answer: Answer
        answer, error = worker.ask(job, deadline_s)
        if worker.is_worn_out():
            worker.retire()
        else:
            self._idle.append(worker)
        if error:
            raise JobError(error.strip())
        return answer


def _tail(output: IO[bytes]) -> str:
    size = os.fstat(output.fileno()).st_size
    start = max(0, size - _KEPT_OUTPUT_BYTES)
    return os.pread(output.fileno(), size - start, start).decode(errors="replace")


class _Nursery:
    def __init__(self) -> None:
        self.busy: set[_Worker] = set()
        self._lock = Lock()
        self._started = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_START_DEADLINE_S)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tunefleet.build.nursery", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                cwd="/",  # `-m` would let a `tvm` or `onnx` in the user's folder shadow ours
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "TVM_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the tuner, which still needs its workers
            )

    def ask(self, number: int, files: list[int]) -> int:
        with self._lock, suppress(OSError):
            socket.send_fds(self._control, [NUMBER.pack(number)], files)
            if reply := self._control.recv(NUMBER.size):
                self._started = True
                return int(NUMBER.unpack(reply)[0])
        raise TunefleetError(f"the compiler's process ended:\n{_tail(self._output)}")

    def close(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if not self._started:  # it is still importing TVM
            self._process.kill()
        self._process.wait()
        self._control.close()


class _Worker:
    def __init__(self, nursery: _Nursery) -> None:
        self._nursery = nursery
        self._jobs = 0
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._pid = nursery.ask(SPAWN, [theirs.fileno(), self._output.fileno()])

    def ask(self, job: Job[Any], deadline_s: float) -> Any:
        self._jobs += 1
        self._nursery.busy.add(self)
        try:
            self._connection.send(job)
            if self._connection.poll(deadline_s):
                return self._connection.recv()
            late = True
        except (EOFError, OSError):
            late = False
        finally:
            self._nursery.busy.discard(self)
        output, status = _tail(self._output), self.retire()
        cause = signal.Signals(-status).name if status < 0 else f"status {status}"
        ending = f"took over {deadline_s:g} s" if late else f"ended with {cause}"
        raise JobError(f"{output}\nthe compiler {ending}".strip())

    def interrupt(self) -> None:
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as channel:
            channel.shutdown(socket.SHUT_RDWR)

    def is_worn_out(self) -> bool:
        with suppress(psutil.Error):
            memory = psutil.Process(self._pid).memory_info()
            return self._jobs >= _JOBS_PER_WORKER or memory.rss - memory.shared > _WORKER_BYTES
        return True

    def retire(self) -> int:
        self.close()
        return self._nursery.ask(self._pid, [])

    def close(self) -> None:
        self._connection.close()
        self._output.close()
