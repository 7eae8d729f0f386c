"""Converts a .tflite file with tf2onnx, and runs the original in LiteRT."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tunefleet.compiler.frontend.reading import OLDEST_OPSET
from tunefleet.core.errors import InputError, last_line
from tunefleet.core.quantities import GivenShape
from tunefleet.core.samples import Sample
from tunefleet.core.tensors import Array
from tunefleet.tuner.sources.base import Original, Source, require_extra, scratch_file


def from_file(path: Path, shapes: Mapping[str, GivenShape], samples: Sequence[Sample]) -> Source:
    require_extra("tflite", f"reading {path}", "ai_edge_litert", "tensorflow", "tf2onnx")
    interpreter, (converted, folder) = _interpreter(path), scratch_file()
    _convert(path, converted)
    inputs = {each["name"]: each for each in interpreter.get_input_details()}
    outputs = {each["name"]: each["index"] for each in interpreter.get_output_details()}
    order = [outputs[each.name] for each in onnx.load(converted).graph.output]

    def run(given: Mapping[str, Array]) -> list[Array]:
        for name, each in inputs.items():
            interpreter.resize_tensor_input(each["index"], given[name].shape)
        interpreter.allocate_tensors()
        for name, each in inputs.items():
            interpreter.set_tensor(each["index"], given[name])
        interpreter.invoke()
        return [*map(interpreter.get_tensor, order)]

    # The file has a size even where it allows any, and LiteRT starts with that one too.
    if not (shapes or samples):
        shapes = {name: tuple(each["shape"].tolist()) for name, each in inputs.items()}
    return Source(path.name, str(path), converted, shapes, samples, Original("LiteRT", run), folder)


def _interpreter(path: Path) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    except ValueError as error:
        raise InputError(
            f"{path} is a TFLite model that is cut off or damaged ({last_line(error)})",
            "Download or convert it again",
        ) from None
    try:
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"LiteRT cannot run {path}, so no result could be verified: {cause}",
            "Convert the model with built-in operators only",
        ) from None
    return interpreter


def _convert(path: Path, to: Path) -> None:
    """In a process of its own, so that TensorFlow's memory and threads end with it."""
    flags = "--tflite", path.absolute(), "--output", to, "--opset", str(OLDEST_OPSET)
    ended = subprocess.run(
        [sys.executable, "-m", "tf2onnx.convert", *map(str, flags)],
        cwd=to.parent,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if ended.returncode:
        said = ended.stderr.strip().splitlines() or [f"it ended with status {ended.returncode}"]
        raise InputError(f"tf2onnx cannot convert {path}: {said[-1]}")
