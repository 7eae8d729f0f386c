"""Cuts a model into tasks, which are the units of tuning.

A task is a group of fused nodes that becomes one kernel. Groups that compute the same thing on the
same shapes share a task, so a block that a model repeats is tuned once.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec
import numpy as np

from tunefleet.compiler import operators
from tunefleet.compiler.ir import APPEND, BLOCKED_CONV, JOIN, SIZES, VIEW, Graph, Node
from tunefleet.compiler.origins import NodeOrigin, kernel_name
from tunefleet.compiler.passes.concatenation import join_in_place
from tunefleet.compiler.passes.folding import fold
from tunefleet.compiler.passes.fusion import fuse, is_anchor
from tunefleet.compiler.passes.layout import block_channels
from tunefleet.compiler.passes.states import State, keep_states
from tunefleet.compiler.passes.tying import tie_weights
from tunefleet.core.sizes import Point, Size, expression_of, varies
from tunefleet.core.tensors import Array, TensorType


@dataclass(frozen=True)
class Task:
    """One fused operation, as a small graph whose last node gives its only output.

    The graph's constants are compiled into the kernel. `weights` names the inputs whose values are
    known at build time, so that a schedule template may repack them.
    """

    graph: Graph
    weights: frozenset[str]
    halves: frozenset[str] = frozenset()  # float32 edges that are stored as float16
    origins: tuple[NodeOrigin, ...] = field(default=(), compare=False)  # of its first call's nodes

    @cached_property
    def key(self) -> str:
        """A hash of what the task computes. Trials are stored under it, so it must be stable."""
        graph = self.graph
        literals = {
            name: value.tolist() if value.dtype == object else value.tobytes()
            for name, value in graph.constants.items()
        }
        content = (graph.opset, graph.nodes, graph.types, literals, self.weights)
        text = msgspec.json.encode(content, enc_hook=_size_text, order="sorted")
        text += " ".join(sorted(self.halves)).encode()
        if self.varies:  # its code holds only within these limits, and its times at these sizes
            ranges = [symbol[2:] for symbol in graph.space.symbols]
            conditions = [condition[:3] for condition in graph.space.conditions]
            text += repr((ranges, conditions, graph.space.tuning_points)).encode()
        return hashlib.sha256(text).hexdigest()[:24]

    @cached_property
    def varies(self) -> bool:
        """Whether any of its sizes does. Its one kernel then takes them as an argument."""
        values = (value for node in self.graph.nodes for value in node.attributes.values())
        settings = (
            each for value in values for each in (value if isinstance(value, list) else [value])
        )
        return self.graph.varies(*self.graph.types) or varies(*settings)

    def at(self, point: Point) -> "Task":
        """The task for one size."""
        return replace(self, graph=self.graph.at(point)) if self.varies else self

    @cached_property
    def timed(self) -> dict[Point, "Task"]:
        """The task at each size at which a trial runs it. The trial's time is that of them all."""
        return {at: self.at(at) for at in (self.graph.space.tuning_points if self.varies else [()])}

    @property
    def typical(self) -> "Task":
        """The task at the largest of those sizes, by which costs are estimated."""
        return [*self.timed.values()][-1]

    @property
    def inputs(self) -> list[str]:
        return list(self.graph.inputs)

    @property
    def edges(self) -> list[str]:
        """The inputs, and then the output."""
        return [*self.inputs, self.graph.nodes[-1].output]

    def as_stored(self, position: int, values: Array) -> Array:
        """Converts values to the type in which the edge at that position is kept in memory."""
        with np.errstate(over="ignore"):
            return values.astype(np.float16) if self.edges[position] in self.halves else values

    @property
    def output_type(self) -> TensorType:
        return self.graph.types[self.graph.nodes[-1].output]

    @property
    def anchor(self) -> Node | None:
        """The convolution or matrix product that the task starts with, if there is one."""
        first = self.graph.nodes[0]
        return first if is_anchor(first, self.graph) else None

    @cached_property
    def name(self) -> str:
        """The name that people see. It need not be unique, and follows the task's first call."""
        nodes = self.graph.nodes
        origins = self.origins or [self.graph.origin(node.output) for node in nodes]
        return kernel_name([node.op for node in nodes], origins)

    @cached_property
    def reduction_length(self) -> int:
        """The length of the longest sum in the task, which bounds its rounding error."""
        graph = self.typical.graph
        return max(_terms(node, graph) for node in graph.nodes)

    @cached_property
    def flops(self) -> int:
        """In one trial."""
        if self.varies:
            return sum(task.flops for task in self.timed.values())
        total = 0
        for node in self.graph.nodes:
            results = self.graph.types[node.output].size
            if node.op == BLOCKED_CONV:
                batch, _, height, width, _ = self.graph.shape(node.output)
                results = batch * self.graph.shape(node.inputs[1])[0] * height * width
            if node.op in _PRODUCTS:
                total += 2 * results * _terms(node, self.graph)
            elif node.op in operators.REDUCING or node.op.endswith("Pool"):
                total += results * _terms(node, self.graph)
            elif node.op not in operators.MOVING | {APPEND, SIZES}:
                total += results
        return total


