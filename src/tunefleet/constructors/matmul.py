"""Matrix multiplication: a register tile of rows by vectors of columns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunefleet.constructors import tiling
from tunefleet.constructors.base import LoopConstructor
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target
from tunefleet.kernels import Knobs, Packing
from tunefleet.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.constructors.writer import KernelWriter


class TiledMatMul(LoopConstructor):
    """Knobs: the tile's `rows` and `vectors`; how many row tiles in a `chunk` meet the same
    columns before the next ones; and how many terms one turn of the inner loop takes (`unroll`).
    """

    name = "matmul"

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.anchor is not None and task.anchor.op == "MatMul"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        left, right = task.graph.nodes[0].inputs
        self._left, self._right = task.graph.shape(left), task.graph.shape(right)
        self._packed = right in task.weights
        self._terms, self._columns = self._right[-2:]
        shape = task.output_type.shape
        # Where all batches share the right matrix, their rows are those of one tall matrix.
        self._row_axes = len(shape) - 1 if math.prod(self._right[:-2]) == 1 else 1
        self._batch_axes = len(shape) - 1 - self._row_axes
        self._batches = math.prod(shape[: self._batch_axes])
        self._rows = math.prod(shape[self._batch_axes : -1])
        self._vectors = ceil_div(self._columns, target.lanes)

    def choices(self) -> dict[str, Sequence[int]]:
        return {
            "rows": tiling.useful_widths(self._rows, self.target.registers - 2),
            "vectors": [count for count in (1, 2, 3, 4, 6, 8) if count <= self._vectors],
            "chunk": [1, 4, 16, 64, 0],  # zero: all tiles
            "unroll": [count for count in (1, 2, 4, 8) if count <= self._terms],
        }

    def estimate(self, knobs: Knobs) -> float:
        rows = tiling.even_tiles(self._rows, knobs["rows"])
        tiles = self._batches * tiling.tile_count(rows)
        if knobs["chunk"] >= tiles:
            return math.inf
        vectors = tiling.full_tiles(self._vectors, knobs["vectors"])
        tile_bytes = 4 * knobs["rows"] * self._terms
        traffic = tiling.traffic_penalty(
            knobs, tiles, tile_bytes, self._terms, self._columns, self.target
        )
        unrolling = 1 + 0.004 * abs(math.log2(knobs["unroll"]) - 2)
        return tiling.product_cycles(rows, vectors, self.target) * traffic * unrolling

    def packing(self, knobs: Knobs) -> Packing | None:
        """[batch, column tile, term, column]"""
        if not self._packed:
            return None
        width = knobs["vectors"] * self.target.lanes
        tiles, batches = ceil_div(self._columns, width), math.prod(self._right[:-2])
        return Packing(
            (*self._right[:-1], tiles * width), (batches, self._terms, tiles, width), (0, 2, 1, 3)
        )

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        lanes, terms = self.target.lanes, self._terms
        width = knobs["vectors"] * lanes
        rows = tiling.even_tiles(self._rows, knobs["rows"])
        columns = tiling.full_tiles(self._columns, width)
        row_tiles, column_tiles = tiling.tile_count(rows), tiling.tile_count(columns)
        tiles = self._batches * row_tiles
        batch_shape = self.task.output_type.shape[: self._batch_axes]
        step = width if self._packed else self._columns

        for tile, column_tile in code.parallel_pairs(tiles, column_tiles, knobs["chunk"] or tiles):
            batch, row_tile = code.unravel(tile, (self._batches, row_tiles))
            left_batch, right_batch = (
                code.broadcast_offset(shape[:-2], batch_shape, [(batch, self._batch_axes)])
                for shape in (self._left, self._right)
            )
            if self._packed:
                right = (right_batch * column_tiles + column_tile) * (terms * width)
            else:
                right = right_batch * (terms * self._columns) + column_tile * width
            for column_run, column in code.dispatch(column_tile, columns):
                starts = range(0, column_run.width, lanes)
                for run, row in code.dispatch(row_tile, rows):
                    left = (left_batch * self._rows + row) * terms
                    sums = [[code.sum(min(lanes, column_run.width - start)) for start in starts]
                            for _ in range(run.width)]  # fmt: skip
                    distances = [index * terms for index in range(run.width)]
                    for term in code.unrolled_loop(terms, knobs["unroll"]):
                        code.add_outer_product(sums, left + term, distances, right + term * step)
                    for index, row_sums in enumerate(sums):
                        leading = [(batch, self._batch_axes), (row + index, self._row_axes)]
                        for start, total in zip(starts, row_sums, strict=True):
                            code.finish(total, [*leading, (column + start, 1)])
