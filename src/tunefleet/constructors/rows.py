"""Softmax, layer normalisation and their kin: a few passes over each row while it is in cache."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.fallback import is_worth_threads
from tunefleet.graph import operators
from tunefleet.graph.fusion import fits_rows, is_along_rows
from tunefleet.graph.ir import Graph, Node
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs
from tunefleet.tensors import Shape, TensorType

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter

Expr = Any

_COSTLY = {"Erf", "Exp", "Gelu", "Sigmoid", "Tanh"}


def _row_shape(graph: Graph) -> Shape:
    shapes = (graph.shape(node.inputs[0]) for node in graph.nodes if is_along_rows(node, graph))
    return next(shapes, ())


class RowPasses(LoopConstructor["KernelWriter"]):
    """Knobs: how many `rows` go through each pass together, which hides the delays of their sums;
    the `vectors` of each in one step; and whether to run in `parallel`.
    """

    name = "rows"

    @classmethod
    def applies(cls, task: Task) -> bool:
        shape = _row_shape(task.graph)
        return bool(shape) and all(fits_rows(node, shape, task.graph) for node in task.graph.nodes)

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._shape = _row_shape(task.graph)
        self._rows = math.prod(self._shape[:-1])

    def choices(self) -> dict[str, Sequence[int]]:
        most_vectors = max(1, self._shape[-1] // self.target.lanes)
        return {
            "rows": [count for count in (1, 2, 3, 4) if self._rows % count == 0],
            "vectors": [count for count in (1, 2, 4) if count <= most_vectors],
            "parallel": [1, 0] if self.target.threads > 1 else [0],
        }

    def estimate(self, knobs: Knobs) -> float:
        chains = knobs["rows"] * knobs["vectors"]
        misfit = abs(math.log2(chains) - 2) + 0.5 / knobs["rows"]
        misfit += 8 * (knobs["parallel"] != is_worth_threads(self.task))
        return (1 + 0.03 * misfit) * self.task.flops if chains <= 8 else math.inf

    def packing(self, knobs: Knobs) -> None:
        return None

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        graph, count = _in_steps(self.task.graph), knobs["rows"]
        groups = self._rows // count
        for group in code.parallel(groups) if knobs["parallel"] else code.loop(0, groups):
            rows = [_Row(graph, self._shape, code, group * count + each) for each in range(count)]
            for node in graph.nodes:
                if node.op in operators.ROW_REDUCING:
                    self._reduce(code, knobs, rows, node)
                elif graph.shape(node.output) != self._shape:
                    for row in rows:
                        row.scalars[node.output] = row.value(node.output, 0, 1, {})
            is_wide = self.task.output_type.shape == self._shape
            for column, lanes, _ in self._steps(code, knobs) if is_wide else [(0, 1, 0)]:
                for row in rows:
                    row.store(row.value(graph.nodes[-1].output, column, lanes, {}), column)

    def _steps(self, code: "KernelWriter", knobs: Knobs) -> Iterator[tuple[Expr, int, int]]:
        """Loops over a row. Each step has a column, its lanes, and the chain of sums it is on."""
        lanes, size = self.target.lanes, self._shape[-1]
        for first, count in code.unrolled_loop(size // lanes, knobs["vectors"]):
            yield from (((first + chain) * lanes, lanes, chain) for chain in range(count))
        column = size - size % lanes
        while column < size:  # in ever narrower vectors
            lanes = 1 << (size - column).bit_length() - 1
            yield column, lanes, -1
            column += lanes

    def _reduce(self, code: "KernelWriter", knobs: Knobs, rows: list["_Row"], node: Node) -> None:
        is_max, source, lanes = node.op == "ReduceMax", node.inputs[0], self.target.lanes
        join = code.max if is_max else lambda left, right: left + right
        start = -math.inf if is_max else 0
        # The last chain is a scalar one, for what is left of a row after its whole vectors.
        widths = [*[lanes] * knobs["vectors"], 1]
        totals = [[code.variable(code.number(start, width)) for width in widths] for _ in rows]
        parks = rows[0].is_worth_parking(source)
        for column, width, chain in self._steps(code, knobs):
            for row, chains in zip(rows, totals, strict=True):
                value = row.value(source, column, width, {})
                if parks:
                    row.store(value, column)
                value = code.fold(value, join) if chain < 0 else value
                code.assign(chains[chain], join(chains[chain][0], value))
        for row, (*vectors, rest) in zip(rows, totals, strict=True):
            total = join(code.fold(reduce(join, (each[0] for each in vectors)), join), rest[0])
            if node.op == "ReduceMean":
                total = total * code.number(1 / self._shape[-1], 1)
            row.scalars[node.output] = code.named(total)
            row.parked = source if parks else row.parked


class _Row:
    """Values for a whole row are computed anew in each pass, unless parked in the output."""

    def __init__(self, graph: Graph, shape: Shape, code: "KernelWriter", index: Expr) -> None:
        self.scalars: dict[str, Expr] = {}
        self.parked = ""
        self._graph, self._shape, self._code, self._index = graph, shape, code, code.share(index)
        self._producers = {node.output: node for node in graph.nodes}
        self._output_width = graph.shape(graph.nodes[-1].output)[-1]

    def is_worth_parking(self, name: str) -> bool:
        is_costly = name in self._producers and self._producers[name].op in _COSTLY
        return is_costly and self._output_width > 1 and len(self._graph.consumers()[name]) > 1

    def store(self, value: Expr, column: Expr) -> None:
        self._code.store(self._code.result, self._index * self._output_width + column, value)

    def value(self, name: str, column: Expr, lanes: int, known: dict[str, Expr]) -> Expr:
        if name and name not in known:
            known[name] = self._compute(name, column, lanes, known)
        return known.get(name)

    def _compute(self, name: str, column: Expr, lanes: int, known: dict[str, Expr]) -> Expr:
        code, node = self._code, self._producers.get(name)
        if name in self.scalars:
            return code.spread(self.scalars[name], lanes)
        if name in self._graph.constants:
            return code.number(self._graph.constants[name].item(), lanes)
        if name == self.parked:
            return code.named(
                code.load(code.result, self._index * self._output_width + column, lanes)
            )
        if node is None:
            place = [(self._index, len(self._shape) - 1), (column, 1)]
            return code.load_input(name, self._shape, place, lanes)
        return code.apply(node, [self.value(each, column, lanes, known) for each in node.inputs])


def _in_steps(source: Graph) -> Graph:
    """With only reductions and elementwise operators."""
    graph, shape = source.successor(), _row_shape(source)
    wide, narrow = (TensorType(each, "float32") for each in (shape, (*shape[:-1], 1)))

    def number(value: float) -> str:
        return graph.constant(np.array(value, np.float32))

    def divide(rows: str, divisor: str) -> str:
        return graph.append("Mul", [rows, graph.append("Div", [number(1), divisor], narrow)], wide)

    for node in source.nodes:
        data, scale, bias = (*node.inputs, "", "")[:3]
        if node.op == "Softmax":
            lowered = graph.append("Sub", [data, graph.append("ReduceMax", [data], narrow)], wide)
            powers = graph.append("Exp", [lowered], wide)
            divide(powers, graph.append("ReduceSum", [powers], narrow))
        elif node.op == "LayerNormalization":
            centred = graph.append("Sub", [data, graph.append("ReduceMean", [data], narrow)], wide)
            variance = graph.append(
                "ReduceMean", [graph.append("Mul", [centred] * 2, wide)], narrow
            )
            padded = graph.append(
                "Add", [variance, number(node.attributes.get("epsilon", 1e-5))], narrow
            )
            normal = divide(centred, graph.append("Sqrt", [padded], narrow))
            scaled = graph.append("Mul", [normal, scale], wide)
            if bias:
                graph.append("Add", [scaled, bias], wide)
        else:
            graph.nodes.append(node)
        graph.nodes[-1] = msgspec.structs.replace(graph.nodes[-1], output=node.output)
    return graph
