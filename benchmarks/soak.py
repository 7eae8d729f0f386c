"""Thousands of trials behind a tracker, watching what the host and the device hold on to.

    python benchmarks/soak.py [--trials 5000]

It prints a Markdown table, and exits 1 if anything grows. The peak over the last fifth of the
trials is held against the peak over the second, by when every cache has filled.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
from tvm import te

import tunefleet

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.fleet import start_server, start_tracker
from support.processes import Processes, family

MOST_GROWTH = 1.1
# What comes and goes with one trial, so that a sample may or may not catch it.
SLACK = {"memory (MB)": 0, "descriptors": 8, "processes": 1, "scratch space (kB)": 100}
TRIALS_PER_SAMPLE = 10


def tiles(sch, knobs):
    loops = sch.get_loops(sch.get_sblock("C"))
    i, j, k = (
        sch.split(loop, knobs.split(name, 24)) for name, loop in zip("ijk", loops, strict=True)
    )
    sch.reorder(
        *knobs.order("outer", [i[0], j[0], k[0]]), *knobs.order("inner", [i[1], j[1], k[1]])
    )


def usage(members, scratch):
    totals = dict.fromkeys(SLACK, 0)
    for member in members:
        with suppress(psutil.Error):
            memory, descriptors = member.memory_full_info().pss, member.num_fds()
            totals["memory (MB)"] += memory / 1e6
            totals["descriptors"] += descriptors
            totals["processes"] += 1
    for folder, _, names in os.walk(scratch):
        for name in (".", *names):
            with suppress(OSError):
                totals["scratch space (kB)"] += Path(folder, name).stat().st_size / 1e3
    return totals


def soak(processes, folder, trials):
    scratch = {place: folder / place for place in ("host", "tracker", "device")}
    for path in scratch.values():
        path.mkdir()
    tracker = start_tracker(processes, env=os.environ | {"TMPDIR": str(scratch["tracker"])})
    server = start_server(processes, tracker, env=os.environ | {"TMPDIR": str(scratch["device"])})
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch["host"])
    samples, outcomes = defaultdict(list), []

    def sample(trial):
        outcomes.append(trial.outcome)
        if len(outcomes) % TRIALS_PER_SAMPLE == 0:
            members = {"tracker": family(tracker.pid), "device": family(server.pid)}
            members["host"] = set(family(os.getpid())).difference(*members.values())
            for place, path in scratch.items():
                for what, amount in usage(members[place], path).items():
                    samples[place, what].append(amount)

    a, b = te.placeholder((24, 24), name="A"), te.placeholder((24, 24), name="B")
    k = te.reduce_axis((0, 24), "k")
    c = te.compute((24, 24), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="C")
    tunefleet.tune_kernel(
        [a, b, c],
        folder / "out",
        space=tiles,
        search="descent",
        trials=trials,
        callback=sample,
        devices=[f"tracker://127.0.0.1:{tracker.port}/board"],
    )
    if outcomes.count("ok") != trials:
        sys.exit(f"only {outcomes.count('ok')} of {trials} trials ran")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=5000)
    trials = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as name, closing(Processes(Path(name))) as processes:
        samples = soak(processes, Path(name), trials)
    print("| Where | What | Second fifth | Last fifth |\n| --- | --- | --- | --- |")
    is_flat = True
    for (place, what), amounts in samples.items():
        fifth = len(amounts) // 5
        early, late = max(amounts[fifth : 2 * fifth]), max(amounts[-fifth:])
        is_flat &= late <= MOST_GROWTH * early + SLACK[what]
        print(f"| {place} | {what} | {early:.0f} | {late:.0f} |")
    sys.exit(0 if is_flat else 1)


if __name__ == "__main__":
    main()
