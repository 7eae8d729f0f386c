"""Starts real programs on loopback, and ends them by their own ids."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain

import psutil

from support import brief_timing

TUNEFLEET = [sys.executable, "-m", "tunefleet"]


def tunefleet(*arguments, program=brief_timing.COMMAND, **options):
    command = [*program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while True:
        started = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        # A condition that starts a process must not take a core from what it waits for.
        time.sleep(min(1, 0.05 + 3 * (time.monotonic() - started)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


def for_each(members, action):
    """The results for those that are still there: any may end after it was listed."""
    results = []
    for member in members:
        with suppress(psutil.Error):
            results.append(action(member))
    return results


def send_signal(members, number):
    for_each(members, lambda member: member.send_signal(number))


def command_lines(pid):
    return for_each(family(pid), lambda member: " ".join(member.cmdline()))


def listens(pid, port):
    """Looks without connecting, which would disturb a stock server."""
    sockets = chain.from_iterable(for_each(family(pid), psutil.Process.net_connections))
    return any(each.status == "LISTEN" and each.laddr.port == port for each in sockets)


class Processes:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, command, **options):
        log = self._folder / f"process-{len(self._started)}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                list(map(str, command)), start_new_session=True, **{**streams, **options}
            )
        process.log = log
        self._started.append(process)
        return process

    def kill(self, process):
        if process.poll() is None:
            members = family(process.pid)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            send_signal(members, signal.SIGKILL)
        process.wait()

    def close(self):
        for process in self._started:
            self.kill(process)

    def listener(self, command, port=None, wait=True, **options):
        port = port or free_port()
        flags = ["--host", "127.0.0.1", "--port", port, "--port-end", port + 1]
        process = self.start([*command, *flags], **options)
        process.port = port
        if wait:
            wait_until(lambda: listens(process.pid, port), f"{command} to listen")
        return process

    def stock_tracker(self, **options):
        return self.listener([sys.executable, "-m", "tvm.exec.rpc_tracker"], **options)

    def stock_server(self, tracker_port=None, key="board", **options):
        flags = ["--tracker", f"127.0.0.1:{tracker_port}"] if tracker_port else []
        command = [sys.executable, "-m", "tvm.exec.rpc_server", *flags, "--key", key]
        return self.listener(command, **options)