_PRODUCTS = (BLOCKED_CONV, "Conv", "ConvTranspose", "MatMul")


def _terms(node: Node, graph: Graph) -> int:
    """How many values the node combines into each element of its result."""
    data, result = graph.types[node.inputs[0]], graph.types[node.output]
    if node.op == "MatMul":
        return data.shape[-1]
    if node.op == "ConvTranspose":
        spread = math.prod(node.attributes.get("strides", ()))
        return max(1, graph.types[node.inputs[1]].size // result.shape[1] // spread)
    if node.op in _PRODUCTS:
        return math.prod(graph.shape(node.inputs[1])[1:])
    if "kernel_shape" in node.attributes:
        return int(math.prod(node.attributes["kernel_shape"]))
    if node.op in operators.REDUCING:
        return max(1, data.size // result.size)
    if node.op in operators.COMPOUND:  # which axes they sum over varies, so bound it
        return max(data.size // max(data.shape[:2], default=1), *data.shape, 1)
    return 1


@dataclass(frozen=True)
class Step:
    """One call of a task on the model's tensors. A view or a join needs no kernel, so no task."""

    task: Task | None
    inputs: tuple[str, ...]
    output: str
    origins: tuple[NodeOrigin, ...] = ()  # of this call's nodes


@dataclass(frozen=True)
class Model:
    """A model as the steps that run it, with its distinct tasks by key."""

    graph: Graph
    steps: list[Step]
    tasks: dict[str, Task]
    calls: dict[str, int]  # how often each task runs, which is its weight in the search
    states: Sequence[State] = ()

    @property
    def inputs(self) -> dict[str, str]:
        """Those that the caller gives."""
        return {n: at for n, at in self.graph.inputs.items() if n not in self.graph.states.values()}

    @property
    def outputs(self) -> dict[str, str]:
        """Those that the caller gets."""
        return {n: at for n, at in self.graph.results.items() if n not in self.graph.states}

    @cached_property
    def origins(self) -> dict[str, list[NodeOrigin]]:
        """The origins of each task's nodes over all of its calls, by the task's key."""
        origins: dict[str, list[NodeOrigin]] = {key: [] for key in self.tasks}
        for step in self.steps:
            if step.task:
                origins[step.task.key] += step.origins
        return origins

    @property
    def anchor_weight_bytes(self) -> int:
        """The size of the convolutions' and products' weights, which every run reads in full."""
        names = {
            step.inputs[1]
            for step in self.steps
            if step.task and step.task.anchor and step.inputs[1:]
        }
        return sum(
            self.graph.constants[name].nbytes for name in names & self.graph.constants.keys()
        )


def extract_tasks(source: Graph, lanes: int, on_gpu: bool = False) -> Model:
    """Runs the passes and groups the nodes. `lanes` is the size of a block of channels."""
    graph, states = keep_states(source)
    graph = block_channels(fold(graph if on_gpu else tie_weights(graph, lanes)), lanes)
    join_in_place(graph)
    model = Model(graph, [], {}, {}, states)
    for group in fuse(graph):
        if group[0].op in (VIEW, JOIN):
            model.steps.append(Step(None, group[0].inputs, group[0].output))
            continue
        task, inputs = _isolate(group, graph)
        model.calls[task.key] = model.calls.get(task.key, 0) + 1
        shared = model.tasks.setdefault(task.key, task)
        model.steps.append(Step(shared, inputs, group[-1].output, task.origins))
    return model


def _isolate(group: list[Node], source: Graph) -> tuple[Task, tuple[str, ...]]:
    """Makes a task of a group, and returns it with the model's tensors that are its arguments.

    Tensors are renamed in order of use, so that equal groups give equal tasks.
    """
    graph, renamed = Graph(source.opset, space=source.space), {"": ""}
    arguments, weights = [], set()
    for node in group:
        inputs = []
        for position, name in enumerate(node.inputs):
            value = source.constants.get(name)
            is_setting = position in operators.SETTINGS.get(node.op, ())
            is_operand = position < 2 and is_anchor(node, source)
            is_literal = (
                value is not None and value.size == 1 and not (is_operand or node.op == APPEND)
            )
            # TVM would simplify a product with zero, though that is NaN for an infinity.
            is_simplified = is_literal and node.op in ("Div", "Mul") and not np.any(value)
            is_inlined = (
                is_setting or source.holds_sizes(name) or (is_literal and not is_simplified)
            )
            if value is not None and is_inlined:
                inputs.append(graph.constant(np.array(value), source.types[name].dtype))
                continue
            if name not in renamed:
                renamed[name] = tensor = graph.tensor(source.types[name])
                graph.inputs[tensor] = tensor
                arguments.append(name)
                if value is not None:
                    weights.add(tensor)
            inputs.append(renamed[name])
        kind = source.types[node.output]
        renamed[node.output] = graph.append(node.op, inputs, kind, **node.attributes)
    graph.outputs = {"result": graph.nodes[-1].output}
    origins = tuple(source.origin(node.output) for node in group)
    return Task(graph, frozenset(weights), origins=origins), tuple(arguments)


def _size_text(size: Size) -> str:
    return repr(expression_of(size.space.size(size.expression)))
