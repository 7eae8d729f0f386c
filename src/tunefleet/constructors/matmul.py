"""Matrix multiplication: a register tile of rows by vectors of columns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tunefleet.constructors import tiling
from tunefleet.constructors.base import LoopConstructor
from tunefleet.constructors.blocking import Blocking, Visit, chunk_counts, slice_counts
from tunefleet.graph.ir import OPERAND_ORDERS, RESULT_ORDER
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import Shape, ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter


class TiledMatMul(LoopConstructor):
    """Knobs: the tile's `rows` and `vectors`; the `chunks` and `slices` of its blocking; how many
    terms one turn of the inner loop takes (`unroll`); and what to fetch `ahead`: nothing, weights,
    or all else too.
    """

    name = "matmul"

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.anchor is not None and task.anchor.op == "MatMul"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        node, graph = task.graph.nodes[0], task.graph
        self._left, self._right = (
            _Strided.of(graph.shape(name), node.attributes.get(order))
            for name, order in zip(node.inputs, OPERAND_ORDERS, strict=True)
        )
        self._packed = node.inputs[1] in task.weights
        self._terms, self._columns = self._right.shape[-2:]
        shape = task.output_type.shape
        self._result_order = node.attributes.get(RESULT_ORDER)
        if self._result_order:
            shape = tuple(shape[self._result_order.index(axis)] for axis in range(len(shape)))
        # Where all batches share the right matrix, their rows are those of one tall matrix.
        is_tall = math.prod(self._right.shape[:-2]) == 1 and not node.attributes
        self._row_axes = len(shape) - 1 if is_tall else 1
        self._batch_shape = shape[: -1 - self._row_axes]
        self._batches = math.prod(self._batch_shape)
        self._rows = math.prod(shape[:-1]) // self._batches
        self._vectors = ceil_div(self._columns, target.lanes)
        self._tiles = {
            rows: tiling.even_tiles(self._rows, rows)
            for rows in tiling.useful_widths(self._rows, target.registers - 2)
        }

    def choices(self) -> dict[str, Sequence[int]]:
        return {
            "rows": list(self._tiles),
            "vectors": [count for count in (1, 2, 3, 4, 6, 8) if count <= self._vectors],
            "chunks": chunk_counts(self.target),
            "slices": slice_counts(self._terms, self._terms),
            "unroll": [count for count in (1, 2, 4) if count <= self._terms],
            "ahead": [0, 1, 2] if self._packed else [0, 2],
        }

    def estimate(self, knobs: Knobs) -> float:
        rows = self._tiles[knobs["rows"]]
        if knobs["chunks"] > self._batches * tiling.tile_count(rows):
            return math.inf
        vectors = tiling.full_tiles(self._vectors, knobs["vectors"])
        blocking = Blocking.of(knobs, tiling.tile_count(vectors))
        cycles = tiling.product_cycles(rows, vectors, self.target) * self._batches
        cycles *= blocking.steps(self._terms, self.target)
        cycles *= 1 + 0.004 * abs(math.log2(knobs["unroll"]) - 1)
        inputs, weights = math.prod(self._left.shape), self._terms * self._columns * self._packed
        return blocking.cycles(cycles, inputs, weights, knobs["ahead"], self.target)

    def packing(self, knobs: Knobs) -> Packing | None:
        """[batch, panel, term, column]"""
        if not self._packed:
            return None
        width, shape = knobs["vectors"] * self.target.lanes, self._right.shape
        panels, batches = ceil_div(self._columns, width), math.prod(shape[:-2])
        return Packing(
            (*shape[:-1], panels * width), (batches, self._terms, panels, width), (0, 2, 1, 3)
        )

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        lanes, rows = self.target.lanes, self._tiles[knobs["rows"]]
        width = knobs["vectors"] * lanes
        columns = tiling.full_tiles(self._columns, width)
        grid, panels = (self._batches, tiling.tile_count(rows)), tiling.tile_count(columns)
        for visit in Blocking.of(knobs, panels).visits(code, math.prod(grid)):
            batch, row_tile = code.unravel(visit.tile, grid)
            batch = code.unravel(batch, self._batch_shape)
            first_term = visit.slice * (self._terms // visit.slices)
            left = self._left.offset(batch, 0, first_term)
            right = self._right.offset(batch, first_term, visit.panel * width)
            if self._packed:
                matrix = self._right.offset(batch, 0, 0) // (self._terms * self._columns)
                right = ((matrix * panels + visit.panel) * self._terms + first_term) * width
            for column_run, column in code.dispatch(visit.panel, columns):
                starts = range(0, column_run.width, lanes)
                for run, row in code.dispatch(row_tile, rows):
                    sums = [[code.sum(min(lanes, column_run.width - start)) for start in starts]
                            for _ in range(run.width)]  # fmt: skip
                    placed = [
                        (total, self._place(batch, row + index, column + start))
                        for index, row_sums in enumerate(sums)
                        for start, total in zip(starts, row_sums, strict=True)
                    ]
                    for _, place in placed[:: len(starts)] if knobs["ahead"] > 1 else ():
                        code.prefetch_finish(place, column_run.width)
                    visit.resume(placed)
                    top = code.share(left + row * self._left.strides[-2])
                    self._reduce(visit, knobs, sums, top, code.share(right))
                    visit.leave(placed)

    def _place(self, batch: list[Any], row: Any, column: Any) -> list[tuple[Any, int]]:
        place = [*((index, 1) for index in batch), (row, self._row_axes), (column, 1)]
        return [place[axis] for axis in self._result_order or range(len(place))]

    def _reduce(
        self, visit: Visit, knobs: Knobs, sums: list[list[Any]], left: Any, right: Any
    ) -> None:
        code, terms, height = visit.code, self._terms // visit.slices, len(sums)
        row_stride, term_stride = self._left.strides[-2:]
        step = knobs["vectors"] * self.target.lanes if self._packed else self._right.strides[-2]
        for first, count in code.unrolled_loop(terms, knobs["unroll"]):
            if knobs["ahead"] and self._packed:
                visit.prefetch(right, terms, step, first, count)
            if knobs["ahead"] > 1 and row_stride == terms:  # the next tile's rows follow these
                code.prefetch(code.data, left + (terms + first) * height, count * height)
            for term in (first + each for each in range(count)):
                places = [left + term * term_stride + row * row_stride for row in range(height)]
                scalars = [code.load(code.data, place, 1) for place in places]
                code.add_outer_product(sums, scalars, right + term * step)


class _Strided(NamedTuple):
    """An operand as the product sees it."""

    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, stored: Shape, order: Sequence[int] | None) -> "_Strided":
        axes = order or range(len(stored))
        strides = [math.prod(stored[axis + 1 :]) for axis in axes]
        return cls(tuple(stored[axis] for axis in axes), tuple(strides))

    def offset(self, batch: Sequence[Any], row: Any, column: Any) -> Any:
        """Its batch axes broadcast."""
        indices = (*batch, row, column)[::-1]
        axes = zip(indices, self.shape[::-1], self.strides[::-1], strict=False)
        return sum(index * stride for index, size, stride in axes if size > 1)
