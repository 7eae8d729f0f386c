"""Wraps a built kernel, with inputs and the right answer, as a program for the runner."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from tunefleet.compiler.builder.jobs import Built
from tunefleet.compiler.recipes import InputOperand, Operand
from tunefleet.compiler.tasks import Task
from tunefleet.core.hardware import Target
from tunefleet.core.tensors import Array, TensorType
from tunefleet.measure.random_inputs import task_inputs
from tunefleet.measure.reference import task_answer
from tunefleet.measure.tolerance import expected_output
from tunefleet.runtime.formats.plan import Call, Placed, encode_plan
from tunefleet.runtime.formats.runner import Blob, Output, Program

_MOST_KEPT_BYTES = 384 << 20
_T = TypeVar("_T")


def kernel_program(
    image: bytes,
    symbol: str,
    arguments: Sequence[tuple[TensorType, Blob | Output]],
    threads: int,
    cold: Blob | None = None,
) -> Program:
    """A program of one call to one kernel. `cold` is an input to flush before each timed run."""
    inputs: list[Blob] = []
    outputs: list[Output] = []
    first_output, tensors = sum(isinstance(value, Blob) for _, value in arguments), []
    for kind, value in arguments:
        if isinstance(value, Blob):
            tensors.append(Placed(len(inputs), 0, kind))
            inputs.append(value)
        else:
            tensors.append(Placed(first_output + len(outputs), 0, kind))
            outputs.append(value)
    plan = encode_plan(tensors, [Call(0, range(len(tensors)))])
    return Program(Blob(image), inputs, outputs, threads, plan, [symbol], cold)


class ProgramMaker:
    """Makes the program that checks and times a kernel of a task. Any thread may call it.

    A task's random inputs, its packed weights and its right answer are slow to make and are shared
    among its candidates, so the most recently used are cached.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._kept_bytes = 0
        self._lock = Lock()

    def make(self, task: Task, built: Built) -> Program:
        with self._lock:
            operands = [self._operand(task, operand) for operand in built.kernel.operands]
            output = self._keep((task.key, "answer"), lambda: self._answer(task))
        cold = self._cold_input(task, built.kernel.operands, [blob for _, blob in operands])
        arguments: list[tuple[TensorType, Blob | Output]] = [*operands, output]
        threads = self._target.threads
        return kernel_program(built.image, built.kernel.symbol, arguments, threads, cold)

    def _cold_input(
        self, task: Task, operands: Sequence[Operand], blobs: list[Blob]
    ) -> Blob | None:
        """The weights, if the model has too many for them to stay in the caches between runs."""
        weights = task.anchor.inputs[1] if task.anchor and self._target.cold_weights else ""
        for operand, blob in zip(operands, blobs, strict=True):
            is_input = (
                isinstance(operand, InputOperand) and task.inputs[operand.position] == weights
            )
            if is_input and weights in task.weights:
                return blob
        return None

    def _inputs(self, task: Task) -> list[Array]:
        def make() -> tuple[list[Array], int]:
            drawn = enumerate(task_inputs(task))
            arrays = [task.as_stored(at, array).astype(array.dtype) for at, array in drawn]
            return arrays, sum(array.nbytes for array in arrays)

        return self._keep((task.key, "inputs"), make)

    def _answer(self, task: Task) -> tuple[tuple[TensorType, Output], int]:
        answer = task.as_stored(-1, task_answer(task, self._inputs(task)))
        kind = TensorType(task.output_type.shape, answer.dtype.name)
        made = (task.graph.types[node.output] for node in task.graph.nodes)
        narrowest = min((each.dtype for each in made if each.is_float), default=None)
        expected = expected_output(answer, task.reduction_length, narrowest=narrowest)
        return (kind, expected), answer.nbytes

    def _operand(self, task: Task, operand: Operand) -> tuple[TensorType, Blob]:
        if not isinstance(operand, InputOperand):
            return operand.kind, Blob(operand.data)

        def make() -> tuple[tuple[TensorType, Blob], int]:
            array = task.as_stored(operand.position, self._inputs(task)[operand.position])
            array = operand.packing.apply(array) if operand.packing else np.asarray(array)
            return (TensorType.of(array), Blob(array.tobytes())), array.nbytes

        return self._keep((task.key, operand), make)

    def _keep(self, key: Hashable, make: Callable[[], tuple[_T, int]]) -> _T:
        if key not in self._kept:
            self._kept[key] = make()
            self._kept_bytes += self._kept[key][1]
        self._kept.move_to_end(key)
        value: _T = self._kept[key][0]
        while self._kept_bytes > _MOST_KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1][1]
        return value
