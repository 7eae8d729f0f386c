"""Imports TVM once, and forks a disposable worker for each RPC session.

It runs as a script under the board's own Python, which may be as old as 3.6, so it imports nothing
of tunefleet's. Its argument is a socket on which JSON messages come and go, one to a packet:

    to it:   {"folder": ..., "libraries": ...}, with the worker's socket and its standard error
    from it: {"version": ...} once, then {"started": pid} and {"ended": pid, "status": status}

When that socket closes, it kills every worker and removes the folder that is its second argument.
"""

import array
import json
import logging
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any, Dict, List, Set


class WorkFolder:
    """What TVM's server takes for its temporary directory."""

    def __init__(self, path: str) -> None:
        self.path = self.temp_dir = path

    def relpath(self, name: str) -> str:
        return os.path.join(self.path, name)


def work(order: Dict[str, str], channel: int, output: int) -> None:
    """Serves one RPC session on the socket `channel`, with TVM's own server loop."""
    import tvm
    from tvm.rpc import server

    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(order["folder"])
    logging.getLogger("RPCServer").setLevel(logging.WARNING)
    loop = tvm.get_global_func("rpc.ServerLoop", True) or tvm.get_global_func("rpc._ServerLoop")
    # Libraries may touch the hardware, so they are not loaded while another client has it.
    waiting = select.poll()
    waiting.register(channel, select.POLLIN)
    waiting.poll()
    environment = server._server_env(order["libraries"], WorkFolder(order["folder"]))
    loop(channel)
    del environment


def fork_worker(order: Dict[str, str], files: List[int], inherited: List[socket.socket]) -> int:
    pid = os.fork()
    if pid:
        os.setpgid(pid, pid)
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in inherited:
            each.close()
        work(order, *files)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def serve(control: socket.socket, workers: Set[int]) -> None:
    """Forks a worker for each message on `control`, and reports each worker's exit."""

    def tell(**message: Any) -> None:
        control.send(json.dumps(message).encode())

    import tvm
    import tvm.rpc.server

    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    tell(version=tvm.__version__)
    while True:
        readable = select.select([control, woken], [], [])[0]
        if woken in readable:
            woken.recv(4096)
        for pid in list(workers):
            # Until it is reaped, nothing else can take its id, so its group is safe to kill.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(pid, signal.SIGKILL)
                workers.remove(pid)
                tell(ended=pid, status=os.waitpid(pid, 0)[1])
        if control in readable:
            order, extras, _, _ = control.recvmsg(65536, socket.CMSG_SPACE(8))
            if not order:
                return
            files = list(array.array("i", extras[0][2]))
            pid = fork_worker(json.loads(order.decode()), files, [control, woken, waker])
            workers.add(pid)
            for file in files:
                os.close(file)
            tell(started=pid)


def main() -> None:
    # A script's own folder comes first on the path, and ours must not shadow the board's modules.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=int(sys.argv[1]))
    workers: Set[int] = set()
    try:
        with suppress(ConnectionError):
            serve(control, workers)
    finally:
        for pid in workers:
            os.killpg(pid, signal.SIGKILL)
        shutil.rmtree(sys.argv[2], ignore_errors=True)


if __name__ == "__main__":
    main()
