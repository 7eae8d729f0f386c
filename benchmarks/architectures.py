"""Tune many models from nothing, and set them beside ONNX Runtime, OpenVINO and ncnn.

    python benchmarks/architectures.py [--budget 1m] [--keep FOLDER] [NAME ...]

Run it on an idle machine, with `pip install --no-deps openvino ncnn pnnx`. It installs PyTorch into
the folder (5 GB) to export the models. It prints Markdown, and exits 1 if a target is missed. With
--keep it uses the models and tunes that the folder has.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import numpy as np
from narrow import statically
from oracle import model_inputs
from peak import CPU, peak_gflops
from peers import THREADS, ncnn, openvino
from sizes import Bench, peer

import tunefleet
from tunefleet.compiler.frontend.importing import import_model
from tunefleet.measure.latency import sample_in_turns

CPU_INFO = Path("/proc/cpuinfo").read_text()
IS_AVX2_WITHOUT_VNNI = CPU or ("avx2" in CPU_INFO and "vnni" not in CPU_INFO)
# The most ratio of each to the fastest peer. A name may end with a count of tokens, or with int8.
TARGETS = {
    "resnet18": 0.55,
    "resnet50": 0.75,
    "resnet50-int8": 0.9 if IS_AVX2_WITHOUT_VNNI else 0.8,
    "yolo": 0.65,
    "torchvision.lraspp_mobilenet_v3_large": 0.65,
    "minilm-128": 0.85,
}
# These share one target, and have another for their geometric mean.
ARCHITECTURES = (
    "timm.convnext_atto",
    "timm.deit_tiny_patch16_224+dynamo",
    "timm.efficientnet_b0",
    "timm.mobilenetv3_large_100",
    "timm.mobilevit_xs",
    "torchvision.densenet121",
    "transformers.distilbert",
    "transformers.whisper_tiny_encoder",
)
MOST_MEAN, MOST_RATIO, MOST_FALLBACK = 0.72, 0.9, 0.03
ENOUGH_OF_PEAK = 0.88  # A model that reaches it has met its target, whatever the peers do.
GENERAL_SCHEDULES = ("fallback", "metaschedule", "untuned")
ROUNDS, TURN_S = 12, 0.1
EXPORTING = ("torch==2.14.1", "torchvision==0.29.1", "timm", "transformers", "onnx", "onnxscript")


def exported(folder, name):
    if not (python := folder / "torch/bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-compile", *EXPORTING], check=True
        )
    script = Path(__file__).with_name("export_architectures.py")
    subprocess.run([python, script, folder, name], check=True, stdout=subprocess.DEVNULL)


def model_and_shapes(bench, name):
    own, _, kind = name.partition("-")
    if kind == "int8":
        return statically(bench, models.MAKERS[own]), {}
    if own in models.MAKERS:
        return bench.model(models.MAKERS[own]), {"input_ids": (1, int(kind))} if kind else {}
    if not (path := bench.folder / f"{name}.onnx").exists():
        exported(bench.folder, name)
    return path, {}


def race(bench, name, peak):
    """Prints a row, and returns its ratio: the median of those of the rounds."""
    path, shapes = model_and_shapes(bench, name)
    out = bench.tuned(path, name, bench.budget, shapes=shapes)
    inputs, is_float = model_inputs(import_model(path, shapes)), not name.endswith("int8")
    runs = [partial(each.run, inputs) for each in (tunefleet.load(out), peer(path))]
    runs.append(openvino(path, inputs))
    image, *others = inputs.values()
    if is_float and image.ndim == 4 and not others:
        runs += filter(None, [ncnn(path, image, runs[1]()[0])])
    rounds = np.array([[*map(np.median, sample_in_turns(runs, 1, TURN_S))] for _ in range(ROUNDS)])
    times = np.median(rounds, axis=0)
    ratios = rounds[:, 0] / rounds[:, 1 + times[1:].argmin()]
    low, ratio, high = np.quantile(ratios, (0.25, 0.5, 0.75))
    kernels = json.loads((out / "result.json").read_bytes())["kernels"]
    spent = np.array([each["calls"] * (each["time_ms"] or 0) for each in kernels])
    is_general = [each["schedule"].lower().startswith(GENERAL_SCHEDULES) for each in kernels]
    fallback, most = spent[is_general].sum() / spent.sum(), TARGETS.get(name, MOST_RATIO)
    share = spent @ [each["gflops"] or 0 for each in kernels] / 1e3 / times[0] / peak
    is_slow = ratio > most and not (is_float and share > ENOUGH_OF_PEAK)
    bench.misses += (is_missed := is_slow or fallback >= MOST_FALLBACK)
    cells = [name, *(f"{each * 1e3:.3g} ms" for each in times), *[""] * (4 - len(times))]
    cells += [f"{ratio:.2f} ({low:.2f} to {high:.2f})", f"{most}{', missed' * int(is_missed)}"]
    print(f"| {' | '.join(cells)} | {share:.0%} | {fallback:.1%} |", flush=True)
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--budget", default="1m")
    parser.add_argument("--keep", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := flags.keep or Path(scratch)).mkdir(exist_ok=True)
        measured, peak = Bench(kept, flags.budget, None), peak_gflops(THREADS, Path(scratch))
        columns = "Model", "Tuned", "ONNX Runtime", "OpenVINO", "ncnn", "Ratio (quartiles)"
        columns += "Target", f"Of {peak:.0f} GFLOP/s", "In the fallback"
        print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
        found = {x: race(measured, x, peak) for x in flags.names or (*TARGETS, *ARCHITECTURES)}
    if ratios := [ratio for name, ratio in found.items() if name not in TARGETS]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nThe geometric mean of {len(ratios)} is {mean:.2f}, for a target of {MOST_MEAN}.")
    sys.exit(bool(measured.misses or (ratios and mean > MOST_MEAN)))
