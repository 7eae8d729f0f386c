"""Tune each model from an empty folder, and time the result in turns with ONNX Runtime.

    python benchmarks/end_to_end.py [--budget 5m] [convnet resnet18 minilm]

Run it on an idle machine. It prints a Markdown table, and exits 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import models
import psutil

import tunefleet
from tunefleet.graph.importing import import_model
from tunefleet.graph.samples import model_inputs
from tunefleet.measure.latency import time_in_turns
from tunefleet.measure.reference import Reference
from tunefleet.quantities import parse_duration, parse_shape

MOST_RATIO = 1.5
MOST_BYTES = 3e9
COLUMNS = (
    "Model",
    "Wall time",
    "Peak memory",
    "Trials",
    "Untuned",
    "Tuned",
    "ONNX Runtime",
    "Ratio",
)


def watch(command):
    """The wall time, and the peak of the resident memory of all its processes together."""
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"the tune ended with status {process.returncode}")
    return time.monotonic() - started, peak


def measure(name, budget, folder):
    path, out = models.MAKERS[name](folder / f"{name}.onnx"), folder / name
    shapes = models.SHAPES.get(name, {})
    flags = ["--budget", budget, "--no-cache", *(f"--shape={k}={v}" for k, v in shapes.items())]
    wall_s, peak = watch([sys.executable, "-m", "tunefleet", "tune", path, "-o", out, *flags])
    result = json.loads((out / "result.json").read_text())

    inputs = model_inputs(import_model(path, {k: parse_shape(v) for k, v in shapes.items()}))
    peers = tunefleet.load(out), Reference.of_model(path, result["threads"])
    ours, theirs = time_in_turns([partial(peer.run, inputs) for peer in peers], 20, 0.4)
    untuned = result["untuned_latency_ms"]
    row = (
        name,
        f"{wall_s:.0f} s",
        f"{peak / 1e9:.1f} GB",
        str(sum(result["trials"].values())),
        f"{untuned:,.0f} ms" if untuned else "-",
        f"{ours * 1e3:.3g} ms",
        f"{theirs * 1e3:.3g} ms",
        f"{ours / theirs:.2f}",
    )
    in_time = wall_s <= parse_duration(budget) * 1.1 + 15
    return row, ours / theirs <= MOST_RATIO and in_time and peak < MOST_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="5m")
    parser.add_argument("models", nargs="*", default=list(models.MAKERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measured = [measure(name, arguments.budget, Path(folder)) for name in arguments.models]
    for row in (COLUMNS, ["---"] * len(COLUMNS), *(row for row, _ in measured)):
        print("| " + " | ".join(row) + " |")
    sys.exit(0 if all(met for _, met in measured) else 1)


if __name__ == "__main__":
    main()
