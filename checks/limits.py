"""Gives the commands input just past each stated limit, with 1 GB of memory and 20 s for each.

    python checks/limits.py

The limits of the network services and of the runner are in the tests, which `make checks` runs
under the same cap.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

MOST_BYTES, MOST_S = 1 << 30, 20


def sparse(path, size, start=b""):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def written(path, text):
    path.write_text(text)
    return path


def negation(path, shape, depth=0):
    def edge(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "", [edge("x")], [edge("y")])
    inner = graph.node[0]
    for _ in range(depth):
        inner = inner.attribute.add().g.node.add()
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), path
    )
    return path


def cases(folder):
    tune = ["tune", "-o", folder / "out", "--trials=1"]
    lend = ["lend", "--tracker=127.0.0.1:9", "--file"]  # refused before anything is dialled
    model, tuned = negation(folder / "m.onnx", [4]), Path(__file__).parents[1] / "tests/promises"
    devices = "".join(f'[[device]]\nurl = "adb://{n}"\nkey = "k"\n' for n in range(101))
    record = {"i": [["", "llvm"], [[], []]], "r": [[1], 0, 1, 1]}
    tasks = (json.dumps(record).replace('""', f'"{n}"') for n in range(20_001))
    with (huge := folder / "huge.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(file, header)
    sparse(folder / "db" / "database_workload.json", 0)
    sparse(folder / "db" / "database_tuning_record.json", (1 << 30) + 1)
    return [
        ("limit of 2 GB", [*tune, sparse(folder / "big.onnx", 1 << 31)]),
        ("8 dimensions", [*tune, negation(folder / "rank.onnx", [1] * 9)]),
        ("2,147,483,647 elements", [*tune, negation(folder / "wide.onnx", [1 << 16, 1 << 15])]),
        ("not an ONNX model", [*tune, negation(folder / "deep.onnx", [4], depth=200)]),
        ("cannot use the target", [*tune, model, "--target", "[" * 100_000]),
        ("1 GiB", [*tune, model, "--import-database", folder / "db"]),
        ("over 1 MiB", [*lend, sparse(folder / "big.toml", 1 << 34)]),
        ("cannot read", [*lend, written(folder / "deep.toml", "a = " + "[" * 500_000)]),
        ("1 to 100", [*lend, written(folder / "many.toml", devices)]),
        ("not a whole token", ["status", "--token-file", sparse(folder / "token", 1 << 34)]),
        ("256 characters", ["serve", "--key", "k" * 257]),
        ("holds no record", ["report", sparse(folder / "line.log", 1 << 30)]),
        ("20,000 tasks", ["report", written(folder / "tasks.log", "\n".join(tasks))]),
        ("not a .npy array", ["run", tuned / "format-1" / "out", "--input", huge]),
    ]


if __name__ == "__main__":
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        for words, arguments in cases(Path(name)):
            caps = ["prlimit", f"--data={MOST_BYTES}", "timeout", str(MOST_S)]
            started, command = time.monotonic(), [sys.executable, "-m", "tunefleet", *arguments]
            done = subprocess.run([*caps, *command], capture_output=True, text=True)
            is_refused = done.returncode == 2 and words in done.stderr
            failures += not is_refused
            said = "" if is_refused else f": status {done.returncode}, {done.stderr[-400:]}"
            verdict = "ok" if is_refused else "FAILED"
            print(f"{verdict:<7}{time.monotonic() - started:4.1f} s  {words}{said}")
    sys.exit(bool(failures))
