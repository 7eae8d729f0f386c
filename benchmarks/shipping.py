"""Time `tunefleet build`, libraries for several processors, and models from PyTorch and TFLite.

    python benchmarks/shipping.py [--budget 1m] [--keep FOLDER] [PART ...]

The parts are rebuilding, portable, compact, pytorch and tflite. Run it on an idle machine with
AVX-512, with `pip install '.[torch,tflite]' torchvision`. It prints Markdown, and exits 1 if a
target is missed. The TFLite models come out of MediaPipe's package, by pip.
"""

import argparse
import os
import struct
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
from onnx import numpy_helper
from sizes import Bench, from_package

import tunefleet
from tunefleet.measure.latency import time_in_turns

THREADS, RANDOM = len(os.sched_getaffinity(0)), np.random.default_rng(0)
PICTURE = {"x": RANDOM.standard_normal((1, 3, 224, 224), np.float32)}
MEDIAPIPE = ("face_landmark", "hand_landmark_full", "palm_detection_full", "pose_landmark_full")


def race(*runs):
    return time_in_turns(runs, 16, 0.1)


def running(out, inputs=PICTURE):
    return partial(tunefleet.load(out).run, inputs)


def rebuilding(bench):
    path, out = bench.model(models.resnet18), bench.folder / "rebuilt"
    tuned, model = bench.tuned(path, "resnet18", bench.budget), onnx.load(path)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        moved = values * RANDOM.uniform(0.9, 1.1, values.shape)
        tensor.CopyFrom(numpy_helper.from_array(moved.astype(values.dtype), tensor.name))
    onnx.save(model, retrained := bench.folder / "retrained.onnx")
    started, command = time.perf_counter(), [sys.executable, "-m", "tunefleet", "build"]
    subprocess.run(
        [*command, retrained, "-o", out, "--from", tuned], check=True, capture_output=True
    )
    bench.row("ResNet-18 with new weights: the command", time.perf_counter() - started, 10, 1)
    bench.row("Its latency, beside the tune's", *race(running(out), running(tuned)), 1.05)


def portable(bench):
    path, levels = bench.model(models.resnet18), ["x86-64-v4", "x86-64-v3"]
    both = bench.tuned(path, "portable", bench.budget, cpu=levels)
    for level, folder in zip(levels, (both, choosing_older(both)), strict=True):
        alone = bench.folder / level
        assert tunefleet.build(path, alone, from_=both, cpu=level).verified
        times = race(running(folder), running(alone))
        bench.row(
            f"ResNet-18's code for {level} in a library for two, beside it alone", *times, 1.05
        )


def choosing_older(folder):
    """A copy that looks for AVX-512 in a reserved bit of `cpuid`, as if the machine lacked it."""
    entry, library = b"avx512f".ljust(12, b"\0"), (folder / "model.so").read_bytes()
    real, reserved = (entry + struct.pack("<3I", 7, 1, bit) for bit in (16, 22))
    assert library.count(real) == 1
    (copy := folder.with_name("older")).mkdir(exist_ok=True)
    (copy / "model.so").write_bytes(library.replace(real, reserved))
    return copy


def compact(bench):
    for maker in (models.resnet18, models.resnet50, models.mobilenet):
        result = tunefleet.build(
            path := bench.model(maker), bench.folder / "small", optimize="size"
        )
        title = f"{maker.__name__}, --optimize size: the library, less 1 MB, beside the model"
        bench.row(title, result.library_bytes - 1e6, path.stat().st_size, 1.05, "MB")


def pytorch(bench):
    import torch
    import torchvision

    module, x = torchvision.models.mobilenet_v3_large(), torch.from_numpy(PICTURE["x"])
    for layer in module.modules():  # so that values keep the size that a trained model's have
        layer.momentum = 1.0
    module(torch.randn(4, 3, 224, 224))
    out = bench.tuned(module, "mobilenetv3", bench.budget, samples=x)
    with torch.inference_mode():
        times = race(running(out), partial(module.eval(), x))
    bench.row("MobileNetV3 from its module, beside PyTorch", *times, 1)


def tflite(bench):
    from ai_edge_litert.interpreter import Interpreter

    for name in MEDIAPIPE:
        if not (path := bench.folder / f"{name}.tflite").exists():
            from_package("mediapipe==0.10.21", f"/{path.name}", path)
        interpreter = Interpreter(str(path), num_threads=THREADS)  # XNNPACK is its default
        interpreter.allocate_tensors()
        (details,) = interpreter.get_input_details()
        interpreter.set_tensor(details["index"], x := RANDOM.random(details["shape"], np.float32))
        ours = running(bench.tuned(path, name, bench.budget), {details["name"]: x})
        bench.row(f"{name}, beside LiteRT", *race(ours, interpreter.invoke), 1)


PARTS = {each.__name__: each for each in (rebuilding, portable, compact, pytorch, tflite)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--budget", default="1m")
    parser.add_argument("--keep", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := flags.keep or Path(scratch)).mkdir(exist_ok=True)
        measured = Bench(kept, flags.budget, flags.budget)
        print("| | tunefleet | Beside | Ratio | Target |\n| --- | --- | --- | --- | --- |")
        for part in flags.parts or PARTS:
            PARTS[part](measured)
    sys.exit(bool(measured.misses))
