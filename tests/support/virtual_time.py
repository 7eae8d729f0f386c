"""Runs `tunefleet` with a clock that a test can wind on, instead of waiting for its timeouts.

While it is wound on, the event loop jumps to each timer in turn, so every retry and heartbeat
that was due in that time still happens, in order, over real sockets.
"""

import selectors
import signal
import sys
import time

COMMAND = [sys.executable, __file__]
_SECOND, _IO_WAIT_S = "A second has passed\n", 0.002


def wind_on(process, seconds):
    """For a process that was started with `COMMAND`."""
    from support.fleet import wait_for_log

    passed = process.log.read_text().count(_SECOND)
    for _ in range(seconds):
        process.send_signal(signal.SIGRTMIN)
        wait_for_log(process, _SECOND, passed := passed + 1)


def main():
    real_clock, real_select = time.monotonic, selectors.DefaultSelector.select
    gained_s = owed_s = 0

    def owe_a_second(*_):
        nonlocal owed_s
        owed_s += 1

    def select(selector, timeout=None):
        nonlocal gained_s, owed_s
        timeout = 1 if timeout is None else timeout
        events = real_select(selector, min(timeout, _IO_WAIT_S if owed_s else 0.02))
        if owed_s and not events:
            jump_s = min(timeout, owed_s)
            gained_s, owed_s = gained_s + jump_s, owed_s - jump_s
            if not owed_s:
                print(_SECOND, end="", flush=True)
        return events

    time.monotonic = lambda: real_clock() + gained_s
    selectors.DefaultSelector.select = select
    signal.signal(signal.SIGRTMIN, owe_a_second)
    from tunefleet.cli.main import main

    main()


if __name__ == "__main__":
    main()
