"""Measures the peak memory of a tune, as a multiple of the model's weights.

    python benchmarks/memory.py [--layers 36]

Memory is the proportional set size of all the tune's processes. Exits 1 if the target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from models import Builder

MOST_RATIO = 3
WIDTH = 2048


def stack(path, layers):
    m = Builder()
    x = m.input(1, WIDTH)
    for _ in range(layers):
        x = m.op("Tanh", m.op("Gemm", x, m.normal(WIDTH, WIDTH, scale=1 / 40), transB=1))
    return m.save(path, x)


def peak_bytes(model):
    out = model.with_suffix("")
    command = [sys.executable, "-m", "tunefleet", "tune", model, "-o", out, "--trials=6"]
    tune, peak = psutil.Popen([*command, "--no-cache"], stdout=subprocess.DEVNULL), 0
    while tune.poll() is None:
        with suppress(psutil.Error):
            members = [tune, *tune.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in members))
        time.sleep(0.05)
    if tune.returncode:
        sys.exit("The tune failed")
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=36)
    with tempfile.TemporaryDirectory() as folder:
        small = stack(Path(folder, "small.onnx"), 1)
        large = stack(Path(folder, "large.onnx"), parser.parse_args().layers)
        print("| Weights | Peak memory | Ratio |\n| --- | --- | --- |")
        for path in (small, large):
            weights, peak = path.stat().st_size, peak_bytes(path)
            print(f"| {weights / 1e6:.0f} MB | {peak / 1e6:.0f} MB | {peak / weights:.2f} |")
    sys.exit(peak > MOST_RATIO * weights)
