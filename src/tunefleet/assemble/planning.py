"""Turns a model's steps and their kernels into a plan of calls."""

from collections.abc import Callable, Hashable, Mapping
from typing import BinaryIO

from tunefleet.assemble.memory import aligned, plan_arena
from tunefleet.graph.tasks import Model
from tunefleet.kernels import InputOperand, Kernel, Packing
from tunefleet.tensors import Array, TensorType
from tunefleet.wire.plan import Call, Placed, encode_plan

CONSTANTS, ARENA = 0, 1  # the regions of runtime/c/model.c


def write_constant(file: BinaryIO, array: Array, packing: Packing | None) -> Placed:
    array = packing.apply(array) if packing else array
    placed = Placed(CONSTANTS, file.tell(), TensorType.of(array))
    file.write(array.tobytes().ljust(aligned(array.nbytes), b"\0"))
    return placed


def plan_model(
    model: Model, kernels: Mapping[str, Kernel], store: Callable[[Array, Packing | None], Placed]
) -> tuple[bytes, int]:
    """The plan and its arena's size. Constants are stored in the order in which they are read."""
    graph, number = model.graph, {key: index for index, key in enumerate(kernels)}
    offsets, arena_size = plan_arena(model)
    stored: dict[Hashable, Placed] = {}

    def store_once(key: Hashable, array: Array, packing: Packing | None = None) -> Placed:
        if key not in stored:
            stored[key] = store(array, packing)
        return stored[key]

    def place(name: str, packing: Packing | None = None) -> Placed:
        if name in graph.constants:
            return store_once((name, packing), graph.constants[name], packing)
        return Placed(ARENA, offsets[name], graph.types[name])

    tensors = [place(name) for name in (*graph.inputs.values(), *graph.outputs.values())]
    calls = []
    for step in model.steps:
        if step.task is None:
            continue
        first = len(tensors)
        for operand in kernels[step.task.key].operands:
            if isinstance(operand, InputOperand):
                tensors.append(place(step.inputs[operand.position], operand.packing))
            else:
                tensors.append(store_once(operand, operand.array))
        tensors.append(place(step.output))
        calls.append(Call(number[step.task.key], range(first, len(tensors))))
    return encode_plan(tensors, calls), arena_size
