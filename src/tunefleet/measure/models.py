"""Runs a whole model.so on a device."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefleet.core.errors import TunefleetError
from tunefleet.core.tensors import Array, TensorType
from tunefleet.measure.policy import describe_failure
from tunefleet.measure.pool import DevicePool
from tunefleet.measure.requests import Request
from tunefleet.runtime.formats.runner import Blob, Output, Program, Timing, Verdict

_PATIENCE_S = 10


class ModelFailure(TunefleetError):
    """The model crashed, hung or wrote out of bounds."""


@dataclass(frozen=True)
class ModelRun:
    outputs: dict[str, Array]
    seconds: float
    device: str


def model_program(library: Blob, description: Any, inputs: Sequence[Array]) -> Program:
    outputs = [Output(kind.nbytes) for kind in _output_types(description).values()]
    return Program(library, [Blob(array.tobytes()) for array in inputs], outputs)


def _output_types(description: Any) -> dict[str, TensorType]:
    return {e["name"]: TensorType(tuple(e["shape"]), e["dtype"]) for e in description["outputs"]}


async def run_model(
    pool: DevicePool, library: Blob, description: Any, inputs: Sequence[Array], timing: Timing
) -> ModelRun:
    """Runs the library on a device of the pool. `description` is what it says about itself."""
    kinds, program = _output_types(description), model_program(library, description, inputs)
    measured = await pool.run(Request([(program, timing)], compared=False), _PATIENCE_S)
    (ended,), device = measured.runs, measured.device
    if ended.verdict != Verdict.OK:
        raise ModelFailure(f"the model failed on {device}: {describe_failure(ended, timing)}")
    outputs = split_returned(ended.returned, kinds, device)
    return ModelRun(outputs, statistics.median(ended.seconds), device)


def split_returned(data: bytes, kinds: Mapping[str, TensorType], device: str) -> dict[str, Array]:
    """Cuts the bytes that the runner sent back into the outputs that `kinds` lists."""
    if len(data) != sum(kind.nbytes for kind in kinds.values()):
        raise ModelFailure(f"{device} sent back outputs of the wrong size")
    outputs, offset = {}, 0
    for name, kind in kinds.items():
        values = np.frombuffer(data, kind.dtype, kind.size, offset)
        outputs[name], offset = values.reshape(kind.shape), offset + kind.nbytes
    return outputs
