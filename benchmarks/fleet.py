"""Our tracker and server beside TVM's, on loopback.

    python benchmarks/fleet.py

Run it on an idle machine. It prints a Markdown table, and exits 1 if a target is missed.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
from tvm import rpc

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_fleet import simulate
from support.fleet import RawPeer, build_kernels, open_session, start_server, start_tracker
from support.processes import TUNEFLEET, Processes, free_port

UPLOAD_BYTES = 64 << 20
DEVICES, REQUESTS, GRANTS = 1000, 10_000, 100_000


def in_turns(functions, rounds):
    """The median seconds of each."""
    samples = [[] for _ in functions]
    for _ in range(rounds):
        for function, taken in zip(functions, samples, strict=True):
            started = time.perf_counter()
            function()
            taken.append(time.perf_counter() - started)
    return map(statistics.median, samples)


def sessions_and_uploads(processes, folder):
    kernels = build_kernels(folder)
    ours, stock = start_tracker(processes, "--silent"), processes.stock_tracker()
    start_server(processes, ours)
    processes.stock_server(stock.port)

    def twenty_sessions(tracker):
        for _ in range(20):
            assert open_session(tracker, kernels)["add"](1) == 1

    twenty_sessions(stock)
    mine, theirs = in_turns([lambda: twenty_sessions(ours), lambda: twenty_sessions(stock)], 7)
    yield (
        "RPC sessions a second",
        f"{20 / mine:.0f}",
        f"{20 / theirs:.1f}",
        f"{theirs / mine:.1f}x; at least 3x",
        theirs / mine >= 3,
    )

    data = bytearray(os.urandom(UPLOAD_BYTES))
    relayed, direct = (
        rpc.connect_tracker("127.0.0.1", t.port).request("board") for t in (ours, stock)
    )
    mine, theirs = in_turns(
        [lambda: relayed.upload(data, "data"), lambda: direct.upload(data, "data")], 9
    )
    speeds = (f"{UPLOAD_BYTES / seconds / 1e6:.0f} MB/s" for seconds in (mine, theirs))
    yield (
        "Upload: ours relayed, stock direct",
        *speeds,
        f"{theirs / mine:.2f}x; at least 0.5x",
        theirs / mine >= 0.5,
    )


def start_time(processes, command):
    port, started = free_port(), time.perf_counter()
    tracker = processes.listener(command, port, wait=False)
    while True:
        try:
            RawPeer(port)
            break
        except ConnectionError:
            time.sleep(0.01)
    seconds = time.perf_counter() - started
    processes.kill(tracker)
    return seconds


def start_times(processes):
    commands = [*TUNEFLEET, "tracker"], [sys.executable, "-m", "tvm.exec.rpc_tracker"]
    mine, theirs = (statistics.median(start_time(processes, c) for _ in range(3)) for c in commands)
    yield "Tracker start", f"{mine:.2f} s", f"{theirs:.1f} s", "under 1 s", mine < 1


def under_load(processes, share):
    """The tracker's memory after the first tenth of the grants and at the end, and its cost."""
    tracker = start_tracker(processes, "--silent")
    process, marks = psutil.Process(tracker.pid), []

    def mark():
        marks.append((process.memory_info().rss / 1e6, sum(process.cpu_times()[:2])))

    grants = int(GRANTS * share)
    simulate(
        tracker.port, int(DEVICES * share), int(REQUESTS * share), [grants // 10, grants], mark
    )
    processes.kill(tracker)
    (early, cpu_before), (late, cpu_after) = marks
    return early, late, (cpu_after - cpu_before) / (grants - grants // 10) * 1e6


def scale(processes):
    (early, late, cost), (_, _, small_cost) = (under_load(processes, share) for share in (1, 0.1))
    size = f"{DEVICES:,} devices and {REQUESTS:,} waiting requests"
    yield f"Tracker memory, {size}", f"{late:.0f} MB", "", "under 200 MB", late < 200
    yield (
        f"Its growth from {GRANTS // 10:,} to {GRANTS:,} grants",
        f"{late - early:+.1f} MB",
        "",
        "under 5%",
        late < early * 1.05,
    )
    ratio = f"{cost / small_cost:.2f}x; under 1.3x"
    yield (
        "CPU for a grant, at that size and at a tenth",
        f"{cost:.0f} and {small_cost:.0f} us",
        "",
        ratio,
        cost < 1.3 * small_cost,
    )


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    with tempfile.TemporaryDirectory() as name, closing(Processes(Path(name))) as processes:
        rows = [
            *start_times(processes),
            *scale(processes),
            *sessions_and_uploads(processes, Path(name)),
        ]
    print("| Measure | tunefleet | Stock | Result and target |\n|---|---|---|---|")
    for *cells, met in rows:
        print("| " + " | ".join(cells) + ("" if met else " (missed)") + " |")
    sys.exit(0 if all(row[-1] for row in rows) else 1)


if __name__ == "__main__":
    main()
