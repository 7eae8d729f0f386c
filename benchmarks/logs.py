"""The time and memory of `tunefleet report` for a log of a million made-up records.

python benchmarks/logs.py
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from tuned_runs import watch

LINES, MOST_BYTES = 1_000_000, 200e6
_KNOBS = [["tile_f", "sp", [-1, 2, 8, 1]], ["unroll", "ot", 512]]


def _call(task):
    data, weights = [1, 64, 56 + task, 56], [64, 64, 3, 3]
    arguments = [["TENSOR", data, "float32"], ["TENSOR", weights, "float32"], [1, 1], "float32"]
    return ["cuda -keys=cuda,gpu", "conv2d_nchw.cuda", arguments, {}]


def _result(seconds, error, at, failed=1e9):
    return [[failed] if error else [seconds] * 2, error, 1.5, 1.6e9 + at]


def autotvm(task, seconds=None, error=0, at=0):
    config = {"index": 7, "code_hash": None, "entity": _KNOBS}
    result = _result(seconds, error, at)
    return json.dumps({"input": _call(task), "config": config, "result": result, "version": 0.2})


def old_autotvm(task, seconds=None, error=0, at=0):
    config = {"i": 7, "t": "direct", "c": None, "e": _KNOBS}
    given = [*_call(task), ["conv2d"], config]
    return json.dumps({"i": given, "r": _result(seconds, error, at), "v": 0.1})


def auto_scheduler(task, seconds=None, error=0, at=0):
    described = [f'["matmul", {task}, 8]', "llvm", [4, 64, 64, 0, 0, 0, 0, 0], "", 2, []]
    given = [described, [[], [["SP", 2, 0, 8, [2], 1]]]]
    return json.dumps({"i": given, "r": _result(seconds, error, at, 1e10), "v": "v0.6"})


if __name__ == "__main__":
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "big.log")).open("w") as file:
            for number in range(LINES):
                error = chance.choice([0, 0, 1, 4])
                print(autotvm(number // 500, chance.random(), error, number), file=file)
        wall_s, peak = watch([sys.executable, "-m", "tunefleet", "report", path])
    print(f"{LINES:,} lines: {wall_s:.0f} s, {peak / 1e6:.0f} MB (target {MOST_BYTES / 1e6:.0f})")
    sys.exit(peak > MOST_BYTES)
