"""Matrix multiplication: a register tile of rows by vectors of columns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tunefleet.compiler.recipes import Knobs, Packing
from tunefleet.compiler.schedules import tiling
from tunefleet.compiler.schedules.base import LoopTemplate
from tunefleet.compiler.schedules.cpu.blocking import Blocking, Visit, chunk_counts, slice_counts
from tunefleet.compiler.schedules.matrices import Matrices
from tunefleet.compiler.tasks import Task
from tunefleet.core.hardware import Target
from tunefleet.core.sizes import varies
from tunefleet.core.tensors import ceil_div

if TYPE_CHECKING:
    from tunefleet.compiler.schedules.writer import KernelWriter


class TiledMatMul(LoopTemplate["KernelWriter"]):
    """The template for float32 matrix products, batched or not. Its knobs are:

    rows       the height of the register tile
    vectors    its width, in vectors of columns
    chunks     how many parts the rows are cut into (see blocking.py)
    slices     how many parts the reduction axis is cut into
    unroll     how many terms one iteration of the inner loop adds
    ahead      what to prefetch: 0 nothing, 1 the weights, 2 the input and output too
    """

    name = "matmul"

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.anchor is not None and task.anchor.op == "MatMul"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        self._shapes, self._typical = Matrices(task), Matrices(task.typical)
        self._vectors = ceil_div(self._typical.columns, target.lanes)
        self._tiles = {
            rows: tiling.even_tiles(self._typical.rows, rows)
            for rows in tiling.useful_widths(self._typical.rows, target.registers - 2)
        }

    def choices(self) -> dict[str, Sequence[int]]:
        terms = self._shapes.terms
        return {
            "rows": list(self._tiles),
            "vectors": [count for count in (1, 2, 3, 4, 6, 8) if count <= self._vectors],
            "chunks": chunk_counts(self.target),
            "slices": [1] if varies(terms) or self._shapes.block else slice_counts(terms, terms),
            "unroll": [count for count in (1, 2, 4) if count <= self._typical.terms],
            "ahead": [0, 1, 2] if self._shapes.is_packed else [0, 2],
        }

    def estimate(self, knobs: Knobs) -> float:
        rows = self._tiles[knobs["rows"]]
        if knobs["chunks"] > self._typical.batches * tiling.tile_count(rows):
            return math.inf
        vectors = tiling.full_tiles(self._vectors, knobs["vectors"])
        blocking = Blocking.of(knobs, tiling.tile_count(vectors))
        cycles = tiling.product_cycles(rows, vectors, self.target) * self._typical.batches
        cycles *= blocking.steps(self._typical.terms, self.target)
        cycles *= 1 + 0.004 * abs(math.log2(knobs["unroll"]) - 1)
        inputs, weights = (
            math.prod(self._typical.left.shape),
            self._typical.terms * self._typical.columns * self._typical.is_packed,
        )
        return blocking.cycles(cycles, inputs, weights, knobs["ahead"], self.target)

    def packing(self, knobs: Knobs) -> Packing | None:
        return self._shapes.packing(knobs["vectors"] * self.target.lanes)

    def write(self, knobs: Knobs, code: "KernelWriter") -> None:
        lanes, rows = self.target.lanes, tiling.row_tiles(self._shapes.rows, knobs["rows"])
        width = knobs["vectors"] * lanes
        if varies(self._shapes.columns):
            columns = tiling.varying_tiles(self._shapes.columns, (width, lanes, 4, 1))
        else:
            columns = tiling.full_tiles(self._shapes.columns, width)
        grid, panels = (self._shapes.batches, tiling.tile_count(rows)), tiling.tile_count(columns)
        for visit in Blocking.of(knobs, panels).visits(code, math.prod(grid)):
            batch, row_tile = code.unravel(visit.tile, grid)
            batch = code.unravel(batch, self._shapes.batch_shape)
            first_term = visit.slice * (self._shapes.terms // visit.slices)
            left = self._shapes.left.offset(batch, 0, first_term)
            right = self._shapes.right.offset(batch, first_term, 0)
            if self._shapes.block:
                right = visit.panel * (self._shapes.terms * width)
            elif self._shapes.is_packed:
                matrix = self._shapes.right.offset(batch, 0, 0) // (
                    self._shapes.terms * self._shapes.columns
                )
                right = ((matrix * panels + visit.panel) * self._shapes.terms + first_term) * width
            for column_run, column in code.dispatch(visit.panel, columns):
                starts = range(0, column_run.width, lanes)
                for run, row in code.dispatch(row_tile, rows):
                    sums = [[code.sum(min(lanes, column_run.width - start)) for start in starts]
                            for _ in range(run.width)]  # fmt: skip
                    placed = [
                        (total, self._shapes.place(batch, row + index, column + start))
                        for index, row_sums in enumerate(sums)
                        for start, total in zip(starts, row_sums, strict=True)
                    ]
                    for _, place in placed[:: len(starts)] if knobs["ahead"] > 1 else ():
                        code.prefetch_finish(place, column_run.width)
                    visit.resume(placed)
                    top = code.share(left + row * self._shapes.left.strides[-2])
                    corner = right if self._shapes.is_packed else right + column
                    self._reduce(visit, knobs, sums, top, code.share(corner))
                    visit.leave(placed)

    def _reduce(
        self, visit: Visit, knobs: Knobs, sums: list[list[Any]], left: Any, right: Any
    ) -> None:
        """Writes the loop that adds one slice to a tile's sums, from the operands' offsets."""
        code, terms, height = visit.code, self._shapes.terms // visit.slices, len(sums)
        row_stride, term_stride = self._shapes.left.strides[-2:]
        step = (
            knobs["vectors"] * self.target.lanes
            if self._shapes.is_packed
            else self._shapes.right.strides[-2]
        )
        block = self._shapes.block or 0
        for first, count in code.unrolled_loop(terms, knobs["unroll"]):
            if knobs["ahead"] and self._shapes.is_packed:
                visit.prefetch(right, terms, step, first, count)
            if knobs["ahead"] > 1 and row_stride == terms:  # the next tile's rows follow these
                code.prefetch(code.data, left + (terms + first) * height, count * height)
            for term in (first + each for each in range(count)):
                places = [left + term * term_stride + row * row_stride for row in range(height)]
                scalars = [code.load(code.data, place, 1) for place in places]
                code.add_outer_product(sums, scalars, right + term * (block or step), block * terms)
