"""Stores a model's float32 weights and activations as float16.

The model's inputs and outputs stay float32, and so does all arithmetic: kernels convert as they
load and store.
"""

from dataclasses import replace

import numpy as np

from tunefleet.compiler.ir import spilled
from tunefleet.compiler.operators import QUANTISING
from tunefleet.compiler.partitioning import Model
from tunefleet.core.tensors import Array, TensorType


def store_in_halves(source: Model) -> Model:
    graph = source.graph.successor()
    graph.outputs = source.graph.outputs
    halves = _halvable(source)
    for name in halves:
        graph.types[name] = TensorType(graph.shape(name), "float16")
        if name in graph.constants:
            graph.constants[name] = spilled(graph.constants[name].astype(np.float16))
    model = Model(graph, [], {}, {}, source.states)
    for step in source.steps:
        if task := step.task:
            edges = zip(task.edges, (*step.inputs, step.output), strict=True)
            own_halves = frozenset(own for own, name in edges if name in halves)
            task = replace(task, halves=own_halves, origins=step.origins)
            model.calls[task.key] = model.calls.get(task.key, 0) + step.repeats
            task = model.tasks.setdefault(task.key, task)
        model.steps.append(replace(step, task=task))
    return model


def _halvable(model: Model) -> set[str]:
    """The tensors that may be float16. Those that share memory must all agree."""
    graph = model.graph
    kept = {*graph.inputs.values(), *graph.outputs.values()}
    kept.update(
        n for n, value in graph.constants.items() if value.dtype == object or not _fits(value)
    )
    for step in model.steps:
        # Floats that become indices, flags or steps must not be rounded first.
        if step.task and any(node.op in ("Cast", *QUANTISING) for node in step.task.graph.nodes):
            kept.update(step.inputs)
        if step.control:
            kept.update(step.inputs, [step.output])
    sharing_memory = [{*step.inputs, step.output} for step in model.steps if not step.task]
    while spread := [names for names in sharing_memory if names & kept and names - kept]:
        kept.update(*spread)
    used = {name for step in model.steps for name in (*step.inputs, step.output)}
    return {name for name in used - kept if graph.types[name].dtype == "float32"}


def _fits(values: Array) -> bool:
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return bool(largest <= np.finfo(np.float16).max)
